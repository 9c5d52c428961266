"""Tells whether this process is on ZeroGPU, and on which side of a lease."""

from __future__ import annotations

import os

from lazyengine.internals.spaces import check_spaces, is_forked_worker


def on_zerogpu() -> bool:
    return os.environ.get("SPACES_ZERO_GPU", "").lower() in ("1", "t", "true")


def in_zerogpu_worker() -> bool:
    """Whether this is a process that ``spaces`` forked for a decorated function, ours or an author's."""
    return on_zerogpu() and is_forked_worker()


def announce() -> None:
    """On ZeroGPU, decorate a placeholder function, and check that ``spaces`` has the names that we use.

    ZeroGPU stops a Space that launches with no decorated function, and an engine may be built only later.
    """
    if on_zerogpu():
        import spaces

        # If `spaces` was imported before the variable was set, it decorates nothing and forks no workers.
        if spaces.GPU(_placeholder) is not _placeholder:
            check_spaces("engine")


def _placeholder() -> None:
    pass
