"""An engine's ``@spaces.GPU`` function: asking for a lease, cancelling it, and what runs in its worker."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
import logging
import math
import mmap
import multiprocessing
import os
import pickle
import re
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import spaces

from lazyengine.errors import LazyEngineError, LeaseRefused
from lazyengine.host.cancel_scope import calling_thread
from lazyengine.host.zerogpu import in_zerogpu_worker
from lazyengine.internals.gradio import check_gradio, current_request
from lazyengine.internals.spaces import check_spaces, duration_factor, forget_decorated, quota_rate
from lazyengine.internals.tqdm import fork_between_redraws
from lazyengine.lease.zerogpu import engines
from lazyengine.lease.zerogpu.job_server import JobServer
from lazyengine.lease.zerogpu.listener import LeaseListener
from lazyengine.worker.inbox import Inbox
from lazyengine.worker.protocol import (
    Addressed,
    Done,
    Failed,
    Hold,
    Job,
    Message,
    Progress,
    Started,
    is_fatal,
    split,
)
from lazyengine.worker.worker import Worker

logger = logging.getLogger("lazyengine")

# Each lease takes the next of this many cancel flags, in a ring. None lasts until its flag is reused.
_CANCEL_FLAGS = 1 << 16
# How long a new call waits for a cancelled lease to end, so as to reuse its worker, KV blocks and quota.
_HANDOVER_S = 0.3
# The refusals that a shorter request may escape, as `spaces` words them. Only the first gives the limit.
_QUOTA_LEFT = re.compile(r"s requested vs\. (\d+)s left")
_TOO_LONG = re.compile(
    "larger than the maximum allowed|Space app has reached its GPU limit|credits allocated to running tasks"
)


class _ForkTime:
    """When this process was forked, which for a fresh worker is the moment after its grant."""

    def __init__(self) -> None:
        self._time: float | None = None
        os.register_at_fork(before=self._note)  # forking a large process takes a while itself

    def _note(self) -> None:
        if not in_zerogpu_worker():  # a worker forks too, for a costly grammar
            self._time = time.monotonic()

    def take(self) -> float | None:
        """The time of the fork for a worker's first lease, and None for its later ones."""
        forked, self._time = self._time, None
        return forked


_fork_time = _ForkTime()


class _GpuFunction:
    """A function that ``spaces`` has decorated. Each has workers of its own."""

    def __init__(self, engine: int, size: Any, cancelled: mmap.mmap) -> None:
        def run_in_worker(duration: int, flag: int, payload: bytes | Path) -> Iterator[bytes]:
            """The function that ``spaces`` runs on the GPU. It takes pickled work, and yields frames."""
            with contextlib.closing(_run_work(engine, payload)) as messages:
                for message in messages:
                    if isinstance(message, Progress) and cancelled[flag]:
                        return
                    yield from split(message)
                    if is_fatal(message):
                        raise LazyEngineError("The worker failed.")  # makes `spaces` drop it

        decorate = spaces.GPU(duration=lambda duration, flag, payload: duration, size=size)
        self._decorated = decorate(run_in_worker)
        self._undecorated = run_in_worker
        self._known: frozenset[int] | None = None
        # Unless `spaces` is in ZeroGPU mode, it returns the function as it is.
        if self._decorated is not run_in_worker:
            check_spaces("engine")
            check_gradio("visitor", "cancel", "ZeroGPU's queue")

    def __call__(self, duration: int, flag: int, payload: bytes | Path) -> Iterator[bytes]:
        if self._known is None:
            self._known = engines.registered()
        return self._decorated(duration, flag, payload)

    def knows(self, numbers: frozenset[int]) -> bool:
        """Whether these engines were built before any of its workers was forked."""
        return self._known is None or numbers <= self._known

    def forget(self) -> None:
        forget_decorated(self._undecorated, self._decorated)  # they hold their last workers' pipes


