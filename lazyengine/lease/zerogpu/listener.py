"""One lease as the main process sees it: a thread calls ``spaces``, and queues the worker's messages."""

from __future__ import annotations

import concurrent.futures.thread  # noqa: F401 (registers its exit hook first, so ours runs before it)
import contextlib
import contextvars
import os
import pickle
import queue
import re
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gradio as gr

from lazyengine.errors import LeaseRefused
from lazyengine.host.exhaustion import exhaustion_behind
from lazyengine.host.fork_retry import retry_fork
from lazyengine.internals.spaces import is_cuda_error, is_worker_error, release_lease_behind
from lazyengine.lease.zerogpu.cuda_start import cuda_failed_in_worker
from lazyengine.lease.zerogpu.fresh_worker import StartWatch
from lazyengine.worker.inbox import Inbox
from lazyengine.worker.protocol import Hold, Job, Message, Reassembler, Started, WorkerDied

# A job that fits the pipe's buffer is written without blocking. Writing a longer one to a worker that
# dies first would block for good, so it goes through a file.
_INLINE_JOB_BYTES = 32 << 10
# How long a worker may be silent, on top of its whole duration, before it is given up.
_SILENCE_S = 5.0

# `atexit` would be too late to cancel a lease: an exiting Python first waits for the threads of `spaces`.
_exiting = threading.Event()
with contextlib.suppress(AttributeError, RuntimeError):
    threading._register_atexit(_exiting.set)  # type: ignore[attr-defined]  # noqa: SLF001


class LeaseListener:
    """Reads a lease to its very end, so that the caller never has to wait for the worker.

    It gives ``put`` each message, and at last None or an error. It calls ``cancel`` if Python is exiting.

    Attributes:
        granted: When the lease began, once its worker has said so.
    """

    def __init__(
        self,
        work: Job | Hold,
        run_in_worker: Callable[[bytes | Path], Iterator[bytes]],
        put: Callable[[Any], None],
        cancel: Callable[[], None],
    ) -> None:
        self.granted: float | None = None
        self._work = work
        self._run_in_worker = run_in_worker
        self._put = put
        self._cancel = cancel
        self._caller = threading.current_thread()
        self._over = threading.Event()
        self._watch = StartWatch()

    def start(self, context: contextvars.Context) -> None:
        """Ask as the visitor of ``context``."""
        if _exiting.is_set():
            raise LeaseRefused("Python is exiting, and `spaces` can start no more leases.")
        threading.Thread(
            target=context.copy().run, args=(self._run,), name="lazyengine-lease", daemon=True
        ).start()

    def read(self, inbox: Inbox) -> Iterator[Message]:
        """One job's messages. Raises ``LeaseRefused`` or ``WorkerDied``."""
        timeout = None if self.granted is None else self.patience_s  # ZeroGPU's queue has its own limit
        try:
            while (item := inbox.get(timeout)) is not None:
                if isinstance(item, Exception):
                    raise item
                timeout = self.patience_s
                yield item
        except queue.Empty:
            raise self._death("it fell silent") from None

    @property
    def patience_s(self) -> float:
        return (self._work.seconds or 0) + _SILENCE_S

    def wait(self, seconds: float) -> bool:
        """Whether the lease is over, or was within that time."""
        return self._over.wait(seconds)

    def _run(self) -> None:
        ending = None
        try:
            with _payload(self._work) as payload:
                retry_fork(lambda: self._read_frames(payload), undo=_release_if_forgotten)
        except BaseException as error:
            ending = self._translate(error)
            ending.__cause__ = error
            traceback.clear_frames(error.__traceback__)  # they hold the worker's pipes
        self._over.set()
        self._put(ending)

    def _read_frames(self, payload: bytes | Path) -> None:
        reassembler = Reassembler()
        with self._watch:
            for frame in self._run_in_worker(payload):
                self._watch.stop_clock()  # a worker that speaks has started
                if (message := reassembler.add(frame)) is not None:
                    if isinstance(message, Started):
                        self.granted = time.monotonic() - message.age
                    self._put(message)
                if _exiting.is_set() and not outlasts_main(self._caller):
                    self._cancel()

    def _translate(self, error: BaseException) -> Exception:
        text = str(getattr(error, "message", None) or error) or type(error).__name__
        if self.granted is None and is_cuda_error(error):
            return cuda_failed_in_worker(text)
        if _release_if_forgotten(error) or is_worker_error(error):
            if (frozen_s := self._watch.frozen_s) is not None:
                return WorkerDied("it froze while starting", frozen_s)
            return self._death(text)
        if (named := exhaustion_behind(error)) is not None:
            return named
        if self.granted is not None:  # the worker has raised, in order to be dropped
            return self._death(text)
        refused = LeaseRefused(text, _wait_named_in(text))
        if isinstance(error, gr.Error):  # Gradio's page knows ZeroGPU's titles, and its links are HTML
            refused.title, refused.message = error.title, error.message
        return refused

    def _death(self, text: str) -> WorkerDied:
        return WorkerDied(text, 0.0 if self.granted is None else time.monotonic() - self.granted)


def outlasts_main(thread: threading.Thread) -> bool:
    return thread is not threading.main_thread() and thread.is_alive() and not thread.daemon


@contextlib.contextmanager
def _payload(work: Job | Hold) -> Iterator[bytes | Path]:
    data = pickle.dumps(work, pickle.HIGHEST_PROTOCOL)
    if len(data) <= _INLINE_JOB_BYTES:
        yield data
        return
    owner = os.getpid()
    file, name = tempfile.mkstemp(prefix="lazyengine-job-")
    try:
        with os.fdopen(file, "wb") as stream:
            stream.write(data)
        yield Path(name)
    finally:
        if os.getpid() == owner:
            os.unlink(name)


def _release_if_forgotten(error: BaseException) -> bool:
    """Give back a lease that was granted before ``error`` was raised, and say whether there was one.

    ``spaces`` does so only before its own errors. If the fork fails, or the worker dies before it has
    been sent its arguments, the slot stays taken and the visitor pays for the whole duration.
    """
    return not isinstance(error, gr.Error) and release_lease_behind(error)


def _wait_named_in(text: str) -> float | None:
    if wait := re.search(r"Try again in (?:(\d+) days?, )?(\d+):(\d+):(\d+)", text):
        return sum(int(n or 0) * unit for n, unit in zip(wait.groups(), (86400, 3600, 60, 1), strict=True))
    return None
