"""The jobs that share an engine, one turn of the worker's loop at a time."""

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


class Loop:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.tickets: list[RunningJob] = []
        self._owners: dict[Sequence, RunningJob] = {}
        self._changed: dict[Sequence, None] = {}
        self._flushed = 0.0

    @property
    def busy(self) -> bool:
        return bool(self.tickets) or self.engine.busy

    def add(self, ticket: RunningJob, cold: bool) -> None:
        if not self.busy:
            self.engine.wake()
        ticket.begin(self.engine, cold)
        self.tickets.append(ticket)
        for sequence in ticket.sequences:
            self._owners[sequence] = ticket
            self.engine.scheduler.add(sequence)
        if not ticket.sequences:  # it only asks for the device
            self.engine.upload.join()

    def turn(self) -> None:
        now = time.monotonic()
        for ticket in self.tickets:
            self._enforce_limits(ticket, now)
        try:
            self._note(self.engine.step(self._budget(now)))
        except SequenceDoesNotFit as stuck:
            ticket = self._owners[stuck.sequence]
            self._withdraw(ticket)
            self._flush()
            self._dismiss(ticket)
            ticket.send(Failed.of(stuck.error, fatal=False))
        over = [ticket for ticket in self.tickets if ticket.ended]
        if over or now - self._flushed >= FLUSH_S or not all(ticket.heard_from for ticket in self.tickets):
            self._flush()
        for ticket in over:
            if self._is_saved(ticket, now):
                self._dismiss(ticket)
                ticket.send(ticket.done(self.engine))

    def _note(self, sequences: list[Sequence]) -> None:
        self._changed.update(dict.fromkeys(sequences))

    def _enforce_limits(self, ticket: RunningJob, now: float) -> None:
        if ticket.ended:
            return
        if (
            ticket.cancelled
            or now + (1 + self.engine.device.depth) * self.engine.last_step_s > ticket.deadline
        ):
            self._withdraw(ticket)
        for sequence in ticket.take_expired(now):
            self.engine.scheduler.end(sequence, Finish("length", "max_time"))
            self._note([sequence])

    def _withdraw(self, ticket: RunningJob) -> None:
        self._note(self.engine.drain())  # what is in flight has been paid for
        for sequence in ticket.sequences:
            self.engine.scheduler.end(sequence)

    def _budget(self, now: float) -> int | None:
        """Steps shrink as a deadline nears, so that not even a long prefill can overrun it."""
        ticket = min(self.tickets, key=lambda ticket: ticket.next_stop, default=None)
        if ticket is None or ticket.next_stop == float("inf"):
            return None
        running = self.engine.scheduler.running
        context = next(reversed(running)).num_scheduled if running else 0
        # Short enough that `_enforce_limits` still sees room for more after those in flight.
        seconds = (ticket.next_stop - now) / (4 * self.engine.device.depth)
        tokens = ticket.job.speed.tokens_within(seconds, context)
        return max(tokens, len(running) + _MIN_BUDGET)

    def _flush(self) -> None:
        updates: defaultdict[RunningJob, list[Update]] = defaultdict(list)
        for sequence in self._changed:
            if (update := sequence.take_update()) is not None:
                updates[self._owners[sequence]].append(update)
        for ticket, news in updates.items():
            ticket.heard_from = True
            ticket.send(Progress(tuple(news)))
        self._changed.clear()
        self._flushed = time.monotonic()

    def _is_saved(self, ticket: RunningJob, now: float) -> bool:
        offloader = self.engine.offloader
        if offloader is None or now > ticket.deadline + RESERVE_S / 2:
            return True
        if ticket.saves is None:
            self.engine.move_saves()
            ticket.saves = offloader.offered
        return offloader.collected >= ticket.saves

    def _dismiss(self, ticket: RunningJob) -> None:
        self.tickets.remove(ticket)
        for sequence in ticket.sequences:
            del self._owners[sequence]
