"""Tells whether this process is on ZeroGPU, and on which side of a lease."""

from __future__ import annotations

import os
import sys


def on_zerogpu() -> bool:
    return os.environ.get("SPACES_ZERO_GPU", "").lower() in ("1", "t", "true")


def in_zerogpu_worker() -> bool:
    """Whether this is a process that ``spaces`` forked for a decorated function, ours or an author's."""
    return on_zerogpu() and getattr(sys.modules.get("spaces.zero.wrappers"), "forked", False)


def announce() -> None:
    """ZeroGPU stops a Space that launches with no decorated function, and an engine may be built later."""
    if on_zerogpu():
        import spaces

        spaces.GPU(_placeholder)


def _placeholder() -> None:
    pass
