"""One benchmark for each feature: quantisation, speculative decoding, model families and the rest."""
