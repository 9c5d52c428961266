"""The private names of ``spaces``: first the engine's, then the simulator's.

Each function imports ``spaces`` itself, because ``spaces`` decides on import whether it is on ZeroGPU.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any

from lazyengine.internals.names import incompatible, require

_WRAPPERS = "spaces.zero.wrappers"
_WORKER_ERROR = "ZeroGPU worker error"
# What torch raises when it cannot start CUDA. `spaces` passes on only the name of the class.
_CUDA_START_ERRORS = ("RuntimeError", "AcceleratorError", "DeferredCudaCallError")

_TESTED = "0.51.0 to 0.51.3"
_NAMES = {
    "engine": (
        f"{_WRAPPERS}:forked",
        f"release in {_WRAPPERS}",
        f"{_WORKER_ERROR} in {_WRAPPERS}",
        f"process in {_WRAPPERS}:Worker",
        "spaces.zero:default_gpu_size",
        "spaces.zero.client:allow",
        "spaces.zero.client:get_duration_seconds",
        "spaces.zero.decorator:decorated_cache",
    ),
    "simulator": (
        "spaces.config:Config.zero_device_api_url",
        "spaces.config:Config.zerogpu_mmap_autoprune_pattern",
        "spaces.config:Config.zerogpu_offload_dir",
        "spaces.reloading:start_reload_server",
        f"{_WRAPPERS}:Process",
        "spaces.zero.api:sse_stream",
        "spaces.zero.config:get_config",
        "duration_factor in spaces.zero.client",
        "spaces.zero.torch.patching:CUDA_DEVICE_CAPABILITY",
        "spaces.zero.torch.patching:CUDA_DEVICE_NAME",
        "spaces.zero.torch.patching:CUDA_DEVICE_PROPERTIES",
    ),
    "simulated CPU worker": (
        f"{_WRAPPERS}:ThreadPoolExecutor",
        "spaces.zero.torch:init",
        "spaces.zero.torch:move",
        "spaces.zero.torch.patching:cuda_aliases",
        "spaces.zero.torch.patching:tensor_packs",
        "spaces.zero.torch.packing:ZeroGPUTensorPack.path",
    ),
    "simulated Space": ("spaces.zero.gradio:_orig_launch",),
}


def check_spaces(feature: str) -> None:
    require("spaces", _TESTED, _NAMES[feature])


def is_forked_worker() -> bool:
    wrappers = sys.modules.get(_WRAPPERS)
    try:
        return wrappers is not None and wrappers.forked
    except AttributeError:
        raise incompatible("spaces", _TESTED, f"{_WRAPPERS}:forked") from None


def duration_factor(size: Any) -> float:
    """What ``spaces`` multiplies a requested duration by, on a GPU of this size."""
    from spaces.zero import client

    return client.get_duration_seconds(timedelta(seconds=1), size)


def quota_rate(size: Any) -> int:
    """The seconds of quota that a second on a GPU of this size costs. Without one, ``spaces`` chooses."""
    from spaces.zero import default_gpu_size

    return 2 if (size or default_gpu_size()) == "xlarge" else 1


def forget_decorated(*functions: Callable[..., Any]) -> None:
    """``spaces`` keeps each function for good, both as it was given and as it was decorated."""
    from spaces.zero import decorator

    for function in functions:
        decorator.decorated_cache.pop(function, None)


def worker_being_forked() -> BaseProcess:
    """For a hook that runs at a fork of ``spaces``. The process has its pid once the hooks have run."""
    return _local_in_wrappers("self", traceback.walk_stack(sys._getframe())).process


def after_report(callback: Callable[[], None]) -> None:
    """In a fresh worker, have ``callback`` called once the scheduler has been told the worker's pid."""
    from spaces.zero import client

    allow = client.allow

    def allow_and_call(*args: Any, **kwargs: Any) -> None:
        allow(*args, **kwargs)
        callback()

    vars(client)["allow"] = allow_and_call


def is_worker_error(error: BaseException) -> bool:
    """Whether ``spaces`` raised this because a worker died or failed."""
    return getattr(error, "title", "") == _WORKER_ERROR


def is_cuda_error(error: BaseException) -> bool:
    """Whether ``spaces`` raised this because torch did, in a worker that it was starting or had started."""
    return is_worker_error(error) and getattr(error, "message", "") in _CUDA_START_ERRORS


def release_lease_behind(error: BaseException) -> bool:
    """Release the lease that ``spaces`` held when ``error`` passed through it. False if it held none."""
    if (release := _local_in_wrappers("release", traceback.walk_tb(error.__traceback__))) is None:
        return False
    with contextlib.suppress(Exception):
        release(fail=True, allow_404=True)
    return True


