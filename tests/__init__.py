"""The tests. Their folders follow the package's, and ``support`` holds what they share."""
