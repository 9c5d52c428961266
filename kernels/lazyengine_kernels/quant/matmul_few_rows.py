"""``quant_matmul`` for a few 16-bit rows: a small batch, or a token and its drafts in speculative decoding.

It is built like the matvec, and takes about as long. Threads load and multiply the pieces of pieces.py, and
a program's warps divide the columns among them.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from lazyengine_kernels.linear.matmul import Linear, epilogue
from lazyengine_kernels.packing.dequant import fetch_row_scales
from lazyengine_kernels.packing.layout import PackedLayout
from lazyengine_kernels.quant.mma import stack
from lazyengine_kernels.quant.pieces import dequantize_piece, fetch_inputs, fetch_weights, multiply_piece
from lazyengine_kernels.runtime.language import cdiv, jit, pdl_wait, tl
from lazyengine_kernels.runtime.launcher import Launcher, Target

_MMA_ROWS = 8  # of x. An *octet* is so many of its rows.


class FewRowsTile(NamedTuple):
    n: int  # outputs: 16 or 32
    warps: int
    depth: int  # the pieces of each of its rows that a thread loads at a time
    registers: int  # at most, for each thread
    waves: int = 1  # how often its programs may fill the GPU

    def max_outputs(self, target: Target) -> int:
        programs = target.likely_multiprocessors * (65536 // (32 * self.warps * self.registers))
        return self.waves * programs * self.n


# By the octets and the bits: the tiles, of which `choose_tile` takes the first that covers the outputs in its
# waves, and the one for more outputs than any covers. In whole steps on an H100 that is at or near the best,
# for models 2,048 to 5,376 wide. benchmarks/kernels/tune_packed.py compares them on the 8B and the 1B.
# Those for two octets were timed on the 8B alone, with sm_120's PTX. Eight warps take its down projection
# in 26 microseconds, and four in 38.
TILES = {
    (1, 4): (
        FewRowsTile(16, 8, 2, 255),
        FewRowsTile(16, 4, 3, 255),
        FewRowsTile(16, 4, 2, 168),
        FewRowsTile(16, 4, 1, 96),
        FewRowsTile(32, 2, 2, 255),
        FewRowsTile(32, 2, 1, 128),
    ),
    (1, 8): (
        FewRowsTile(16, 4, 6, 255),
        FewRowsTile(16, 4, 4, 168),
        FewRowsTile(16, 4, 2, 96),
        FewRowsTile(16, 2, 4, 168),
    ),
    (2, 4): (FewRowsTile(32, 8, 1, 255, waves=2), FewRowsTile(32, 2, 1, 168)),
}
_FOR_MANY = {
    (1, 4): FewRowsTile(16, 4, 1, 96),
    (1, 8): FewRowsTile(16, 4, 2, 96),
    (2, 4): FewRowsTile(32, 2, 1, 168),
}


def max_rows(target: Target, packing: PackedLayout) -> int:
    """With two octets ``tl.dot`` is faster, except for 4 bits without Hopper's own matmul instructions."""
    return 2 * _MMA_ROWS if packing.bits == 4 and not target.hopper_tiles else _MMA_ROWS


def count_octets(rows: int) -> int:
    return cdiv(rows, _MMA_ROWS)


def choose_tile(target: Target, rows: int, outputs: int, packing: PackedLayout) -> FewRowsTile:
    kind = count_octets(rows), packing.bits
    return next((tile for tile in TILES[kind] if outputs <= tile.max_outputs(target)), _FOR_MANY[kind])


def launch(launcher: Launcher, out: Tensor, x: Tensor, linear: Linear, accumulate: bool = False) -> None:
    assert linear.packing is not None
    outputs = len(linear.weight)
    tile = choose_tile(launcher.target, len(x), outputs, linear.packing)
    launcher(
        _quant_matmul_few_rows,
        (cdiv(outputs, tile.n),),
        *(out, x, linear.weight, linear.bias, len(x)),
        OUTPUTS=outputs,
        WIDTH=out.stride(0),
        PACKING=linear.packing.constants(launcher.target),
        ACTIVATION=linear.activation,
        ACCUMULATE=accumulate,
        OCTETS=count_octets(len(x)),
        N=tile.n,
        WARPS=tile.warps,
        DEPTH=tile.depth,
        num_warps=tile.warps,
        maxnreg=tile.registers,
    )


@jit
def _fetch_octets(
    xs: tl.tuple, lives: tl.tuple, pieces: tl.tuple, start: tl.tensor, PACKING: tl.constexpr
) -> tl.tuple:
    """``fetch_inputs`` for the quad's row in each octet."""
    fetched: tl.tuple = ()
    for octet in tl.static_range(len(xs)):
        row = xs[octet].to(tl.pointer_type(tl.uint32))
        fetched += (fetch_inputs(row, lives[octet], pieces, start, PACKING),)
    return fetched


