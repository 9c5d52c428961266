"""Copies the weights to a GPU in the background, in order, so that the first layers can run meanwhile.

Threads take *pieces* of the weights in turn, and each copies on a stream of its own. Huge pages are
page-locked and copied from where they lie. Small pages lock too slowly, so they go through a ring of pinned
staging buffers instead, which takes a core for each thread. So do huge pages that the driver will not lock.
"""

from __future__ import annotations

import ctypes
import itertools
import threading
import time
from collections.abc import Iterator

from torch import Tensor

from lazyengine.device.base import Upload
from lazyengine.device.context import CudaContext
from lazyengine.host.heartbeat import Heartbeat
from lazyengine.host.memory import usable_cores
from lazyengine.weights.layout import HostWeights

# On an H100, locked pieces arrive at 33 to 45 GB/s, depending on the host, and rings at about half that.
_LOCKED_PIECE = 128 << 20
_LOCKING_THREADS = 2
_RING_PIECE = 32 << 20
_RING_SLOT = 4 << 20
_RING_THREADS = 8
# While a thread page-locks, no other can launch a kernel. So late weights give the first token this long.
_PAUSE_S = 0.04


class CudaUpload(Upload):
    """No piece starts to page-lock while another thread holds ``paused``."""

    def __init__(
        self, context: CudaContext, stream: int, weights: HostWeights, memory: Tensor, heartbeat: Heartbeat
    ) -> None:
        super().__init__(memory)
        self.finished = None
        self.paused = threading.Lock()
        self._context = context
        self._stream = stream
        self._weights = weights
        self._heartbeat = heartbeat
        self._in_place = weights.on_huge_pages and context.features.page_locking.usable
        self._piece = _LOCKED_PIECE if self._in_place else _RING_PIECE
        count = -(-len(memory) // self._piece)
        self._unsent = iter(range(count))
        # For each piece: whether its copies have been queued, and the CUDA event that follows them.
        self._queued = [threading.Event() for _ in range(count)]
        self._events = [0] * count
        self._required = 0  # how many pieces `stream` already waits for
        self._late_start = weights.layout.late_start if self._in_place else len(memory)
        self._resumed = threading.Event()
        self._error: BaseException | None = None
        self._abandoned = False
        max_threads = _LOCKING_THREADS if self._in_place else min(_RING_THREADS, usable_cores())
        threads = min(count, max_threads)
        self._running = itertools.count(threads - 1, -1)  # gives 0 to the last thread that ends
        self._threads = [threading.Thread(target=self._send, daemon=True) for _ in range(threads)]
        for thread in self._threads:
            thread.start()

    def require(self, size: int) -> None:
        if size > self._late_start:
            self._resumed.set()
        while self._required * self._piece < size:
            self._queued[self._required].wait()
            self._raise_error()
            self._context.driver.cuStreamWaitEvent(self._stream, self._events[self._required], 0)
            self._required += 1

    def join(self) -> None:
        self._resumed.set()
        for thread in self._threads:
            thread.join()
        self._raise_error()

    def abandon(self) -> None:
        """Send no further pieces, and wait for the threads to end."""
        self._abandoned = True
        self._resumed.set()
        for thread in self._threads:
            thread.join()

    def _raise_error(self) -> None:
        if self._error is not None:
            raise self._error

    def _send(self) -> None:
        context = self._context
        arena = self._weights.arena
        device = self.memory.data_ptr()
        try:
            context.enter()
            driver = context.driver
            stream = context.stream()
            ring = self._ring(stream)
            for piece in self._unsent:
                start = piece * self._piece
                if start >= self._late_start:
                    self._resumed.wait(_PAUSE_S)
                    self._resumed.set()
                if self._in_place:
                    with self.paused:
                        pass
                if self._abandoned:
                    break
                stop = min((piece + 1) * self._piece, len(arena))
                if self._in_place and context.lock(arena.address + start, stop - start):
                    driver.cuMemcpyHtoDAsync_v2(device + start, arena.address + start, stop - start, stream)
                else:
                    for at in range(start, stop, _RING_SLOT):
                        slot = next(ring)
                        size = min(_RING_SLOT, stop - at)
                        ctypes.memmove(slot, arena.address + at, size)
                        driver.cuMemcpyHtoDAsync_v2(device + at, slot, size, stream)
                self._events[piece] = context.event()
                driver.cuEventRecord(self._events[piece], stream)
                self._queued[piece].set()
                self._heartbeat.uploaded(start / len(arena))
            driver.cuStreamSynchronize(stream)
        except BaseException as error:
            self._error = error
            for queued in self._queued:
                queued.set()
        if next(self._running) == 0:
            self.finished = time.monotonic()
            self._heartbeat.uploaded(1)

    def _ring(self, stream: int) -> Iterator[int]:
        """Yield two pinned slots alternately, each only when the last copy queued from it is over."""
        context = self._context
        memory = context.pinned(2 * _RING_SLOT)
        events = (context.event(), context.event())
        for turn in itertools.cycle((0, 1)):
            context.driver.cuEventSynchronize(events[turn])
            yield memory + turn * _RING_SLOT
            context.driver.cuEventRecord(events[turn], stream)
