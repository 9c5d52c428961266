"""Leases on a GPU of your own, in a forked process that exits when it is idle."""
