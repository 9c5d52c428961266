"""The host's own resources: shared memory, locks between processes, and finding the GPU."""
