"""What the benchmarks share: workloads, timed calls, records, targets, the card and taking turns."""
