"""Quantised weights: our own rounding, and readers for AWQ, GPTQ, compressed-tensors and FP8 checkpoints."""
