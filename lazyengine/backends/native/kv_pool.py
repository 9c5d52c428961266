"""The KV pool's memory. It starts empty, and grows by slabs within the engine's cap and what is free."""

from __future__ import annotations

from bisect import bisect_right
from functools import partial

from lazyengine.backends.native.sizes import Plan
from lazyengine.core.blocks import PagePool
from lazyengine.core.kv_cache import CacheGroup, pages_needed
from lazyengine.core.recurrent_state import STATE_PAGES
from lazyengine.device.base import Device
from lazyengine.errors import OutOfMemory
from lazyengine_kernels.attention.paging import PAGE, Pages

_MIN_SLAB_BYTES = 256 << 20
# Left free for the driver, which allocates for itself as it loads kernels and builds graphs.
_HEADROOM = 256 << 20
# Room for the recurrent states of this many sequences is kept, even where one long one could use it.
_MIN_STATES = 4


def pages_for(plan: Plan, tokens: int) -> list[int]:
    states = STATE_PAGES * min(plan.slots, _MIN_STATES)
    return [
        states if g.recurrent else pages_needed(tokens, g.window, plan.chunk, PAGE) for g in plan.spec.groups
    ]


def longest_sequence(plan: Plan, size: int) -> int:
    """How many tokens of one sequence fit in a pool of ``size`` bytes."""
    return bisect_right(range(1, plan.max_length + 1), size, key=lambda n: _bytes(plan, pages_for(plan, n)))


def _bytes(plan: Plan, pages: list[int]) -> int:
    return sum(map(int.__mul__, pages, plan.page_bytes))


class KvPool:
    """Each group's page 0 belongs to no sequence: the rows that pad a graph write there."""

    def __init__(self, plan: Plan, device: Device) -> None:
        self._plan, self._device = plan, device
        self._limits = self._longest = [0] * len(plan.spec.groups)
        self.pages = [
            Pages(device.allocate(group.page_shape(PAGE), group.page_dtype(plan.dtype)))
            for group in plan.spec.groups
        ]
        self.groups = [
            CacheGroup(PagePool(partial(self._grow, index)), group.window, group.recurrent)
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
        self._longest = longest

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
        # Short sequences fill the groups in other proportions. So a group may outgrow its share, by
        # whatever leaves the others room for the longest sequence.
        taken = [max(g.pool.capacity, least) for g, least in zip(self.groups, self._longest, strict=True)]
        taken[index] = capacity
        room = (_bytes(self._plan, self._limits) - _bytes(self._plan, taken)) // size
        if room >= lacking:
            room = min(room, (self._device.memory()[0] - _HEADROOM) // size)
        if room < lacking:
            return []
        count = min(
            room,
            max(
                lacking,
                capacity // 4,
                min(_MIN_SLAB_BYTES // size, 256, self._limits[index] // len(self.groups)),
            ),
        )
        try:
            origin = self.pages[index].origin
            slab = self._device.allocate((count, *origin.shape), origin.dtype)
        except OutOfMemory:  # a neighbour was quicker
            return []
        return self.pages[index].add(slab)
