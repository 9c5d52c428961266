"""Workers without a GPU: what was put on "cuda" becomes a plain CPU tensor, and "cuda" means the CPU.

Plain tensors need no emulation, so they work at full speed in any thread. Only the thread that runs the
decorated function pays for translating device names.
"""

import functools
import itertools
import mmap
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import spaces.zero.torch
import torch
from spaces.zero import wrappers
from spaces.zero.torch import patching
from spaces.zero.torch.packing import ZeroGPUTensorPack
from torch.overrides import TorchFunctionMode

# Spaces call these in passing, and the real ones raise without a GPU. `is_available` is not among them:
# code that asks is better off knowing.
_HARMLESS = (
    "cudart",
    "current_device",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "synchronize",
)


def install() -> None:
    """Replace the two steps of a worker's start that need a GPU. Call it in the main process."""
    stand_ins = {name: getattr(torch.cuda, name) for name in _HARMLESS}

    def init(nvidia_uuid: str) -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        vars(torch.cuda).update(stand_ins)
        vars(torch)["Generator"] = _Generator
        # In a worker, `spaces` makes an executor only to run the decorated function.
        vars(wrappers)["ThreadPoolExecutor"] = functools.partial(
            ThreadPoolExecutor, initializer=_CudaMeansCpu().__enter__
        )

    vars(spaces.zero.torch).update(init=init, move=_fill_placeholders)


def _fill_placeholders(callback: Callable[[int], object] | None = None) -> None:
    for placeholder, original in patching.cuda_aliases.items():
        if original is not None:
            placeholder.data = original
    for pack in patching.tensor_packs:
        _unpack(pack)


def _unpack(pack: ZeroGPUTensorPack) -> None:
    """Map what `launch()` packed to disk, privately, so that one worker's writes reach no other."""
    if pack.total_size == 0:
        return
    with open(pack.path(), "rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    offset = 0
    for like, size, padded_size in itertools.chain(*pack.batches, pack.big_tensors):
        if size:
            flat = torch.frombuffer(mapped, dtype=like.dtype, count=like.numel(), offset=offset)
            for placeholder in pack.fakes[like]:
                placeholder.data = flat.as_strided(like.shape, like.stride())
        offset += padded_size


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
