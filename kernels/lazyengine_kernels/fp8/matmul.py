"""``matmul`` for FP8 activations and an FP8 weight, which the tensor cores multiply as they are, from sm_89.

With one scale for each row of the weight, all scales wait for the epilogue. Hopper then sums in its FP8
accumulator, which keeps about 14 bits. A weight with groups is summed in fp32, one step at a time.
"""

from __future__ import annotations

import math

from torch import Tensor

from lazyengine_kernels.fp8.quantize import Fp8Rows
from lazyengine_kernels.linear import matmul
from lazyengine_kernels.linear.matmul import (
    Linear,
    MatmulTile,
    count_splits,
    epilogue,
    locate_rows_for_tma,
    locate_tile,
    look_up_tile,
    split_into_strips,
    split_k_reduce,
    split_k_store,
)
from lazyengine_kernels.packing.layout import PackedLayout
from lazyengine_kernels.runtime.language import cdiv, jit, pdl_wait, prefetch, tl
from lazyengine_kernels.runtime.launcher import Launcher, Target

MIN_FP8_CAPABILITY = 89
# With up to this many rows, reading the weights takes the time, and rounding the activations would save none.
MAX_UNROUNDED_ROWS = 32
_GROUP_STEP = 128  # the K of every tile that serves a weight with groups

_SQUARE = MatmulTile(128, 128, 128, 8, 5, persistent=True)
_BROAD = MatmulTile(128, 256, 128, 8, 4, persistent=True)
# As in linear/matmul.py: by the largest number of rows that they serve, the tiles for few, some and many
# outputs. Most are its tiles with twice the K, and so the same bytes. They were compared with others on an
# H100, as in benchmarks/kernels/tune_fp8.py.
_HOPPER = {
    64: (MatmulTile(64, 32, 512, 4, 4, 1), MatmulTile(64, 64, 256, 4, 6), MatmulTile(64, 128, 256, 4, 4)),
    128: (MatmulTile(64, 64, 256, 4, 6, 1), MatmulTile(128, 64, 256, 8, 4), MatmulTile(128, 128, 128, 8, 6)),
    256: (MatmulTile(128, 64, 128, 8, 8, 1), MatmulTile(128, 128, 128, 8, 6), _BROAD),
    512: (_SQUARE, _SQUARE, _BROAD),
    math.inf: (_BROAD,) * 3,
}
# Groups take a second accumulator, so their tiles are smaller, and several share a multiprocessor. Not tuned.
_HOPPER_GROUPED = {
    64: (MatmulTile(64, 64, 128, 4, 6, 2),) * 3,
    256: (MatmulTile(64, 64, 128, 4, 6, 2), MatmulTile(64, 64, 128, 4, 4, 2), MatmulTile(64, 128, 128, 4, 4)),
    math.inf: (MatmulTile(128, 128, 128, 8, 5),) * 3,
}
# These fit 99 KiB of shared memory. They are reasoned, not tuned.
_PORTABLE = {
    64: (MatmulTile(64, 64, 128, 4, 4, 1), MatmulTile(64, 64, 128, 4, 4, 1), MatmulTile(64, 128, 128, 4, 3)),
    256: (
        MatmulTile(128, 64, 128, 8, 3, 1),
        MatmulTile(128, 64, 128, 8, 3, 1),
        MatmulTile(128, 128, 128, 8, 3),
    ),
    math.inf: (MatmulTile(128, 128, 128, 8, 3),) * 3,
}
# Bytes of each row that a program prefetches: as many as in linear/matmul.py.
_PREFETCH_BYTES = 512


def supports(packing: PackedLayout) -> bool:
    """Whether the weight is FP8, with a scale that holds for each whole step."""
    return packing.bits == 8 and (packing.groups == 1 or packing.group % _GROUP_STEP == 0)


def reference(out: Tensor, x: Fp8Rows, linear: Linear, accumulate: bool = False) -> None:
    matmul.reference(out, x.values(), linear, accumulate)


