"""The KV pool's memory. It starts empty, and grows by slabs within the engine's cap and what is free."""

from __future__ import annotations

from bisect import bisect_right
from functools import partial

from lazyengine.core.blocks import PagePool
from lazyengine.core.cache import Group, pages_needed
from lazyengine.device.base import Device
from lazyengine.device.model import Plan
from lazyengine.errors import OutOfMemory
from lazyengine_kernels.paging import PAGE, Pages

_LEAST_SLAB = 256 << 20
# Left free for the driver, which allocates for itself as it loads kernels and builds graphs.
_HEADROOM = 256 << 20


def pages_for(plan: Plan, tokens: int) -> list[int]:
    return [pages_needed(tokens, group.window, plan.chunk, PAGE) for group in plan.spec.groups]


def longest_sequence(plan: Plan, size: int) -> int:
    """How many tokens of one sequence fit in a pool of ``size`` bytes."""
    return bisect_right(range(1, plan.max_length + 1), size, key=lambda n: _bytes(plan, pages_for(plan, n)))


def _bytes(plan: Plan, pages: list[int]) -> int:
    return sum(map(int.__mul__, pages, plan.page_bytes))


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

    def budget(self, reserved: int) -> None:
        """Share out what the cap leaves, as the longest sequence that fits would take it from each group."""
        plan = self._plan
        cap = plan.cap(self._device.memory()[1])
        size = (
            max(0, cap - self._device.allocated - reserved) if plan.cache_bytes is None else plan.cache_bytes
        )
        longest = pages_for(plan, max(1, longest_sequence(plan, size)))
        self._limits = [size * pages // _bytes(plan, longest) for pages in longest]

    def allows(self, tokens: int) -> bool:
        """Whether the cap has room for one sequence of that length."""
        return all(map(int.__le__, pages_for(self._plan, tokens), self._limits))

    def shrink(self) -> None:
        """Give back every page if they take more memory than is left for others. None may be in use."""
        size = _bytes(self._plan, [group.pool.capacity for group in self.groups])
        if size > self._device.memory()[0]:
            for group, pages in zip(self.groups, self.pages, strict=True):
                group.pool.clear()
                pages.clear()
            self._device.give_back(size)

    def close(self) -> None:
        """The groups refer back to the pool, whose memory would otherwise wait for the garbage collector."""
        self.groups = []

    def too_small(self, tokens: int) -> OutOfMemory:
        needed, limit = _bytes(self._plan, pages_for(self._plan, tokens)), _bytes(self._plan, self._limits)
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
        except OutOfMemory:  # a neighbour was quicker
            return []
        return self.pages[index].add(slab)
