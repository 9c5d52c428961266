"""All that the main process prepares, and every worker inherits."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch

from lazyengine.core import cost_model
from lazyengine.core.speculation import MAX_SPECULATIVE_ROWS, Drafter, Speculation
from lazyengine.host.arena import Arena
from lazyengine.host.kv_store import BlockStore
from lazyengine.models.spec import ModelSpec
from lazyengine.weights.layout import HostWeights, WeightSpec
from lazyengine_kernels.attention.paging import PAGE
from lazyengine_kernels.runtime.compiler import Binary
from lazyengine_kernels.runtime.launcher import Target, Variant

# Of a share, this much is left for what the engine cannot count: the allocator's rounding, and graphs.
_UNCOUNTED_BYTES = 128 << 20
# Plain torch ops unpack quantised weights at every step, which for each takes as long as reading this much.
_UNPACKING_BYTES = 16


@dataclass(frozen=True)
class Plan:
    """How a model is to run. It is settled before any weight is read.

    Attributes:
        gpu: The compute capability to expect, or None to run on the CPU.
        target: What kernels are compiled for, or None to run the torch references.
        slots: How many sequences run at once.
    """

    spec: ModelSpec
    dtype: torch.dtype
    max_length: int
    gpu: int | None
    target: Target | None
    slots: int = 256
    graphs: bool = True
    reuse_blocks: bool = True
    memory_share: float = 0.9
    cache_bytes: int | None = None
    speculation: Speculation | None = None

    @property
    def weights(self) -> list[WeightSpec]:
        return self.spec.weights(self.dtype, self.max_length)

    @property
    def chunk(self) -> int:
        """The most tokens in a step: enough to keep the device busy, few enough to stop promptly."""
        return max(self.slots, 256 if self.gpu is None or self.target is None else 4096)

    @property
    def draft_rows(self) -> int:
        """The most rows of a step with drafts."""
        return (
            min(MAX_SPECULATIVE_ROWS, self.slots * (1 + self.speculation.drafts)) if self.speculation else 0
        )

    @property
    def samples(self) -> int:
        """The most rows of any step that draw."""
        return max(self.slots, self.draft_rows)

    def drafter(self) -> Drafter | None:
        return Drafter(self.speculation, self.cost(), self.draft_rows) if self.speculation else None

    def cap(self, total: int) -> int:
        """The bytes that the engine may allocate on a device that has ``total``."""
        if self.cache_bytes is not None:
            return total
        share = int(self.memory_share * total)
        return share - min(_UNCOUNTED_BYTES, share // 16)

    @property
    def page_bytes(self) -> list[int]:
        return [math.prod(g.page_shape(PAGE)) * g.page_dtype(self.dtype).itemsize for g in self.spec.groups]

    @property
    def store_shares(self) -> list[float]:
        """The proportion of each group's slots in the host store.

        Full attention needs all of a prefix's blocks, and the other kinds only its last few. So it gets a
        third of the bytes at least, however small its blocks are beside theirs.
        """
        is_full = [not (group.window or group.recurrent) for group in self.spec.groups]
        full = sum(size for size, counts in zip(self.page_bytes, is_full, strict=True) if counts)
        return [max(1, (sum(self.page_bytes) - full) / (2 * full)) if counts else 1 for counts in is_full]

    @cached_property
    def _weight_bytes(self) -> tuple[int, int]:
        """Counted once, before any fork: listing a large mixture's weights would cost each lease 15 ms."""
        return self.spec.weight_bytes(self.dtype)

    def cost(self) -> cost_model.CostModel:
        spec, (held, read) = self.spec, self._weight_bytes
        idle = held - read
        keys = [size for size, group in zip(self.page_bytes, spec.groups, strict=True) if not group.recurrent]
        if spec.packings and self.target is None:
            read = _UNPACKING_BYTES * spec.parameters[1]
        # Drafting takes about as long with quantised weights, whose steps are shorter.
        toll = cost_model.GPU.draft_overhead * max(1, 2 * spec.parameters[1] / read)
        return cost_model.CostModel(
            hardware=cost_model.CPU if self.gpu is None else cost_model.GPU._replace(draft_overhead=toll),
            weight_bytes=read,
            token_flops=2 * (spec.parameters[1] - spec.vocabulary * spec.hidden),
            cache_bytes=sum(keys) // PAGE,
            pair_flops=sum(4 * mixer.heads * mixer.head_size for mixer in spec.attentions),
            idle_bytes=idle,
            routed_share=max((moe.top_k / moe.experts for moe in spec.moes), default=0.0),
        )


class SharedCounters:
    """Counters that the main process and its workers all see."""

    def __init__(self) -> None:
        self._arena = Arena(16)
        self._values = self._arena.bytes.view(np.int64)
        self._values[0] = 1

    @property
    def epoch(self) -> int:
        """Part of every block's name. It is 0 once the model's memory has been given back."""
        return int(self._values[0])

    def next_epoch(self) -> None:
        self._values[0] += 1

    def next_request(self) -> int:
        self._values[1] += 1
        return int(self._values[1])

    def close(self) -> None:
        self._values[0] = 0


@dataclass(frozen=True)
class Model:
    """``origin`` is part of a block's name: a hash of the model's name, dtype, quantisation and adapter."""

    plan: Plan
    weights: HostWeights
    store: BlockStore | None
    binaries: dict[Variant, Binary] = field(repr=False)
    shared: SharedCounters = field(default_factory=SharedCounters)
    origin: bytes = b""

    def release(self) -> None:
        """Give the host memory back. A worker that still knows the model will refuse to run it."""
        self.shared.close()
        self.weights.arena.release()
        if self.store is not None:
            self.store.release()
