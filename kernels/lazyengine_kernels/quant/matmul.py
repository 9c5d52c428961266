"""``matmul`` for a quantised weight, which it dequantises in registers on the way to the tensor cores.

Only their left operand can come from registers, so this computes the transpose, weight @ x.T.
"""

from __future__ import annotations

import math

from torch import Tensor

from lazyengine_kernels.linear.matmul import (
    Linear,
    MatmulTile,
    count_splits,
    epilogue,
    locate_tile,
    look_up_tile,
    reference,
    split_k_reduce,
    split_k_store,
)
from lazyengine_kernels.packing.dequant import dequantize, fetch, fetch_row_scales, plane_shifts
from lazyengine_kernels.packing.layout import PackedLayout
from lazyengine_kernels.quant import matmul_few_rows
from lazyengine_kernels.runtime.language import cdiv, jit, pdl_wait, prefetch, tl
from lazyengine_kernels.runtime.launcher import Launcher, Target

__all__ = ["MAX_FUSED_DEQUANT_ROWS", "launch", "reference"]

# With more rows than this, it is faster to dequantise the whole weight with `unpack` and then use `matmul`.
MAX_FUSED_DEQUANT_ROWS = 256
_NARROW = MatmulTile(128, 64, 128, 4, 3, 2)
_SQUARE = MatmulTile(128, 128, 128, 8, 3, 1)
# By the bits, and then as in linear/matmul.py: by the largest number of rows that they serve, the tiles for
# few, some and many outputs. Measured on an H100 by benchmarks/kernels/tune_packed.py, in int4 and FP8.
_HOPPER = {
    4: {
        16: (MatmulTile(16, 64, 256, 4, 5, 2),) * 3,
        32: (
            MatmulTile(32, 64, 256, 4, 3, 2),
            MatmulTile(32, 64, 256, 4, 3, 2),
            MatmulTile(32, 128, 256, 8, 3, 1),
        ),
        64: (
            MatmulTile(64, 128, 128, 8, 3, 1),
            MatmulTile(64, 64, 256, 4, 3, 1),
            MatmulTile(64, 128, 128, 8, 5, 1),
        ),
        math.inf: (_NARROW, _NARROW, _SQUARE),
    },
    8: {
        16: (
            MatmulTile(16, 32, 512, 2, 3, 4),
            MatmulTile(16, 32, 256, 2, 5, 4),
            MatmulTile(16, 64, 256, 4, 3, 2),
        ),
        32: (
            MatmulTile(32, 64, 256, 4, 3, 2),
            MatmulTile(32, 64, 256, 4, 3, 2),
            MatmulTile(32, 64, 256, 2, 3, 2),
        ),
        64: (
            MatmulTile(64, 64, 256, 4, 3, 1),
            MatmulTile(64, 64, 256, 4, 3, 1),
            MatmulTile(64, 128, 128, 8, 3, 1),
        ),
        math.inf: (_NARROW,) * 3,
    },
}
# These fit 99 KiB of shared memory. They are reasoned, not tuned.
_PORTABLE = {
    16: (MatmulTile(16, 64, 256, 4, 3, 2),) * 3,
    32: (MatmulTile(32, 64, 128, 4, 4, 2),) * 3,
    math.inf: (MatmulTile(64, 128, 128, 8, 3, 1),) * 3,
}
# Bytes of each row that a program prefetches. On an H100, 256 to 512 did best, and 1,024 did harm.
_PREFETCH_BYTES = 384


def choose_tile(target: Target, rows: int, outputs: int, packing: PackedLayout) -> MatmulTile:
    return look_up_tile(_HOPPER[packing.bits] if target.hopper_tiles else _PORTABLE, rows, outputs)


