"""Finds out which GPU a lease will get, without starting CUDA in this process."""

from __future__ import annotations

import os
import subprocess
import sys

# Starting the driver would stop every later fork from using it, so a throwaway child asks.
_PROBE = """
import ctypes
cuda, major, minor = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
assert cuda.cuInit(0) == 0
assert cuda.cuDeviceGetAttribute(ctypes.byref(major), 75, 0) == 0
assert cuda.cuDeviceGetAttribute(ctypes.byref(minor), 76, 0) == 0
print(10 * major.value + minor.value)
"""


def on_zerogpu() -> bool:
    return os.environ.get("SPACES_ZERO_GPU", "").lower() in ("1", "t", "true")


def in_zerogpu_worker() -> bool:
    """Whether this is a process that ``spaces`` forked for a decorated function, ours or an author's."""
    return on_zerogpu() and getattr(sys.modules.get("spaces.zero.wrappers"), "forked", False)


def announce() -> None:
    """ZeroGPU stops a Space that launches with no decorated function, and an engine may be built later."""
    if on_zerogpu():
        import spaces

        spaces.GPU(_placeholder)


def _placeholder() -> None:
    pass


def expected_gpu() -> int | None:
    """The GPU's compute capability, as 90 for sm_90, or None if the engine will run on the CPU."""
    import torch

    if os.environ.get("LAZYENGINE_DEVICE") == "cpu" or sys.platform != "linux":
        return None
    if on_zerogpu():
        import spaces  # noqa: F401 (patches the call below to describe the workers' GPU)
    elif torch.version.cuda is None:
        return None
    elif not torch.cuda.is_initialized():
        child = subprocess.run([sys.executable, "-I", "-S", "-c", _PROBE], capture_output=True, timeout=120)
        return int(child.stdout) if child.returncode == 0 else None
    major, minor = torch.cuda.get_device_capability()
    return 10 * major + minor
