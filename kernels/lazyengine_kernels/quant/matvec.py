"""``matvec`` for a quantised weight, which it dequantises in registers.

It fuses no RMSNorm. Every program reads the whole input, and in fp32 and with the norm's weight that would be
more bytes than the program's codes.

An NVFP4 code takes over twice the instructions of an int4 one to become an fp32. So with a 16-bit input, a
second kernel reads the same tiles, makes two codes at a time into 16-bit floats, and uses the tensor cores.
"""

from __future__ import annotations

from torch import Tensor

from lazyengine_kernels.linear.matmul import Linear, reference
from lazyengine_kernels.linear.matvec import MatvecTile, epilogue
from lazyengine_kernels.packing.dequant import fetch, fetch_row_scales, sum_runs
from lazyengine_kernels.packing.layout import PackedLayout
from lazyengine_kernels.quant.mma import stack
from lazyengine_kernels.quant.pieces import dequantize_piece, fetch_inputs, fetch_weights, multiply_piece
from lazyengine_kernels.runtime.language import cdiv, jit, pdl_wait, power_of_two, tl
from lazyengine_kernels.runtime.launcher import Launcher

__all__ = ["launch", "reference"]

_WARP_UNITS = 32 * 8  # a run for each thread


def count_warps(columns: int, packing: PackedLayout) -> int:
    """The number of warps with which each thread gets one run of each row."""
    return min(16, cdiv(columns, _WARP_UNITS * packing.planes))


def choose_tile(outputs: int, packing: PackedLayout) -> MatvecTile:
    """Measured on an H100 by benchmarks/kernels/tune_packed.py, for models 4,096 to 5,376 wide.

    NVFP4 takes int4's tiles, with which the 8B's step is about 3% slower than with the best.
    """
    rows, columns = (4, 2048) if packing.bits == 4 else (2, 1024)
    columns = min(columns if packing.inputs < 8192 else 2 * columns, power_of_two(packing.inputs))
    warps = count_warps(columns, packing)
    return MatvecTile(rows if warps > 1 else 8, columns, warps)


def launch(launcher: Launcher, out: Tensor, x: Tensor, linear: Linear, accumulate: bool = False) -> None:
    assert linear.packing is not None
    outputs = len(linear.weight)
    tile = choose_tile(outputs, linear.packing)
    grid = (cdiv(outputs, tile.n),)
    tensors = (out, x, linear.weight, linear.bias)
    constants = {
        "OUTPUTS": outputs,
        "PACKING": linear.packing.constants(launcher.target),
        "ACTIVATION": linear.activation,
        "ACCUMULATE": accumulate,
        "N": tile.n,
        "num_warps": tile.warps,
    }
    if linear.packing.is_nvfp4 and x.element_size() == 2:
        launcher(_quant_matvec_mma, grid, *tensors, THREADS=32 * tile.warps, **constants)
    else:
        launcher(_quant_matvec, grid, *tensors, K=tile.k, **constants)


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
    row_scales = fetch_row_scales(rows, PACKING)
    pdl_wait(PDL)
    sums = tl.zeros((N, U // 8), tl.float32)
    # Unrolled, since a loop would carry each unit in a register of its own.
    for start in tl.static_range(0, tl.constexpr(PACKING.units), U):
        codes, words = next_codes, next_words
        if start + U < PACKING.units:
            next_codes, next_words = fetch(rows, start + U, PACKING, U, True)
        more, _ = sum_runs(codes, words, x, None, start, PACKING)
        sums += more
    epilogue(tl.sum(sums * row_scales, 1), out, bias, OUTPUTS, ACTIVATION, ACCUMULATE, N)


@jit
def _quant_matvec_mma(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    OUTPUTS: tl.constexpr,
    PACKING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    N: tl.constexpr,
    THREADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each thread has its own piece of x and of each row. So a quad's sums are on the diagonal of an mma."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    PIECES: tl.constexpr = PACKING.inputs // 32
    thread = tl.arange(0, THREADS)
    rows: tl.tuple = ()
    for r in tl.static_range(N):
        n = tl.minimum(tl.program_id(0) * N + r, OUTPUTS - 1).to(tl.int64)
        rows += (weight.to(tl.pointer_type(tl.uint32)) + n * (PACKING.stride // 4),)
    next_weights = fetch_weights(rows, (), (thread,), 0, PACKING)
    outputs = tl.minimum(tl.program_id(0) * N + tl.arange(0, N), OUTPUTS - 1).to(tl.int64)
    row_scales = fetch_row_scales(weight + outputs * PACKING.stride, PACKING)
    pdl_wait(PDL)
    zero = tl.zeros(thread.shape, tl.float32)
    sums: tl.tuple = ()
    for _ in tl.static_range(N // 2):
        sums += ((zero, zero, zero, zero),)
    for start in tl.static_range(0, PIECES, THREADS):
        weights = next_weights
        xs = fetch_inputs(x.to(tl.pointer_type(tl.uint32)), True, (thread,), start, PACKING)
        if start + THREADS < PIECES:
            next_weights = fetch_weights(rows, (), (thread,), start + THREADS, PACKING)
        earlier, sums = sums, ()
        for r in tl.static_range(N // 2):
            upper = dequantize_piece(weights[2 * r], PACKING, DTYPE)
            lower = dequantize_piece(weights[2 * r + 1], PACKING, DTYPE)
            sums += (multiply_piece(earlier[r], upper, lower, xs[0], DTYPE),)
    epilogue(_sum_diagonals(sums, thread) * row_scales, out, bias, OUTPUTS, ACTIVATION, ACCUMULATE, N)


@jit
def _sum_diagonals(sums: tl.tuple, thread: tl.tensor) -> tl.tensor:
    """Each row's total, from ``mma``'s sums for each two rows. Quad q's own are with its thread q // 2."""
    quad = thread // 4 % 8
    own: tl.tuple = ()
    for r in tl.static_range(2 * len(sums)):
        diagonal = tl.where(quad % 2 == 0, sums[r // 2][r % 2 * 2], sums[r // 2][r % 2 * 2 + 1])
        own += (tl.where(thread % 4 == quad // 2, diagonal, 0.0),)
    return tl.sum(stack(own), 0)