def _local_in_wrappers(name: str, frames: Iterable[tuple[FrameType, int]]) -> Any:
    """That variable in the first of the wrappers' frames to have it, or None."""
    for frame, _ in frames:
        if frame.f_globals.get("__name__") == _WRAPPERS and name in frame.f_locals:
            return frame.f_locals[name]
    return None


def zerogpu_environment(scheduler_url: str, folder: str) -> dict[str, str]:
    """The variables that put ``spaces`` in ZeroGPU mode, and keep it from deleting outside ``folder``."""
    return {
        "SPACES_ZERO_GPU": "true",
        "SPACES_ZERO_DEVICE_API_URL": scheduler_url,
        "ZEROGPU_V2": "true",
        # `spaces` empties this folder.
        "ZEROGPU_OFFLOAD_DIR": os.path.join(folder, "tensors"),
        # `spaces` deletes the weight files that match this pattern.
        "ZEROGPU_MMAP_AUTOPRUNE_PATTERN": os.path.join(folder, "nothing"),
    }


def reconnect(worker_process: type) -> None:
    """Take the scheduler and the folder from the environment again, and fork workers as this class."""
    from spaces.config import Config
    from spaces.zero import wrappers

    Config.zero_device_api_url = os.environ["SPACES_ZERO_DEVICE_API_URL"]
    Config.zerogpu_offload_dir = os.environ["ZEROGPU_OFFLOAD_DIR"]
    vars(wrappers)["Process"] = worker_process


def silence_debug_output() -> None:
    from spaces.zero import wrappers

    vars(wrappers)["debug"] = lambda *args: None


def disable_reload_server() -> None:
    """On a Space, Gradio starts a second server, on a fixed port, that runs whatever code it is sent."""
    from spaces import reloading

    vars(reloading)["start_reload_server"] = lambda *args, **kwargs: None


def describe_gpu(name: str, capability: tuple[int, int], duration_factor: float) -> None:
    """Set what the main process is told of the workers' GPU."""
    from spaces.zero import config
    from spaces.zero.torch import patching

    config.get_config()["duration_factor"] = duration_factor
    vars(patching).update(CUDA_DEVICE_NAME=name, CUDA_DEVICE_CAPABILITY=capability)
    major, minor = capability
    vars(patching.CUDA_DEVICE_PROPERTIES).update(name=name, major=major, minor=minor)


def wrap_queue_reader(wrapper: Callable[[Any, Any], Iterator[Any]]) -> None:
    """A queued call will read ``wrapper(response, events)`` in place of the scheduler's events."""
    from spaces.zero import api

    read_events = api.sse_stream
    vars(api)["sse_stream"] = lambda response: wrapper(response, read_events(response))


def wrap_launch(decorator: Callable[[Any], Any]) -> None:
    """Decorate the ``Blocks.launch`` that ``spaces`` calls after it has packed tensors and reported."""
    from spaces.zero import gradio

    gradio._orig_launch = decorator(gradio._orig_launch)


def replace_worker_start(start_gpu: Callable[[], None], load_tensors: Callable[[], None]) -> None:
    """Replace the two steps of a worker's start that need a GPU."""
    from spaces.zero import torch

    vars(torch).update(init=lambda nvidia_uuid: start_gpu(), move=lambda callback=None: load_tensors())


def initialize_task_threads_with(initializer: Callable[[], object]) -> None:
    """Call it in a worker, where ``spaces`` makes an executor only to run the decorated function."""
    from spaces.zero import wrappers

    vars(wrappers)["ThreadPoolExecutor"] = functools.partial(ThreadPoolExecutor, initializer=initializer)


def tensors_in_memory() -> list[tuple[Any, Any]]:
    """Each fake "cuda" tensor whose values ``launch()`` has not packed to disk, with those values."""
    from spaces.zero.torch import patching

    return [(fake, values) for fake, values in patching.cuda_aliases.items() if values is not None]


def tensors_on_disk() -> Iterator[tuple[str, list[tuple[list[Any], Any, int]]]]:
    """Each file that ``launch()`` packed, with its tensors as (fakes, a tensor of that layout, offset)."""
    from spaces.zero.torch import patching

    for pack in patching.tensor_packs:
        tensors = []
        offset = 0
        for like, size, padded_size in itertools.chain(*pack.batches, pack.big_tensors):
            if size:
                tensors.append((pack.fakes[like], like, offset))
            offset += padded_size
        if tensors:
            yield pack.path(), tensors
