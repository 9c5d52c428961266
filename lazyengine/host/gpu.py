"""Finds out which GPU a lease will get, without starting CUDA in this process."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

from lazyengine.host.zerogpu import on_zerogpu

# Starting the driver would stop every later fork from using it, so a throwaway child asks.
_PROBE = """
import json, sys
from ctypes import CDLL, byref, c_int, c_size_t, c_void_p, create_string_buffer
cuda, name = CDLL("libcuda.so.1"), create_string_buffer(256)
major, minor, version, free, total, context = c_int(), c_int(), c_int(), c_size_t(), c_size_t(), c_void_p()
assert cuda.cuInit(0) == 0
assert cuda.cuDeviceGetAttribute(byref(major), 75, 0) == cuda.cuDeviceGetAttribute(byref(minor), 76, 0) == 0
cuda.cuDeviceGetName(name, len(name), 0)
cuda.cuDriverGetVersion(byref(version))
cuda.cuDeviceTotalMem_v2(byref(total), 0)
if sys.argv[1:] and cuda.cuDevicePrimaryCtxRetain(byref(context), 0) == 0:
    cuda.cuCtxSetCurrent(context)
    cuda.cuMemGetInfo_v2(byref(free), byref(total))
capability = 10 * major.value + minor.value
print(json.dumps([name.value.decode(), capability, version.value, total.value, free.value]))
"""
_PROBE_S = 120


class Card(NamedTuple):
    name: str
    capability: int
    cuda_version: int
    total_bytes: int
    free_bytes: int


def limit_connections() -> None:
    """In a worker of our own, before it starts CUDA: two work queues in place of eight, unless told.

    The driver sets each up with the context, which on an H100 takes about 10 ms.
    """
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "2")


def expected_capability() -> int | None:
    """The GPU's compute capability, as 90 for sm_90, or None if the engine will run on the CPU."""
    import torch

    if os.environ.get("LAZYENGINE_DEVICE") == "cpu" or sys.platform != "linux":
        return None
    if on_zerogpu():
        import spaces  # noqa: F401 (patches the call below to describe the workers' GPU)
    elif torch.version.cuda is None:
        return None
    elif not torch.cuda.is_initialized():
        card = probe_card()
        return None if card is None else card.capability
    major, minor = torch.cuda.get_device_capability()
    return 10 * major + minor


def probe_card(measure_free: bool = False) -> Card | None:
    """The first visible GPU, if there is one. Measuring what is free on it takes a context for a moment."""
    from lazyengine.errors import LazyEngineError  # it imports Gradio, which has to wait for `spaces`

    command = [sys.executable, "-I", "-S", "-c", _PROBE]
    if measure_free:
        command.append("free")
    try:
        child = subprocess.run(command, capture_output=True, timeout=_PROBE_S)
    except subprocess.TimeoutExpired as error:
        raise LazyEngineError(
            f"The CUDA driver did not answer within {_PROBE_S} s. Check the GPU with nvidia-smi, or set "
            "LAZYENGINE_DEVICE=cpu."
        ) from error
    return Card(*json.loads(child.stdout)) if child.returncode == 0 else None


def cuda_started() -> bool:
    """Whether anything has started the driver here. torch knows only of its own context."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0


@contextlib.contextmanager
def without_starting_cuda() -> Iterator[None]:
    """Modules ask torch whether there is a GPU. If the driver answered, no later fork could use it."""
    variable = "PYTORCH_NVML_BASED_CUDA_CHECK"
    is_ours = variable not in os.environ
    os.environ.setdefault(variable, "1")
    try:
        yield
    finally:
        if is_ours:
            os.environ.pop(variable, None)
