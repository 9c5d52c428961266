"""Leases from ZeroGPU, through the ``spaces`` package."""