class ZeroGpu:
    """One engine's way to a lease. It holds the engine weakly.

    We cancel a lease with a flag in shared memory, not by closing the generator of ``spaces``. That would set
    a flag that belongs to the worker, which may by then serve another call, or have died holding its lock.

    ``max_duration`` is in seconds of quota. Every other duration is in seconds on the clock.
    """

    def __init__(self, worker: Callable[[], Worker], size: Any, max_duration: float) -> None:
        fork_between_redraws()
        self.number = engines.register(worker)
        self._size = size
        self._max_duration = max_duration
        self._cancelled = mmap.mmap(-1, _CANCEL_FLAGS)
        self._numbers = itertools.count()
        self._ending: deque[LeaseListener] = deque(maxlen=8)  # cancelled or finished, and not yet over
        self._held: weakref.WeakSet[LeaseListener] = weakref.WeakSet()
        self._pids: set[int] = set()
        self._warned = threading.Lock()  # taken for good by the first thread that warns
        self._replacing = threading.Lock()
        self._function = _GpuFunction(self.number, size, self._cancelled)

    @property
    def rate(self) -> int:
        """The seconds of quota that a second costs. The larger GPU has the higher rate."""
        return quota_rate(self._size)

    def covering(self, seconds: float) -> int:
        """The shortest duration on offer that covers ``seconds``, but costs at most ``max_duration``."""
        factor = duration_factor(self._size)
        longest = self._within(self._max_duration / self.rate)
        return max(round(factor), min(round(math.ceil(seconds / factor) * factor), longest))

    def shorter(self, refusal: LeaseRefused, refused: int, least: float) -> int | None:
        """What to ask for after a refusal of ``refused`` seconds, or None if no useful duration can pass."""
        if quota := _QUOTA_LEFT.search(str(refusal)):
            seconds = self._within(int(quota[1]) / self.rate)
        elif _TOO_LONG.search(str(refusal)):
            seconds = self.covering(max(least, refused / 2))
        else:
            return None
        return seconds if least <= seconds < refused else None

    def _within(self, seconds: float) -> int:
        """The longest duration on offer that is at most ``seconds``, or 0."""
        factor = duration_factor(self._size)
        return round(seconds // factor * factor)

    def run(self, job: Job, context: contextvars.Context) -> Generator[Message, None, None]:
        """Ask for a lease as the visitor of ``context``. Raises ``LeaseRefused`` or ``WorkerDied``.

        Closing this generator cancels the lease, and does not wait for it.
        """
        owner = os.getpid()
        flag = self._new_flag()
        cancel = partial(self._cancelled.__setitem__, flag, 1)
        inbox = Inbox(cancel)
        listener = LeaseListener(job, self._bound(job.seconds, flag), inbox.put, cancel)
        self._prepare_to_ask(context)
        try:
            listener.start(context)
            for message in listener.read(inbox):
                if isinstance(message, Started):
                    self.note_worker(message.pid)
                yield message
        finally:
            # A forked process may garbage-collect its copy of this generator, and must not cancel.
            if os.getpid() == owner and not listener.wait(0):
                cancel()
                self.expect_end(listener)

    def admit_all_engines(self) -> frozenset[int]:
        """The engines that the workers of all later leases will know, which is every one so far."""
        with self._replacing:
            numbers = engines.registered()
            if not self._function.knows(numbers):  # `spaces` forks afresh only for another function
                stale, self._function = self._function, _GpuFunction(self.number, self._size, self._cancelled)
                stale.forget()
            return numbers

    def listener_for(
        self, hold: Hold, put: Callable[[Any], None], cancel: Callable[[], None]
    ) -> LeaseListener:
        """The listener of a held lease, for ``start_held``."""
        return LeaseListener(hold, self._bound(hold.seconds, self._new_flag()), put, cancel)

    def start_held(self, listener: LeaseListener, context: contextvars.Context) -> None:
        self._prepare_to_ask(context)
        listener.start(context)
        self._held.add(listener)

    def note_worker(self, pid: int) -> None:
        self._pids.add(pid)
        self._pids -= set(self._pids) - {child.pid for child in multiprocessing.active_children()}

    def expect_end(self, listener: LeaseListener) -> None:
        """Have the next call wait a moment for a lease that is about to end."""
        self._ending.append(listener)

    def await_end(self, listener: LeaseListener) -> None:
        listener.wait(_HANDOVER_S)

    def close(self, stop_waiting: Callable[[], None]) -> None:
        """End the idle workers, which hold device memory and keep host pages locked."""
        engines.unregister(self.number)
        self._await_cancelled()
        for listener in list(self._held):
            if not listener.wait(0):  # its worker may be running other engines' jobs
                stop_waiting()
                listener.wait(listener.patience_s)
        for child in multiprocessing.active_children():
            if child.pid in self._pids:
                child.kill()
        self._function.forget()

    def _new_flag(self) -> int:
        flag = next(self._numbers) % _CANCEL_FLAGS
        self._cancelled[flag] = 0
        return flag

    def _bound(self, seconds: float | None, flag: int) -> Callable[[bytes | Path], Iterator[bytes]]:
        assert seconds is not None
        return partial(self._function, round(seconds / duration_factor(self._size)), flag)

    def _prepare_to_ask(self, context: contextvars.Context) -> None:
        self._warn_if_no_visitor(context)
        self._await_cancelled()

    def _warn_if_no_visitor(self, context: contextvars.Context) -> None:
        """The main thread serves no requests, so its calls, such as a warm-up, have no visitor to lose."""
        thread = calling_thread(context)
        if thread is threading.main_thread() or context.copy().run(current_request) is not None:
            return
        if self._warned.acquire(blocking=False):
            logger.warning(
                "A call from the thread %r carries no visitor, so ZeroGPU bills it to the Space's own small "
                "quota. If it serves a visitor, give the thread a copy of your handler's context: "
                "Thread(target=contextvars.copy_context().run, args=(work,)), or "
                "pool.submit(contextvars.copy_context().run, work). This is logged once.",
                thread.name,
            )

    def _await_cancelled(self) -> None:
        deadline = time.monotonic() + _HANDOVER_S
        with contextlib.suppress(IndexError):
            while True:
                self._ending.popleft().wait(deadline - time.monotonic())


def _run_work(engine: int, payload: bytes | Path) -> Generator[Message | Addressed, None, None]:
    """Unpickle a lease's work, and give a job to this process's ``Worker``."""
    forked = _fork_time.take()
    granted = forked or time.monotonic()
    try:
        work = pickle.loads(payload.read_bytes() if isinstance(payload, Path) else payload)
        if isinstance(work, Hold):
            yield from JobServer(work, granted, is_fresh=forked is not None).messages()
        elif forked is None and in_zerogpu_worker():
            yield from _run_in_reused_worker(engine, work, granted)
        else:
            yield from engines.worker_of(engine).run(work, granted, wait_for_saves=True)
    except Exception as error:  # `spaces` would pass on its class name alone
        yield Failed.of(error, fatal=True)


def _run_in_reused_worker(engine: int, job: Job, granted: float) -> Generator[Message, None, None]:
    """A held lease may have left other engines on the device, and not this one."""
    for neighbour in engines.neighbours_of(engine):
        neighbour.detach()
    with contextlib.closing(engines.worker_of(engine).run(job, granted, wait_for_saves=True)) as messages:
        for message in messages:  # even a cold start here is quicker than a fresh worker's
            yield replace(message, ready_s=None) if isinstance(message, Done) else message
