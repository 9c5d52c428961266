"""A device on the CPU whose graphs of torch's ops keep a GPU's rules, for transformers' modules.

A capture changes no tensor and may read none on the host. A replay runs no Python of the model's: only the
ops that were captured, on the same memory and with the same numbers as arguments.
"""

from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lazyengine.device.base import Device

_READS_ON_THE_HOST = {"item", "is_nonzero", "_local_scalar_dense", "equal", "lift_fresh", "lift_fresh_copy"}
_SIZED_BY_VALUES = {"nonzero", "nonzero_numpy", "masked_select", "bincount", "_unique2", "unique_consecutive"}


def emulate_torch_graphs(monkeypatch):
    """For workers that start from now on. It returns their devices."""
    devices = []
    monkeypatch.setattr(
        "lazyengine.worker.worker.open_device", lambda _: devices.append(GraphingDevice()) or devices[-1]
    )
    return devices


class _Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []
        self.overwritten = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if _waits_for_the_device(function.overloadpacket.__name__, args):
            _refuse()
        for place, argument in enumerate(function._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                written = args[place] if place < len(args) else kwargs[argument.name]
                self.overwritten += [(tensor, tensor.clone()) for tensor in tree_leaves(written)]
        result = function(*args, **kwargs)
        self.ops.append((function, args, kwargs, result))
        return result


class _NoCopiesFromTheHost(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.tensor and (kwargs or {}).get("device") is not None:
            _refuse()
        return function(*args, **kwargs or {})


def _waits_for_the_device(name, args):
    if name == "index" or (name.startswith("index_put") and args[2].ndim):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if name.startswith("lift_fresh"):  # a number that Python assigns to a tensor stays on the host
        return args[0].ndim > 0
    return name in _READS_ON_THE_HOST | _SIZED_BY_VALUES or (name == "where" and len(args) == 1)


def _refuse(*_):
    raise RuntimeError("CUDA error: operation not permitted when stream is capturing")


class GraphingDevice(Device):
    captures_torch = True

    def __init__(self):
        super().__init__()
        self.captures = self.replays = 0

    def capture_torch(self, work):
        self.captures += 1
        recording = _Recording()
        with (
            mock.patch("torch.cuda.is_current_stream_capturing", lambda: True),
            mock.patch.object(Tensor, "tolist", _refuse),
            _NoCopiesFromTheHost(),
            recording,
        ):
            work()
        for tensor, values in reversed(recording.overwritten):
            tensor.copy_(values)

        def replay():
            self.replays += 1
            for function, args, kwargs, result in recording.ops:
                for old, new in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
                    if isinstance(old, Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)

        return replay
