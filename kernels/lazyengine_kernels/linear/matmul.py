"""``x @ weight.T + bias`` for many rows, with the activation or the residual add fused in.

cuBLAS would cost every fresh worker 0.13 s to start, and could fuse neither. Unless the layer is gated,
``out`` may be some columns of a wider tensor.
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
from lazyengine_kernels.runtime.language import cdiv, jit, pdl_wait, prefetch, tl
from lazyengine_kernels.runtime.launcher import COUNTERS, SCRATCH_FLOATS, Launcher, Target


class LoraSite(NamedTuple):
    """A matrix that live adapters may change. ``max_rank`` is that of all its modules together."""

    number: int
    max_rank: int


class Linear(NamedTuple):
    """A linear layer, whose weight is [outputs, inputs].

    Attributes:
        activation: Its kind, or 0.
        packing: If the weight is quantised, the layout of its rows, which are then bytes.
        order: GPTQ's act-order: the weight's column i is for input order[i]. The caller reorders the inputs.
        gated: With an activation, the weight's rows alternate gate and up, and each pair gives one output,
            activation(gate) * up. Only this op takes an activation without a gate.
        site: Where live adapters hold their factors for it. The caller applies them.
        fp8_inputs: In a large step the caller rounds its inputs to FP8, for ``fp8_matmul``.
    """

    weight: Tensor
    bias: Tensor | None = None
    activation: int = 0
    packing: PackedLayout | None = None
    order: Tensor | None = None
    gated: bool = True
    site: LoraSite | None = None
    fp8_inputs: bool = False

    @property
    def inputs(self) -> int:
        return self.weight.shape[-1] if self.packing is None else self.packing.inputs


class MatmulTile(NamedTuple):
    m: int  # rows
    n: int  # outputs
    k: int  # inputs at a time
    warps: int
    stages: int
    occupancy: int = 0  # programs wanted on each multiprocessor, if need be by split-K. 0 never splits.
    persistent: bool = False  # a persistent kernel with TMA loads, for Hopper


_SQUARE = MatmulTile(128, 128, 64, 8, 5, persistent=True)
_BROAD = MatmulTile(128, 256, 64, 8, 4, persistent=True)
# By the largest number of rows that they serve: tiles for few, some and many outputs (see _OUTPUT_BOUNDS).
# Measured on an H200 by benchmarks/kernels/tune.py, and on an H100 for 32 rows and from 256 on.
_HOPPER = {
    16: (MatmulTile(16, 64, 256, 4, 3, 2), MatmulTile(16, 32, 128, 2, 6, 2), MatmulTile(16, 64, 256, 4, 3)),
    32: (MatmulTile(32, 32, 128, 2, 6, 2), MatmulTile(32, 32, 128, 2, 6, 2), MatmulTile(32, 128, 128, 4, 4)),
    64: (MatmulTile(64, 32, 256, 4, 4, 1), MatmulTile(64, 64, 128, 4, 6), MatmulTile(64, 128, 128, 4, 4)),
    128: (MatmulTile(128, 64, 128, 8, 4, 1), MatmulTile(128, 64, 128, 8, 4), MatmulTile(128, 128, 64, 8, 6)),
    256: (MatmulTile(128, 64, 64, 8, 8, 1), _SQUARE, _BROAD),
    512: (_SQUARE, _BROAD, _SQUARE),
    1024: (_BROAD, _SQUARE, _BROAD),
    math.inf: (_BROAD, _BROAD, _BROAD),
}
# These fit 99 KiB of shared memory. Those for 16 rows were chosen in whole steps, with sm_120's PTX on an
# H100. The others are reasoned.
_PORTABLE = {
    16: (MatmulTile(16, 64, 256, 4, 3, 3), MatmulTile(16, 64, 256, 4, 3, 2), MatmulTile(16, 64, 256, 4, 3)),
    64: (MatmulTile(64, 64, 64, 4, 4, 1), MatmulTile(64, 64, 64, 4, 4, 1), MatmulTile(64, 128, 64, 4, 3)),
    256: (MatmulTile(128, 64, 64, 4, 3, 1), MatmulTile(128, 64, 64, 4, 3, 1), MatmulTile(128, 128, 64, 8, 3)),
    math.inf: (MatmulTile(128, 128, 64, 8, 3),) * 3,
}
_OUTPUT_BOUNDS = (4096, 12288)
_MAX_SPLITS = 8
# Columns of weights that a program prefetches. On an H100, 256 to 512 did best, and 2,048 did harm.
_PREFETCH_COLUMNS = 256
_MAX_PREFETCH_ROWS = 256  # with more, reading the weights is not what takes the time
# How many weights the reference dequantises at a time.
_CPU_UNPACKED = 1 << 19  # what a CPU's cache holds
_GPU_UNPACKED = 1 << 23


def reference(out: Tensor, x: Tensor, linear: Linear, accumulate: bool = False) -> None:
    if linear.packing is None:
        y = F.linear(x.to(linear.weight.dtype), linear.weight, linear.bias)
    else:
        at_a_time = _GPU_UNPACKED if x.is_cuda else _CPU_UNPACKED
        pieces = linear.weight.split(max(1, at_a_time // linear.inputs))
        y = torch.cat([F.linear(x.float(), linear.packing.unpack(rows)) for rows in pieces], 1)
        y = y if linear.bias is None else y + linear.bias
    if linear.activation and linear.gated:
        y = REFERENCES[linear.activation](y[:, 0::2].contiguous()) * y[:, 1::2]
    elif linear.activation:
        y = REFERENCES[linear.activation](y)
    if accumulate:
        out.add_(y)
    else:
        out.copy_(y)


def choose_tile(target: Target, rows: int, outputs: int, inputs: int) -> MatmulTile:
    # TMA needs rows that start on a 16-byte boundary.
    return look_up_tile(_HOPPER if target.hopper_tiles and inputs % 8 == 0 else _PORTABLE, rows, outputs)


def look_up_tile(
    table: dict[float, tuple[MatmulTile, MatmulTile, MatmulTile]], rows: int, outputs: int
) -> MatmulTile:
    tiles = next(tiles for max_rows, tiles in table.items() if rows <= max_rows)
    return tiles[bisect.bisect_left(_OUTPUT_BOUNDS, outputs)]


def count_splits(launcher: Launcher, tile: MatmulTile, tiles: int, inputs: int) -> int:
    """Split-K: with too few tiles to occupy the GPU, several programs each sum over a part of the inputs."""
    splits = max(
        1, min(_MAX_SPLITS, tile.occupancy * launcher.multiprocessors // tiles, inputs // (2 * tile.k))
    )
    assert splits == 1 or (tiles <= COUNTERS and splits * tiles * tile.m * tile.n <= SCRATCH_FLOATS)
    return splits


def launch(launcher: Launcher, out: Tensor, x: Tensor, linear: Linear, accumulate: bool = False) -> None:
    rows = x.shape[0]
    outputs, inputs = linear.weight.shape
    tile = choose_tile(launcher.target, rows, outputs, inputs)
    tiles = cdiv(rows, tile.m) * cdiv(outputs, tile.n)
    # Sizes are passed in units of ALIGN, so that layers share variants and loads still vectorise.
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
        "ACTIVATION": linear.activation,
        "GATED": linear.gated,
        "ACCUMULATE": accumulate,
        "M": tile.m,
        "N": tile.n,
        "K": tile.k,
    }
    constants |= {"num_warps": tile.warps, "num_stages": tile.stages}
    if tile.persistent:
        launcher(_persistent_matmul, (min(tiles, launcher.multiprocessors),), *arguments, **constants)
        return
    splits = count_splits(launcher, tile, tiles, inputs)
    constants |= {"RAGGED": inputs % tile.k != 0, "SPLIT": tile.occupancy > 0}
    launcher(
        _matmul,
        (tiles, splits),
        *arguments,
        launcher.scratch,
        launcher.counters,
        _PREFETCH_COLUMNS if rows <= _MAX_PREFETCH_ROWS else 0,
        **constants,
    )


@jit
def locate_tile(
    tile: tl.tensor, rows: tl.tensor, outputs: tl.tensor, M: tl.constexpr, N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's place along M and N, in grouped order.

    Tiles go down a band of 16 before they go across, so that neighbours share operands in the L2 cache.
    """
    per_band = 16 * tl.cdiv(outputs, N)
    band = tile // per_band * 16
    height = tl.minimum(tl.cdiv(rows, M) - band, 16)
    return band + tile % per_band % height, tile % per_band // height


