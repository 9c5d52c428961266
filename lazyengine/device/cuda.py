"""A CUDA device. torch owns the memory, and all else goes straight to the driver."""

from __future__ import annotations

import ctypes
import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_size_t
from dataclasses import replace

import torch
from torch import Tensor

from lazyengine.device.base import Device, DeviceEvent, Upload
from lazyengine.device.context import CudaContext
from lazyengine.device.torch_graphs import TorchGraphs
from lazyengine.device.upload import CudaUpload
from lazyengine.errors import LazyEngineError
from lazyengine.host.arena import Arena
from lazyengine.weights.layout import HostWeights
from lazyengine_kernels.runtime.compiler import Binary
from lazyengine_kernels.runtime.cuda_launcher import CudaLauncher
from lazyengine_kernels.runtime.features import DriverFeatures
from lazyengine_kernels.runtime.launcher import Target, Variant

logger = logging.getLogger("lazyengine")
# CUdevice_attribute
_MULTIPROCESSORS = 16
_MAJOR, _MINOR = 75, 76


class CudaEvent(DeviceEvent):
    def __init__(self, context: CudaContext, stream: int) -> None:
        self._driver = context.driver
        self._stream = stream
        self._event = context.event()

    def record(self) -> None:
        self._driver.cuEventRecord(self._event, self._stream)

    def wait(self) -> None:
        self._driver.cuEventSynchronize(self._event)


class CudaDevice(Device):
    name = "cuda"
    depth = 2
    captures_torch = True
    launcher: CudaLauncher | None

    def __init__(
        self,
        target: Target | None,
        binaries: Mapping[Variant, Binary],
        features: DriverFeatures | None = None,
    ) -> None:
        """``binaries`` were compiled for ``target``. Without one, ops take their torch references."""
        super().__init__()
        try:
            self._index = torch.cuda.current_device()
        except (RuntimeError, AssertionError) as error:
            raise LazyEngineError(
                f"torch cannot start CUDA ({error}). Install a build of torch that suits the driver, "
                "or set LAZYENGINE_DEVICE=cpu."
            ) from error
        self._context = CudaContext(self._index, features)
        self._driver = self._context.driver
        self._stream = self._context.stream()
        self._save_stream = self._context.stream()
        self._uploads: list[CudaUpload] = []
        self._torch_graphs = TorchGraphs(self._driver, self._stream, self._index)
        self._pinning = threading.Lock()
        self._target = target
        self._binaries = binaries
        self.enter()

    def enter(self) -> None:
        self._context.enter()
        torch.cuda.set_stream(torch.cuda.ExternalStream(self._stream, self._index))

    def _start_launcher(self) -> None:
        target = self._target
        binaries = self._binaries
        if target is None:
            return
        multiprocessors = self._driver.attribute(_MULTIPROCESSORS, self._context.device)
        major, minor = (self._driver.attribute(part, self._context.device) for part in (_MAJOR, _MINOR))
        if (capability := 10 * major + minor) != target.capability:
            logger.warning(
                "Kernels were compiled for sm_%d, but this GPU is sm_%d. Compiling again, in the lease.",
                target.capability,
                capability,
            )
            target = replace(target, capability=capability)
            binaries = {}
        if capability >= 80:
            self.launcher = CudaLauncher(
                self._driver, self._stream, target, multiprocessors, binaries, self._context.features
            )
            self.allocated += self.launcher.scratch.nbytes

    def memory(self) -> tuple[int, int]:
        free, total = c_size_t(), c_size_t()
        self._driver.cuMemGetInfo_v2(byref(free), byref(total))
        return free.value, total.value

    def give_back(self, size: int) -> None:
        super().give_back(size)
        torch.cuda.empty_cache()

    def pinned_words(self, words: int) -> Tensor:
        memory = (ctypes.c_int64 * words).from_address(self._context.pinned(8 * words))
        return torch.frombuffer(memory, dtype=torch.int64)

    def upload(self, weights: HostWeights) -> Upload:
        memory = self.allocate((len(weights.arena),), torch.uint8)
        self._uploads.append(CudaUpload(self._context, self._stream, weights, memory, self.heartbeat))
        if len(self._uploads) == 1:
            self._start_launcher()
        return self._uploads[-1]

    def event(self) -> DeviceEvent:
        return CudaEvent(self._context, self._stream)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        assert self.launcher is not None
        return self.launcher.capture(work)

    def capture_torch(self, work: Callable[[], None]) -> Callable[[], None]:
        return self._torch_graphs.capture(work)

    def pin_host(self, arena: Arena, start: int, stop: int) -> None:
        with self._pinning:
            if self._context.features.page_locking.usable and not self._context.is_locked(
                arena.address + start
            ):
                arena.prefault(start, stop)
                self._context.lock(arena.address + start, stop - start)  # if refused, copies are only slower

    def unpin_host(self, arena: Arena) -> None:
        with self._pinning:
            self._context.unlock(arena.address)

    @contextmanager
    def ahead_of_upload(self) -> Iterator[None]:
        with ExitStack() as pauses:
            for upload in self._uploads:
                pauses.enter_context(upload.paused)
            yield

    def copy_in(self, device_pointer: int, host_pointer: int, size: int) -> None:
        self._driver.cuMemcpyHtoDAsync_v2(device_pointer, host_pointer, size, self._stream)

    def copy_out(self, host_pointer: int, device_pointer: int, size: int) -> None:
        self._driver.cuMemcpyDtoHAsync_v2(host_pointer, device_pointer, size, self._save_stream)
        self._driver.cuStreamSynchronize(self._save_stream)

    def unpin_one(self) -> bool:
        return self._context.unlock_one()

    def release_cublas(self) -> None:
        torch._C._cuda_clearCublasWorkspaces()

    def close(self) -> None:
        for upload in self._uploads:
            upload.abandon()
        self._driver.cuStreamSynchronize(self._stream)
        self._torch_graphs.close()
        if self.launcher is not None:
            self.launcher.close()
        self.launcher = None
        self._uploads = []

    def free(self) -> None:
        torch.cuda.set_stream(torch.cuda.default_stream(self._index))
        if self._target is None:
            self.release_cublas()
        torch.cuda.empty_cache()
        self._context.close()
