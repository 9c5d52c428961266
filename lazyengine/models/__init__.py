"""Family descriptions and the one decoder. Private."""
