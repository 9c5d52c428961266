"""Speed and memory measurements, and their targets. Run each with ``python -m`` from the repository's root.

A benchmark prints one JSON line a figure. With ``BENCHMARK_RECORDS`` set to a .jsonl file or a folder, it
also appends them there, for ``python -m benchmarks.report``.
"""
