"""The engine for transformers' own modules. They give logits, and all that follows is the native path's."""
