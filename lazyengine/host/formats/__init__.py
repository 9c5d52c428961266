"""Reads checkpoints that are already quantised: AWQ, GPTQ, compressed-tensors and FP8."""

from lazyengine.host.formats.folding import Format
from lazyengine.host.formats.settings import recognise

__all__ = ["Format", "recognise"]
