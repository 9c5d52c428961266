"""The KV pool's memory. It starts empty, and grows by slabs within the engine's cap and what is free."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable
from functools import partial

import torch

from lazyengine.core.blocks import PagePool
from lazyengine.core.cache import Group
from lazyengine.device.base import Device
from lazyengine.device.model import Plan
from lazyengine.errors import OutOfMemory
from lazyengine_kernels.paging import PAGE, Pages

_LEAST_SLAB = 256 << 20
# Left free for the driver, which allocates for itself as it loads kernels and builds graphs.
_HEADROOM = 256 << 20


class KvPool:
    """Each group's page 0 belongs to no sequence: the rows that pad a graph write there."""

    def __init__(self, plan: Plan, device: Device) -> None:
        self._plan, self._device = plan, device
        self._limits = [0] * len(plan.spec.groups)
        self.pages = [
            Pages(device.allocate(group.page_shape(PAGE), plan.dtype)) for group in plan.spec.groups
        ]
        self.groups = [
            Group(PagePool(partial(self._grow, index)), group.window)
            for index, group in enumerate(plan.spec.groups)
        ]

    def budget(self, pages_for: Callable[[int], list[int]], reserved: int) -> None:
        """Share out what the cap leaves, as the longest sequence that fits would take it from each group."""
        plan = self._plan
        cap = int(plan.memory_share * self._device.memory()[1])
        size = (
            max(0, cap - self._device.allocated - reserved) if plan.cache_bytes is None else plan.cache_bytes
        )
        lengths = range(1, plan.max_length + 1)
        fits = bisect_right(lengths, size, key=lambda n: sum(map(int.__mul__, pages_for(n), plan.page_bytes)))
        longest = pages_for(max(1, fits))
        whole = sum(pages * page for pages, page in zip(longest, plan.page_bytes, strict=True))
        self._limits = [size * pages // whole for pages in longest]

    def too_small(self, tokens: int, pages: list[int]) -> OutOfMemory:
        needed, limit = (
            sum(map(int.__mul__, counts, self._plan.page_bytes)) for counts in (pages, self._limits)
        )
        setting = "gpu_memory_utilization" if self._plan.cache_bytes is None else "kv_cache_memory_bytes"
        return OutOfMemory(
            f"A sequence of {tokens:,} tokens needs {needed:,} bytes of KV cache. The cap leaves it "
            f"{limit:,}, and {self._device.memory()[0]:,} more are free on the device. Shorten the prompt or "
            f"max_tokens, raise {setting}, or free memory."
        )

    def _grow(self, index: int, lacking: int) -> list[int]:
        size, capacity = self._plan.page_bytes[index], self.groups[index].pool.capacity
        room = self._limits[index] - capacity
        if room >= lacking:
            room = min(room, (self._device.memory()[0] - _HEADROOM) // size)
        if room < lacking:
            return []
        count = min(room, max(lacking, capacity // 4, min(_LEAST_SLAB // size, 256)))
        try:
            slab = self._device.allocate((count, *self.pages[index].origin.shape), self._plan.dtype)
        except torch.OutOfMemoryError:  # a neighbour was quicker
            return []
        return self.pages[index].add(slab)
