"""Bounds the memory that decoding and processing images takes. A few hundred bytes can hold the largest."""

from __future__ import annotations

import os
import threading
from contextlib import AbstractContextManager
from typing import Any

from lazyengine.host.cancel_scope import take_turn

# An ordinary photo has no more pixels than this, and never waits for work that has.
_ORDINARY_PIXELS = 4096 * 4096
_ORDINARY_TURNS = 2
# For ordinary work and for the rest. They are by process, since a fork may inherit a turn that is taken.
_TURNS: dict[int, tuple[threading.Semaphore, threading.Semaphore]] = {}


def turn_for(pixels: int) -> AbstractContextManager[None]:
    """Leave to hold so many pixels. All the engines and callers of a process share the turns."""
    fresh = threading.Semaphore(_ORDINARY_TURNS), threading.Semaphore()
    ordinary, large = _TURNS.setdefault(os.getpid(), fresh)
    return take_turn(ordinary if pixels <= _ORDINARY_PIXELS else large)


def added_pixels(image_processor: Any, options: dict[str, Any], size: tuple[int, int]) -> int:
    """By how much one of transformers' processors enlarges an image, where nothing in it bounds that."""

    def setting(name: str) -> Any:
        return options.get(name, getattr(image_processor, name, None))

    short, long = sorted(size)
    # The processors of other families shrink an image before they pad it.
    if type(image_processor).__name__.startswith("LlavaImageProcessor") and setting("do_pad"):
        return long * (long - short)
    if setting("image_grid_pinpoints"):  # the size is then that of a tile
        return 0
    return max(0, _unbounded_edge(setting("size")) ** 2 * long // short - long * short)


def _unbounded_edge(size: Any) -> int:
    """What the shorter side is scaled to, if the longer may become any length. Otherwise 0."""
    if not hasattr(size, "get") or size.get("longest_edge"):
        return 0
    edge = size.get("shortest_edge")
    return edge if isinstance(edge, int) else 0
