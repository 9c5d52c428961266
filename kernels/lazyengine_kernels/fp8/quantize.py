"""Round each row of activations to FP8 (e4m3), with a scale of its own. So no token affects another.

The kernel and the reference agree bit for bit.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from lazyengine_kernels.runtime.language import jit, pdl_wait, power_of_two, tl
from lazyengine_kernels.runtime.launcher import Launcher

_PER_CODE = 1 / 448  # a row's largest value becomes e4m3's
_MIN_SCALE = 1e-30  # for a row of zeros


class Fp8Rows(NamedTuple):
    """A value is code * scale."""

    codes: Tensor  # [rows, width] e4m3, as bytes
    scales: Tensor  # [rows, 1] fp32

    def values(self) -> Tensor:
        return self.codes.view(torch.float8_e4m3fn).float() * self.scales


def reference(out: Fp8Rows, x: Tensor) -> None:
    x = x.float()
    out.scales.copy_((x.abs().amax(1, keepdim=True) * _PER_CODE).clamp_min(_MIN_SCALE))
    out.codes.copy_((x * out.scales.reciprocal()).to(torch.float8_e4m3fn).view(torch.uint8))


def launch(launcher: Launcher, out: Fp8Rows, x: Tensor) -> None:
    rows, width = x.shape
    block = power_of_two(width)
    warps = min(16, max(4, block // 512))  # not tuned
    launcher(
        _fp8_quantize, (rows,), *out, x, _PER_CODE, _MIN_SCALE, WIDTH=width, BLOCK=block, num_warps=warps
    )


@jit
def _round_to_e4m3(values: tl.tensor) -> tl.tensor:
    """Round to the nearest, ties to even, in fp32. The cast is then exact, however Triton makes it.

    Its own rounds twice on sm_89, by way of fp16, and wrongly in the interpreter.
    """
    sizes = tl.abs(values)
    # Of a number that is 2 ** 20 times as large, fp32 keeps the last bit that e4m3 keeps of this one.
    exponents = tl.maximum(sizes, 2.0**-6).to(tl.int32, bitcast=True) & 0x7F800000
    large = exponents.to(tl.float32, bitcast=True) * 2.0**20
    rounded = (sizes + large - large).to(tl.int32, bitcast=True)
    signs = values.to(tl.int32, bitcast=True) & -0x80000000
    return (rounded | signs).to(tl.float32, bitcast=True).to(tl.float8e4nv)


@jit
def _fp8_quantize(
    codes: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    per_code: tl.tensor,
    min_scale: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    at = tl.arange(0, BLOCK)
    pdl_wait(PDL)
    values = tl.load(x + row * WIDTH + at, at < WIDTH, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)) * per_code, min_scale)
    rounded = _round_to_e4m3(values * tl.div_rn(1.0, scale))
    tl.store(codes + row * WIDTH + at, rounded.to(tl.uint8, bitcast=True), at < WIDTH)
    tl.store(scales + row, scale)
