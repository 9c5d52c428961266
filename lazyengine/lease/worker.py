"""A model's device in one process: a thread with an inbox, which any number of callers may join."""

from __future__ import annotations

import contextlib
import os
import queue
import threading
import time
import traceback
from collections.abc import Generator
from typing import Any

import torch

from lazyengine.device.base import Device
from lazyengine.device.engine import Engine, open_device
from lazyengine.device.model import Model
from lazyengine.errors import LazyEngineError, OutOfMemory
from lazyengine.lease.loop import Loop
from lazyengine.lease.messages import Done, Failed, Job, Message, Progress, Started
from lazyengine.lease.ticket import Ticket

# `spaces` notices a cancel only at a yield.
HEARTBEAT_S = 0.025
# How long the thread waits for more work before it lets go of host memory and ends.
_LINGER_S = 1.0


class Worker:
    """It attaches for its first job, and stays attached until ``detach``.

    All device work happens in a thread of its own: a parallel torch op hangs in the thread that forked,
    and ``spaces`` routes every op through Python in the thread that imported it.
    """

    def __init__(self, model: Model, tokenizer: Any) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._inbox: queue.SimpleQueue[Ticket | threading.Event] = queue.SimpleQueue()
        self._starting = threading.RLock()  # a finaliser may call `detach` from anywhere
        self._thread: threading.Thread | None = None
        self._device: Device | None = None
        self._loop: Loop | None = None
        self._arriving: Ticket | None = None

    def run(
        self, job: Job, granted: float | None = None, linger: bool = False
    ) -> Generator[Message, None, None]:
        """Run a job that was ``granted`` its device at that time, or now.

        Closing the generator cancels it, and with ``linger`` waits until its blocks are saved.
        """
        ticket = Ticket(job, granted or time.monotonic(), self._tokenizer)
        cold, message = self._loop is None, None
        self._post(ticket)
        try:
            yield Started(os.getpid(), cold, time.monotonic() - ticket.granted)
            while not isinstance(message, Done | Failed):
                try:
                    message = ticket.outbox.get(timeout=HEARTBEAT_S)
                except queue.Empty:
                    message = Progress()
                yield message
        finally:
            ticket.cancelled = True
            while linger and not isinstance(message, Done | Failed):
                message = ticket.outbox.get()

    def detach(self, cancel: bool = False) -> None:
        """Let running jobs end, or ``cancel`` them, and free all device memory."""
        if self._thread is None and self._loop is None:
            return
        if cancel and (loop := self._loop) is not None:
            for ticket in list(loop.tickets):
                ticket.cancelled = True
        detached = threading.Event()
        self._post(detached)
        if not threading.current_thread().name.startswith("lazyengine"):
            detached.wait()

    def _post(self, item: Ticket | threading.Event) -> None:
        with self._starting:
            self._inbox.put(item)
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="lazyengine-worker", daemon=True)
                self._thread.start()

    def _serve(self) -> None:
        detaching: list[threading.Event] = []
        while True:
            try:
                with torch.inference_mode():
                    self._work(detaching)
            except BaseException as error:
                self._fail(error)
            if detaching:
                self._free()
            while detaching:
                detaching.pop().set()
            with self._starting:
                if self._inbox.empty():
                    self._thread = None
                    return

    def _work(self, detaching: list[threading.Event]) -> None:
        """Serve until there has been nothing to do for a while, or until idle if someone waits to detach."""
        if self._device is not None:
            self._device.enter()
        while True:
            busy = self._loop is not None and self._loop.busy
            if busy and self._inbox.empty():
                self._turn()
            elif detaching and not busy:
                return
            else:
                try:
                    item = self._inbox.get(timeout=_LINGER_S)
                except queue.Empty:
                    return self._rest()
                if isinstance(item, Ticket):
                    self._admit(item)
                else:
                    detaching.append(item)

    def _admit(self, ticket: Ticket) -> None:
        self._arriving, cold = ticket, self._loop is None
        self._check_open()
        if self._loop is None:
            self._device = open_device(self._model)
            self._loop = Loop(Engine(self._model, self._device))
        self._loop.add(ticket, cold)
        self._arriving = None

    def _turn(self) -> None:
        assert self._loop is not None
        self._check_open()
        self._loop.turn()

    def _check_open(self) -> None:
        if not self._model.shared.epoch:
            raise LazyEngineError("This engine was closed in the main process. Build a new LLM there.")

    def _rest(self) -> None:
        if self._loop is not None:
            engine = self._loop.engine
            engine.upload.join()
            if engine.mover is not None:
                engine.mover.stop()
            while self._inbox.empty() and engine.device.rest():
                pass

    def _fail(self, error: BaseException) -> None:
        if isinstance(error, torch.OutOfMemoryError):
            error = OutOfMemory(f"{error} Lower max_num_seqs, free memory, or use a smaller model.")
        failed = Failed.of(error, fatal=not isinstance(error, LazyEngineError))
        tickets = {self._arriving, *(self._loop.tickets if self._loop is not None else ())}
        self._arriving = None
        traceback.clear_frames(error.__traceback__)  # they hold tensors
        self._free()
        for ticket in tickets:
            if ticket is not None:
                ticket.outbox.put(failed)

    def _free(self) -> None:
        device, self._device = self._device, None
        if device is not None:
            # After a fault the driver refuses every call, and the error that matters is already on its way.
            with contextlib.suppress(RuntimeError):
                (device if self._loop is None else self._loop.engine).close()
            self._loop = None
            with contextlib.suppress(RuntimeError):
                device.free()
