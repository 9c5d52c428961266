"""The jobs that share an engine, and what the worker does for them around each step."""

from __future__ import annotations

import time
from collections import defaultdict

from lazyengine.core.cost_model import RESERVE_S
from lazyengine.core.request import Finish, Update
from lazyengine.core.sequence import Sequence
from lazyengine.engine.engine import Engine, SequenceDoesNotFit
from lazyengine.worker.protocol import Failed, Progress
from lazyengine.worker.running_job import RunningJob

# Tokens after the first travel in batches: one message costs as much as a step of a small model.
FLUSH_S = 0.02
_MIN_BUDGET = 16
# The others wait for a job's masks as long as the last step took, but no less and no more than these.
_PATIENCE_S = 0.001, 0.05
# While every job waits for masks, how often the loop looks for new jobs and cancels.
_GUIDE_POLL_S = 0.002


class Loop:
    """Enforces each job's deadline and cancellation, and sends each its own sequences' tokens."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.jobs: list[RunningJob] = []
        self._owners: dict[Sequence, RunningJob] = {}
        self._changed: dict[Sequence, None] = {}
        self._flushed = 0.0

    @property
    def busy(self) -> bool:
        return bool(self.jobs) or self.engine.busy

    def add(self, job: RunningJob, cold: bool) -> None:
        if not self.busy:
            self.engine.wake()
        job.begin(self.engine, cold)
        self.jobs.append(job)
        for sequence in job.sequences:
            self._owners[sequence] = job
            self.engine.scheduler.add(sequence)
        if not job.sequences:  # it only asks for the device
            self.engine.upload.join()

    def step(self) -> None:
        now = time.monotonic()
        for job in self.jobs:
            self._enforce_limits(job, now)
        if self._all_wait_for_guides():
            self.engine.device.heartbeat.beat()
            self.engine.wake()  # or the wait would count as one long step, and end a lease early
        else:
            try:
                self._note(self.engine.step(self._budget(now)))
            except SequenceDoesNotFit as failure:
                self._fail(self._owners[failure.sequence], failure.error)
        self._follow_guides(min(max(time.monotonic() - now, _PATIENCE_S[0]), _PATIENCE_S[1]))
        over = [job for job in self.jobs if job.ended]
        if over or now - self._flushed >= FLUSH_S or not all(job.heard_from for job in self.jobs):
            self._flush()
        for job in over:
            if self._is_saved(job, now):
                self._dismiss(job)
                job.send(job.done(self.engine))

    def _all_wait_for_guides(self) -> bool:
        return bool(self.jobs) and all(job.guides.busy and not job.ended for job in self.jobs)

    def _follow_guides(self, patience_s: float) -> None:
        """Have the next masks computed, and end the sequences that their guides find complete."""
        for job in list(self.jobs):
            try:
                job.guides.start()
            except RuntimeError as error:  # no thread could be started
                self._fail(job, error)
        for job in list(self.jobs):
            at_least_s = _GUIDE_POLL_S / len(self.jobs) if self._all_wait_for_guides() else 0
            try:
                followed = job.guides.collect(patience_s, at_least_s)
            except Exception as error:
                self._fail(job, error)
                continue
            for sequence in followed:
                if (finish := sequence.verdict()) is not None:
                    self.engine.scheduler.end(sequence, finish)
                    self._note([sequence])

    def _fail(self, job: RunningJob, error: Exception) -> None:
        self._withdraw(job)
        self._flush()
        self._dismiss(job)
        job.send(Failed.of(error, fatal=False))

    def _note(self, sequences: list[Sequence]) -> None:
        self._changed.update(dict.fromkeys(sequences))

    def _enforce_limits(self, job: RunningJob, now: float) -> None:
        if job.ended:
            return
        in_flight_s = (1 + self.engine.runner.depth) * self.engine.last_step_s
        if job.cancelled or now + in_flight_s > job.deadline:
            self._withdraw(job)
        for sequence in job.take_expired(now):
            self.engine.scheduler.end(sequence, Finish("length", "max_time"))
            self._note([sequence])

    def _withdraw(self, job: RunningJob) -> None:
        """Stop a job's sequences without finishing them. Its caller may renew the lease."""
        self._note(self.engine.drain())  # what is in flight has been paid for
        for sequence in job.sequences:
            self.engine.scheduler.end(sequence)

    def _budget(self, now: float) -> int | None:
        """The most tokens for the next step. It shrinks as a deadline nears, so no prefill can overrun it."""
        job = min(self.jobs, key=lambda job: job.next_stop, default=None)
        if job is None or job.next_stop == float("inf"):
            return None
        running = self.engine.scheduler.running
        context = next(reversed(running)).num_scheduled if running else 0
        # Short enough that `_enforce_limits` still sees room for more after those in flight.
        seconds = (job.next_stop - now) / (4 * self.engine.runner.depth)
        tokens = job.speed.tokens_within(seconds, context)
        return max(tokens, len(running) + _MIN_BUDGET)

    def _flush(self) -> None:
        updates: defaultdict[RunningJob, list[Update]] = defaultdict(list)
        for sequence in self._changed:
            if (update := sequence.take_update()) is not None:
                updates[self._owners[sequence]].append(update)
        for job, news in updates.items():
            job.heard_from = True
            job.send(Progress(tuple(news)))
        self._changed.clear()
        self._flushed = time.monotonic()

    def _is_saved(self, job: RunningJob, now: float) -> bool:
        """Whether an ended job's blocks have reached the host, or there is no more time to wait for that."""
        offloader = self.engine.offloader
        if offloader is None or now > job.deadline + RESERVE_S / 2:
            return True
        if job.saves is None:
            self.engine.exchange_saves()
            job.saves = offloader.offered
        return offloader.collected >= job.saves

    def _dismiss(self, job: RunningJob) -> None:
        self.jobs.remove(job)
        job.guides.close()
        for sequence in job.sequences:
            del self._owners[sequence]