@jit
def locate_rows_for_tma(tile_m: tl.tensor, rows: tl.tensor, M: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tile's first row, and how many it stores.

    TMA is slow to fill in rows past the end. So the short tile is the first, and loads some of the next.
    """
    stop = rows - (tl.cdiv(rows, M) - 1 - tile_m) * M
    first = tl.maximum(stop - M, 0)
    return first, stop - first


@jit
def _halve(tile: tl.tensor) -> tl.tuple:
    left, right = tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))
    return left, right


@jit
def split_into_strips(tile: tl.tensor) -> tl.tuple:
    """Results are stored through shared memory, where only 64 columns fit beside the operands."""
    strips = _halve(tile)
    if tile.shape[1] > 128:
        strips = _halve(strips[0]) + _halve(strips[1])
    return strips


@jit
def epilogue(
    total: tl.tensor,
    tile_m: tl.tensor,
    tile_n: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    width: tl.tensor,
    ACTIVATION: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    GATED: tl.constexpr = True,
) -> None:
    """Add the bias to a tile's sums, apply any activation, and store or accumulate the result."""
    m = tile_m * M + tl.arange(0, M)
    n = tile_n * N + tl.arange(0, N)
    if bias is not None:
        total += tl.load(bias + n, n < outputs).to(tl.float32)[None, :]
    row = out + m[:, None] * width
    if ACTIVATION and not GATED:
        tl.store(row + n[None, :], activate(total, ACTIVATION), (m < rows)[:, None] & (n < outputs)[None, :])
    elif ACTIVATION:
        gate, up = tl.split(tl.reshape(total, (M, N // 2, 2)))
        column = tile_n * (N // 2) + tl.arange(0, N // 2)
        inside = (m < rows)[:, None] & (column < width)[None, :]
        tl.store(row + column[None, :], activate(gate, ACTIVATION) * up, inside)
    elif ACCUMULATE:
        # Each element has one writer, so this is deterministic. Unlike a load, it needs no registers.
        tl.atomic_add(row + n[None, :], total, (m < rows)[:, None] & (n < outputs)[None, :], sem="relaxed")
    else:
        tl.store(row + n[None, :], total, (m < rows)[:, None] & (n < outputs)[None, :])


@jit
def _tile_partials(partials: tl.tensor, M: tl.constexpr, N: tl.constexpr) -> tl.tensor:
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
    """Store this program's partial sum of a tile, and return whether it was the last to arrive."""
    tl.store(_tile_partials(partials, M, N) + tl.program_id(1) * M * N, total, live[:, None])
    tl.debug_barrier()
    is_last = tl.atomic_add(counters + tl.program_id(0), 1, sem="acq_rel") == tl.num_programs(1) - 1
    tl.store(counters + tl.program_id(0), 0, is_last)
    return is_last


@jit
def split_k_reduce(live: tl.tensor, partials: tl.tensor, M: tl.constexpr, N: tl.constexpr) -> tl.tensor:
    """Add up a tile's partial sums, always in the same order, so that the result is deterministic."""
    total = tl.zeros((M, N), tl.float32)
    parts = _tile_partials(partials, M, N)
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
    ACTIVATION: tl.constexpr,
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
    pdl_wait(PDL)  # TMA descriptors are written to scratch memory that all kernels share
    xs = tl.make_tensor_descriptor(x, [rows, inputs], [inputs, 1], [M, K])
    ws = tl.make_tensor_descriptor(weight, [outputs, inputs], [inputs, 1], [N, K])
    tiles = tl.cdiv(rows, M) * tl.cdiv(outputs, N)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        tile_m, tile_n = locate_tile(tile, rows, outputs, M, N)
        first, count = locate_rows_for_tma(tile_m, rows, M)
        total = tl.zeros((M, N), tl.float32)
        for step in range(tl.cdiv(inputs, K)):
            total = tl.dot(xs.load([first, step * K]), tl.trans(ws.load([tile_n * N, step * K])), total)
        strips = split_into_strips(total)
        for i in tl.static_range(len(strips)):
            epilogue(
                strips[i], 0, len(strips) * tile_n + i, out + first * width, bias, count, outputs, width,
                ACTIVATION, ACCUMULATE, M, N // len(strips), GATED,
            )  # fmt: skip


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
    prefetch_columns: tl.tensor,
    ALIGN: tl.constexpr,
    RAGGED: tl.constexpr,
    ACTIVATION: tl.constexpr,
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
    tile_m, tile_n = locate_tile(tile, rows, outputs, M, N)
    inputs_per_split = tl.cdiv(tl.cdiv(inputs, K), tl.num_programs(1)) * K
    first = tl.program_id(1) * inputs_per_split
    m = tile_m * M + tl.arange(0, M)
    n = tile_n * N + tl.arange(0, N)
    k = tl.arange(0, K)
    xs = x + m[:, None] * inputs + (first + k)[None, :]
    ws = weight + tl.minimum(n, outputs - 1).to(tl.int64)[None, :] * inputs + (first + k)[:, None]
    lane = tl.arange(0, 256)
    row = (tile_n * N + lane).to(tl.int64)
    count = tl.minimum(prefetch_columns, tl.minimum(inputs_per_split, inputs - first))
    prefetch(weight + row * inputs + first, tl.where((lane < N) & (row < outputs), count, 0), PDL)
    pdl_wait(PDL)
    total = tl.zeros((M, N), tl.float32)
    for start in range(first, tl.minimum(first + inputs_per_split, inputs), K):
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

    epilogue(
        total,
        tile_m,
        tile_n,
        out,
        bias,
        rows,
        outputs,
        width_units * ALIGN,
        ACTIVATION,
        ACCUMULATE,
        M,
        N,
        GATED,
    )
