"""Workers without a GPU: what was put on "cuda" becomes a plain CPU tensor, and "cuda" means the CPU.

Plain tensors need no emulation, so they work at full speed in any thread. Only the thread that runs the
decorated function pays for translating device names.
"""

import mmap
import os
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lazyengine.internals import spaces as spaces_internals

# Apps call these functions of `torch.cuda`, which raise without a GPU, so a worker keeps the fakes of
# `spaces`. Not so for `is_available`: code that asks should learn that there is no GPU.
_KEPT_FAKES = (
    "cudart",
    "current_device",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "synchronize",
)


def install() -> None:
    """Replace the two steps of a worker's start that need a GPU. Call it in the main process."""
    spaces_internals.check_spaces("simulated CPU worker")
    stand_ins = {name: getattr(torch.cuda, name) for name in _KEPT_FAKES}

    def start_cpu() -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        vars(torch.cuda).update(stand_ins)
        vars(torch)["Generator"] = _Generator
        spaces_internals.initialize_task_threads_with(_CudaMeansCpu().__enter__)

    spaces_internals.replace_worker_start(start_cpu, _fill_fake_tensors)


def _fill_fake_tensors() -> None:
    for fake, values in spaces_internals.tensors_in_memory():
        fake.data = values
    for path, tensors in spaces_internals.tensors_on_disk():
        with open(path, "rb") as file:
            # A private mapping, so that one worker's writes reach no other.
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        for fakes, like, offset in tensors:
            flat = torch.frombuffer(mapped, dtype=like.dtype, count=like.numel(), offset=offset)
            for fake in fakes:
                fake.data = flat.as_strided(like.shape, like.stride())


def _on_cpu(device: Any) -> Any:
    if isinstance(device, str | torch.device):
        return "cpu" if str(device).startswith("cuda") else device
    return "cpu" if type(device) is int else device  # a bare index names a GPU


class _CudaMeansCpu(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.Tensor.cuda or func is torch.Tensor.pin_memory:
            return args[0]
        kwargs = dict(kwargs or {})
        kwargs.pop("pin_memory", None)
        if "device" in kwargs:
            kwargs["device"] = _on_cpu(kwargs["device"])
        if func is torch.Tensor.to and len(args) > 1:
            args = args[0], _on_cpu(args[1]), *args[2:]
        return func(*args, **kwargs)


_RealGenerator = torch.Generator


class _AnyGenerator(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _RealGenerator)


class _Generator(metaclass=_AnyGenerator):
    """Stands in for ``torch.Generator``, whose constructor no function mode sees."""

    def __new__(cls, device: Any = "cpu") -> Any:
        return _RealGenerator(_on_cpu(device))
