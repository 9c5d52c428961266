"""The two ways to compute a model's logits, behind the interface in ``base``."""
