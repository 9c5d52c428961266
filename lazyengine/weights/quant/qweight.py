"""Quantised rows in one plain form, between whatever makes them and the layout that kernels read."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lazyengine.weights.tensors import TensorOnDisk
from lazyengine_kernels.packing.layout import E2M1, NVFP4_GROUP

# A packed row has a multiple of this many columns, and so has a group, except NVFP4's.
GRAIN = 32


class QuantScheme(NamedTuple):
    bits: int  # 4 for integers and NVFP4, or 8 for FP8 (e4m3fn)
    group: int  # the columns that share a scale, of which a row's last group may have fewer

    @property
    def name(self) -> str:
        """As ``quantization`` calls it."""
        return "nvfp4" if self == NVFP4 else "int4" if self.bits == 4 else "fp8"


NVFP4 = QuantScheme(4, NVFP4_GROUP)


class QuantizedRows(NamedTuple):
    """A weight is (value - zero) * scale."""

    values: Tensor  # [rows, columns]: uint8 from 0 to 15, or float8_e4m3fn
    scales: Tensor  # [rows, groups] fp32
    zeros: Tensor | None = None  # like the scales. Only int4 has them.
    # [rows, 1] fp32, in NVFP4 alone. Its values are e2m1 codes, and a scale is its row's times an e4m3 value.
    row_scales: Tensor | None = None

    def weights(self, group: int) -> Tensor:
        def spread(by_group: Tensor) -> Tensor:
            return by_group.repeat_interleave(group, dim=1)[:, : self.values.shape[1]]

        values = self.values.float() if self.row_scales is None else torch.tensor(E2M1)[self.values.int()]
        return (values if self.zeros is None else values - spread(self.zeros)) * spread(self.scales)


@dataclass(frozen=True, eq=False)
class QuantizedTensor(TensorOnDisk, ABC):
    """A matrix that a checkpoint holds as codes. Its shape is the matrix's own, [outputs, inputs]."""

    scheme: QuantScheme

    @abstractmethod
    def read_codes(self, first_row: int, count: int) -> QuantizedRows:
        """Any thread may call it. It needs memory in proportion to ``count``."""

    def read_order(self) -> Tensor | None:
        """If groups are not runs of neighbouring columns: the column that each column of codes stands for."""
        return None

    def read_into(self, out: Tensor, first_row: int) -> None:
        rows = self.read_codes(first_row, len(out)).weights(self.scheme.group)
        order = self.read_order()
        out.copy_(rows if order is None else rows[:, order.argsort()])
