"""Reads an FP8 checkpoint as plain tensors, for modules that know nothing of quantisation."""

from __future__ import annotations

import math
import mmap
from typing import Any

import torch
from torch import Tensor

from lazyengine.errors import InvalidRequest
from lazyengine.host.memory import trim_heap
from lazyengine.weights.checkpoint import ModelSource, list_tensors
from lazyengine.weights.quant.assemble import CheckpointFormat
from lazyengine.weights.quant.config import recognise
from lazyengine.weights.quant.qweight import QuantizedTensor
from lazyengine.weights.tensors import TensorOnDisk


def fp8_format(name: str, config: dict[str, Any]) -> CheckpointFormat | None:
    """The format of this config.json, if all its quantised weights are in an FP8 that we read."""
    try:
        held = recognise(name, config)
    except InvalidRequest:
        return None
    return held if held is not None and all(scheme.bits == 8 for scheme in held.schemes) else None


def list_fp8_tensors(source: ModelSource, held: CheckpointFormat) -> dict[str, TensorOnDisk]:
    """Each matrix joined with its scales, and every other tensor. Integers are tables, as for routing."""
    stored = list_tensors(source)
    integers = {name: tensor for name, tensor in stored.items() if not tensor.dtype.is_floating_point}
    return integers | held.assemble(stored, runs=lambda module: True)


def widen(tensor: TensorOnDisk, dtype: torch.dtype) -> Tensor:
    """A quantised tensor's weights in ``dtype``, or any other as it is stored."""
    if not isinstance(tensor, QuantizedTensor):
        return tensor.read()
    # A mapping of its own goes back to the system once the arena has its copy. malloc would keep much of it.
    memory = mmap.mmap(-1, math.prod(tensor.shape) * dtype.itemsize, access=mmap.ACCESS_COPY)
    values = torch.frombuffer(memory, dtype=dtype).view(tensor.height, -1)
    for rows in tensor.pieces():
        tensor.read_into(values[rows.start : rows.stop], rows.start)
    trim_heap()  # or the pieces' fp32 scratch piles up in a fragmented heap, to near the size of the model
    return values.view(tensor.shape)
