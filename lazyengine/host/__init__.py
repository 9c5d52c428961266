"""What outlives a lease: the arena, the weights and the block store. Private."""
