"""Locks between processes that cannot outlive their holder."""

from __future__ import annotations

import contextlib
import errno
import os
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator

try:
    import fcntl
except ImportError:  # Windows, which has no forked workers to keep apart
    fcntl = None  # type: ignore[assignment]


class ProcessLocks:
    """Numbered locks, each a byte of an unnamed file. The kernel drops a process's locks when it dies.

    A fork inherits none of them. The threads of a process share them, so they need a mutex besides.
    """

    def __init__(self) -> None:
        with tempfile.TemporaryFile() as file:
            self._file = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._file).atexit = False
        self._mutexes: dict[int, threading.Lock] = {}  # by process, since a fork may inherit one that is held

    @contextlib.contextmanager
    def exclusive(self, number: int) -> Iterator[None]:
        """Hold a lock against other threads too."""
        with self._mutexes.setdefault(os.getpid(), threading.Lock()):
            self.acquire(number)
            try:
                yield
            finally:
                self.release(number)

    def acquire(self, number: int) -> None:
        while fcntl is not None:
            try:
                fcntl.lockf(self._file, fcntl.LOCK_EX, 1, number)
                return
            except OSError as error:
                # The kernel sees processes, not threads, and so reports cycles that are none.
                if error.errno != errno.EDEADLK:
                    raise
                time.sleep(0.001)

    def try_acquire(self, number: int, shared: bool = False) -> bool:
        try:
            if fcntl is not None:
                fcntl.lockf(
                    self._file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB, 1, number
                )
        except (BlockingIOError, PermissionError):
            return False
        return True

    def release(self, number: int) -> None:
        if fcntl is not None:
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1, number)
