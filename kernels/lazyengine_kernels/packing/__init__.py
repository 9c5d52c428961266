"""How FP8 and 4-bit weights are packed in memory, and how a kernel dequantises them."""
