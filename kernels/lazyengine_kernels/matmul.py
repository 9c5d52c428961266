"""``x @ weight.T + bias`` for many rows, with the activation or the residual sum fused in.

cuBLAS would cost every fresh worker 0.13 s to start, and could fuse neither.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from lazyengine_kernels.language import cdiv, follow, jit, power_of_two, tl
from lazyengine_kernels.launcher import COUNTERS, SCRATCH_FLOATS, Launcher, Target


class Linear(NamedTuple):
    """A weight of shape [outputs, inputs].

    If ``gated``, its rows alternate gate and up, and each pair gives one output: silu(gate) * up.
    """

    weight: Tensor
    bias: Tensor | None = None
    gated: bool = False


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int
    occupancy: int  # programs wanted on each multiprocessor, if need be by splitting sums; 0 never splits


# By the most rows served: the tile for a narrow weight, and for a wide one.
_HOPPER = {
    16: (Tile(16, 64, 128, 4, 5, 1), Tile(16, 64, 128, 4, 4, 0)),
    32: (Tile(32, 64, 128, 4, 5, 1), Tile(32, 64, 128, 4, 4, 0)),
    64: (Tile(64, 64, 128, 4, 5, 1), Tile(64, 128, 64, 4, 4, 0)),
    128: (Tile(128, 64, 64, 4, 5, 1), Tile(128, 128, 64, 4, 3, 0)),
    256: (Tile(128, 128, 64, 8, 5, 1), Tile(128, 256, 64, 8, 4, 0)),
    512: (Tile(128, 128, 64, 8, 5, 1), Tile(128, 256, 64, 8, 4, 0)),
    math.inf: (Tile(128, 256, 64, 8, 4, 0), Tile(128, 256, 64, 8, 4, 0)),
}
# These fit 99 KiB of shared memory. They are reasoned, not tuned.
_PORTABLE = {
    16: (Tile(16, 64, 128, 4, 4, 1), Tile(16, 64, 128, 4, 3, 0)),
    64: (Tile(64, 64, 64, 4, 4, 1), Tile(64, 128, 64, 4, 3, 0)),
    256: (Tile(128, 64, 64, 4, 3, 1), Tile(128, 128, 64, 8, 3, 0)),
    math.inf: (Tile(128, 128, 64, 8, 3, 0), Tile(128, 128, 64, 8, 3, 0)),
}
_WIDE = 12288
_MAX_SPLITS = 8


def reference(out: Tensor, x: Tensor, linear: Linear, accumulate: bool = False) -> None:
    y = F.linear(x.to(linear.weight.dtype), linear.weight, linear.bias)
    if linear.gated:
        y = F.silu(y[:, 0::2].contiguous()) * y[:, 1::2]
    if accumulate:
        out.add_(y)
    else:
        out.copy_(y)


def choose_tile(target: Target, rows: int, outputs: int) -> Tile:
    table = _HOPPER if target.hopper_tiles else _PORTABLE
    return next(tiles for most, tiles in table.items() if power_of_two(rows) <= most)[outputs >= _WIDE]


def launch(gpu: Launcher, out: Tensor, x: Tensor, linear: Linear, accumulate: bool = False) -> None:
    rows = x.shape[0]
    outputs, inputs = linear.weight.shape
    tile = choose_tile(gpu.target, rows, outputs)
    tiles = cdiv(rows, tile.m) * cdiv(outputs, tile.n)
    # With too few tiles to occupy the GPU, several programs each sum a part of the inputs.
    splits = max(1, min(_MAX_SPLITS, tile.occupancy * gpu.multiprocessors // tiles, inputs // (2 * tile.k)))
    assert splits == 1 or (tiles <= COUNTERS and splits * tiles * tile.m * tile.n <= SCRATCH_FLOATS)
    # Sizes arrive as multiples of a constant, so that layers share variants and loads still vectorise.
    align = math.gcd(outputs, inputs, out.stride(0), 16)
    gpu(
        _matmul,
        (tiles, splits),
        *(out, x, linear.weight, linear.bias, gpu.scratch, gpu.counters),
        *(rows, outputs // align, inputs // align, out.stride(0) // align),
        ALIGN=align,
        RAGGED=inputs % tile.k != 0,
        GATED=linear.gated,
        ACCUMULATE=accumulate,
        SPLIT=tile.occupancy > 0,
        M=tile.m,
        N=tile.n,
        K=tile.k,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


@jit
def _matmul(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    partials: tl.tensor,
    counters: tl.tensor,
    rows: tl.tensor,
    output_units: tl.tensor,
    input_units: tl.tensor,
    stride_units: tl.tensor,
    ALIGN: tl.constexpr,
    RAGGED: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    SPLIT: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    outputs, inputs = output_units * ALIGN, input_units * ALIGN
    # Tiles go down a band of 16 before they go across, so that neighbours share operands in L2.
    tile, across = tl.program_id(0), tl.cdiv(outputs, N)
    band = tile // (16 * across) * 16
    height = tl.minimum(tl.cdiv(rows, M) - band, 16)
    top = (band + tile % (16 * across) % height) * M
    left = tile % (16 * across) // height * N

    share = tl.cdiv(tl.cdiv(inputs, K), tl.num_programs(1)) * K
    first = tl.program_id(1) * share
    m, n, k = top + tl.arange(0, M), left + tl.arange(0, N), tl.arange(0, K)
    xs = x + tl.minimum(m, rows - 1)[:, None] * inputs + (first + k)[None, :]
    ws = weight + tl.minimum(n, outputs - 1).to(tl.int64)[None, :] * inputs + (first + k)[:, None]
    follow(OVERLAP)
    total = tl.zeros((M, N), tl.float32)
    for start in range(first, tl.minimum(first + share, inputs), K):
        if RAGGED:
            inside = start + k < inputs
            a, b = tl.load(xs, inside[None, :], other=0.0), tl.load(ws, inside[:, None], other=0.0)
        else:
            a, b = tl.load(xs), tl.load(ws)
        total = tl.dot(a, b, total)
        xs += K
        ws += K

    if SPLIT:  # noqa: SIM102 (one test is made at compile time, the other at run time)
        if tl.num_programs(1) > 1:
            # The last program to arrive adds the parts, always in the same order: results repeat.
            splits = tl.num_programs(1)
            parts = partials + tile * splits * M * N + tl.arange(0, M)[:, None] * N + tl.arange(0, N)[None, :]
            tl.store(parts + tl.program_id(1) * M * N, total, (m < rows)[:, None])
            tl.debug_barrier()
            if tl.atomic_add(counters + tile, 1, sem="acq_rel") < splits - 1:
                return
            tl.store(counters + tile, 0)
            total = tl.zeros((M, N), tl.float32)
            for split in range(splits):
                total += tl.load(parts + split * M * N, (m < rows)[:, None], other=0.0, cache_modifier=".cg")

    if bias is not None:
        total += tl.load(bias + n, n < outputs).to(tl.float32)[None, :]
    row = out + m[:, None] * (stride_units * ALIGN)
    if GATED:
        gate, up = tl.split(tl.reshape(total, (M, N // 2, 2)))
        column = tile % (16 * across) // height * (N // 2) + tl.arange(0, N // 2)
        inside = (m < rows)[:, None] & (column < outputs // 2)[None, :]
        tl.store(row + column[None, :], gate * tl.sigmoid(gate) * up, inside)
    else:
        inside = (m < rows)[:, None] & (n < outputs)[None, :]
        if ACCUMULATE:
            total += tl.load(row + n[None, :], inside)
        tl.store(row + n[None, :], total, inside)
