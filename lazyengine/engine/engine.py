"""A model on a device. Everything here is disposable: a fresh worker builds it again from the host."""

from __future__ import annotations

import time
from collections import defaultdict, deque
from typing import Protocol

from lazyengine.core.cost_model import CostModel, Timing
from lazyengine.core.scheduler import Scheduler
from lazyengine.core.sequence import Sequence
from lazyengine.core.step import Step
from lazyengine.device.base import Device, Upload
from lazyengine.engine.kv_offload import KvOffloader
from lazyengine.engine.runner import InFlightStep, Runner
from lazyengine.errors import OutOfMemory

# How long a sequence waits for memory that the engine's limit allows, but that another process holds.
MEMORY_WAIT_S = 10.0


class MemoryPool(Protocol):
    """The device memory behind the scheduler's KV cache."""

    def allows(self, tokens: int) -> bool:
        """Whether the engine's limit has room for one sequence of that length."""

    def too_small(self, tokens: int) -> OutOfMemory:
        """The error for a sequence that does not fit."""

    def shrink(self) -> None:
        """Give back memory that others may need. No sequence is running."""

    def close(self) -> None: ...


class SequenceDoesNotFit(Exception):
    """A sequence cannot go on even with the device to itself."""

    def __init__(self, sequence: Sequence, error: OutOfMemory) -> None:
        self.sequence = sequence
        self.error = error


class Engine:
    """Joins a scheduler to a runner. It can step while the weights are still being uploaded.

    Attributes:
        offloader: None if KV blocks are not kept on the host.
        seconds: Running totals of where the time went, by phase.
        timings: Running totals of nominal and real seconds, for prefill and for decode.
        last_step_s: How long the latest step took, or would have with all layers, the upload aside.
    """

    def __init__(
        self,
        device: Device,
        upload: Upload,
        scheduler: Scheduler,
        runner: Runner,
        pool: MemoryPool,
        offloader: KvOffloader | None,
        cost: CostModel,
    ) -> None:
        self.device = device
        self.upload = upload
        self.scheduler = scheduler
        self.runner = runner
        self.pool = pool
        self.offloader = offloader
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.timings = {"prefill": Timing(), "decode": Timing()}
        self.last_step_s = 0.0
        self._cache = scheduler.cache
        self._cost = cost
        self._in_flight: deque[InFlightStep] = deque()
        self._lap_start = time.monotonic()
        self._is_new = True  # it has sampled nothing

    @property
    def busy(self) -> bool:
        queue = self.scheduler.queue
        return bool(self._in_flight or queue.running or queue.has_waiting or self._cache.saving)

    def step(self, budget: int | None = None) -> list[Sequence]:
        """Plan and launch a step, commit the oldest if enough are in flight, and return its sequences."""
        self.exchange_saves()
        if (step := self.scheduler.plan(budget)) is not None:
            self._launch(step)
            if self._in_flight[-1].shape.features.masks:  # the next masks depend on what this step samples
                return self.drain()
            # The next step may wait for weights or a graph's capture, and so would this one's tokens.
            if (self.upload.finished is None or self._is_new) and any(span.samples for span in step.spans):
                self._is_new = False
                return self.drain()
            if len(self._in_flight) < self.runner.depth:
                return []
        if self._in_flight:
            return self._commit()
        self._wait_for_memory()
        return []

    def drain(self) -> list[Sequence]:
        """Commit every step in flight."""
        return [sequence for _ in range(len(self._in_flight)) for sequence in self._commit()]

    def exchange_saves(self, timeout: float = 0) -> None:
        """Hand finished blocks to the offloader, and release the pages of those that it has saved."""
        if self.offloader is not None:
            self.offloader.save(self._cache.take_saves())
            if saves := self.offloader.collect(timeout):
                self._cache.saved(saves)
                self.device.heartbeat.beat("save" if timeout else None)

    def shrink(self) -> None:
        """Call it when idle. The blocks in a pool that is given back can still be found on the host."""
        if not self.busy:
            self.pool.shrink()

    def wake(self) -> None:
        """Start the clock again after being idle. An earlier job's last step says nothing of the next."""
        self._lap_start = time.monotonic()
        self.last_step_s = 0.0

    def sit_out(self) -> None:
        """Take no step, for want of masks. The wait is no stall, and says nothing of the device's speed."""
        self.device.heartbeat.beat()
        self._lap("decode")

    def close(self) -> None:
        """Stop touching the device and the store. Drop the engine afterwards, to free its memory."""
        try:
            if self.offloader is not None:
                self.offloader.stop()
            self.device.close()
        finally:
            self.pool.close()
            if self.offloader is not None:
                self.offloader.close()
            self.runner.close()

    def _launch(self, step: Step) -> None:
        if step.loads:
            self.device.heartbeat.beat("restore")
            assert self.offloader is not None
            self.offloader.load(step.loads)
            if not self._in_flight:
                self._lap("restore")
        self.device.heartbeat.beat(_phase(step))
        self._in_flight.append(self.runner.launch(step))

    def _commit(self) -> list[Sequence]:
        in_flight = self._in_flight.popleft()
        self.scheduler.commit(in_flight.step, self.runner.finish(in_flight))
        self.exchange_saves()
        self._time(in_flight.step, in_flight.model_share)
        return [span.sequence for span in in_flight.step.spans]

    def _wait_for_memory(self) -> None:
        """Nothing could be scheduled. Pages may come back from a save, a sequence or another process."""
        if self._cache.saving:
            self.exchange_saves(timeout=0.01)
            self._lap("save")
        elif self.scheduler.waits_for_guides:
            time.sleep(0.001)
            self.sit_out()
        elif sequence := next(iter(self.scheduler.running), None) or self.scheduler.queue.head():
            if not self.pool.allows(sequence.length) or time.monotonic() - self._lap_start > MEMORY_WAIT_S:
                raise SequenceDoesNotFit(sequence, self.pool.too_small(sequence.length))
            self.device.heartbeat.beat()
            time.sleep(0.02)

    def _time(self, step: Step, model_share: float) -> None:
        after_upload = self.upload.finished is not None and self.upload.finished <= self._lap_start
        seconds = self._lap(_phase(step)) / model_share  # later steps may run all of it
        # The time for a whole prompt says nothing of the next step's, and would end a lease early.
        if self.scheduler.splits_prompts or not step.admitted:
            self.last_step_s = seconds
        if after_upload:
            total = self.timings[_phase(step)]
            self.timings[_phase(step)] = Timing(total.nominal + self._nominal_s(step), total.real + seconds)

    def _nominal_s(self, step: Step) -> float:
        spans = step.spans
        if step.is_decode:  # a draft counts as work, right or wrong, so no estimate relies on luck
            return self._cost.steps(1, len(spans), sum([span.stop for span in spans]))
        seconds = self._cost.steps(1, 0, 0)
        for sequence, start, stop, _ in spans:
            seconds += self._cost.prefill(start, stop)
            if sequence.request.media is not None:
                seconds += self._cost.prefill(0, 1) * sequence.request.media.cost_within(start, stop)
        return seconds

    def _lap(self, phase: str) -> float:
        """Book the time since the last lap to the upload, as far as that ran, and the rest to ``phase``."""
        start = self._lap_start
        now = self._lap_start = time.monotonic()
        uploaded = min(max(start, self.upload.finished or now), now)
        self.seconds["upload"] += uploaded - start
        self.seconds[phase] += now - uploaded
        return now - uploaded


def _phase(step: Step) -> str:
    return "decode" if step.is_decode else "prefill"
