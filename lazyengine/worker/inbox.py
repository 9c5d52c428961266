"""A job's messages on their way to its caller, who may read slowly or never."""

from __future__ import annotations

import queue
from collections.abc import Callable

from lazyengine.worker.protocol import Message, Paused, Progress

# Tokens and log-probabilities that may lie unread. Each takes about 120 bytes.
MAX_UNREAD = 500_000

Item = Message | Exception | None


class Inbox:
    """One thread puts and one gets. Once too much is unread, it says ``Paused`` and cancels the job.

    Nothing is lost by that: the caller reads what there is, and then sends a new job from its tokens.
    """

    def __init__(self, cancel: Callable[[], None]) -> None:
        self._cancel: Callable[[], None] | None = cancel
        self._items: queue.SimpleQueue[tuple[Item, int]] = queue.SimpleQueue()
        self._written = self._read = 0

    def put(self, item: Item) -> None:
        if self._written - self._read > MAX_UNREAD and self._cancel is not None:
            self._items.put((Paused(), 0))
            self._cancel()
            self._cancel = None
        size = item.size if isinstance(item, Progress) else 0
        self._written += size
        self._items.put((item, size))

    def get(self, timeout: float | None) -> Item:
        """Raises ``queue.Empty``."""
        item, size = self._items.get(timeout=timeout)
        self._read += size
        return item
