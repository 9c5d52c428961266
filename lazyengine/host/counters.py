"""An engine's counters, which the main process and its workers all see."""

from __future__ import annotations

import numpy as np

from lazyengine.host.arena import Arena

_COUNTERS = np.dtype([("epoch", np.int64), ("requests", np.int64), ("closed", np.int64)])


class SharedCounters:
    def __init__(self) -> None:
        self._arena = Arena(_COUNTERS.itemsize)
        self._values = self._arena.bytes.view(_COUNTERS)[0]

    @property
    def epoch(self) -> int:
        """Part of every block's hash, so a new one empties the prefix cache of every worker."""
        return int(self._values["epoch"])

    @property
    def closed(self) -> bool:
        """Whether the model's memory has been given back."""
        return bool(self._values["closed"])

    def next_epoch(self) -> None:
        self._values["epoch"] += 1

    def next_request(self) -> int:
        self._values["requests"] += 1
        return int(self._values["requests"])

    def close(self) -> None:
        self._values["closed"] = 1
