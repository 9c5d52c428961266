"""Makes the cache that a prefill has filled static: its memory stays in place, and its length on the device.

transformers' own StaticCache counts a sliding layer's tokens in Python, which a graph would not repeat. Here
such a layer is as long as any other, and the model's mask applies the window.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
import transformers
from torch import Tensor

# The layers whose whole state is keys, values, and recurrent states that are updated in place.
_WITH_KEYS = {
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}
_WITHOUT_KEYS = {"DummyLayer", "LinearAttentionLayer"}


class CannotCapture(Exception):
    """A graph of this model's step would be wrong. The message says why, as a clause."""


class _Cursor:
    """How many tokens the cache holds, before and after the step under way."""

    def __init__(self, length: int, device: torch.device) -> None:
        self.both = torch.arange(length, length + 2, device=device)
        self.before, self.after = self.both
        self.capacity = length
        self.written: set[int] = set()  # the layers that have taken this step's token


class _StaticLayer:
    """Goes before the class of a layer with keys."""

    is_compileable = True  # so no model leaves its mask out, and attends to the unwritten places
    keys: Tensor
    values: Tensor
    cursor: _Cursor

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        place = self.cursor.both[:1]
        self.cursor.written.add(id(self))
        return self.keys.index_copy_(2, place, keys), self.values.index_copy_(2, place, values)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.cursor.capacity, 0

    def get_seq_length(self) -> Tensor:
        return self.cursor.after if id(self) in self.cursor.written else self.cursor.before

    def get_max_length(self) -> int:
        return self.cursor.capacity


@functools.cache
def _static_class(kind: type) -> type:
    return type(f"Static{kind.__name__}", (_StaticLayer, kind), {})


def _as_static(layer: Any, cursor: _Cursor) -> Any:
    if type(layer).__name__ not in _WITH_KEYS:
        return layer
    static: Any = object.__new__(_static_class(layer.__class__))
    vars(static).update(vars(layer), cursor=cursor)
    return static


class StaticCache:
    """A handle on a model's cache, which ``grow`` changes in place. Each step adds one token to each row.

    Attributes:
        place_bytes: What one more token in each row takes in the largest layer.
        slides: Whether any layer has a window.
    """

    def __init__(self, cache: Any, length: int, device: torch.device) -> None:
        """It raises ``CannotCapture``, and changes nothing."""
        is_pair = type(cache) is transformers.EncoderDecoderCache  # whose cross-attention never changes
        own = cache.self_attention_cache if is_pair else cache
        if type(own) is not transformers.DynamicCache:
            raise CannotCapture(f"it keeps its state in a {type(own).__name__}")
        for kind in map(type, own.layers):
            if kind.__module__ != type(own).__module__ or kind.__name__ not in _WITH_KEYS | _WITHOUT_KEYS:
                raise CannotCapture(f"its cache has a {kind.__name__}")
        self._whole = cache
        self._own = own
        filled = self._filled()
        if any(layer.get_seq_length() != length or layer.keys.ndim != 4 for layer in filled):
            raise CannotCapture("its cache does not hold one entry for each token")
        self._cursor = _Cursor(length, device)
        self.slides = any(own.is_sliding)
        self.place_bytes = max(
            (layer.keys[:, :, 0].nbytes + layer.values[:, :, 0].nbytes for layer in filled), default=0
        )

    @property
    def capacity(self) -> int:
        return self._cursor.capacity

    @property
    def parts(self) -> list[object]:
        """The objects that hold its state."""
        return [self._whole, self._own, *self._own.layers]

    def grow(self, capacity: int) -> None:
        """Only when it is full. A layer at a time, so that the old memory serves the next."""
        length = self._cursor.capacity
        for layer in self._filled():
            dropped = length - layer.keys.shape[2]  # by a sliding window
            padding = (0, 0, dropped, capacity - length)
            layer.keys = torch.nn.functional.pad(layer.keys, padding).contiguous()
            layer.values = torch.nn.functional.pad(layer.values, padding).contiguous()
        self._own.layers = [_as_static(layer, self._cursor) for layer in self._own.layers]
        self._cursor.capacity = capacity

    def end_step(self) -> None:
        self._cursor.both += 1
        self._cursor.written.clear()

    def _filled(self) -> list[Any]:
        """A layer that reads another's keys has none."""
        layers = (layer for layer in self._own.layers if getattr(layer, "keys", None) is not None)
        return [layer for layer in layers if layer.keys.numel()]
