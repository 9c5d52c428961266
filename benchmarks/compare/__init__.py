"""lazyengine beside transformers and vLLM, on the same workloads."""