def launch(launcher: Launcher, out: Tensor, x: Tensor, linear: Linear, accumulate: bool = False) -> None:
    assert linear.packing is not None
    rows = len(x)
    outputs = len(linear.weight)
    if rows <= matmul_few_rows.max_rows(launcher.target, linear.packing) and x.element_size() == 2:
        matmul_few_rows.launch(launcher, out, x, linear, accumulate)
        return
    tile = choose_tile(launcher.target, rows, outputs, linear.packing)
    tiles = cdiv(rows, tile.m) * cdiv(outputs, tile.n)
    launcher(
        _quant_matmul,
        (tiles, count_splits(launcher, tile, tiles, linear.inputs)),
        *(out, x, linear.weight, linear.bias, rows, launcher.scratch, launcher.counters),
        _PREFETCH_BYTES if launcher.target.hopper_tiles else 0,
        OUTPUTS=outputs,
        WIDTH=out.stride(0),
        PACKING=linear.packing.constants(launcher.target),
        ACTIVATION=linear.activation,
        ACCUMULATE=accumulate,
        SPLIT=tile.occupancy > 0,
        M=tile.m,
        N=tile.n,
        K=tile.k,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


@jit
def quant_tile_sums(
    xs: tl.tensor,
    live: tl.tensor,
    rows: tl.tensor,
    shifts: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    PACKING: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> tl.tensor:
    """An [M, N] tile's sums over the inputs from ``first`` to ``stop``.

    ``xs`` [M] points at the starts of rows of x, and ``rows`` [N] at those of the weight.
    """
    total = tl.zeros((N, M), tl.float32)
    U: tl.constexpr = K // PACKING.planes
    row_scales = fetch_row_scales(rows[:, None], PACKING)
    for step in range(first // K, tl.cdiv(stop, K)):
        codes, words = fetch(rows[:, None], step * U, PACKING, U)
        k = step * K + tl.arange(0, K)[None, :]
        inside = live[:, None] if PACKING.inputs % K == 0 else live[:, None] & (k < PACKING.inputs)
        values = tl.load(xs[:, None] + k, inside, other=0.0)
        total = tl.dot(dequantize(codes, words, shifts, PACKING).to(values.dtype), tl.trans(values), total)
    return tl.trans(total * row_scales)


@jit
def _quant_matmul(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    count: tl.tensor,
    partials: tl.tensor,
    counters: tl.tensor,
    prefetch_bytes: tl.tensor,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    PACKING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    SPLIT: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    INPUTS: tl.constexpr = PACKING.inputs
    tile_m, tile_n = locate_tile(tl.program_id(0), count, OUTPUTS, M, N)
    inputs_per_split = tl.cdiv(tl.cdiv(INPUTS, K), tl.num_programs(1)) * K
    first = tl.program_id(1) * inputs_per_split
    stop = tl.minimum(first + inputs_per_split, INPUTS)
    lane = tl.arange(0, 256)
    row = (tile_n * N + lane).to(tl.int64)
    PER_BYTE: tl.constexpr = 2 if PACKING.planes == 4 else 1
    halves = tl.where(
        (lane < N) & (row < OUTPUTS), tl.minimum(prefetch_bytes, (stop - first) // PER_BYTE) // 2, 0
    )
    prefetch(weight + row * PACKING.stride + first // PER_BYTE, halves, PDL)
    pdl_wait(PDL)
    m = tile_m * M + tl.arange(0, M)
    n = tile_n * N + tl.arange(0, N)
    rows = weight + tl.minimum(n, OUTPUTS - 1).to(tl.int64) * PACKING.stride
    total = quant_tile_sums(
        x + m * INPUTS, m < count, rows, plane_shifts(weight, PACKING), first, stop, PACKING, M, N, K
    )
    if SPLIT:  # noqa: SIM102 (one test is made at compile time, the other at run time)
        if tl.num_programs(1) > 1:
            if not split_k_store(total, m < count, partials, counters, M, N):
                return
            total = split_k_reduce(m < count, partials, M, N)
    epilogue(total, tile_m, tile_n, out, bias, count, OUTPUTS, WIDTH, ACTIVATION, ACCUMULATE, M, N)
