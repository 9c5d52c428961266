"""Ops that take each row alone: norms, activations, gathers and copies."""
