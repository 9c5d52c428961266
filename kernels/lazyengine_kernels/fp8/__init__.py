"""FP8 activations: large steps round a matmul's inputs to FP8, and multiply FP8 weights as they are."""
