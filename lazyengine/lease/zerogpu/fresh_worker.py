"""A worker that ``spaces`` forks for us, from the fork until it has reported to ZeroGPU's scheduler.

A fork inherits every lock that another thread holds, such as OpenSSL's, which the report needs.
ZeroGPU cannot kill a worker that freezes there: it learns the pid from that report.
"""

from __future__ import annotations

import contextlib
import gc
import mmap
import os
import threading
import time
from multiprocessing.process import BaseProcess

from lazyengine.host.gpu import limit_connections
from lazyengine.internals.spaces import after_report, worker_being_forked

# How long a fresh worker has for its report, which is one request. CUDA starts only afterwards.
REPORT_S = 10.0

# `spaces` forks in the thread that calls, and does much in the worker before our function runs.
_this_thread = threading.local()


class StartWatch:
    """Inside its ``with`` block, a worker that this thread forks is prepared, and killed if it never reports.

    Attributes:
        frozen_s: How long such a worker had lived.
    """

    def __init__(self) -> None:
        self.frozen_s: float | None = None
        self._reported = mmap.mmap(-1, 1)
        self._timer: threading.Timer | None = None

    def __enter__(self) -> None:
        _this_thread.watch = self

    def __exit__(self, *error: object) -> None:
        _this_thread.watch = None
        self.stop_clock()

    def start_clock(self) -> None:
        """In the main process, just after the fork."""
        arguments = worker_being_forked(), time.monotonic()
        self._timer = threading.Timer(REPORT_S, self._kill_unless_reported, arguments)
        with contextlib.suppress(RuntimeError):  # `spaces` is about to lack a thread too, and will say so
            self._timer.start()

    def stop_clock(self) -> None:
        timer, self._timer = self._timer, None
        if timer is not None:
            timer.cancel()

    def prepare_worker(self) -> None:
        """In the worker, just after the fork."""
        gc.freeze()  # a collection would run the parent's finalisers, and copy every shared page
        limit_connections()
        after_report(lambda: self._reported.__setitem__(0, 1))

    def _kill_unless_reported(self, worker: BaseProcess, forked: float) -> None:
        if not self._reported[0]:
            self.frozen_s = time.monotonic() - forked
            worker.kill()  # `spaces` then gives the lease back, and raises


def _in_parent() -> None:
    if watch := getattr(_this_thread, "watch", None):
        watch.start_clock()


def _in_child() -> None:
    if watch := getattr(_this_thread, "watch", None):
        _this_thread.watch = None
        watch.prepare_worker()


os.register_at_fork(after_in_parent=_in_parent, after_in_child=_in_child)
