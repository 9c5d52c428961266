"""Notices a worker that has stopped getting anywhere, and says where it stands."""

from __future__ import annotations

import logging
import time

from lazyengine.errors import LazyEngineError
from lazyengine.host.heartbeat import Heartbeat

logger = logging.getLogger("lazyengine")
_REPORT_S = 10.0
# A longer gap between two looks is the watcher's own: it was not read, or was suspended with its worker.
_MAX_GAP_S = 1.0


class Watchdog:
    """One watcher's view of a heartbeat. Ask it several times a second, while the worker has work."""

    def __init__(self, heartbeat: Heartbeat, patience_s: float) -> None:
        self._heartbeat = heartbeat
        self._patience_s = patience_s
        self._beats = heartbeat.beats
        self._looked = time.monotonic()
        self._silent_s = self._starting_s = 0.0

    def stalled(self) -> bool:
        now = time.monotonic()
        beats = self._heartbeat.beats
        gap = min(now - self._looked, _MAX_GAP_S)
        self._looked = now
        self._silent_s = self._silent_s + gap if beats == self._beats else 0.0
        self._beats = beats
        self._starting_s = self._starting_s + gap if self._heartbeat.phase in ("attach", "upload") else 0.0
        if self._starting_s > _REPORT_S:
            self._starting_s = 0.0
            logger.warning(
                "Still starting: %s phase, %d%% of the weights on the device.",
                *(self._heartbeat.phase, self._heartbeat.percent_uploaded),
            )
        return self._silent_s > self._patience_s

    def error(self, outcome: str, stack: str) -> LazyEngineError:
        return LazyEngineError(
            f"The worker made no progress for {self._patience_s:g} s in its {self._heartbeat.phase} phase. "
            f"{outcome} If the machine is merely slow, raise LAZYENGINE_STALL_TIMEOUT. It stood here:\n"
            f"{stack.rstrip() or '(it was frozen, and could not say)'}"
        )
