"""What the engine asks of a device. The base class is the CPU, where all work is done when it returns."""

from __future__ import annotations

import ctypes
import math
import time
from collections.abc import Callable

import torch
from torch import Tensor

from lazyengine.errors import OutOfMemory
from lazyengine.host.arena import Arena
from lazyengine.host.heartbeat import Heartbeat
from lazyengine.host.memory import available_bytes
from lazyengine.weights.layout import HostWeights
from lazyengine_kernels.runtime.launcher import Launcher


class DeviceEvent:
    """A point in the device's work."""

    def set(self) -> None:
        """Move the point to the end of what has been queued."""

    def wait(self) -> None:
        """Block until the device has passed it."""


class Upload:
    """The weights on their way to ``memory``. ``finished`` is the time at which the last arrived."""

    def __init__(self, memory: Tensor) -> None:
        self.memory = memory
        self.finished: float | None = time.monotonic()

    def require(self, size: int) -> None:
        """Hold back the work queued from now on until the first ``size`` bytes are there."""

    def join(self) -> None:
        """Block until all are there."""


class Device:
    """Work is queued from one thread at a time, and blocks are saved from one other.

    Attributes:
        launcher: Runs kernels, or None if ops take their torch references.
        depth: How many steps to keep in flight.
        allocated: The bytes that ``allocate`` has handed out. An engine counts these, and no neighbour's.
        cap: The most that it may hand out, or None.
    """

    name = "cpu"
    depth = 1

    def __init__(self, launcher: Launcher | None = None) -> None:
        self.launcher = launcher
        self.allocated = 0
        self.cap: int | None = None
        self.heartbeat = Heartbeat()

    def enter(self) -> None:
        """Let the calling thread use the device."""

    def memory(self) -> tuple[int, int]:
        """The bytes that are free now, and those that a share is taken of."""
        free = available_bytes() or 8 << 30
        return free, free // 2 + self.allocated

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Uninitialised memory. Raises ``OutOfMemory``."""
        needed = self.allocated + math.prod(shape) * dtype.itemsize
        if self.cap is None or needed <= self.cap:
            try:
                tensor = torch.empty(shape, dtype=dtype, device=self.name)
                self.allocated = needed
                return tensor
            except RuntimeError as error:
                # On a MIG slice, torch fails in NVML while it words its own error.
                if not isinstance(error, torch.OutOfMemoryError) and "NVML" not in str(error):
                    raise
        free, total = self.memory()
        raise OutOfMemory(
            f"The engine needs at least {needed:,} bytes of GPU memory. Its cap is {self.cap or total:,}, "
            f"and {free + self.allocated:,} are free. Raise gpu_memory_utilization, free memory, lower "
            "max_num_seqs or max_model_len, or use quantization or a smaller model."
        )

    def give_back(self, size: int) -> None:
        """Return to the system so many allocated bytes, whose tensors are gone."""
        self.allocated -= size

    def mailbox(self, words: int) -> Tensor:
        """Host memory, in int64, that kernels can read and write."""
        return torch.empty(words, dtype=torch.int64)

    def upload(self, weights: HostWeights) -> Upload:
        return Upload(torch.from_numpy(weights.arena.bytes))

    def mark(self) -> DeviceEvent:
        return DeviceEvent()

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """A function that queues what ``work`` would, on the same memory."""
        return work

    def pin_host(self, arena: Arena, start: int, stop: int) -> None:
        """Get a range of host memory ready for copies."""

    def copy_in(self, page: int, host: int, size: int) -> None:
        """Queue a copy with the rest of the work."""
        ctypes.memmove(page, host, size)

    def copy_out(self, host: int, page: int, size: int) -> None:
        """Copy finished work beside the rest, and return when it has arrived."""
        ctypes.memmove(host, page, size)

    def rest(self) -> bool:
        """Let go of some host memory while idle, so that its owner can free it. False if none was held."""
        return False

    def close(self) -> None:
        """Wait for all work, and free what ``allocate`` did not hand out."""

    def free(self) -> None:
        """Give back the memory of tensors that are gone."""
