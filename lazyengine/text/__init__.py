"""Chat templates, tokenising, detokenising and stop strings. Private."""