def choose_tile(target: Target, rows: int, outputs: int, packing: PackedLayout) -> MatmulTile:
    if not target.hopper_tiles:
        return look_up_tile(_PORTABLE, rows, outputs)
    return look_up_tile(_HOPPER if packing.groups == 1 else _HOPPER_GROUPED, rows, outputs)


def launch(launcher: Launcher, out: Tensor, x: Fp8Rows, linear: Linear, accumulate: bool = False) -> None:
    packing = linear.packing
    assert packing is not None and supports(packing)
    rows = len(x.codes)
    outputs = len(linear.weight)
    tile = choose_tile(launcher.target, rows, outputs, packing)
    assert packing.groups == 1 or (tile.k == _GROUP_STEP and not tile.persistent)
    tiles = cdiv(rows, tile.m) * cdiv(outputs, tile.n)
    arguments = (out, *x, linear.weight, linear.bias, rows)
    constants = {
        "OUTPUTS": outputs,
        "WIDTH": out.stride(0),
        "PACKING": packing.constants(launcher.target),
        "ACTIVATION": linear.activation,
        "ACCUMULATE": accumulate,
        "M": tile.m,
        "N": tile.n,
        "K": tile.k,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }
    if tile.persistent:
        launcher(_persistent_fp8_matmul, (min(tiles, launcher.multiprocessors),), *arguments, **constants)
        return
    launcher(
        _fp8_matmul,
        (tiles, count_splits(launcher, tile, tiles, packing.inputs)),
        *arguments,
        launcher.scratch,
        launcher.counters,
        _PREFETCH_BYTES if launcher.target.hopper_tiles else 0,
        SPLIT=tile.occupancy > 0,
        **constants,
    )


@jit
def _as_e4m3(codes: tl.tensor) -> tl.tensor:
    """The pointer is cast, not what it loads, so that tiles go straight to shared memory."""
    return codes.to(tl.pointer_type(tl.float8e4nv))


