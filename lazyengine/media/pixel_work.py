"""Bounds the memory that decoding and processing images takes. A few hundred bytes can hold the largest."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager
from typing import Any

from lazyengine import limits
from lazyengine.host.turns import Turns

# An ordinary photo has no more pixels than this, and never waits for work that has.
_ORDINARY_PIXELS = 4096 * 4096
_ORDINARY_TURNS = Turns(2)
_LARGE_TURN = Turns(1)


def counted_pixels(size: tuple[int, int]) -> int:
    return math.prod(max(side, limits.MIN_COUNTED_SIDE) for side in size)


def turn_for(pixels: int) -> AbstractContextManager[None]:
    """A turn to hold so many pixels. All the engines and callers of a process share the turns."""
    return (_ORDINARY_TURNS if pixels <= _ORDINARY_PIXELS else _LARGE_TURN).take()


def added_pixels(image_processor: Any, options: dict[str, Any], sizes: list[tuple[int, int]]) -> int:
    """By how much one of transformers' processors enlarges these images, where nothing in it bounds that."""

    def setting(name: str) -> Any:
        return options.get(name, getattr(image_processor, name, None))

    sides = [sorted(size) for size in sizes]
    family, _, library = type(image_processor).__name__.partition("ImageProcessor")
    # With Pillow, each image is cut down before the next is enlarged. torchvision enlarges all at once.
    together = max if library == "Pil" else sum
    # These pad an image to a square before they shrink it.
    if (family == "Llava" and setting("do_pad")) or (family == "LlavaOnevision" and len(sizes) > 1):
        return together(long * (long - short) for short, long in sides)
    is_tiled = setting("image_grid_pinpoints")  # the size is then that of a tile
    is_bounded = _edge(getattr(image_processor, "size", None), "longest") or _edge(setting("size"), "longest")
    edge = 0 if is_tiled or is_bounded else _edge(setting("size"), "shortest")
    return together(max(0, edge**2 * long // short - long * short) for short, long in sides)


def _edge(size: Any, which: str) -> int:
    edge = size.get(f"{which}_edge") if hasattr(size, "get") else None
    return edge if isinstance(edge, int) else 0
