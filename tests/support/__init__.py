"""Tiny models, oracles and other helpers that the tests and the benchmarks share."""
