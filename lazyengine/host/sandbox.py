"""Runs a function in a fork, where the kernel bounds its cost and it can be killed."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any, Generic, NoReturn, TypeVar

from lazyengine.host.fork_retry import retry_fork

T = TypeVar("T")

POLL_S = 0.02
# Costly work gets a tenth of a core that a worker wants too.
NICENESS = 10
# How soon a sandbox notices that its parent has been killed.
_ORPHAN_S = 0.25
# A fork can inherit a lock that is held, and then uses no CPU time. No load slows a call this many times.
_HUNG = 100
# To grow by 64 MiB, malloc reserves twice that.
_RESERVED_BYTES = 128 * 2**20
_STARTING: dict[int, threading.Lock] = {}


class OverBudget(Exception):
    """A call took more CPU time, memory or stack than it had. The sandbox is closed."""


def can_fork() -> bool:
    return sys.platform == "linux"


class Sandbox(Generic[T]):
    """A copy of ``function`` and of all that it refers to, which keeps its state from call to call.

    It may grow by ``memory`` bytes in all. One thread at a time may use it.
    Off Linux the function runs in this process, and only ``stack`` holds.
    """

    def __init__(self, function: Callable[..., T], memory: int, stack: int, niceness: int = 0) -> None:
        self._stack = stack
        self._pid: int | None = None
        self._unforked = None if can_fork() else function
        if self._unforked is not None:
            return
        parent = os.getpid()
        self._pipe, theirs = Pipe()
        with theirs:
            self._pid = retry_fork(os.fork)
            if not self._pid:
                try:
                    _settle_in(theirs, niceness)
                    _live(partial(_serve, function, theirs, memory), theirs, stack, parent)
                finally:
                    os._exit(0)

    def call(self, arguments: tuple[Any, ...], seconds: float, check: Callable[[], None]) -> T:
        """Call the function, with ``seconds`` of CPU time. Whatever this raises closes the sandbox.

        ``check`` is called first and then every ``POLL_S``, and may raise to give up.
        """
        if (function := self._unforked) is not None:
            return _start(self._stack, partial(function, *arguments)).result()
        try:
            result, error = self._ask(arguments, seconds, check)
            if error is not None:
                raise error
        except BaseException:
            self.close()
            raise
        return result

    def close(self) -> None:
        if self._is_alive() and self._pid:
            os.kill(self._pid, signal.SIGKILL)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self._pid, 0)
            self._pid = None
        if self._unforked is None:
            self._pipe.close()

    def _ask(
        self, arguments: tuple[Any, ...], seconds: float, check: Callable[[], None]
    ) -> tuple[T, Exception | None]:
        deadline = time.perf_counter() + _HUNG * seconds
        check()
        with contextlib.suppress(ConnectionError):
            self._pipe.send((arguments, seconds))
        while not self._pipe.poll(POLL_S):
            check()
            # Another fork may hold its end of the pipe open.
            if not (self._is_alive() or self._pipe.poll()) or time.perf_counter() > deadline:
                raise OverBudget
        try:
            return self._pipe.recv()
        except (EOFError, OSError):
            raise OverBudget from None

    def _is_alive(self) -> bool:
        try:
            if self._pid and os.waitpid(self._pid, os.WNOHANG)[0]:
                self._pid = None
        except ChildProcessError:  # the program ignores SIGCHLD, or reaps every child itself
            self._pid = None
        return self._pid is not None


def _settle_in(pipe: Any, niceness: int) -> None:
    gc.freeze()  # a collection would run the parent's finalisers, and copy every shared page
    faulthandler.disable()
    # Ctrl-C and a hang-up reach the whole group, and the parent decides.
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {signal.SIGPROF})
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    # The parent's ports and file locks must not last as long as we do, and a crash here is no news.
    os.closerange(0, pipe.fileno())
    os.closerange(pipe.fileno() + 1, max(map(int, os.listdir("/proc/self/fd"))) + 1)
    os.nice(niceness)


def _live(serve: Callable[[], None], pipe: Any, stack: int, parent: int) -> None:
    try:
        serving = _start(stack, serve)
    except RuntimeError as error:
        pipe.recv()
        pipe.send((None, error))
        return
    while os.getppid() == parent and not wait([serving], _ORPHAN_S).done:
        pass


def _serve(function: Callable[..., object], pipe: Any, memory: int) -> NoReturn:
    _limit(memory)
    while True:
        arguments, seconds = pipe.recv()
        # SIGPROF ends the process even inside native code that holds the GIL.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            reply: tuple[object, Exception | None] = function(*arguments), None
        except Exception as error:
            reply = None, OverBudget() if isinstance(error, MemoryError) else error
        signal.setitimer(signal.ITIMER_PROF, 0)
        pipe.send(reply)


def _limit(memory: int) -> None:
    import resource  # Windows has none

    for kind, most in (
        (resource.RLIMIT_CORE, 1),  # with 0, Linux would still pipe the core to a crash reporter
        (resource.RLIMIT_DATA, _size("VmData") + memory),
        # Some kernels ignore the limit on data.
        (resource.RLIMIT_AS, _size("VmSize") + memory + _RESERVED_BYTES),
    ):
        set_by_user = [limit for limit in resource.getrlimit(kind) if limit != resource.RLIM_INFINITY]
        resource.setrlimit(kind, (min([most, *set_by_user]),) * 2)


def _size(name: str) -> int:
    """One of the sizes that Linux keeps for this process, in bytes."""
    after = Path("/proc/self/status").read_bytes().partition(f"\n{name}:".encode())[2]
    return 1024 * int(after.split()[0])


def _start(stack: int, work: Callable[[], T]) -> Future[T]:
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    # The size is a setting of the whole process, and a fork can inherit a lock that is held.
    with _STARTING.setdefault(os.getpid(), threading.Lock()):
        usual = threading.stack_size(stack)
        try:
            threading.Thread(target=run, name="lazyengine-sandbox", daemon=True).start()
        finally:
            threading.stack_size(usual)
    return result
