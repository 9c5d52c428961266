"""Waiting for other processes and threads."""

import contextlib
import time

import psutil


def eventually(condition, seconds=60, pause=0.005):
    """Wait for what another process or thread brings about, and return it."""
    deadline = time.perf_counter() + seconds  # some tests put time.monotonic() forward
    while not (value := condition()):
        assert time.perf_counter() < deadline, "the condition never came true"
        time.sleep(pause)
    return value


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
