"""A CUDA device. torch owns the memory, and all else goes straight to the driver."""

from __future__ import annotations

import ctypes
import logging
import threading
from collections.abc import Callable
from ctypes import byref, c_size_t
from dataclasses import replace

import torch
from torch import Tensor

from lazyengine.backends.native.sizes import Model
from lazyengine.device.base import Device, DeviceEvent, Upload
from lazyengine.device.context import CudaContext
from lazyengine.device.upload import CudaUpload
from lazyengine.errors import LazyEngineError
from lazyengine.host.arena import Arena
from lazyengine.weights.layout import HostWeights
from lazyengine_kernels.runtime.cuda_launcher import CudaLauncher

logger = logging.getLogger("lazyengine")
_MULTIPROCESSORS, _MAJOR, _MINOR = 16, 75, 76  # CUdevice_attribute


class CudaEvent(DeviceEvent):
    def __init__(self, context: CudaContext, stream: int) -> None:
        self._driver, self._stream, self._event = context.driver, stream, context.event()

    def set(self) -> None:
        self._driver.cuEventRecord(self._event, self._stream)

    def wait(self) -> None:
        self._driver.cuEventSynchronize(self._event)


class CudaDevice(Device):
    name = "cuda"
    depth = 2
    launcher: CudaLauncher | None

    def __init__(self, model: Model) -> None:
        super().__init__()
        try:
            self._index = torch.cuda.current_device()
        except (RuntimeError, AssertionError) as error:
            raise LazyEngineError(
                f"torch cannot start CUDA ({error}). Install a build of torch that suits the driver, "
                "or set LAZYENGINE_DEVICE=cpu."
            ) from error
        self._context = CudaContext(self._index)
        self._driver = self._context.driver
        self._stream, self._side = self._context.stream(), self._context.stream()
        self._upload: CudaUpload | None = None
        self._pinning = threading.Lock()
        self._model = model
        self.enter()

    def enter(self) -> None:
        self._context.enter()
        torch.cuda.set_stream(torch.cuda.ExternalStream(self._stream, self._index))

    def _start_launcher(self) -> None:
        target, binaries = self._model.plan.target, self._model.binaries
        if target is None:
            return
        count, major, minor = (
            self._driver.attribute(a, self._context.device) for a in (_MULTIPROCESSORS, _MAJOR, _MINOR)
        )
        if (capability := 10 * major + minor) != target.capability:
            logger.warning(
                "Kernels were compiled for sm_%d, but this GPU is sm_%d. Compiling again, in the lease.",
                *(target.capability, capability),
            )
            target, binaries = replace(target, capability=capability), {}
        if capability >= 80:
            self.launcher = CudaLauncher(self._driver, self._stream, target, count, binaries)
            self.allocated += self.launcher.scratch.nbytes

    def memory(self) -> tuple[int, int]:
        free, total = c_size_t(), c_size_t()
        self._driver.cuMemGetInfo_v2(byref(free), byref(total))
        return free.value, total.value

    def give_back(self, size: int) -> None:
        super().give_back(size)
        torch.cuda.empty_cache()

    def mailbox(self, words: int) -> Tensor:
        memory = (ctypes.c_int64 * words).from_address(self._context.pinned(8 * words))
        return torch.frombuffer(memory, dtype=torch.int64)

    def upload(self, weights: HostWeights) -> Upload:
        memory = self.allocate((len(weights.arena),), torch.uint8)
        self._upload = CudaUpload(self._context, self._stream, weights, memory, self.heartbeat)
        self._start_launcher()
        return self._upload

    def mark(self) -> DeviceEvent:
        return CudaEvent(self._context, self._stream)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        assert self.launcher is not None
        return self.launcher.capture(work)

    def pin_host(self, arena: Arena, start: int, stop: int) -> None:
        with self._pinning:
            if not self._context.tried_to_lock(arena.address + start):
                arena.commit(start, stop)
                self._context.lock(arena.address + start, stop - start)  # if refused, copies are only slower

    def copy_in(self, page: int, host: int, size: int) -> None:
        self._driver.cuMemcpyHtoDAsync_v2(page, host, size, self._stream)

    def copy_out(self, host: int, page: int, size: int) -> None:
        self._driver.cuMemcpyDtoHAsync_v2(host, page, size, self._side)
        self._driver.cuStreamSynchronize(self._side)

    def rest(self) -> bool:
        return self._context.unlock_one()

    def close(self) -> None:
        if self._upload is not None:
            self._upload.abandon()
        self._driver.cuStreamSynchronize(self._stream)
        if self.launcher is not None:
            self.launcher.close()
        self.launcher = self._upload = None

    def free(self) -> None:
        torch.cuda.set_stream(torch.cuda.default_stream(self._index))
        if self._model.plan.target is None:
            torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        self._context.close()
