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
from lazyengine_kernels.quant.pieces import fetch_inputs, fetch_weights, multiply_piece
from lazyengine_kernels.runtime.language import cdiv, jit, pdl_wait, tl
from lazyengine_kernels.runtime.launcher import Launcher

MAX_FEW_ROWS = 8


class FewRowsTile(NamedTuple):
    n: int  # outputs: 16 or 32
    warps: int
    depth: int  # the pieces of each of its rows that a thread loads at a time
    registers: int  # at most, for each thread

    @property
    def outputs_at_once(self) -> int:
        """The outputs covered by as many programs as an H100's 132 multiprocessors run at once."""
        return 132 * (65536 // (32 * self.warps * self.registers)) * self.n


# `choose_tile` takes the first tile with which all programs run at once, or else the small one. In whole
# steps on an H100 that is at or near the best, for models 2,048 to 5,376 wide.
# benchmarks/kernels/tune_packed.py compares the tiles on the 8B and the 1B. NVFP4 takes int4's, untuned.
_SMALL = {4: FewRowsTile(16, 4, 1, 96), 8: FewRowsTile(16, 4, 2, 96)}
TILES = {
    4: (
        FewRowsTile(16, 8, 2, 255),
        FewRowsTile(16, 4, 3, 255),
        FewRowsTile(16, 4, 2, 168),
        _SMALL[4],
        FewRowsTile(32, 2, 2, 255),
        FewRowsTile(32, 2, 1, 128),
    ),
    8: (FewRowsTile(16, 4, 6, 255), FewRowsTile(16, 4, 4, 168), _SMALL[8]),
}


def choose_tile(outputs: int, packing: PackedLayout) -> FewRowsTile:
    return next(
        (tile for tile in TILES[packing.bits] if outputs <= tile.outputs_at_once), _SMALL[packing.bits]
    )


def launch(launcher: Launcher, out: Tensor, x: Tensor, linear: Linear, accumulate: bool = False) -> None:
    assert linear.packing is not None
    outputs = len(linear.weight)
    tile = choose_tile(outputs, linear.packing)
    launcher(
        _quant_matmul_few_rows,
        (cdiv(outputs, tile.n),),
        *(out, x, linear.weight, linear.bias, len(x)),
        OUTPUTS=outputs,
        WIDTH=out.stride(0),
        PACKING=linear.packing.constants(launcher.target),
        ACTIVATION=linear.activation,
        ACCUMULATE=accumulate,
        N=tile.n,
        WARPS=tile.warps,
        DEPTH=tile.depth,
        num_warps=tile.warps,
        maxnreg=tile.registers,
    )


@jit
def _gather_sums(sums: tl.tuple) -> tl.tensor:
    """The threads' sums as [warps, quads, rows of x, a thread's two rows of weights]."""
    both = tl.join(tl.join(sums[0], sums[1]), tl.join(sums[2], sums[3]))
    return tl.reshape(both, (both.shape[0] // 32, 8, 8, 2))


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
    N: tl.constexpr,
    WARPS: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = x.dtype.element_ty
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
    row = x.to(tl.pointer_type(tl.uint32)) + quad * (PACKING.inputs // 2)
    next_xs = fetch_inputs(row, quad < count, pieces, 0, PACKING)
    zero = tl.zeros(thread.shape, tl.float32)
    first = (zero, zero, zero, zero)
    second = (zero, zero, zero, zero)
    for start in range(0, PIECES, STEP):
        weights, xs = next_weights, next_xs
        next_xs = fetch_inputs(row, quad < count, pieces, start + STEP, PACKING)
        next_weights = fetch_weights(rows, first_words, pieces, start + STEP, PACKING)
        # Always true. Without a branch here, ptxas saves registers by moving the loads to the end.
        if start >= tl.program_id(2):
            for i in tl.static_range(DEPTH):
                first = multiply_piece(first, weights[i * ROWS], weights[i * ROWS + 1], xs[i], PACKING, DTYPE)
                if N == 32:
                    second = multiply_piece(
                        second, weights[4 * i + 2], weights[4 * i + 3], xs[i], PACKING, DTYPE
                    )
    total = _gather_sums(first)
    if N == 32:
        total = tl.permute(tl.join(total, _gather_sums(second)), (0, 1, 2, 4, 3))
        total = tl.reshape(total, (WARPS, 8, 8, 4))
    total = tl.reshape(tl.permute(tl.sum(total, 0), (1, 0, 2)), (8, N)) * row_scales
    epilogue(total, 0, tl.program_id(0), out, bias, count, OUTPUTS, WIDTH, ACTIVATION, ACCUMULATE, 8, N)
