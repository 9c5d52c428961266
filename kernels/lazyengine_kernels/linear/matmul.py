"""``x @ weight.T + bias`` for many rows, with the activation or the residual sum fused in.

cuBLAS would cost every fresh worker 0.13 s to start, and could fuse neither. Unless it is gated, the result
may be some columns of a wider tensor.
"""

from __future__ import annotations

import bisect
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lazyengine_kernels.packing.layout import PackedLayout
from lazyengine_kernels.pointwise.activation import REFERENCES, activate
from lazyengine_kernels.runtime.language import cdiv, jit, pdl_wait, power_of_two, prefetch, tl
from lazyengine_kernels.runtime.launcher import COUNTERS, SCRATCH_FLOATS, Launcher, Target


class Linear(NamedTuple):
    """A weight of shape [outputs, inputs].

    If ``gated`` names an activation, the rows alternate gate and up, and a pair gives activation(gate) * up.
    With a ``packing``, the weight is rows of bytes. With an ``order``, its column i is for input order[i],
    and it is the caller who reorders them.
    """

    weight: Tensor
    bias: Tensor | None = None
    gated: int = 0
    packing: PackedLayout | None = None
    order: Tensor | None = None

    @property
    def inputs(self) -> int:
        return self.weight.shape[-1] if self.packing is None else self.packing.inputs


