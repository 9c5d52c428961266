"""Matmuls with 16-bit weights."""
