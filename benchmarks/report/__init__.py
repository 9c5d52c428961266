"""Keeps the records in benchmarks/results, and fills the README and docs/performance.md from them."""
