"""Dequantise a whole weight to 16 bits. With many rows, this and ``matmul`` beat ``quant_matmul``."""

from __future__ import annotations

from torch import Tensor

from lazyengine_kernels.packing.dequant import dequantize, fetch, fetch_row_scales, plane_shifts
from lazyengine_kernels.packing.layout import PackedLayout
from lazyengine_kernels.runtime.language import cdiv, jit, pdl_wait, tl
from lazyengine_kernels.runtime.launcher import Launcher

_ROWS, _COLUMNS = 8, 1024


def reference(out: Tensor, weight: Tensor, packing: PackedLayout) -> None:
    out.copy_(packing.unpack(weight))


def launch(launcher: Launcher, out: Tensor, weight: Tensor, packing: PackedLayout) -> None:
    grid = (cdiv(len(out), _ROWS) * cdiv(packing.inputs, _COLUMNS),)
    launcher(
        _unpack, grid, out, weight, len(out), PACKING=packing.constants(launcher.target), N=_ROWS, K=_COLUMNS
    )


@jit
def _unpack(
    out: tl.tensor,
    weight: tl.tensor,
    outputs: tl.tensor,
    PACKING: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    U: tl.constexpr = K // PACKING.planes
    start = tl.program_id(0) % tl.cdiv(PACKING.inputs, K) * U
    # Past the end, programs repeat the last row.
    n = tl.minimum(tl.program_id(0) // tl.cdiv(PACKING.inputs, K) * N + tl.arange(0, N), outputs - 1)
    n = n.to(tl.int64)[:, None]
    codes, words = fetch(weight + n * PACKING.stride, start, PACKING, U, True)
    row_scales = fetch_row_scales(weight + n * PACKING.stride, PACKING)
    pdl_wait(PDL)
    k = start * PACKING.planes + tl.arange(0, K)[None, :]
    tl.store(
        out + n * PACKING.inputs + k,
        dequantize(codes, words, plane_shifts(weight, PACKING), PACKING) * row_scales,
        k < PACKING.inputs,
    )
