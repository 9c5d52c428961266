"""A padded batch whose decode step is a CUDA graph, which reads its tokens where the sampler left them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from lazyengine.backends.fallback.batch import ModuleBatch, fast_attention
from lazyengine.backends.fallback.capture_mode import CaptureMode
from lazyengine.backends.fallback.static_cache import CannotCapture, StaticCache
from lazyengine.device.base import Device
from lazyengine.internals.transformers import masks_windows
from lazyengine_kernels.runtime.language import cdiv

# Under a mask, transformers may copy a layer's keys for each head that shares them. Past this size of a
# layer, that would take ZeroGPU's slice longer than Python takes for it. The size is reasoned, not tuned.
_MAX_LAYER_BYTES = 64 << 20
# In tokens. Each growth of the cache takes a new capture.
_MIN_GROWTH = 256
_ALIGNMENT = 64

_POSITIONS = ("position_ids", "decoder_position_ids", "cache_position")
# After the prompt, each token has the type of the one before.
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


class GraphBatch:
    """Takes over from a ``ModuleBatch`` that has decoded, and so knows its inputs.

    Attributes:
        logits: [rows, vocabulary], from the latest ``advance``.
    """

    def __init__(
        self, batch: ModuleBatch, device: Device, latest_tokens: Tensor, slots: list[int], max_length: int
    ) -> None:
        """Row i reads ``latest_tokens[slots[i]]``. It raises ``CannotCapture``, and changes nothing."""
        assert batch.decoded is not None
        self._module = batch.module
        self._max_length = max_length
        self._device = device
        self._latest_tokens = latest_tokens
        self._slots = torch.tensor(slots, device=device.name)
        self._length = batch.length
        self._inputs = inputs = batch.prepare_decode()
        prefix = "decoder_" if self._module.config.is_encoder_decoder else ""
        self._ids = f"{prefix}input_ids"
        self._mask = f"{prefix}attention_mask"
        caches = {name: each for name, each in inputs.items() if isinstance(each, transformers.Cache)}
        if len(caches) != 1:
            raise CannotCapture("it keeps its state outside transformers' caches")
        (cache,) = caches.values()
        self._cache = StaticCache(cache, self._length, self._slots.device)
        if self._cache.slides and not masks_windows(self._module):
            raise CannotCapture("its config has a sliding window, which only its cache applies")
        if unknown := batch.changing_inputs - {self._mask, *caches, *_POSITIONS, *_TOKEN_TYPES}:
            raise CannotCapture(f"its input {min(unknown)} changes at each step")
        self._positions = {name: inputs[name].clone() for name in _POSITIONS if inputs.get(name) is not None}
        shape = (len(slots), self._length + 1)
        # Given no mask, BART and BLOOM make one as long as the cache says, which they read on the host.
        asks_the_cache = prefix or (self._cache.place_bytes and not self._positions)
        if asks_the_cache and inputs.get(self._mask) is None:
            inputs[self._mask] = self._slots.new_ones(shape)
        if inputs.get(self._mask) is not None and getattr(inputs[self._mask], "shape", None) != shape:
            raise CannotCapture("its attention mask is not one of padding")
        self._has_experts = any(hasattr(part, "num_experts") for part in self._module.modules())
        self.logits = torch.empty_like(batch.decoded)
        self._replay: Callable[[], None] | None = None
        self._read_by_graph: list[object] = []

    def may_advance(self, steps: int) -> bool:
        """Whether a graph is the faster way to take the first of at most so many steps."""
        if self._has_experts and len(self._slots) > 1:
            return False
        return self._capacity_for(steps) * self._cache.place_bytes <= _MAX_LAYER_BYTES

    def advance(self, steps: int) -> None:
        """Queue the first of at most so many steps. After an error the cache is of no further use."""
        if (capacity := self._capacity_for(steps)) != self._cache.capacity:
            self._replay = None
            self._grow(capacity)
            self._replay = self._capture()
        assert self._replay is not None
        self._replay()
        self._length += 1

    def _capacity_for(self, steps: int) -> int:
        if self._length < self._cache.capacity:
            return self._cache.capacity
        growth = min(steps, max(_MIN_GROWTH, self._length // 4))
        return min(self._max_length, _ALIGNMENT * cdiv(self._length + growth, _ALIGNMENT))

    def _grow(self, capacity: int) -> None:
        self._cache.grow(capacity)
        if (mask := self._inputs.get(self._mask)) is not None:  # the causal mask hides what is yet to come
            self._inputs[self._mask] = torch.nn.functional.pad(mask, (0, capacity - mask.shape[1]), value=1)

    def _capture(self) -> Callable[[], None]:
        holders = [*self._cache.parts, *self._module.modules()]
        before = _host_state(holders)
        with (
            fast_attention(),
            _gathering_experts(self._module) if self._has_experts else contextlib.nullcontext(),
        ):
            replay = self._device.capture_torch(self._step)
        after = _host_state(holders)
        for key in before.keys() | after.keys():
            if not _is_same(before.get(key), after.get(key)):
                raise CannotCapture(f"its {type(holders[key[0]]).__name__} changes {key[1]} on the host")
        self._read_by_graph = list(after.values())  # another batch's prefill may replace a module's tensor
        return replay

    def _step(self) -> None:
        ids = self._latest_tokens.index_select(0, self._slots)[:, None]
        with CaptureMode():
            outputs = self._module(**self._inputs | self._positions | {self._ids: ids}, return_dict=True)
        self.logits.copy_(outputs.logits[:, -1])
        for positions in self._positions.values():
            positions += 1
        self._cache.end_step()


@contextlib.contextmanager
def _gathering_experts(module: Any) -> Iterator[None]:
    """Each row gets a copy of its experts' weights. On most GPUs, grouping rows by expert needs the host."""
    usual = module.get_experts_implementation()
    module.set_experts_implementation(
        {part: "batched_mm" if kind == "grouped_mm" else kind for part, kind in usual.items()}
    )
    try:
        yield
    finally:
        module.set_experts_implementation(usual)


def _host_state(holders: Iterable[object]) -> dict[tuple[int, str, object], object]:
    """Each attribute, or each item of one that is a container. A replay changes none of them."""
    state: dict[tuple[int, str, object], object] = {}
    for index, holder in enumerate(holders):
        for name, value in vars(holder).items():
            if isinstance(value, dict):
                items: Iterable[tuple[Any, object]] = value.items()
            else:
                items = enumerate(value) if isinstance(value, list) else [(None, value)]
            for key, item in items:
                state[index, name, key] = item
    return state


def _is_same(before: object, after: object) -> bool:
    return before is after or (isinstance(before, int | float | str) and before == after)
