"""Decides what runs when: the scheduler, block tables and time estimates. No torch, I/O or clock."""
