"""How FP8, int4 and NVFP4 weights are packed in memory, and how a kernel dequantises them."""
