"""How a quantised matrix lies in memory. dequant.py is how kernels read it.

A row holds its codes (the quantised values) and then a 32-bit *word* for each quantisation group, so rows can
be sliced and interleaved like those of any matrix. The codes are held in *units*. Eight units are a *run*,
which one thread loads at once.

- FP8: a unit is one byte and one column. A word is an fp32 scale.
- 4 bits: a unit is 16 bits, and its four nibbles are its *planes*. Plane j of a run's unit i is column 8j + i
  of that run, since tensor cores give a thread columns that lie eight apart. A word is an fp16 scale and then
  an fp16 zero point.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lazyengine_kernels.runtime.language import cdiv
from lazyengine_kernels.runtime.launcher import Target

_SECTOR = 32  # the bytes that a GPU reads from memory at once. Rows are padded to a multiple.


@dataclass(frozen=True)
class PackedConstants:
    """A ``PackedLayout`` as a kernel's compile-time argument. It is no tuple, which Triton would flatten."""

    planes: int
    inputs: int
    units: int  # in a row
    group: int
    stride: int  # bytes from row to row
    native: bool  # the GPU has an instruction that converts FP8


class PackedLayout(NamedTuple):
    """A weight is (code - zero) * scale. ``inputs`` and ``group`` are multiples of 32."""

    bits: int
    inputs: int
    group: int

    @property
    def planes(self) -> int:
        return 4 if self.bits == 4 else 1

    @property
    def groups(self) -> int:
        return cdiv(self.inputs, self.group)

    @property
    def code_bytes(self) -> int:
        return self.inputs * self.bits // 8

    @property
    def row_bytes(self) -> int:
        return cdiv(self.code_bytes + 4 * self.groups, _SECTOR) * _SECTOR

    def constants(self, target: Target) -> PackedConstants:
        native = target.capability >= 89 and not target.portable
        return PackedConstants(
            self.planes, self.inputs, self.inputs // self.planes, self.group, self.row_bytes, native
        )

    def pack(self, rows: Tensor, values: Tensor, scales: Tensor, zeros: Tensor | None) -> None:
        codes, words = self._parts(rows)
        if zeros is None:
            codes.copy_(values.view(torch.uint8))
            words.view(torch.float32).copy_(scales)
            return
        # Eight columns at a time, as the bytes of one integer: [rows, runs, 2 bytes of a unit, 2 nibbles].
        eights = values.contiguous().view(torch.int64).unflatten(1, (-1, 2, 2))
        low, high = (eights[..., 0] | eights[..., 1] << 4).view(torch.uint8).unflatten(2, (2, 8)).unbind(2)
        codes.view(torch.int16).copy_((high.short() << 8 | low).flatten(1))
        words.view(torch.float16).copy_(torch.stack((scales, zeros), 2).flatten(1))

    def unpack(self, rows: Tensor) -> Tensor:
        """The dequantised weights, in fp32."""
        codes, words = self._parts(rows)
        if self.bits == 8:
            # With its bits moved into an fp16, a code is a 256th of its value. torch's own cast is slower.
            halves = (codes.view(torch.int8).short() << 7).bitwise_and_(-0x4080).view(torch.float16)
            values, scales, zeros = halves.float(), words.view(torch.float32) * 256, None
        else:
            units = codes.view(torch.int16).unflatten(1, (-1, 8))
            values = torch.stack([units >> 4 * j for j in range(4)], 2).bitwise_and_(15).flatten(1).float()
            scales, zeros = words.view(torch.float16).float().unflatten(1, (-1, 2)).unbind(2)
        whole = self.inputs // self.group
        for part, groups in (
            (values[:, : whole * self.group].unflatten(1, (whole, self.group)), slice(whole)),
            (values[:, None, whole * self.group :], slice(-1, None)),
        ):
            if zeros is not None:
                part -= zeros[:, groups, None]
            part *= scales[:, groups, None]
        return values

    def _parts(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return rows[:, : self.code_bytes], rows[:, self.code_bytes : self.code_bytes + 4 * self.groups]
