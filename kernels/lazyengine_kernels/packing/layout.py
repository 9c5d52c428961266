"""How a quantised matrix lies in memory. dequant.py is how kernels read it.

A row holds its codes (the quantised values) and then a *word* for each quantisation group, so rows can
be sliced and interleaved like those of any matrix. The codes are held in *units*. Eight units are a *run*,
which one thread loads at once.

- FP8: a unit is one byte and one column. A word is an fp32 scale.
- int4: a unit is 16 bits, and its four nibbles are its *planes*. Plane j of a run's unit i is column 8j + i
  of that run, since tensor cores give a thread columns that lie eight apart. A word is an fp16 scale and then
  an fp16 zero point.
- NVFP4: units and planes are int4's, but a plane is an e2m1 float whose sign lies apart from its magnitude.
  A word is one byte: the e4m3 scale times 128, as an fp16's exponent and first three bits of fraction. That
  holds every scale exactly, and none as a denormal. The row ends in an fp32 *row scale*.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lazyengine_kernels.runtime.language import cdiv
from lazyengine_kernels.runtime.launcher import Target

_SECTOR = 32  # the bytes that a GPU reads from memory at once. Rows are padded to a multiple.

NVFP4_GROUP = 16
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)  # by code
# For each plane of an NVFP4 unit, the bit that holds its sign, and the lowest of its magnitude's three. In
# the first two they lie as far apart as in a bf16 or an fp32, so that one shift moves both into place.
_E2M1_BITS = ((15, 6), (12, 3), (14, 9), (13, 0))


@dataclass(frozen=True)
class PackedConstants:
    """A ``PackedLayout`` as a kernel's compile-time argument. It is no tuple, which Triton would flatten."""

    planes: int
    inputs: int
    units: int  # in a row
    group: int
    stride: int  # bytes from row to row
    native: bool  # the GPU has an instruction that converts FP8
    nvfp4: bool
    row_scale_offset: int  # in bytes
    # `_E2M1_BITS`, with a hexadecimal digit for each plane, so that a tensor of planes can look them up.
    sign_bits: int = sum(sign << 4 * plane for plane, (sign, _) in enumerate(_E2M1_BITS))
    magnitude_bits: int = sum(low << 4 * plane for plane, (_, low) in enumerate(_E2M1_BITS))


class PackedLayout(NamedTuple):
    """A weight is (code - zero) * scale. ``inputs`` is a multiple of 32.

    So is ``group``, except in NVFP4, which is 4 bits in groups of 16.
    """

    bits: int
    inputs: int
    group: int

    @property
    def is_nvfp4(self) -> bool:
        return self.bits == 4 and self.group == NVFP4_GROUP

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
        used = self._row_scale_offset + 4 if self.is_nvfp4 else self._words_end
        return cdiv(used, _SECTOR) * _SECTOR

    @property
    def _words_end(self) -> int:
        return self.code_bytes + self.groups * (1 if self.is_nvfp4 else 4)

    @property
    def _row_scale_offset(self) -> int:
        return cdiv(self._words_end, 4) * 4

    def constants(self, target: Target) -> PackedConstants:
        native = target.capability >= 89 and not target.portable
        return PackedConstants(
            planes=self.planes,
            inputs=self.inputs,
            units=self.inputs // self.planes,
            group=self.group,
            stride=self.row_bytes,
            native=native,
            nvfp4=self.is_nvfp4,
            row_scale_offset=self._row_scale_offset,
        )

    def pack(
        self,
        rows: Tensor,
        values: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        row_scales: Tensor | None = None,
    ) -> None:
        """With ``row_scales``, which NVFP4 has, each of the ``scales`` is its row's times an e4m3 value."""
        if row_scales is not None:
            self._pack_nvfp4(rows, values, scales, row_scales)
            return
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
        if self.is_nvfp4:
            return self._unpack_nvfp4(rows)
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

    def _pack_nvfp4(self, rows: Tensor, values: Tensor, scales: Tensor, row_scales: Tensor) -> None:
        codes, words = self._parts(rows)
        # Adding half of the last bit that is kept undoes the rounding in the product and in this quotient.
        halves = (scales / row_scales * 128).nan_to_num_(0).half().view(torch.int16)
        words.copy_(halves + 64 >> 7)
        if not words.all():  # kernels read a word of zero as a small scale
            values = values * (words != 0).repeat_interleave(self.group, 1)
        planes = values.unflatten(1, (-1, 4, 8)).short().unbind(2)
        units = torch.zeros_like(planes[0])
        for plane, (sign, low) in zip(planes, _E2M1_BITS, strict=True):
            units |= plane >> 3 << sign | (plane & 7) << low
        codes.view(torch.int16).copy_(units.flatten(1))
        self._row_scales(rows).copy_(row_scales)

    def _unpack_nvfp4(self, rows: Tensor) -> Tensor:
        codes, words = self._parts(rows)
        units = codes.view(torch.int16).unflatten(1, (-1, 8))
        # With its bits moved into an fp16, a code is 2 ** -14 times its value.
        planes = [(units << 15 - sign) & -0x8000 | (units >> low & 7) << 9 for sign, low in _E2M1_BITS]
        values = torch.stack(planes, 2).view(torch.float16).float().view(len(rows), -1, self.group)
        scales = (words.short() << 7).view(torch.float16).float() * 2**7 * self._row_scales(rows)
        return values.mul_(scales[:, :, None]).flatten(1)

    def _row_scales(self, rows: Tensor) -> Tensor:
        return rows[:, self._row_scale_offset : self._row_scale_offset + 4].view(torch.float32)

    def _parts(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return rows[:, : self.code_bytes], rows[:, self.code_bytes : self._words_end]
