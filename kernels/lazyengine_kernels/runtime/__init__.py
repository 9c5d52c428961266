"""Compiles kernels ahead of time, and launches them through the CUDA driver."""
