"""One of the experts' quantised matmuls for a few tokens, on the kernel of quant/matmul_few_rows.py.

It needs no lists. Each pair has its programs, and the first pair of an octet of tokens to choose an expert
multiplies for all that did.
"""

from __future__ import annotations

from torch import Tensor

from lazyengine_kernels.linear.matmul import Linear
from lazyengine_kernels.packing.layout import PackedLayout
from lazyengine_kernels.pointwise.activation import activate
from lazyengine_kernels.quant.matmul_few_rows import FewRowsTile, few_rows_sums
from lazyengine_kernels.runtime.language import cdiv, jit, pdl_fence, pdl_wait, power_of_two, tl
from lazyengine_kernels.runtime.launcher import Launcher

MAX_TOKENS = 16  # with 32, lists are faster on an H200


def choose_tile(packing: PackedLayout, tokens: int) -> FewRowsTile:
    """Measured on an H200 by benchmarks/kernels/tune_experts.py, and for 4 tokens in steps on an H100."""
    if packing.bits == 8:
        return FewRowsTile(16, 1, 2, 128)
    if tokens <= 4 and packing.inputs >= 2048:  # few programs with long rows, which two warps share
        return FewRowsTile(32, 2, 1, 128)
    return FewRowsTile(32, 1, 2, 255)


def launch(launcher: Launcher, out: Tensor, x: Tensor, linear: Linear, choices: Tensor) -> None:
    """``out`` has a row for each pair. So has ``x``, except before an activation: one for each token."""
    assert linear.packing is not None
    tokens, top_k = choices.shape
    outputs = linear.weight.shape[1]
    tile = choose_tile(linear.packing, tokens)
    launcher(
        _moe_matmul_few_tokens,
        (cdiv(outputs, tile.n), tokens * top_k),
        *(out, x, linear.weight, choices, tokens),
        OUTPUTS=outputs,
        PACKING=linear.packing.constants(launcher.target),
        ACTIVATION=linear.activation,
        TOP_K=top_k,
        PADDED_TOP_K=power_of_two(top_k),
        N=tile.n,
        WARPS=tile.warps,
        DEPTH=tile.depth,
        num_warps=tile.warps,
        maxnreg=tile.registers,
    )


@jit
def _find_pairs(
    choices: tl.tensor, expert: tl.tensor, token: tl.tensor, tokens: tl.tensor, TOP_K: tl.constexpr
) -> tl.tensor:
    """Each token's pair with that expert, or -1."""
    pairs = tl.full(token.shape, -1, tl.int32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        pairs = tl.where(tl.load(choices + pair, token < tokens, other=-1) == expert, pair, pairs)
    return pairs


@jit
def _moe_matmul_few_tokens(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    choices: tl.tensor,
    tokens: tl.tensor,
    OUTPUTS: tl.constexpr,
    PACKING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TOP_K: tl.constexpr,
    PADDED_TOP_K: tl.constexpr,
    N: tl.constexpr,
    WARPS: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if ACTIVATION:
        pdl_fence(PDL)  # so that the down projection may read the routes early
    own = tl.program_id(1)
    expert = tl.load(choices + own)
    first = own // (8 * TOP_K) * 8
    earlier = first * TOP_K + tl.arange(0, 8 * PADDED_TOP_K)
    by_quad = _find_pairs(choices, expert, first + tl.arange(0, 32 * WARPS) // 4 % 8, tokens, TOP_K)
    if tl.max((tl.load(choices + earlier, earlier < own, other=-1) == expert).to(tl.int32)):
        pdl_wait(PDL)
        return
    rows = x + (by_quad // TOP_K if ACTIVATION else by_quad) * PACKING.inputs
    matrix = weight + expert.to(tl.int64) * (OUTPUTS * PACKING.stride)
    total = few_rows_sums((rows,), (by_quad >= 0,), matrix, OUTPUTS, PACKING, N, WARPS, DEPTH, PDL)
    pairs = _find_pairs(choices, expert, first + tl.arange(0, 8), tokens, TOP_K)
    store_pairs(total, out, pairs, pairs >= 0, OUTPUTS, ACTIVATION)


@jit
def store_pairs(
    total: tl.tensor,
    out: tl.tensor,
    pairs: tl.tensor,
    live: tl.tensor,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """Store a tile's sums in its pairs' rows, after any activation. The grid's first axis is its outputs."""
    N: tl.constexpr = total.shape[1]
    if ACTIVATION:
        gate, up = tl.split(tl.reshape(total, (total.shape[0], N // 2, 2)))
        column = (tl.program_id(0) * (N // 2) + tl.arange(0, N // 2))[None, :]
        wanted = live[:, None] & (column < OUTPUTS // 2)
        tl.store(out + pairs[:, None] * (OUTPUTS // 2) + column, activate(gate, ACTIVATION) * up, wanted)
    else:
        n = (tl.program_id(0) * N + tl.arange(0, N))[None, :]
        tl.store(out + pairs[:, None] * OUTPUTS + n, total, live[:, None] & (n < OUTPUTS))