@jit
def _indices(tile: tl.tensor, count: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """A tile's rows of x or of the weight. Past the end they repeat the last, which the epilogue drops."""
    return tl.minimum(tile * SIZE + tl.arange(0, SIZE), count - 1)


@jit
def _first_scales(weight: tl.tensor, n: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    """Pointers to the first scale of each of the weight's rows ``n``."""
    return (weight + n.to(tl.int64) * PACKING.stride + PACKING.inputs).to(tl.pointer_type(tl.float32))


@jit
def _persistent_fp8_matmul(
    out: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    PACKING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    INPUTS: tl.constexpr = PACKING.inputs
    STRIDE: tl.constexpr = PACKING.stride
    pdl_wait(PDL)  # TMA descriptors are written to scratch memory that all kernels share
    xs = tl.make_tensor_descriptor(_as_e4m3(x), [rows, INPUTS], [INPUTS, 1], [M, K])
    ws = tl.make_tensor_descriptor(_as_e4m3(weight), [OUTPUTS, INPUTS], [STRIDE, 1], [N, K])
    tiles = tl.cdiv(rows, M) * tl.cdiv(OUTPUTS, N)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        tile_m, tile_n = locate_tile(tile, rows, OUTPUTS, M, N)
        first, count = locate_rows_for_tma(tile_m, rows, M)
        total = tl.zeros((M, N), tl.float32)
        for step in range(tl.cdiv(INPUTS, K)):
            total = tl.dot(xs.load([first, step * K]), tl.trans(ws.load([tile_n * N, step * K])), total)
        strips = split_into_strips(total)
        STRIP: tl.constexpr = N // len(strips)
        row_scales = tl.load(x_scales + first + _indices(0, count, M))
        column_scales: tl.tuple = ()
        for i in tl.static_range(len(strips)):
            n = _indices(len(strips) * tile_n + i, OUTPUTS, STRIP)
            column_scales += (tl.load(_first_scales(weight, n, PACKING)),)
        for i in tl.static_range(len(strips)):
            sums = strips[i] * row_scales[:, None] * column_scales[i][None, :]
            epilogue(
                sums, 0, len(strips) * tile_n + i, out + first * WIDTH, bias, count, OUTPUTS, WIDTH,
                ACTIVATION, ACCUMULATE, M, STRIP,
            )  # fmt: skip


@jit
def _load_step(
    rows: tl.tensor, live: tl.tensor, start: tl.tensor, INPUTS: tl.constexpr, K: tl.constexpr
) -> tl.tensor:
    """K codes from column ``start`` of each of the ``rows`` that is ``live``, and otherwise zeros.

    Repeating the last row in place of the others would have every program queue for the same cache lines.
    """
    k = start + tl.arange(0, K)[None, :]
    inside = live[:, None] if INPUTS % K == 0 else live[:, None] & (k < INPUTS)
    return tl.load(rows[:, None] + k, inside, other=0.0)


@jit
def _tile_sums(
    x: tl.tensor,
    weight: tl.tensor,
    m: tl.tensor,
    live: tl.tensor,
    n: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    PACKING: tl.constexpr,
    K: tl.constexpr,
) -> tl.tensor:
    """A tile's sums over the inputs from ``first`` to ``stop``, times the weight's scales."""
    INPUTS: tl.constexpr = PACKING.inputs
    xs = _as_e4m3(x) + m * INPUTS
    ws = _as_e4m3(weight) + n.to(tl.int64) * PACKING.stride
    every = tl.full(n.shape, True, tl.int1)
    scales = _first_scales(weight, n, PACKING)
    if PACKING.group < INPUTS:
        # A thread holds few rows of a product and many columns, so the transpose loads far fewer scales.
        total = tl.zeros((n.shape[0], m.shape[0]), tl.float32)
        scale = tl.load(scales + tl.minimum(first, INPUTS - 1) // PACKING.group)
        for step in range(first // K, tl.cdiv(stop, K)):
            # Triton does not pipeline this load, so it is made a step early.
            next_scale = tl.load(scales + tl.minimum((step + 1) * K, INPUTS - 1) // PACKING.group)
            a, b = _load_step(ws, every, step * K, INPUTS, K), _load_step(xs, live, step * K, INPUTS, K)
            total += tl.dot(a, tl.trans(b)) * scale[:, None]
            scale = next_scale
        return tl.trans(total)
    else:
        scale = tl.load(scales)
        total = tl.zeros((m.shape[0], n.shape[0]), tl.float32)
        for step in range(first // K, tl.cdiv(stop, K)):
            a, b = _load_step(xs, live, step * K, INPUTS, K), _load_step(ws, every, step * K, INPUTS, K)
            total = tl.dot(a, tl.trans(b), total)
        return total * scale[None, :]


@jit
def _fp8_matmul(
    out: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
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
    tile_m, tile_n = locate_tile(tl.program_id(0), rows, OUTPUTS, M, N)
    inputs_per_split = tl.cdiv(tl.cdiv(INPUTS, K), tl.num_programs(1)) * K
    first = tl.program_id(1) * inputs_per_split
    stop = tl.minimum(first + inputs_per_split, INPUTS)
    lane = tl.arange(0, 256)
    row = (tile_n * N + lane).to(tl.int64)
    pairs = tl.where((lane < N) & (row < OUTPUTS), tl.minimum(prefetch_bytes, stop - first) // 2, 0)
    prefetch(weight + row * PACKING.stride + first, pairs, PDL)
    pdl_wait(PDL)
    m = tile_m * M + tl.arange(0, M)
    live = m < rows
    row_scales = tl.load(x_scales + m, live, other=0.0)
    total = _tile_sums(x, weight, m, live, _indices(tile_n, OUTPUTS, N), first, stop, PACKING, K)
    total *= row_scales[:, None]
    if SPLIT:  # noqa: SIM102 (one test is made at compile time, the other at run time)
        if tl.num_programs(1) > 1:
            if not split_k_store(total, live, partials, counters, M, N):
                return
            total = split_k_reduce(live, partials, M, N)
    epilogue(total, tile_m, tile_n, out, bias, rows, OUTPUTS, WIDTH, ACTIVATION, ACCUMULATE, M, N)
