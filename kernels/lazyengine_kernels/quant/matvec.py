"""``matvec`` for a quantised weight, which it decodes in registers.

It fuses no norm. Every program reads the whole input, which in fp32 and with gains would outweigh its codes.
"""

from __future__ import annotations

from torch import Tensor

from lazyengine_kernels.linear.matmul import Linear, reference
from lazyengine_kernels.linear.matvec import MatvecTile, finish
from lazyengine_kernels.packing.dequant import fetch, sum_runs
from lazyengine_kernels.packing.layout import PackedLayout
from lazyengine_kernels.runtime.language import cdiv, jit, pdl_wait, power_of_two, tl
from lazyengine_kernels.runtime.launcher import Launcher

__all__ = ["launch", "reference"]

_WARP_UNITS = 32 * 8


def count_warps(columns: int, packing: PackedLayout) -> int:
    """So many give each thread one run of each row."""
    return min(16, cdiv(columns, _WARP_UNITS * packing.planes))


def choose_tile(outputs: int, packing: PackedLayout) -> MatvecTile:
    """Measured on an H100 by benchmarks/tune_packed.py, for models 4,096 to 5,376 wide."""
    rows, columns = (4, 2048) if packing.bits == 4 else (2, 1024)
    columns = min(columns if packing.inputs < 8192 else 2 * columns, power_of_two(packing.inputs))
    warps = count_warps(columns, packing)
    return MatvecTile(rows if warps > 1 else 8, columns, warps)


def launch(gpu: Launcher, out: Tensor, x: Tensor, linear: Linear, accumulate: bool = False) -> None:
    assert linear.packing is not None
    outputs = len(linear.weight)
    tile = choose_tile(outputs, linear.packing)
    gpu(
        _quant_matvec,
        (cdiv(outputs, tile.n),),
        *(out, x, linear.weight, linear.bias),
        OUTPUTS=outputs,
        FORM=linear.packing.form(gpu.target),
        GATED=linear.gated,
        ACCUMULATE=accumulate,
        N=tile.n,
        K=tile.k,
        num_warps=tile.warps,
    )


@jit
def _quant_matvec(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    OUTPUTS: tl.constexpr,
    FORM: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    U: tl.constexpr = K // FORM.planes
    n = tl.program_id(0) * N + tl.arange(0, N)
    rows = weight + tl.minimum(n, OUTPUTS - 1).to(tl.int64)[:, None] * FORM.stride
    # Weights are loaded a tile ahead, the first while the previous kernel still runs.
    next_codes, next_words = fetch(rows, 0, FORM, U, True)
    pdl_wait(PDL)
    sums = tl.zeros((N, U // 8), tl.float32)
    # Unrolled, since a loop would carry each unit in a register of its own.
    for start in tl.static_range(0, tl.constexpr(FORM.units), U):
        codes, words = next_codes, next_words
        if start + U < FORM.units:
            next_codes, next_words = fetch(rows, start + U, FORM, U, True)
        more, _ = sum_runs(codes, words, x, None, start, FORM)
        sums += more
    finish(tl.sum(sums, 1), out, bias, OUTPUTS, GATED, ACCUMULATE, N)
