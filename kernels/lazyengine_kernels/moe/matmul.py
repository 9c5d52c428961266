"""The weighted sum of each token's experts, for many tokens. Grids do not depend on the routes.

A pair is one choice of one token, numbered token * chosen + choice. The pairs are listed by expert, each
list is multiplied in tiles, and every token adds up its own in a fixed order, so results repeat.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from lazyengine_kernels.linear import matmul
from lazyengine_kernels.linear.matmul import Linear, MatmulTile
from lazyengine_kernels.moe.route import Routes
from lazyengine_kernels.packing.dequant import plane_shifts
from lazyengine_kernels.pointwise.activation import activate
from lazyengine_kernels.quant.matmul import multiply
from lazyengine_kernels.runtime.language import cdiv, jit, pdl_wait, power_of_two, tl
from lazyengine_kernels.runtime.launcher import Launcher, Target

_BLOCK = 1024


class Experts(NamedTuple):
    """The weights of each have a first dimension for the expert, and no bias."""

    gate_up: Linear  # [experts, 2 * size, hidden]
    down: Linear  # [experts, hidden, size]


class MoeScratch(NamedTuple):
    """Memory to work in, with a row for each token."""

    lists: Tensor  # [tokens, 2 * experts] int32. Flat, it holds the lists' lengths and then the lists.
    inner: Tensor  # [tokens, chosen * size]
    outer: Tensor  # [tokens, chosen * hidden]


def mix(out: Tensor, x: Tensor, experts: Experts, routes: Routes, accumulate: bool) -> None:
    total = torch.zeros_like(out)
    for expert in routes.experts.unique().tolist():
        tokens, choices = (routes.experts == expert).nonzero(as_tuple=True)
        gate_up, down = (linear._replace(weight=linear.weight[expert]) for linear in experts)
        inner, outer = (out.new_empty(len(tokens), width) for width in (down.inputs, gate_up.inputs))
        matmul.reference(inner, x[tokens], gate_up)
        matmul.reference(outer, inner, down)
        total[tokens] += outer * routes.shares[tokens, choices, None]
    out.copy_(out + total if accumulate else total)


def reference(
    out: Tensor, x: Tensor, experts: Experts, routes: Routes, room: MoeScratch, accumulate: bool = False
) -> None:
    mix(out, x, experts, routes, accumulate)


def choose_tile(target: Target, rows: float) -> MatmulTile:
    """By the rows that an expert gets on average. These are reasoned, not tuned."""
    if rows <= 16:
        return MatmulTile(16, 64, 128, 4, 4)
    return (
        MatmulTile(128, 128, 64, 8, 4) if target.hopper_tiles and rows > 64 else MatmulTile(64, 128, 64, 4, 3)
    )


def launch(
    gpu: Launcher,
    out: Tensor,
    x: Tensor,
    experts: Experts,
    routes: Routes,
    room: MoeScratch,
    accumulate: bool = False,
) -> None:
    (tokens, chosen) = routes.experts.shape
    count = len(experts.down.weight)
    pairs = tokens * chosen
    hidden = out.shape[1]
    tile = choose_tile(gpu.target, power_of_two(tokens) * chosen / count)
    gpu(
        _moe_list_pairs,
        (count,),
        room.lists,
        routes.experts,
        tokens,
        EXPERTS=count,
        CHOSEN=chosen,
        BLOCK=_BLOCK,
    )
    for result, source, linear in ((room.inner, x, experts.gate_up), (room.outer, room.inner, experts.down)):
        weight = linear.weight
        gated = linear.gated
        # Each list may end in a tile that is not full.
        grid = (cdiv(weight.shape[1], tile.n), min(count, pairs) + pairs // tile.m)
        gpu(
            _moe_matmul,
            grid,
            *(result, source, weight, room.lists, tokens),
            EXPERTS=count,
            PADDED=power_of_two(count),
            OUTPUTS=weight.shape[1],
            INPUTS=linear.inputs,
            FORM=linear.packing and linear.packing.form(gpu.target),
            PAIRS_A_ROW=chosen if gated else 1,
            GATED=gated,
            M=tile.m,
            N=tile.n,
            K=tile.k,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
    constants = {"WIDTH": hidden, "CHOSEN": chosen, "ACCUMULATE": accumulate, "BLOCK": _BLOCK}
    gpu(_moe_sum_pairs, (tokens, cdiv(hidden, _BLOCK)), out, room.outer, routes.shares, **constants)


@jit
def _moe_list_pairs(
    lists: tl.tensor,
    choices: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    expert = tl.program_id(0)
    length = 0
    for first in range(0, tokens * CHOSEN, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        mine = (tl.load(choices + pair, pair < tokens * CHOSEN, other=-1) == expert).to(tl.int32)
        tl.store(lists + EXPERTS + expert * tokens + length + tl.cumsum(mine, 0) - 1, pair, mine != 0)
        length += tl.sum(mine)
    tl.store(lists + expert, length)


@jit
def _moe_matmul(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    lists: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    FORM: tl.constexpr,
    PAIRS_A_ROW: tl.constexpr,
    GATED: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    every = tl.arange(0, PADDED)
    tiles = tl.cdiv(tl.load(lists + every, every < EXPERTS, other=0), M)
    earlier = tl.cumsum(tiles, 0) <= tl.program_id(1)
    expert = tl.sum(earlier.to(tl.int32))
    if expert >= EXPERTS:
        return
    m = (tl.program_id(1) - tl.sum(tl.where(earlier, tiles, 0))) * M + tl.arange(0, M)
    listed = m < tl.load(lists + expert)
    pairs = tl.load(lists + EXPERTS + expert * tokens + m, listed, other=0)
    n = tl.program_id(0) * N + tl.arange(0, N)
    xs = x + pairs // PAIRS_A_ROW * INPUTS
    rows = (expert * OUTPUTS + tl.minimum(n, OUTPUTS - 1)).to(tl.int64)
    if FORM is None:
        total = _multiply(xs, listed, weight + rows * INPUTS, INPUTS, M, N, K)
    else:
        total = multiply(
            xs, listed, weight + rows * FORM.stride, plane_shifts(weight), 0, INPUTS, FORM, M, N, K
        )

    pair = pairs[:, None]
    if GATED:
        gate, up = tl.split(tl.reshape(total, (M, N // 2, 2)))
        column = (tl.program_id(0) * (N // 2) + tl.arange(0, N // 2))[None, :]
        wanted = listed[:, None] & (column < OUTPUTS // 2)
        tl.store(out + pair * (OUTPUTS // 2) + column, activate(gate, GATED) * up, wanted)
    else:
        tl.store(out + pair * OUTPUTS + n[None, :], total, listed[:, None] & (n < OUTPUTS)[None, :])


@jit
def _multiply(
    x_rows: tl.tensor,
    live: tl.tensor,
    rows: tl.tensor,
    INPUTS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> tl.tensor:
    k = tl.arange(0, K)
    xs = x_rows[:, None] + k[None, :]
    ws = rows[None, :] + k[:, None]
    total = tl.zeros((M, N), tl.float32)
    for start in range(0, INPUTS, K):
        if INPUTS % K != 0:
            inside = start + k < INPUTS
            a = tl.load(xs, live[:, None] & inside[None, :], other=0.0)
            b = tl.load(ws, inside[:, None], other=0.0)
        else:
            a, b = tl.load(xs, live[:, None], other=0.0), tl.load(ws)
        total = tl.dot(a, b, total)
        xs += K
        ws += K
    return total


@jit
def _moe_sum_pairs(
    out: tl.tensor,
    outer: tl.tensor,
    shares: tl.tensor,
    WIDTH: tl.constexpr,
    CHOSEN: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    token = tl.program_id(0)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(CHOSEN):
        pair = token * CHOSEN + choice
        total += tl.load(shares + pair) * tl.load(outer + pair * WIDTH + at, at < WIDTH, other=0.0).to(
            tl.float32
        )
    if ACCUMULATE:
        total += tl.load(out + token * WIDTH + at, at < WIDTH, other=0.0)
    tl.store(out + token * WIDTH + at, total, at < WIDTH)
