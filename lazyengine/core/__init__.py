"""Requests, the scheduler, block tables and time budgets: no torch, I/O or clock. Private."""
