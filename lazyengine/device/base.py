"""What the engine asks of a device. The base class is the CPU, where all work is done when it returns."""

from __future__ import annotations

import ctypes
import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from lazyengine.errors import OutOfMemory
from lazyengine.host.arena import Arena
from lazyengine.host.heartbeat import Heartbeat
from lazyengine.host.memory import available_bytes
from lazyengine.weights.layout import HostWeights
from lazyengine_kernels.runtime.launcher import Launcher

# Gives uninitialised memory of a shape and a dtype, as `Device.allocate` does.
Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]


def allocate_meta(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A tensor without memory, for a dry run."""
    return torch.empty(shape, dtype=dtype, device="meta")


def is_out_of_memory(error: Exception) -> bool:
    # On a MIG slice, torch fails in NVML while it words its own error.
    return isinstance(error, torch.OutOfMemoryError) or "NVML" in str(error)


class DeviceEvent:
    """A point in the device's work."""

    def record(self) -> None:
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

    def require_all(self) -> None:
        self.require(len(self.memory))

    def join(self) -> None:
        """Block the calling thread until all are there."""


class Device:
    """Work is queued from one thread at a time, and blocks are saved from one other.

    Attributes:
        launcher: Runs kernels, or None if ops take their torch references.
        depth: How many steps to keep in flight.
        captures_torch: Whether it has ``capture_torch``.
        allocated: The bytes that ``allocate`` has handed out. Other processes' memory is not counted.
        memory_limit: The most that it may hand out, or None.
    """

    name = "cpu"
    depth = 1
    captures_torch = False

    def __init__(self, launcher: Launcher | None = None) -> None:
        self.launcher = launcher
        self.allocated = 0
        self.memory_limit: int | None = None
        self.heartbeat = Heartbeat()

    def enter(self) -> None:
        """Let the calling thread use the device."""

    def memory(self) -> tuple[int, int]:
        """The bytes that are free now, and the total that ``gpu_memory_utilization`` is a share of."""
        free = available_bytes() or 8 << 30
        return free, free // 2 + self.allocated

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Uninitialised memory. Raises ``OutOfMemory``."""
        needed = self.allocated + math.prod(shape) * dtype.itemsize
        if self.memory_limit is None or needed <= self.memory_limit:
            try:
                tensor = torch.empty(shape, dtype=dtype, device=self.name)
                self.allocated = needed
                return tensor
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
        free, total = self.memory()
        limit = self.memory_limit or total
        raise OutOfMemory(
            f"The engine needs at least {needed:,} bytes of GPU memory. Its cap is {limit:,}, "
            f"and {free + self.allocated:,} are free. Raise gpu_memory_utilization, free memory, lower "
            "max_num_seqs or max_model_len, or use quantization or a smaller model."
        )

    def borrow(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Memory for the work of a few steps, which torch keeps for its next use. It is not counted."""
        tensor = self.allocate(shape, dtype)
        self.allocated -= tensor.nbytes
        return tensor

    def give_back(self, size: int) -> None:
        """Return to the system so many allocated bytes, whose tensors are gone."""
        self.allocated -= size

    def pinned_words(self, words: int) -> Tensor:
        """Host memory, in int64, that kernels can read and write."""
        return torch.empty(words, dtype=torch.int64)

    def upload(self, weights: HostWeights) -> Upload:
        """Start copying weights. During the first upload a GPU sets up its ``launcher``, which ops need."""
        return Upload(torch.from_numpy(weights.arena.bytes))

    def event(self) -> DeviceEvent:
        return DeviceEvent()

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """A function that queues what ``work`` would, on the same memory."""
        return work

    def capture_torch(self, work: Callable[[], None]) -> Callable[[], None]:
        """The same for torch's own ops, which may allocate. It raises if the host reads a result."""
        raise NotImplementedError

    def pin_host(self, arena: Arena, start: int, stop: int) -> None:
        """Get a range of host memory ready for copies."""

    def unpin_host(self, arena: Arena) -> None:
        """Undo a ``pin_host`` of all of it, so that it may be unmapped. No copy from it may be running."""

    def ahead_of_upload(self) -> AbstractContextManager[object]:
        """For copies that the first layers need, and that would otherwise take turns with the weights."""
        return nullcontext()

    def copy_in(self, device_pointer: int, host_pointer: int, size: int) -> None:
        """Queue a copy with the rest of the work."""
        ctypes.memmove(device_pointer, host_pointer, size)

    def copy_out(self, host_pointer: int, device_pointer: int, size: int) -> None:
        """Copy finished work beside the rest, and return when it has arrived."""
        ctypes.memmove(host_pointer, device_pointer, size)

    def unpin_one(self) -> bool:
        """Undo the page-locking of one range, so that the main process can free it. False if none is."""
        return False

    def release_cublas(self) -> None:
        """Free the workspaces that torch's own matmuls have allocated."""

    def close(self) -> None:
        """Wait for all work, and free what ``allocate`` did not hand out."""

    def free(self) -> None:
        """Give back the memory of tensors that are gone."""
