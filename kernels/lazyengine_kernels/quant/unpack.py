"""A quantised weight in 16 bits. For a product of many rows, this and ``matmul`` beat ``quant_matmul``."""

from __future__ import annotations

from torch import Tensor

from lazyengine_kernels.packing.dequant import decode, fetch, plane_shifts
from lazyengine_kernels.packing.layout import PackedLayout
from lazyengine_kernels.runtime.language import cdiv, jit, pdl_wait, tl
from lazyengine_kernels.runtime.launcher import Launcher

_ROWS, _COLUMNS = 8, 1024


def reference(out: Tensor, weight: Tensor, packing: PackedLayout) -> None:
    out.copy_(packing.unpack(weight))


def launch(gpu: Launcher, out: Tensor, weight: Tensor, packing: PackedLayout) -> None:
    grid = (cdiv(len(out), _ROWS) * cdiv(packing.inputs, _COLUMNS),)
    gpu(_unpack, grid, out, weight, len(out), FORM=packing.form(gpu.target), N=_ROWS, K=_COLUMNS)


@jit
def _unpack(
    out: tl.tensor,
    weight: tl.tensor,
    outputs: tl.tensor,
    FORM: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    U: tl.constexpr = K // FORM.planes
    start = tl.program_id(0) % tl.cdiv(FORM.inputs, K) * U
    # Past the end, programs repeat the last row.
    n = tl.minimum(tl.program_id(0) // tl.cdiv(FORM.inputs, K) * N + tl.arange(0, N), outputs - 1)
    n = n.to(tl.int64)[:, None]
    codes, words = fetch(weight + n * FORM.stride, start, FORM, U, True)
    pdl_wait(PDL)
    k = start * FORM.planes + tl.arange(0, K)[None, :]
    tl.store(out + n * FORM.inputs + k, decode(codes, words, plane_shifts(weight), FORM), k < FORM.inputs)
