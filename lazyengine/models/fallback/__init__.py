"""Models that no family describes, as transformers' own modules."""