class MatmulTile(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int
    occupancy: int = 0  # programs wanted on each multiprocessor, if need be by splitting sums
    persistent: bool = False  # one program a multiprocessor walks the tiles, fed by Hopper's copy engine


_SQUARE = MatmulTile(128, 128, 64, 8, 5, persistent=True)
_BROAD = MatmulTile(128, 256, 64, 8, 3, persistent=True)
# By the most rows served: the tiles for weights with few, some and many outputs (see _OUTPUTS).
# Measured on an H200 by benchmarks/tune.py, and for 32 rows on an H100 by benchmarks/tune_step.py.
_HOPPER = {
    16: (MatmulTile(16, 64, 256, 4, 3, 2), MatmulTile(16, 32, 128, 2, 6, 2), MatmulTile(16, 64, 256, 4, 3)),
    32: (MatmulTile(32, 32, 128, 2, 6, 2), MatmulTile(32, 32, 128, 2, 6, 2), MatmulTile(32, 128, 128, 4, 4)),
    64: (MatmulTile(64, 32, 256, 4, 4, 1), MatmulTile(64, 64, 128, 4, 6), MatmulTile(64, 128, 128, 4, 4)),
    128: (MatmulTile(128, 64, 128, 8, 4, 1), MatmulTile(128, 64, 128, 8, 4), MatmulTile(128, 128, 64, 8, 6)),
    256: (MatmulTile(64, 128, 128, 4, 4, 1), _SQUARE, _BROAD),
    512: (_SQUARE, _SQUARE, _SQUARE),
    math.inf: (_BROAD, _SQUARE, _BROAD),
}
# These fit 99 KiB of shared memory. They are reasoned, not tuned.
_PORTABLE = {
    16: (MatmulTile(16, 64, 128, 4, 4, 1), MatmulTile(16, 64, 128, 4, 4, 1), MatmulTile(16, 64, 128, 4, 3)),
    64: (MatmulTile(64, 64, 64, 4, 4, 1), MatmulTile(64, 64, 64, 4, 4, 1), MatmulTile(64, 128, 64, 4, 3)),
    256: (MatmulTile(128, 64, 64, 4, 3, 1), MatmulTile(128, 64, 64, 4, 3, 1), MatmulTile(128, 128, 64, 8, 3)),
    math.inf: (MatmulTile(128, 128, 64, 8, 3),) * 3,
}
_OUTPUTS = (4096, 12288)
_MAX_SPLITS = 8
# Columns of weights that a program prefetches. On an H100, 256 to 512 did best, and 2,048 did harm.
_AHEAD = 256
# The weights that the reference unpacks at a time: what a CPU's cache holds, and far more on a GPU.
_UNPACKED = (1 << 19, 1 << 23)


def reference(out: Tensor, x: Tensor, linear: Linear, accumulate: bool = False) -> None:
    if linear.packing is None:
        y = F.linear(x.to(linear.weight.dtype), linear.weight, linear.bias)
    else:
        pieces = linear.weight.split(max(1, _UNPACKED[x.is_cuda] // linear.inputs))
        y = torch.cat([F.linear(x.float(), linear.packing.unpack(rows)) for rows in pieces], 1)
        y = y if linear.bias is None else y + linear.bias
    if linear.gated:
        y = REFERENCES[linear.gated](y[:, 0::2].contiguous()) * y[:, 1::2]
    if accumulate:
        out.add_(y)
    else:
        out.copy_(y)


def choose_tile(target: Target, rows: int, outputs: int, inputs: int) -> MatmulTile:
    # The copy engine needs rows that start on a 16-byte boundary.
    return look_up(_HOPPER if target.hopper_tiles and inputs % 8 == 0 else _PORTABLE, rows, outputs)


def look_up(
    table: dict[float, tuple[MatmulTile, MatmulTile, MatmulTile]], rows: int, outputs: int
) -> MatmulTile:
    tiles = next(tiles for most, tiles in table.items() if power_of_two(rows) <= most)
    return tiles[bisect.bisect_left(_OUTPUTS, outputs)]


def count_splits(gpu: Launcher, tile: MatmulTile, tiles: int, inputs: int) -> int:
    """With too few tiles to occupy the GPU, several programs each sum a part of the inputs."""
    splits = max(1, min(_MAX_SPLITS, tile.occupancy * gpu.multiprocessors // tiles, inputs // (2 * tile.k)))
    assert splits == 1 or (tiles <= COUNTERS and splits * tiles * tile.m * tile.n <= SCRATCH_FLOATS)
    return splits


def launch(gpu: Launcher, out: Tensor, x: Tensor, linear: Linear, accumulate: bool = False) -> None:
    rows = x.shape[0]
    outputs, inputs = linear.weight.shape
    tile = choose_tile(gpu.target, rows, outputs, inputs)
    tiles = cdiv(rows, tile.m) * cdiv(outputs, tile.n)
    # Sizes arrive as multiples of a constant, so that layers share variants and loads still vectorise.
    align = math.gcd(outputs, inputs, out.stride(0), 16)
    arguments = (
        out,
        x,
        linear.weight,
        linear.bias,
        rows,
        outputs // align,
        inputs // align,
        out.stride(0) // align,
    )
    constants = {
        "ALIGN": align,
        "GATED": linear.gated,
        "ACCUMULATE": accumulate,
        "M": tile.m,
        "N": tile.n,
        "K": tile.k,
    }
    constants |= {"num_warps": tile.warps, "num_stages": tile.stages}
    if tile.persistent:
        gpu(_persistent_matmul, (min(tiles, gpu.multiprocessors),), *arguments, **constants)
        return
    splits = count_splits(gpu, tile, tiles, inputs)
    constants |= {"RAGGED": inputs % tile.k != 0, "SPLIT": tile.occupancy > 0}
    ahead = _AHEAD if gpu.target.hopper_tiles else 0
    gpu(_matmul, (tiles, splits), *arguments, gpu.scratch, gpu.counters, ahead, **constants)


@jit
def place(
    tile: tl.tensor, rows: tl.tensor, outputs: tl.tensor, M: tl.constexpr, N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Tiles go down a band of 16 before they go across, so that neighbours share operands in L2."""
    per_band = 16 * tl.cdiv(outputs, N)
    band = tile // per_band * 16
    height = tl.minimum(tl.cdiv(rows, M) - band, 16)
    return band + tile % per_band % height, tile % per_band // height


@jit
def finish(
    total: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    width: tl.tensor,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    m = down * M + tl.arange(0, M)
    n = across * N + tl.arange(0, N)
    if bias is not None:
        total += tl.load(bias + n, n < outputs).to(tl.float32)[None, :]
    row = out + m[:, None] * width
    if GATED:
        gate, up = tl.split(tl.reshape(total, (M, N // 2, 2)))
        column = across * (N // 2) + tl.arange(0, N // 2)
        inside = (m < rows)[:, None] & (column < width)[None, :]
        tl.store(row + column[None, :], activate(gate, GATED) * up, inside)
    elif ACCUMULATE:
        # Each element has one writer, so this repeats exactly. Unlike a load, it needs no registers.
        tl.atomic_add(row + n[None, :], total, (m < rows)[:, None] & (n < outputs)[None, :], sem="relaxed")
    else:
        tl.store(row + n[None, :], total, (m < rows)[:, None] & (n < outputs)[None, :])


@jit
def _parts(partials: tl.tensor, M: tl.constexpr, N: tl.constexpr) -> tl.tensor:
    first = partials + tl.program_id(0) * tl.num_programs(1) * M * N
    return first + tl.arange(0, M)[:, None] * N + tl.arange(0, N)[None, :]


@jit
def split_k_store(
    total: tl.tensor,
    live: tl.tensor,
    partials: tl.tensor,
    counters: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
) -> tl.tensor:
    """Store this program's part of a tile's sum, and tell whether it was the last to arrive."""
    tl.store(_parts(partials, M, N) + tl.program_id(1) * M * N, total, live[:, None])
    tl.debug_barrier()
    is_last = tl.atomic_add(counters + tl.program_id(0), 1, sem="acq_rel") == tl.num_programs(1) - 1
    tl.store(counters + tl.program_id(0), 0, is_last)
    return is_last


@jit
def split_k_reduce(live: tl.tensor, partials: tl.tensor, M: tl.constexpr, N: tl.constexpr) -> tl.tensor:
    """The parts are always added in the same order, so results repeat."""
    total = tl.zeros((M, N), tl.float32)
    parts = _parts(partials, M, N)
    for split in range(tl.num_programs(1)):
        total += tl.load(parts + split * M * N, live[:, None], other=0.0, cache_modifier=".cg")
    return total


@jit
def _persistent_matmul(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    output_units: tl.tensor,
    input_units: tl.tensor,
    width_units: tl.tensor,
    ALIGN: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    outputs = output_units * ALIGN
    inputs = input_units * ALIGN
    width = width_units * ALIGN
    pdl_wait(PDL)  # descriptors are written to the launcher's scratch
    xs = tl.make_tensor_descriptor(x, [rows, inputs], [inputs, 1], [M, K])
    ws = tl.make_tensor_descriptor(weight, [outputs, inputs], [inputs, 1], [N, K])
    tiles = tl.cdiv(rows, M) * tl.cdiv(outputs, N)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        down, across = place(tile, rows, outputs, M, N)
        total = tl.zeros((M, N), tl.float32)
        for step in range(tl.cdiv(inputs, K)):
            total = tl.dot(xs.load([down * M, step * K]), tl.trans(ws.load([across * N, step * K])), total)
        # A tile leaves through shared memory, which has room for half of one beside the operands.
        left, right = tl.split(tl.permute(tl.reshape(total, (M, 2, N // 2)), (0, 2, 1)))
        finish(left, down, 2 * across, out, bias, rows, outputs, width, GATED, ACCUMULATE, M, N // 2)
        finish(right, down, 2 * across + 1, out, bias, rows, outputs, width, GATED, ACCUMULATE, M, N // 2)


@jit
def _matmul(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    output_units: tl.tensor,
    input_units: tl.tensor,
    width_units: tl.tensor,
    partials: tl.tensor,
    counters: tl.tensor,
    ahead: tl.tensor,
    ALIGN: tl.constexpr,
    RAGGED: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    SPLIT: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    outputs, inputs = output_units * ALIGN, input_units * ALIGN
    tile = tl.program_id(0)
    down, across = place(tile, rows, outputs, M, N)
    share = tl.cdiv(tl.cdiv(inputs, K), tl.num_programs(1)) * K
    first = tl.program_id(1) * share
    m = down * M + tl.arange(0, M)
    n = across * N + tl.arange(0, N)
    k = tl.arange(0, K)
    xs = x + m[:, None] * inputs + (first + k)[None, :]
    ws = weight + tl.minimum(n, outputs - 1).to(tl.int64)[None, :] * inputs + (first + k)[:, None]
    lane = tl.arange(0, 256)
    row = (across * N + lane).to(tl.int64)
    count = tl.minimum(ahead, tl.minimum(share, inputs - first))
    prefetch(weight + row * inputs + first, tl.where((lane < N) & (row < outputs), count, 0), PDL)
    pdl_wait(PDL)
    total = tl.zeros((M, N), tl.float32)
    for start in range(first, tl.minimum(first + share, inputs), K):
        if RAGGED:
            inside = start + k < inputs
            a = tl.load(xs, (m < rows)[:, None] & inside[None, :], other=0.0)
            b = tl.load(ws, inside[:, None], other=0.0)
        else:
            a, b = tl.load(xs, (m < rows)[:, None], other=0.0), tl.load(ws)
        total = tl.dot(a, b, total)
        xs += K
        ws += K

    if SPLIT:  # noqa: SIM102 (one test is made at compile time, the other at run time)
        if tl.num_programs(1) > 1:
            if not split_k_store(total, m < rows, partials, counters, M, N):
                return
            total = split_k_reduce(m < rows, partials, M, N)

    finish(total, down, across, out, bias, rows, outputs, width_units * ALIGN, GATED, ACCUMULATE, M, N)
