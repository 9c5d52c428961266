"""``matvec`` for a quantised weight, which it dequantises in registers.

It fuses no RMSNorm. Every program reads the whole input, and in fp32 and with the norm's weight that would be
more bytes than the program's codes.
"""

from __future__ import annotations

from torch import Tensor

from lazyengine_kernels.linear.matmul import Linear, reference
from lazyengine_kernels.linear.matvec import MatvecTile, epilogue
from lazyengine_kernels.packing.dequant import fetch, sum_runs
from lazyengine_kernels.packing.layout import PackedLayout
from lazyengine_kernels.runtime.language import cdiv, jit, pdl_wait, power_of_two, tl
from lazyengine_kernels.runtime.launcher import Launcher

__all__ = ["launch", "reference"]

_WARP_UNITS = 32 * 8  # a run for each thread


def count_warps(columns: int, packing: PackedLayout) -> int:
    """The number of warps with which each thread gets one run of each row."""
    return min(16, cdiv(columns, _WARP_UNITS * packing.planes))


def choose_tile(outputs: int, packing: PackedLayout) -> MatvecTile:
    """Measured on an H100 by benchmarks/kernels/tune_packed.py, for models 4,096 to 5,376 wide."""
    rows, columns = (4, 2048) if packing.bits == 4 else (2, 1024)
    columns = min(columns if packing.inputs < 8192 else 2 * columns, power_of_two(packing.inputs))
    warps = count_warps(columns, packing)
    return MatvecTile(rows if warps > 1 else 8, columns, warps)


def launch(launcher: Launcher, out: Tensor, x: Tensor, linear: Linear, accumulate: bool = False) -> None:
    assert linear.packing is not None
    outputs = len(linear.weight)
    tile = choose_tile(outputs, linear.packing)
    launcher(
        _quant_matvec,
        (cdiv(outputs, tile.n),),
        *(out, x, linear.weight, linear.bias),
        OUTPUTS=outputs,
        PACKING=linear.packing.constants(launcher.target),
        ACTIVATION=linear.activation,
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
    PACKING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    U: tl.constexpr = K // PACKING.planes
    n = tl.program_id(0) * N + tl.arange(0, N)
    rows = weight + tl.minimum(n, OUTPUTS - 1).to(tl.int64)[:, None] * PACKING.stride
    # Weights are loaded a tile ahead. With PDL, the first load runs beside the previous kernel.
    next_codes, next_words = fetch(rows, 0, PACKING, U, True)
    pdl_wait(PDL)
    sums = tl.zeros((N, U // 8), tl.float32)
    # Unrolled, since a loop would carry each unit in a register of its own.
    for start in tl.static_range(0, tl.constexpr(PACKING.units), U):
        codes, words = next_codes, next_words
        if start + U < PACKING.units:
            next_codes, next_words = fetch(rows, start + U, PACKING, U, True)
        more, _ = sum_runs(codes, words, x, None, start, PACKING)
        sums += more
    epilogue(tl.sum(sums, 1), out, bias, OUTPUTS, ACTIVATION, ACCUMULATE, N)
