"""The CUDA driver, through ctypes.

A fresh worker pays tens of milliseconds for its first use of each torch op and of Triton's launcher,
and under a millisecond for these calls. They also release the GIL.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

# Pointers and handles are "p", sizes "z", 32-bit integers "i".
_SIGNATURES = {
    "cuCtxSetCurrent": "p",
    "cuDeviceGet": "pi",
    "cuDeviceGetAttribute": "pii",
    "cuDevicePrimaryCtxRelease_v2": "i",
    "cuDevicePrimaryCtxRetain": "pi",
    "cuEventCreate": "pi",
    "cuEventDestroy_v2": "p",
    "cuEventRecord": "pp",
    "cuEventSynchronize": "p",
    "cuFuncSetAttribute": "pii",
    "cuGraphDestroy": "p",
    "cuGraphExecDestroy": "p",
    "cuGraphInstantiateWithFlags": "ppz",
    "cuGraphLaunch": "pp",
    "cuLaunchKernelEx": "pppp",
    "cuMemFreeHost": "p",
    "cuMemGetInfo_v2": "pp",
    "cuMemHostAlloc": "pzi",
    "cuMemHostRegister_v2": "pzi",
    "cuMemHostUnregister": "p",
    "cuMemcpyDtoHAsync_v2": "ppzp",
    "cuMemcpyHtoDAsync_v2": "ppzp",
    "cuModuleGetFunction": "ppp",
    "cuModuleLoadData": "pp",
    "cuModuleUnload": "p",
    "cuStreamBeginCapture_v2": "pi",
    "cuStreamCreate": "pi",
    "cuStreamDestroy_v2": "p",
    "cuStreamEndCapture": "pp",
    "cuStreamSynchronize": "p",
    "cuStreamWaitEvent": "ppi",
}
_CAPTURE_RELAXED = 2  # CUstreamCaptureMode: other threads go on copying while we capture
_CTYPES = {"p": c_void_p, "z": c_size_t, "i": c_int}
# After one of these the context is lost, and every later call fails with the same code.
_FAULTS = frozenset(
    f"CUDA_ERROR_{name}"
    for name in (
        "ASSERT",
        "CONTAINED",
        "CONTEXT_IS_DESTROYED",
        "ECC_UNCORRECTABLE",
        "HARDWARE_STACK_ERROR",
        "ILLEGAL_ADDRESS",
        "ILLEGAL_INSTRUCTION",
        "INVALID_ADDRESS_SPACE",
        "INVALID_PC",
        "LAUNCH_FAILED",
        "LAUNCH_TIMEOUT",
        "MISALIGNED_ADDRESS",
    )
)


class CudaError(RuntimeError):
    """A call to the driver failed. ``name`` is its code's name, such as CUDA_ERROR_OUT_OF_MEMORY."""

    def __init__(self, function: str, name: str) -> None:
        super().__init__(function, name)
        self.function = function
        self.name = name

    def __str__(self) -> str:
        return f"{self.function} failed with {self.name}"

    @property
    def is_fault(self) -> bool:
        """Whether earlier work has crashed on the device, and this call only reports it."""
        return self.name in _FAULTS

    @property
    def is_out_of_memory(self) -> bool:
        return self.name == "CUDA_ERROR_OUT_OF_MEMORY"


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int * 16))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(LaunchAttribute)),
        ("attribute_count", c_uint),
    )


class Driver:
    """The driver's functions under their C names. Each raises ``CudaError`` on failure."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")

    def __getattr__(self, name: str) -> Any:
        function = getattr(self._library, name)
        function.argtypes = [_CTYPES[kind] for kind in _SIGNATURES[name]]
        function.errcheck = self._check
        setattr(self, name, function)
        return function

    def _check(self, code: int, function: Any, arguments: Any) -> int:
        if code:
            name = c_char_p()
            self._library.cuGetErrorName(code, byref(name))
            raise CudaError(function.__name__, (name.value or b"an unknown error").decode())
        return code

    def create(self, name: str, *arguments: Any) -> int:
        """Call a function whose first argument receives a handle or an address, and return that."""
        result = c_void_p()
        getattr(self, name)(byref(result), *arguments)
        return result.value or 0

    def capture(self, stream: int, work: Callable[[], None]) -> int:
        """Record what ``work`` queues on ``stream``, without running it, as an executable graph."""
        graph = c_void_p()
        self.cuStreamBeginCapture_v2(stream, _CAPTURE_RELAXED)
        try:
            try:
                work()
            except BaseException:
                with contextlib.suppress(CudaError):  # it would only say that the capture is invalid
                    self.cuStreamEndCapture(stream, byref(graph))
                raise
            self.cuStreamEndCapture(stream, byref(graph))
            return self.create("cuGraphInstantiateWithFlags", graph, 0)
        finally:
            if graph:
                self.cuGraphDestroy(graph)

    def attribute(self, attribute: int, device: int) -> int:
        result = c_int()
        self.cuDeviceGetAttribute(byref(result), attribute, device)
        return result.value
