"""Leases from ZeroGPU, through the ``spaces`` package."""

from __future__ import annotations

import contextlib
import contextvars
import gc
import itertools
import math
import mmap
import multiprocessing
import os
import pickle
import re
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import spaces

from lazyengine.errors import LazyEngineError, LeaseRefused
from lazyengine.internals.gradio import check_gradio
from lazyengine.internals.spaces import check_spaces, duration_factor, forget_decorated
from lazyengine.lease.zerogpu.listener import LeaseListener
from lazyengine.worker.protocol import Failed, Job, Message, Progress, Started, split
from lazyengine.worker.worker import Worker

# Leases take turns with these. No lease lasts while so many others come and go.
_CANCEL_FLAGS = 1 << 16
# How long a call waits for a cancelled lease to end, whose worker, blocks and quota it can then have.
_HANDOVER_S = 0.3


class _Birth:
    """When this process was forked, which for a fresh worker is the moment after its grant."""

    def __init__(self) -> None:
        self._time: float | None = None
        os.register_at_fork(before=self._note)  # forking a large process takes a while itself

    def _note(self) -> None:
        self._time = time.monotonic()

    def take(self) -> float | None:
        born, self._time = self._time, None
        return born


_birth = _Birth()


class ZeroGpu:
    """One engine's decorated function, which holds the engine weakly.

    A cancel is a flag in shared memory. The way of ``spaces``, closing its generator, sets a flag of the
    worker's: that may by then serve another call, or have died holding the flag's lock.
    """

    def __init__(self, worker: Callable[[], Worker], size: Any, max_duration: float) -> None:
        find_worker = weakref.WeakMethod(worker)  # type: ignore[arg-type]
        self._size, self._max_duration = size, max_duration
        self._cancelled = cancelled = mmap.mmap(-1, _CANCEL_FLAGS)
        self._numbers = itertools.count()
        self._leaving: deque[LeaseListener] = deque(maxlen=8)
        self._pids: set[int] = set()

        def lease(duration: int, flag: int, payload: bytes | Path) -> Iterator[bytes]:
            with contextlib.closing(_work(find_worker(), payload)) as messages:
                for message in messages:
                    if isinstance(message, Progress) and cancelled[flag]:
                        return
                    yield from split(message)
                    if isinstance(message, Failed) and message.fatal:
                        raise LazyEngineError("The worker failed.")  # makes `spaces` drop it

        self._task = lease
        self._lease = spaces.GPU(duration=lambda duration, flag, payload: duration, size=size)(lease)
        if self._lease is not lease:  # else `spaces` is not in ZeroGPU mode, and runs the function in place
            check_spaces("engine")
            check_gradio("cancel", "ZeroGPU's queue")

    def covering(self, seconds: float) -> int:
        """The least that can be asked for that covers ``seconds``, but not more than ``max_duration``."""
        factor = duration_factor(self._size)
        return round(max(1, min(math.ceil(seconds / factor), self._max_duration // factor)) * factor)

    def affordable(self, refusal: LeaseRefused, refused: int) -> int:
        """The most that can be asked for, by what the refusal of ``refused`` seconds says is left, or 0."""
        quota = re.search(r"\(([1-9]\d*)s requested vs\. (\d+)s left\)", str(refusal))
        left = refused * int(quota[2]) / int(quota[1]) if quota else 0  # an xlarge second counts twice
        factor = duration_factor(self._size)
        return round(left // factor * factor)

    def run(self, job: Job, context: contextvars.Context) -> Generator[Message, None, None]:
        """Ask for a lease as the visitor of ``context``. Raises ``LeaseRefused`` or ``WorkerDied``.

        Closing this generator cancels the lease, and does not wait for it.
        """
        assert job.seconds is not None
        self._await_leaving()
        flag, owner = next(self._numbers) % _CANCEL_FLAGS, os.getpid()
        self._cancelled[flag] = 0
        cancel = partial(self._cancelled.__setitem__, flag, 1)
        listener = LeaseListener(
            job, partial(self._lease, round(job.seconds / duration_factor(self._size)), flag), cancel
        )
        try:
            for message in listener.messages(context):
                if isinstance(message, Started):
                    self._pids.add(message.pid)
                    self._pids -= set(self._pids) - {child.pid for child in multiprocessing.active_children()}
                yield message
        finally:
            if os.getpid() == owner and not listener.wait(0):  # a fork may collect its copy of any stream
                cancel()
                self._leaving.append(listener)

    def close(self) -> None:
        """End the idle workers, which hold device memory and keep host pages locked."""
        self._await_leaving()
        for child in multiprocessing.active_children():
            if child.pid in self._pids:
                child.kill()
        forget_decorated(self._task, self._lease)  # they hold the pipes of their last workers

    def _await_leaving(self) -> None:
        deadline = time.monotonic() + _HANDOVER_S
        with contextlib.suppress(IndexError):
            while True:
                self._leaving.popleft().wait(deadline - time.monotonic())


def _work(worker: Callable[[], Worker] | None, payload: bytes | Path) -> Generator[Message, None, None]:
    """A lease inside its worker."""
    if (born := _birth.take()) is not None:
        gc.freeze()  # a full collection would copy every page that the fork shares
    granted = born or time.monotonic()
    try:
        assert worker is not None, "the call that asked for this lease holds the engine"
        job = pickle.loads(payload.read_bytes() if isinstance(payload, Path) else payload)
        yield from worker().run(job, granted, linger=True)
    except Exception as error:  # `spaces` would pass on its class name alone
        yield Failed.of(error, fatal=True)
