"""The life of an engine's own worker process, from its fork on."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import os
import signal
import socket
import stat
import threading
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NoReturn

from lazyengine.host.gpu import limit_connections
from lazyengine.host.heartbeat import NO_JOB
from lazyengine.lease.process.channel import Channel
from lazyengine.worker.protocol import Failed, Last, Message, Started, split
from lazyengine.worker.running_job import RunningJob
from lazyengine.worker.worker import Worker

_PR_SET_PDEATHSIG = 1


def live(build: Callable[[], Worker], end: socket.socket, stacks: int, parent: int) -> NoReturn:
    """Serve (number, job, time of the call) from ``end``, where no job means cancel, until killed.

    SIGUSR1 writes every thread's stack to the file ``stacks``. The process dies with the thread that forked.
    """
    try:
        gc.freeze()  # a collection would run the parent's finalisers, and copy every shared page
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() == parent:
            _serve(*_settle_in(build, end, stacks))
    except EOFError:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _settle_in(build: Callable[[], Worker], end: socket.socket, stacks: int) -> tuple[Worker, Channel]:
    try:
        limit_connections()
        _drop_handlers()
        faulthandler.register(signal.SIGUSR1, stacks, all_threads=True)
        _drop_files(end.fileno())
        return build(), Channel(end)
    except Exception as error:  # a channel needs a thread, which may be just what is lacking
        for frame in split((NO_JOB, Failed.of(error, fatal=True))):
            end.send(frame)
        raise EOFError from error


def _drop_handlers() -> None:
    """Ctrl-C, a hang-up and a job scheduler's warning reach the whole group. The parent decides."""
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, lambda *_: None)  # with SIGCHLD ignored, a compiler's status would be lost
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _drop_files(kept: int) -> None:
    """The parent's ports, connections and file locks would otherwise last for as long as we live."""
    null = os.open(os.devnull, os.O_RDWR)
    for file in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # the listing's own descriptor
            if file > 2 and file != kept and _ties_up_others(file):
                os.dup2(null, file)  # closing would free a number that an inherited object still holds


def _ties_up_others(file: int) -> bool:
    mode = os.fstat(file).st_mode
    if stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode):
        return True
    return stat.S_ISREG(mode) and b" FLOCK " in Path(f"/proc/self/fdinfo/{file}").read_bytes()


def _serve(worker: Worker, channel: Channel) -> None:
    jobs: dict[int, RunningJob] = {}

    def reply(number: int, message: Message) -> None:
        if isinstance(message, Last):
            jobs.pop(number, None)
        channel.send((number, message))

    def start(running: RunningJob) -> None:
        with _reporting_to(running):
            worker.prepare(running)
            running.send(Started.now(worker.cold, running.granted))
            worker.post(running)

    while True:
        if (order := channel.receive(60)) is None:
            continue
        number, job, called = order
        if job is not None:
            jobs[number] = running = RunningJob(number, job, called, partial(reply, number))
            # Preparing one job may take seconds, and this thread takes everyone's jobs and cancels.
            with _reporting_to(running):
                threading.Thread(target=start, args=(running,), name="lazyengine-job", daemon=True).start()
        elif (cancelled := jobs.get(number)) is not None:
            cancelled.cancel()


@contextlib.contextmanager
def _reporting_to(running: RunningJob) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        running.send(Failed.of(error, fatal=False))
