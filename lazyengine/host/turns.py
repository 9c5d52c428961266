"""Bounds how many of a process's threads do some costly work at once."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

from lazyengine.host.cancel_scope import raise_if_cancelled
from lazyengine.host.sandbox import POLL_S


class Turns:
    def __init__(self, count: int) -> None:
        self._count = count
        self._free: dict[int, threading.Semaphore] = {}  # by process, since a fork may inherit a taken turn

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        """Hold one. The wait for it raises ``Cancelled`` soon after the present cancel scope is."""
        free = self._free.setdefault(os.getpid(), threading.Semaphore(self._count))
        while not free.acquire(timeout=POLL_S):
            raise_if_cancelled()
        try:
            raise_if_cancelled()
            yield
        finally:
            free.release()
