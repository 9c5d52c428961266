"""The backend for our own decoder: Triton kernels, a paged KV cache and CUDA graphs."""
