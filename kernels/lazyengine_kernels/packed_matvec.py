"""``matvec`` for a quantised weight, which it decodes in registers."""

from __future__ import annotations

from torch import Tensor

from lazyengine_kernels.decoding import fetch, sum_runs
from lazyengine_kernels.language import cdiv, follow, jit, power_of_two, tl
from lazyengine_kernels.launcher import Launcher
from lazyengine_kernels.matmul import Linear
from lazyengine_kernels.matvec import Tile, finish, reference
from lazyengine_kernels.norm import Norm
from lazyengine_kernels.packing import Packing

__all__ = ["fuses", "launch", "reference"]

_WARP_UNITS = 32 * 8


def count_warps(columns: int, packing: Packing) -> int:
    """So many give each thread one run of each row."""
    return min(16, cdiv(columns, _WARP_UNITS * packing.planes))


def fuses(norm: Norm) -> bool:
    """Every program reads the input and the gains. Past this size, a kernel for the norm is faster."""
    return len(norm.weight) * 4 + norm.weight.nbytes <= 24 << 10


def choose_tile(outputs: int, packing: Packing, normed: bool) -> Tile:
    """Measured on an H100 in whole steps, for widths of 4,096 to 5,376. Narrower ones are reasoned."""
    inputs, warp = packing.inputs, _WARP_UNITS * packing.planes
    if inputs > 4096:
        warps = 8 if packing.bits == 8 else 2 if inputs < 8192 else 4
        return Tile(4, warps * warp, warps)
    most = 4 if packing.bits == 4 or (normed and outputs <= 12288) else 8
    # Threads past a row's end work as hard as the others, so the last tile should be nearly full.
    warps = next((w for w in (8, 4, 2) if w <= most and -inputs % (w * warp) <= 0.15 * inputs), 1)
    rows = 8 if warps < 4 else 4 * packing.planes
    return Tile(rows, min(warps * warp, power_of_two(inputs)), warps)


def launch(
    gpu: Launcher, out: Tensor, x: Tensor, linear: Linear, norm: Norm | None = None, accumulate: bool = False
) -> None:
    assert linear.packing is not None
    outputs = len(linear.weight)
    tile = choose_tile(outputs, linear.packing, norm is not None)
    gpu(
        _packed_matvec,
        (cdiv(outputs, tile.n),),
        *(out, x, linear.weight, linear.bias, *(norm or (None, None))),
        OUTPUTS=outputs,
        FORM=linear.packing.form(gpu.target),
        GATED=linear.gated,
        ACCUMULATE=accumulate,
        N=tile.n,
        K=tile.k,
        num_warps=tile.warps,
    )


@jit
def _packed_matvec(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    OUTPUTS: tl.constexpr,
    FORM: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    U: tl.constexpr = K // FORM.planes
    n = tl.program_id(0) * N + tl.arange(0, N)
    rows = weight + tl.minimum(n, OUTPUTS - 1).to(tl.int64)[:, None] * FORM.stride
    # Weights are loaded a tile ahead, the first while the previous kernel still runs.
    next_codes, next_words = fetch(rows, 0, FORM, U, True)
    follow(OVERLAP)
    sums, squares = tl.zeros((N, U // 8), tl.float32), tl.zeros((1, U // 8), tl.float32)
    # Unrolled, since a loop would carry each unit in a register of its own.
    for start in tl.static_range(0, tl.constexpr(FORM.units), U):
        codes, words = next_codes, next_words
        if start + U < FORM.units:
            next_codes, next_words = fetch(rows, start + U, FORM, U, True)
        more, more_squares = sum_runs(codes, words, x, gain, start, FORM)
        sums, squares = sums + more, squares + more_squares
    finish(tl.sum(sums, 1), squares, out, bias, gain, eps, OUTPUTS, FORM.inputs, GATED, ACCUMULATE, N)
