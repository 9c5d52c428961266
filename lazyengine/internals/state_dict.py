"""A state dict whose tensors transformers reads one by one.

``from_pretrained`` takes each value as ``value[...]``, since it may be a slice of a safetensors file. That is
not documented. With whole tensors, those that it stacks or renames would stay in the dict beside the result.
"""

from __future__ import annotations

from collections.abc import Callable
from types import EllipsisType

from torch import Tensor


class LazyTensor:
    def __init__(self, read: Callable[[], Tensor]) -> None:
        self._read = read

    def __getitem__(self, everything: EllipsisType) -> Tensor:
        return self._read()
