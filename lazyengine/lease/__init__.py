"""Ways to get a GPU, and what crosses to it. Private."""
