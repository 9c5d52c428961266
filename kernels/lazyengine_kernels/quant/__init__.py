"""Matmuls with FP8 and 4-bit weights."""