@jit
def _multiply(
    sums: tl.tuple, weights: tl.tuple, xs: tl.tuple, PACKING: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tuple:
    """Add all that was fetched to ``sums``, which are ``mma``'s: by two rows of weights, then by octet."""
    OCTETS: tl.constexpr = len(xs)
    ROWS: tl.constexpr = 2 * len(sums) // OCTETS
    later = sums
    for i in tl.static_range(len(xs[0])):
        earlier, later = later, ()
        for r in tl.static_range(0, ROWS, 2):
            upper = dequantize_piece(weights[i * ROWS + r], PACKING, DTYPE)
            lower = dequantize_piece(weights[i * ROWS + r + 1], PACKING, DTYPE)
            for octet in tl.static_range(OCTETS):
                later += (
                    multiply_piece(earlier[r // 2 * OCTETS + octet], upper, lower, xs[octet][i], DTYPE),
                )
    return later


@jit
def _total(sums: tl.tuple, OCTETS: tl.constexpr, N: tl.constexpr, WARPS: tl.constexpr) -> tl.tensor:
    """The warps' sums added up, as [rows of x, outputs]."""
    flat: tl.tuple = ()
    for i in tl.static_range(len(sums)):
        flat += sums[i]
    # [warps, quads, a quad's threads, twos of weights' rows, octets, one of the two, one of x's two rows]
    each = tl.reshape(stack(flat), (WARPS, 8, 4, N // 16, OCTETS, 2, 2))
    return tl.reshape(tl.permute(tl.sum(each, 0), (3, 1, 5, 0, 2, 4)), (8 * OCTETS, N))


@jit
def few_rows_sums(
    x_rows: tl.tuple,
    lives: tl.tuple,
    weight: tl.tensor,
    OUTPUTS: tl.constexpr,
    PACKING: tl.constexpr,
    N: tl.constexpr,
    WARPS: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> tl.tensor:
    """The sums for the N outputs that the grid's first axis gives, as [rows of x, outputs].

    For each octet, ``x_rows`` points each thread at its quad's row, if that ``lives``. It calls ``pdl_wait``.
    """
    DTYPE: tl.constexpr = x_rows[0].dtype.element_ty
    OCTETS: tl.constexpr = len(x_rows)
    PIECES: tl.constexpr = PACKING.inputs // (32 if PACKING.planes == 4 else 16)
    ROWS: tl.constexpr = N // 8
    STEP: tl.constexpr = 4 * WARPS * DEPTH
    thread = tl.arange(0, 32 * WARPS)
    quad = thread // 4 % 8
    rows: tl.tuple = ()
    first_words: tl.tuple = ()
    for r in tl.static_range(ROWS):
        n = tl.minimum(tl.program_id(0) * N + ROWS * quad + r, OUTPUTS - 1).to(tl.int64)
        rows += (weight.to(tl.pointer_type(tl.uint32)) + n * (PACKING.stride // 4),)
        first_words += (tl.load(rows[r] + 4 * PIECES),)
    pieces: tl.tuple = ()
    for i in tl.static_range(DEPTH):
        pieces += ((i * WARPS + thread // 32) * 4 + thread % 4,)
    # Everything is loaded an iteration ahead. With PDL, the first weights load beside the previous kernel.
    next_weights = fetch_weights(rows, first_words, pieces, 0, PACKING)
    outputs = tl.minimum(tl.program_id(0) * N + tl.arange(0, N), OUTPUTS - 1).to(tl.int64)
    row_scales = fetch_row_scales(weight + outputs[None, :] * PACKING.stride, PACKING)
    pdl_wait(PDL)
    next_xs = _fetch_octets(x_rows, lives, pieces, 0, PACKING)
    zero = tl.zeros(thread.shape, tl.float32)
    sums: tl.tuple = ()
    for _ in tl.static_range(N // 16 * OCTETS):
        sums += ((zero, zero, zero, zero),)
    for start in range(0, PIECES, STEP):
        weights, xs = next_weights, next_xs
        next_xs = _fetch_octets(x_rows, lives, pieces, start + STEP, PACKING)
        next_weights = fetch_weights(rows, first_words, pieces, start + STEP, PACKING)
        # Always true. Without a branch here, ptxas saves registers by moving the loads to the end.
        if start >= tl.program_id(2):
            sums = _multiply(sums, weights, xs, PACKING, DTYPE)
    return _total(sums, OCTETS, N, WARPS) * row_scales


@jit
def _quant_matmul_few_rows(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    count: tl.tensor,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    PACKING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    OCTETS: tl.constexpr,
    N: tl.constexpr,
    WARPS: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    x_rows: tl.tuple = ()
    lives: tl.tuple = ()
    for octet in tl.static_range(OCTETS):
        m = 8 * octet + tl.arange(0, 32 * WARPS) // 4 % 8
        x_rows += (x + m * PACKING.inputs,)
        lives += (m < count,)
    total = few_rows_sums(x_rows, lives, weight, OUTPUTS, PACKING, N, WARPS, DEPTH, PDL)
    M: tl.constexpr = 8 * OCTETS
    epilogue(total, 0, tl.program_id(0), out, bias, count, OUTPUTS, WIDTH, ACTIVATION, ACCUMULATE, M, N)
