"""A model's device in one process: a thread with a queue of jobs, which any number of callers may join."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import logging
import os
import queue
import re
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Generator, Iterator

import torch

from lazyengine.backends.base import PreparedModel, open_device
from lazyengine.device.base import Device
from lazyengine.engine.engine import Engine
from lazyengine.errors import LazyEngineError, OutOfMemory
from lazyengine.host.heartbeat import Heartbeat
from lazyengine.host.locks import ProcessLocks
from lazyengine.host.threads import in_engine_thread
from lazyengine.host.zerogpu import in_zerogpu_worker
from lazyengine.text.grammars import Vocabulary
from lazyengine.worker.inbox import Inbox
from lazyengine.worker.loop import Loop
from lazyengine.worker.protocol import Failed, Interrupted, Job, Last, Message, Progress, Started
from lazyengine.worker.running_job import RunningJob
from lazyengine.worker.watchdog import Watchdog
from lazyengine_kernels.runtime.driver import CudaError

logger = logging.getLogger("lazyengine")
# How soon a caller that relays for another process gets the chance to notice a cancel.
EMPTY_PROGRESS_S = 0.025
# How long the thread waits for more work before it lets go of host memory and ends.
_IDLE_EXIT_S = 1.0
# The lock that busy workers share, and that the main process takes before it frees the model.
IN_USE = 0
# torch raises a plain RuntimeError with these words when a library, not its own allocator, runs out.
_TORCH_FOUND_NO_MEMORY = re.compile(
    "CUDA_ERROR_OUT_OF_MEMORY|CUDA error: out of memory|CUBLAS_STATUS_ALLOC_FAILED"
)


class Worker:
    """It attaches for its first job, and stays attached until ``detach``.

    All device work happens in a thread of its own: a parallel torch op hangs in the thread that forked,
    and ``spaces`` routes every op through Python in the thread that imported it.
    """

    def __init__(
        self,
        model: PreparedModel,
        vocabulary: Vocabulary,
        locks: ProcessLocks,
        patience_s: float,
        heartbeat: Heartbeat,
    ) -> None:
        self._model = model
        self._vocabulary = vocabulary
        self._locks = locks
        self._patience_s = patience_s
        self._heartbeat = heartbeat
        self._stalled_at: int | None = None  # the count of beats at which a caller gave up on the thread
        self._pid = os.getpid()
        self._numbers = itertools.count(1)
        self._orders: queue.SimpleQueue[RunningJob | threading.Event] = queue.SimpleQueue()
        self._starting = threading.RLock()  # collecting an abandoned `llm.lease()` calls `detach`
        self._thread: threading.Thread | None = None
        self._device: Device | None = None
        self._loop: Loop | None = None
        self._arriving: RunningJob | None = None  # out of the queue, and not yet in the loop
        self._stopped = False
        atexit.register(_stop_at_exit, weakref.ref(self))

    @property
    def cold(self) -> bool:
        return self._loop is None

    @property
    def closed(self) -> bool:
        """Whether the main process has given the model's memory back."""
        return self._model.counters.closed

    @property
    def engine(self) -> Engine | None:
        return None if self._loop is None else self._loop.engine

    @property
    def _is_at_rest(self) -> bool:
        return self._orders.empty() and self._thread is None

    def run(
        self, job: Job, granted: float | None = None, wait_for_saves: bool = False
    ) -> Generator[Message, None, None]:
        """Run a job that was ``granted`` its device at that time, or now.

        Closing the generator cancels it, and with ``wait_for_saves`` waits until its blocks are saved.
        """
        inbox = Inbox(lambda: running.cancel())
        running = RunningJob(next(self._numbers), job, granted or time.monotonic(), inbox.put)
        self.prepare(running)
        started = Started.now(self.cold, running.granted)  # before any step, since max_time counts from it
        messages: Iterator[Message] = iter(())
        try:
            self.post(running)
            messages = self._read(inbox)
            yield started
            for message in messages:  # noqa: UP028 (closing this generator must leave that one open)
                yield message
        finally:
            running.cancel()
            if wait_for_saves and os.getpid() == self._pid and not in_engine_thread():
                for _ in messages:
                    pass

    def prepare(self, running: RunningJob) -> None:
        """Make a job ready to ``post``, in the calling thread."""
        running.prepare(self._vocabulary, self._beat_if_idle)

    def _beat_if_idle(self) -> None:
        """A large batch can take long to prepare. New jobs must not hide a stalled one."""
        if self._arriving is None and self._orders.empty() and not ((loop := self._loop) and loop.jobs):
            self._heartbeat.beat()

    def detach(self, wait_while: Callable[[], bool] = lambda: True) -> None:
        """Let running jobs end, and free all device memory."""
        detached = self._ask_to_detach()
        if not in_engine_thread():
            self._await(detached, wait_while)

    def stop(self) -> None:
        """Cancel every job, now and from now on, and detach."""
        self._stopped = True
        if (loop := self._loop) is not None:
            for running in list(loop.jobs):
                running.cancel()
        self._await(self._ask_to_detach())

    def _read(self, inbox: Inbox) -> Iterator[Message]:
        watchdog = Watchdog(self._heartbeat, self._patience_s)
        message = None
        while not isinstance(message, Last):
            try:
                message = inbox.get(EMPTY_PROGRESS_S)
            except queue.Empty:
                message = self._give_up(watchdog) if watchdog.stalled() else Progress()
            assert isinstance(message, Message)
            yield message

    def _give_up(self, watchdog: Watchdog) -> Failed:
        self._stalled_at = self._heartbeat.beats
        thread = self._thread
        frame = sys._current_frames().get(thread and thread.ident)  # type: ignore[arg-type]
        outcome = (
            "It was dropped."
            if in_zerogpu_worker()
            else 'It is a thread of this process, and cannot be ended: restart, or use lease="process".'
        )
        stack = "".join(traceback.format_stack(frame)) if frame else ""
        return Failed.of(watchdog.error(outcome, stack), fatal=True)

    def _await(self, event: threading.Event, wait_while: Callable[[], bool] = lambda: True) -> None:
        watchdog = Watchdog(self._heartbeat, self._patience_s)
        while wait_while() and not event.wait(0.25):
            if self._stalled_at == self._heartbeat.beats or watchdog.stalled():
                return

    def _ask_to_detach(self) -> threading.Event:
        detached = threading.Event()
        if self._is_at_rest and self._loop is None:
            detached.set()
        else:
            self.post(detached)
        return detached

    def post(self, item: RunningJob | threading.Event) -> None:
        """Hand the worker's thread a job, or an event that it sets once it has detached."""
        with self._starting:
            if self._thread is None:
                threading.Thread(target=self._serve, name="lazyengine-worker", daemon=True).start()
            self._orders.put(item)

    def _serve(self) -> None:
        # Whoever starts a thread may be interrupted, and then cannot know whether it runs.
        with self._starting:
            if self._thread is not None:
                return
            self._thread = threading.current_thread()
        detaching: list[threading.Event] = []
        while True:
            try:
                with torch.inference_mode():
                    self._work(detaching)
            except BaseException as error:
                self._fail(error)
            if detaching:
                self._free()
            self._locks.release(IN_USE)
            while detaching:
                detaching.pop().set()
            with self._starting:
                if self._orders.empty():
                    self._thread = None
                    return

    def _work(self, detaching: list[threading.Event]) -> None:
        """Serve until there has been nothing to do for a while, or until idle if someone waits to detach."""
        if self._device is not None:
            self._device.enter()
        while True:
            if self._loop is not None and self._loop.busy:
                if self._orders.empty():
                    self._loop.step()
                    continue
            elif detaching:
                return
            else:
                self._locks.release(IN_USE)
            try:
                item = self._orders.get(timeout=_IDLE_EXIT_S)
            except queue.Empty:
                return self._rest()
            if isinstance(item, RunningJob):
                self._admit(item)
            else:
                detaching.append(item)

    def _admit(self, running: RunningJob) -> None:
        self._arriving = running
        cold = self.cold
        if not self._locks.try_acquire(IN_USE, shared=True) or self.closed:
            raise LazyEngineError("This engine was closed in the main process. Build a new LLM there.")
        if self._loop is None:
            self._heartbeat.beat("attach")
            self._device = open_device(self._model)
            self._device.heartbeat = self._heartbeat
            self._loop = Loop(self._model.start_engine(self._device))
        self._loop.add(running, cold)
        self._arriving = None
        if self._stopped:
            running.cancel()

    def _rest(self) -> None:
        if self._loop is not None:
            engine = self._loop.engine
            engine.upload.join()
            if engine.offloader is not None:
                engine.offloader.stop()
            engine.shrink()
            while self._orders.empty() and engine.device.unpin_one():
                pass

    def _fail(self, error: BaseException) -> None:
        """Only a job that had the device to itself is given the error, whose text may quote a prompt."""
        traceback.clear_frames(error.__traceback__)  # they hold tensors
        cause = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
        if _gpu_is_full(error):
            error = OutOfMemory(
                f"The GPU is full ({error}). Free some of its memory, lower max_num_seqs, or use a smaller "
                "model."
            )
        failed = Failed.of(error, fatal=not isinstance(error, LazyEngineError))
        jobs: list[RunningJob] = []
        suspects: list[RunningJob] = []
        if self._loop is not None:
            jobs, suspects = self._loop.jobs, self._loop.active
            with contextlib.suppress(Exception):
                self._loop.flush()
        if self._arriving is not None:
            suspects = [self._arriving]
        self._arriving = None
        self._free()
        culprit = suspects[0] if len(suspects) == 1 else None
        if culprit is None:
            logger.warning("The worker raised %s. Its calls will each run alone for a while.\n%s", *cause)
        else:
            culprit.send(failed)
        for running in jobs:
            running.close()
            if running is not culprit:
                running.send(Interrupted(failed.fatal))

    def _free(self) -> None:
        device, self._device = self._device, None
        if device is not None:
            self._heartbeat.beat("detach")
            # After a fault the driver refuses every call, and the error that matters is already on its way.
            with contextlib.suppress(Exception):
                (device if self._loop is None else self._loop.engine).close()
            self._loop = None
            with contextlib.suppress(Exception):
                device.free()


def _gpu_is_full(error: BaseException) -> bool:
    if isinstance(error, CudaError):
        return error.is_out_of_memory
    if isinstance(error, LazyEngineError):
        return False
    return isinstance(error, torch.OutOfMemoryError) or bool(_TORCH_FOUND_NO_MEMORY.search(str(error)))


def _stop_at_exit(reference: weakref.ref[Worker]) -> None:
    """Python ends a daemon thread wherever it stands, and inside torch that aborts the process."""
    worker = reference()
    if worker is not None and worker._pid == os.getpid() and not worker._is_at_rest:
        with contextlib.suppress(RuntimeError):  # the thread has just ended, and no other may start
            worker.stop()
