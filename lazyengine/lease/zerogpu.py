"""Leases from ZeroGPU, through the ``spaces`` package."""

from __future__ import annotations

import contextlib
import contextvars
import gc
import math
import multiprocessing
import os
import pickle
import queue
import re
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import spaces

from lazyengine.errors import LeaseRefused
from lazyengine.lease.messages import Failed, Job, Joiner, Message, Started, WorkerDied, split
from lazyengine.lease.worker import Worker

# A job that fits the pipe's buffer is written without blocking. Writing a longer one to a worker that
# dies first would block for good, so it goes through a file.
_INLINE_JOB_BYTES = 32 << 10


class _Birth:
    """When this process was forked, which for a fresh worker is the moment after its grant."""

    def __init__(self) -> None:
        self._time: float | None = None
        os.register_at_fork(after_in_child=self._note)

    def _note(self) -> None:
        self._time = time.monotonic()

    def take(self) -> float | None:
        born, self._time = self._time, None
        return born


_birth = _Birth()


class ZeroGpu:
    """One engine's decorated function. ``spaces`` keeps that for good, so it holds the engine weakly."""

    def __init__(self, worker: Callable[[], Worker], size: Any) -> None:
        find_worker = weakref.WeakMethod(worker)  # type: ignore[arg-type]
        self._size = size
        self._pids: set[int] = set()

        def lease(duration: int, job: bytes | Path) -> Iterator[bytes]:
            granted = _birth.take() or time.monotonic()
            gc.freeze()  # a full collection would copy every page that the fork shares
            method = find_worker()
            assert method is not None, "the call that asked for this lease holds the engine"
            work = pickle.loads(job.read_bytes() if isinstance(job, Path) else job)
            with contextlib.closing(method().run(work, granted, linger=True)) as messages:
                for message in messages:
                    yield from split(message)
                    if isinstance(message, Failed) and message.fatal:
                        raise RuntimeError(message.summary)  # makes `spaces` drop this worker

        self._lease = spaces.GPU(duration=lambda duration, job: duration, size=size)(lease)

    def round(self, seconds: float, most: float) -> int:
        """The least that can be asked for that covers ``seconds``, but not more than ``most``."""
        factor = self._factor()
        return round(max(1, min(math.ceil(seconds / factor), math.floor(most / factor))) * factor)

    def run(self, job: Job, context: contextvars.Context) -> Generator[Message, None, None]:
        """Ask for a lease as the visitor of ``context``. Raises ``LeaseRefused`` or ``WorkerDied``.

        A thread talks to ``spaces``, so that closing this generator never waits for the worker.
        """
        inbox: queue.SimpleQueue[Message | BaseException | None] = queue.SimpleQueue()
        cancelled = threading.Event()
        arguments = (self._relay, job, inbox, cancelled)
        threading.Thread(
            target=context.copy().run, args=arguments, name="lazyengine-lease", daemon=True
        ).start()
        started = False
        try:
            while (item := inbox.get()) is not None:
                if isinstance(item, BaseException):
                    raise _translate(item, started) from item
                started = True
                yield item
        finally:
            cancelled.set()

    def end_workers(self) -> None:
        """End the idle workers, which hold device memory and keep host pages locked."""
        for child in multiprocessing.active_children():
            if child.pid in self._pids:
                child.kill()

    def _factor(self) -> float:
        """What ``spaces`` multiplies a duration by."""
        from spaces.zero import client

        return client.get_duration_seconds(timedelta(seconds=1), self._size)

    def _relay(self, job: Job, inbox: queue.SimpleQueue[Any], cancelled: threading.Event) -> None:
        assert job.seconds is not None
        joiner, ending = Joiner(), None
        try:
            with (
                _parcel(job) as parcel,
                contextlib.closing(self._lease(round(job.seconds / self._factor()), parcel)) as frames,
            ):
                for frame in frames:
                    if (message := joiner.add(frame)) is not None:
                        if isinstance(message, Started):
                            alive = {child.pid for child in multiprocessing.active_children()}
                            self._pids = self._pids & alive | {message.pid}
                        inbox.put(message)
                    if cancelled.is_set():
                        break
        except BaseException as error:
            ending = error
        inbox.put(ending)


@contextlib.contextmanager
def _parcel(job: Job) -> Iterator[bytes | Path]:
    data, owner = pickle.dumps(job, pickle.HIGHEST_PROTOCOL), os.getpid()
    if len(data) <= _INLINE_JOB_BYTES:
        yield data
        return
    file, name = tempfile.mkstemp(prefix="lazyengine-job-")
    try:
        with os.fdopen(file, "wb") as stream:
            stream.write(data)
        yield Path(name)
    finally:
        if os.getpid() == owner:
            os.unlink(name)


def _translate(error: BaseException, started: bool) -> Exception:
    words = getattr(error, "message", None) or str(error) or type(error).__name__
    # `spaces` raises OSError or fails an assertion if the worker dies before it has read its arguments.
    if (
        started
        or getattr(error, "title", "") == "ZeroGPU worker error"
        or isinstance(error, OSError | AssertionError)
    ):
        return WorkerDied(str(words))
    wait = re.search(r"Try again in (?:(\d+) days?, )?(\d+):(\d+):(\d+)", str(words))
    units = (86400, 3600, 60, 1)
    refused = LeaseRefused(
        str(words), wait and sum(int(n or 0) * unit for n, unit in zip(wait.groups(), units, strict=True))
    )
    if hasattr(error, "title"):  # Gradio's page knows ZeroGPU's titles, and its links are meant as HTML
        refused.title, refused.message = error.title, words
    return refused
