"""Once ``filelock`` has been used, as the Hub's client does, it refuses a fork while another is under way."""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_TRIES = 20


def retry_fork(forks: Callable[[], T], undo: Callable[[RuntimeError], object] = lambda error: None) -> T:
    """Call a function that forks, again if it came at the same moment as another thread's fork."""
    for _ in range(_TRIES - 1):
        try:
            return forks()
        except RuntimeError as error:
            if not str(error).startswith("os.fork is unsafe"):
                raise
            undo(error)
            time.sleep(random.SystemRandom().uniform(0.01, 0.1))
    return forks()
