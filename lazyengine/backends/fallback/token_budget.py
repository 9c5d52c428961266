"""The engine's parts where transformers' modules allocate the cache."""

from __future__ import annotations

import torch

from lazyengine.backends.fallback.modules import detach
from lazyengine.backends.fallback.runner import FallbackRunner
from lazyengine.backends.fallback.sizes import FallbackModel, FallbackPlan
from lazyengine.backends.native.kv_pool import KvPool
from lazyengine.backends.native.sizes import Model
from lazyengine.core.blocks import PagePool
from lazyengine.core.kv_cache import CacheGroup, KvCache
from lazyengine.core.padded_scheduler import PaddedScheduler
from lazyengine.core.sequence import Sequence
from lazyengine.device.base import Device
from lazyengine.engine.engine import Engine
from lazyengine.errors import OutOfMemory
from lazyengine_kernels.attention.paging import PAGE


def build_engine(model: Model, device: Device) -> Engine:
    return FallbackEngine(model, device) if isinstance(model, FallbackModel) else Engine(model, device)


class TokenBudget(KvPool):
    """Pages without memory. They keep the tokens that run at once within what the cache may take."""

    _plan: FallbackPlan

    def __init__(self, plan: FallbackPlan, device: Device) -> None:
        super().__init__(plan, device)
        self.groups = [CacheGroup(PagePool(self._count))]
        self._tokens = 0

    def budget(self, reserved: int) -> None:
        free, total = self._device.memory()
        room = min(self._plan.cap(total) - self._device.allocated, free) - reserved
        self._tokens = self._plan.tokens_within(room)

    def allows(self, tokens: int) -> bool:
        return tokens <= self._tokens

    def shrink(self) -> None:
        """What the modules' cache took lies unused in torch's allocator."""
        self._device.give_back(0)

    def too_small(self, tokens: int) -> OutOfMemory:
        return OutOfMemory(
            f"A sequence has {tokens:,} tokens, and the memory that the weights leave holds {self._tokens:,} "
            "on transformers' modules. Shorten the prompt or max_tokens, raise gpu_memory_utilization, or "
            "free memory."
        )

    def _count(self, lacking: int) -> list[int]:
        capacity = self.groups[0].pool.capacity
        return list(range(capacity, capacity + lacking)) if self.allows((capacity + lacking) * PAGE) else []


class FallbackEngine(Engine):
    _runner: FallbackRunner
    scheduler: PaddedScheduler

    def close(self) -> None:
        try:
            super().close()
        finally:
            self.scheduler.batches.clear()
            detach(self._runner.module)
            if self.device.name == "cuda":
                torch._C._cuda_clearCublasWorkspaces()

    def _assemble(self, model: Model) -> None:
        assert isinstance(model, FallbackModel)
        plan, device = model.plan, self.device
        device.depth = 1  # the modules take each token from the host
        self._pool = TokenBudget(plan, device)
        self._client = self.offloader = None
        self._cache = KvCache(self._pool.groups, PAGE, None, reuse=False)
        self.scheduler = PaddedScheduler(self._cache, plan.running, plan.limits())
        self._runner = FallbackRunner(model, device, self.upload, self.scheduler)
        self._pool.budget(self._runner.program.deferred_bytes)

    def _commit(self) -> list[Sequence]:
        prefills, earlier = bool(self._flights[0].step.admitted), self.last_step_s
        sequences = super()._commit()
        if prefills:  # a whole prompt's time says nothing of the next step's, and would end a lease early
            self.last_step_s = earlier
        return sequences
