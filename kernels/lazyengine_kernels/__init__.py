"""Triton kernels, each beside its torch reference. Private to lazyengine."""
