"""A model on a device. Everything here is disposable: a fresh worker builds it again from the host."""

from __future__ import annotations

import time
from collections import defaultdict, deque

from lazyengine.backends.native.kv_pool import KvPool
from lazyengine.backends.native.runner import InFlightStep, Runner
from lazyengine.backends.native.sizes import Model
from lazyengine.core.cost_model import Timing
from lazyengine.core.kv_cache import KvCache
from lazyengine.core.scheduler import Scheduler, Step
from lazyengine.core.sequence import Sequence
from lazyengine.device.base import Device
from lazyengine.device.cuda import CudaDevice
from lazyengine.engine.kv_offload import KvOffloader
from lazyengine.errors import OutOfMemory
from lazyengine.host.kv_store import StoreClient
from lazyengine_kernels.attention.paging import PAGE
from lazyengine_kernels.runtime.launcher import Interpreter

# How long a sequence waits for memory that its cap allows, but that a neighbour holds.
MEMORY_WAIT_S = 10.0


def open_device(model: Model) -> Device:
    if model.plan.gpu is not None:
        return CudaDevice(model)
    return Device(None if model.plan.target is None else Interpreter(model.plan.target))


class SequenceDoesNotFit(Exception):
    """A sequence cannot go on even with the device to itself."""

    def __init__(self, sequence: Sequence, error: OutOfMemory) -> None:
        self.sequence, self.error = sequence, error


class Engine:
    """Building one starts the upload and returns.

    Attributes:
        seconds: Running totals of where the time went, by phase.
        timings: Running totals of nominal and real seconds, for prefill and for decode.
        last_step_s: How long the latest step took, the upload aside.
    """

    def __init__(self, model: Model, device: Device) -> None:
        plan = model.plan
        self.device, self._cost = device, plan.cost()
        if plan.gpu is not None:
            device.cap = plan.cap(device.memory()[1])
        self.upload = device.upload(model.weights)
        self._assemble(model)
        self._flights: deque[InFlightStep] = deque()
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.timings = [Timing(), Timing()]
        self.last_step_s = 0.0
        self._lap_start = time.monotonic()

    def _assemble(self, model: Model) -> None:
        plan, device = model.plan, self.device
        self._pool = KvPool(plan, device)
        self._client = None if model.store is None else StoreClient(model.store)
        self.offloader = None if self._client is None else KvOffloader(device, self._pool.pages, self._client)
        self._cache = KvCache(
            self._pool.groups, PAGE, self._client, plan.reuse_blocks, plan.spec.longrope_threshold
        )
        self.scheduler = Scheduler(self._cache, plan.slots, plan.chunk, plan.drafter())
        self._runner = Runner(model, device, self.upload, self._pool.pages, self._cache)
        self._pool.budget(self._runner.program.deferred_bytes)

    @property
    def busy(self) -> bool:
        return bool(self._flights or self.scheduler.running or self.scheduler.waiting or self._cache.saving)

    def step(self, budget: int | None = None) -> list[Sequence]:
        """Plan and queue a step, commit the oldest if enough are in flight, and return its sequences."""
        self.move_saves()
        if (step := self.scheduler.plan(budget)) is not None:
            self._launch(step)
            if self._flights[-1].shape.features.masks:  # the next masks depend on what this step draws
                return self.drain()
            if len(self._flights) < self.device.depth:
                return []
        if self._flights:
            return self._commit()
        if self._cache.saving:
            self.move_saves(timeout=0.01)
            self._lap("save")
        elif sequence := next(iter(self.scheduler.running or self.scheduler.waiting), None):
            if not self._pool.allows(sequence.length) or time.monotonic() - self._lap_start > MEMORY_WAIT_S:
                raise SequenceDoesNotFit(sequence, self._pool.too_small(sequence.length))
            self.device.heartbeat.beat()
            time.sleep(0.02)
        return []

    def drain(self) -> list[Sequence]:
        """Commit every step in flight."""
        return [sequence for _ in range(len(self._flights)) for sequence in self._commit()]

    def move_saves(self, timeout: float = 0) -> None:
        if self.offloader is not None:
            self.offloader.save(self._cache.take_saves())
            if saves := self.offloader.collect(timeout):
                self._cache.saved(saves)
                self.device.heartbeat.beat("save" if timeout else None)

    def shrink(self) -> None:
        """Call it when idle. The blocks in a pool that is given back can still be found on the host."""
        if not self.busy:
            self._pool.shrink()

    def wake(self) -> None:
        """Start the clock again after being idle. An earlier job's last step says nothing of the next."""
        self._lap_start, self.last_step_s = time.monotonic(), 0.0

    def close(self) -> None:
        """Stop touching the device and the store. Drop the engine afterwards, to free its memory."""
        try:
            if self.offloader is not None:
                self.offloader.stop()
            self.device.close()
        finally:
            self._pool.close()
            if self._client is not None:
                self._client.close()

    def _launch(self, step: Step) -> None:
        if step.loads:
            self.device.heartbeat.beat("restore")
            assert self.offloader is not None
            self.offloader.load(step.loads)
            if not self._flights:
                self._lap("restore")
        self.device.heartbeat.beat("decode" if step.is_decode else "prefill")
        self._flights.append(self._runner.launch(step))

    def _commit(self) -> list[Sequence]:
        flight = self._flights.popleft()
        self.scheduler.commit(flight.step, self._runner.finish(flight))
        self.move_saves()
        spans, is_decode = flight.step.spans, flight.step.is_decode
        undisturbed = self.upload.finished is not None and self.upload.finished <= self._lap_start
        self.last_step_s = self._lap("decode" if is_decode else "prefill")
        if undisturbed:
            if is_decode:  # a draft counts as work, right or wrong, so no estimate relies on luck
                nominal = self._cost.steps(1, len(spans), sum([span.stop for span in spans]))
            else:
                nominal = self._cost.steps(1, 0, 0) + sum(self._cost.prefill(s.start, s.stop) for s in spans)
            total = self.timings[is_decode]
            self.timings[is_decode] = Timing(total.nominal + nominal, total.real + self.last_step_s)
        return [span.sequence for span in spans]

    def _lap(self, phase: str) -> float:
        """Book the time since the last lap to the upload, as far as that ran, and the rest to ``phase``."""
        start, self._lap_start = self._lap_start, time.monotonic()
        uploaded = min(max(start, self.upload.finished or self._lap_start), self._lap_start)
        self.seconds["upload"] += uploaded - start
        self.seconds[phase] += self._lap_start - uploaded
        return self._lap_start - uploaded
