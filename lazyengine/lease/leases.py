"""Runs requests to their end, through as many leases as that takes."""

from __future__ import annotations

import contextlib
import contextvars
import os
import threading
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lazyengine.core.pace import Pace, expected_tokens
from lazyengine.core.request import Request, Update
from lazyengine.device.model import Model
from lazyengine.errors import InvalidRequest, LeaseLost, LeaseRefused
from lazyengine.lease.detect import in_zerogpu_worker, on_zerogpu
from lazyengine.lease.messages import Done, Failed, Job, Message, Progress, Started, WorkerDied
from lazyengine.lease.worker import Worker
from lazyengine.outputs import LeaseReport
from lazyengine_kernels.paging import PAGE

if TYPE_CHECKING:
    from lazyengine.lease.zerogpu import ZeroGpu


@dataclass(frozen=True)
class Terms:
    """``kind`` is "zerogpu" or "inline". The rest applies to ZeroGPU."""

    kind: str
    max_duration: float
    max_leases: int
    size: str | None


class _Delivered:
    """What the caller has of one request. It is all that the next lease needs."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens: list[int] = []
        self.scored = 0


class Leases:
    """Owns a model, and gives its memory back once closed and no longer in use."""

    def __init__(self, model: Model, tokenizer: Any, terms: Terms) -> None:
        self.model, self._tokenizer, self._terms = model, tokenizer, terms
        self._pace = Pace(model.plan.cost())
        self._owner = os.getpid()
        self._workers: dict[int, Worker] = {}
        self._users: set[object] = {self}
        self._holders: set[object] = set()
        self._zerogpu: ZeroGpu | None = None
        if terms.kind == "zerogpu":
            from lazyengine.lease.zerogpu import ZeroGpu

            self._zerogpu = ZeroGpu(self.worker, terms.size)

    def worker(self) -> Worker:
        """This process's worker. A fork gets its own, and must not trust the one that it inherited."""
        pid = os.getpid()
        return self._workers.get(pid) or self._workers.setdefault(pid, Worker(self.model, self._tokenizer))

    def retain(self) -> object:
        """Keep the model until ``release`` is called with the result."""
        self._users.add(user := object())
        return user

    def release(self, user: object) -> None:
        """Closing the engine is ``release(self)``."""
        self._users.discard(user)
        if not self._users and os.getpid() == self._owner and self.model.shared.epoch:
            self.worker().detach(cancel=True)
            if self._zerogpu is not None:
                self._zerogpu.end_workers()
            self.model.release()

    def check_callable(self) -> None:
        if self._zerogpu is None:
            self._refuse_in_main_process('lease="inline"')

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        self._refuse_in_main_process("llm.lease()")
        self._holders.add(holder := object())
        try:
            for _ in self._receive(self.worker().run(Job((), self._pace)), None, []):
                pass
            yield
        finally:
            self._holders.discard(holder)
            if not self._holders:
                self.worker().detach()

    def run(
        self, requests: list[Request], reports: list[LeaseReport], context: contextvars.Context
    ) -> Generator[tuple[Update, ...], None, None]:
        """Yield updates, often none, until every request has finished. Each lease adds to ``reports``."""
        open_ = {request.id: _Delivered(request) for request in requests}
        remote = self._zerogpu if self._zerogpu is not None and not in_zerogpu_worker() else None
        leases, elapsed = self._terms.max_leases if remote else 1, 0.0
        for number in range(leases):
            rest = tuple(d.request.resumed(d.tokens, d.scored, elapsed) for d in open_.values())
            job = Job(rest, self._pace, None if remote is None else self._duration(remote, rest, number))
            self._commit_ahead(rest)
            why = "its time ran out"
            try:
                messages = self.worker().run(job) if remote is None else remote.run(job, context)
                with contextlib.closing(self._receive(messages, job.seconds, reports)) as batches:
                    for updates in batches:
                        for update in updates:
                            open_[update.id].tokens += update.tokens
                            open_[update.id].scored += len(update.prompt_scores)
                            if update.finish is not None:
                                del open_[update.id]
                        yield updates
            except WorkerDied as death:
                why = f"its worker was lost ({death})"
                if len(reports) == number:
                    reports.append(LeaseReport(True, job.seconds, 0.0, {}, 0))
            except LeaseRefused as refusal:
                if number == 0:
                    raise
                raise LeaseLost(
                    f"The answer stopped early, because ZeroGPU refused more time: {refusal}"
                ) from refusal
            if not open_:
                return
            elapsed += reports[-1].held_s
        if remote is None:
            raise LeaseLost("The answer stopped early, because the engine was shut down.")
        raise LeaseLost(
            f"The answer stopped early: it used all its GPU leases (max_leases={leases}), "
            f"and in the last {why}."
        )

    def _receive(
        self, messages: Generator[Message, None, None], seconds: float | None, reports: list[LeaseReport]
    ) -> Generator[tuple[Update, ...], None, None]:
        """One lease's updates. A lease that started leaves a report, however it ends."""
        started, report, granted = None, None, 0.0
        try:
            for message in messages:
                if isinstance(message, Progress):
                    yield message.updates
                elif isinstance(message, Started):
                    started, granted = message, time.monotonic() - message.age
                elif isinstance(message, Failed):
                    raise message.error()
                elif isinstance(message, Done):
                    report = message.report
                    self._pace = self._pace.learn(message.ready_s, message.prefill, message.decode)
        finally:
            messages.close()
            if started is not None:
                reports.append(
                    report or LeaseReport(started.cold, seconds, time.monotonic() - granted, {}, 0)
                )

    def _duration(self, remote: ZeroGpu, requests: tuple[Request, ...], number: int) -> int:
        work = []
        for request in requests:
            length, stops = len(request.tokens), request.stops
            allowed = stops.max_length - length
            can_end = stops.silent or stops.tokens or stops.strings
            required = request.prompt_length + stops.min_tokens - length if can_end else allowed
            work.append((length, expected_tokens(allowed, required, number, self._terms.max_leases)))
        limits = [request.stops.max_time for request in requests]
        max_time = None if None in limits else max(limit or 0 for limit in limits)
        return remote.round(
            self._pace.lease_seconds(work, self.model.plan.slots, max_time), self._terms.max_duration
        )

    def _commit_ahead(self, requests: tuple[Request, ...]) -> None:
        """Get the store's memory ready while the worker starts, which takes longer than that."""
        store = self.model.store
        if store is not None and self.model.plan.gpu is not None and not in_zerogpu_worker():
            blocks = sum(min(r.stops.max_length, len(r.tokens) + 1024) // PAGE + 1 for r in requests)
            threading.Thread(
                target=store.commit_ahead, args=(blocks,), name="lazyengine-commit", daemon=True
            ).start()

    def _refuse_in_main_process(self, what: str) -> None:
        if on_zerogpu() and not in_zerogpu_worker():
            raise InvalidRequest(
                f"{what} needs a GPU in this process, which ZeroGPU's main process never has. Use it "
                "inside a function decorated with @spaces.GPU, or let each call take a lease."
            )
