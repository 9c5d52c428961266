"""The weighted sum of each token's experts, for many tokens, as a grouped matmul.

A *pair* is one token with one of its experts, numbered token * top_k + choice. The pairs are listed by
expert, and each list is multiplied in tiles. Every token then adds up its own pairs in a fixed order, so the
result is deterministic. Grids do not depend on the routes, so a CUDA graph can replay them.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from lazyengine_kernels.linear import matmul
from lazyengine_kernels.linear.matmul import Linear, MatmulTile
from lazyengine_kernels.moe import matmul_few_tokens
from lazyengine_kernels.moe.matmul_few_tokens import store_pairs
from lazyengine_kernels.moe.route import Routes
from lazyengine_kernels.packing.dequant import plane_shifts
from lazyengine_kernels.quant.matmul import quant_tile_sums
from lazyengine_kernels.runtime.language import cdiv, jit, pdl_wait, power_of_two, tl
from lazyengine_kernels.runtime.launcher import Launcher, Target

_LIST_BLOCK = 1024
_SUM_BLOCK = 512


class Experts(NamedTuple):
    """The experts' MLPs. Each weight has a first dimension for the expert, and there is no bias."""

    gate_up: Linear  # [experts, 2 * size, hidden]
    down: Linear  # [experts, hidden, size]


class MoeScratch(NamedTuple):
    """Memory to work in, with a row for each token."""

    lists: Tensor  # [tokens, 2 * experts] int32. Flat, it holds the lists' lengths and then the lists.
    activations: Tensor  # [tokens, top_k * size] each pair's gated activations
    results: Tensor  # [tokens, top_k * hidden] each pair's result


def reference(
    out: Tensor, x: Tensor, experts: Experts, routes: Routes, scratch: MoeScratch, accumulate: bool = False
) -> None:
    total = torch.zeros_like(out)
    for expert in routes.experts.unique().tolist():
        tokens, choices = (routes.experts == expert).nonzero(as_tuple=True)
        gate_up, down = (linear._replace(weight=linear.weight[expert]) for linear in experts)
        activations, results = (out.new_empty(len(tokens), width) for width in (down.inputs, gate_up.inputs))
        matmul.reference(activations, x[tokens], gate_up)
        matmul.reference(results, activations, down)
        total[tokens] += results * routes.topk_weights[tokens, choices, None]
    out.copy_(out + total if accumulate else total)


def choose_tile(target: Target, rows: float) -> MatmulTile:
    """By the rows that an expert gets on average. These are reasoned, not tuned."""
    if rows <= 16:
        return MatmulTile(16, 64, 128, 4, 4)
    if target.hopper_tiles and rows > 64:
        return MatmulTile(128, 128, 64, 8, 4)
    return MatmulTile(64, 128, 64, 4, 3)


def launch(
    launcher: Launcher,
    out: Tensor,
    x: Tensor,
    experts: Experts,
    routes: Routes,
    scratch: MoeScratch,
    accumulate: bool = False,
) -> None:
    tokens, top_k = routes.experts.shape
    hidden = out.shape[1]
    both = ((scratch.activations, x, experts.gate_up), (scratch.results, scratch.activations, experts.down))
    is_packed = all(linear.packing is not None for linear in experts)
    if is_packed and tokens <= matmul_few_tokens.MAX_TOKENS and x.element_size() == 2:
        for result, source, linear in both:
            matmul_few_tokens.launch(launcher, result, source, linear, routes.experts)
    else:
        count = len(experts.down.weight)
        constants = {"EXPERTS": count, "TOP_K": top_k, "BLOCK": _LIST_BLOCK}
        launcher(_moe_list_pairs, (count,), scratch.lists, routes.experts, tokens, **constants)
        for result, source, linear in both:
            _launch_listed(launcher, result, source, linear, scratch.lists, top_k)
    constants = {"WIDTH": hidden, "TOP_K": top_k, "ACCUMULATE": accumulate, "BLOCK": _SUM_BLOCK}
    grid = (tokens, cdiv(hidden, _SUM_BLOCK))
    launcher(_moe_sum_pairs, grid, out, scratch.results, routes.topk_weights, **constants)


def _launch_listed(
    launcher: Launcher, out: Tensor, x: Tensor, linear: Linear, lists: Tensor, top_k: int
) -> None:
    tokens = len(x)
    count, outputs, _ = linear.weight.shape
    pairs = tokens * top_k
    tile = choose_tile(launcher.target, power_of_two(tokens) * top_k / count)
    launcher(
        _moe_matmul,
        (cdiv(outputs, tile.n), min(count, pairs) + pairs // tile.m),  # each list may end in a part of a tile
        *(out, x, linear.weight, lists, tokens),
        EXPERTS=count,
        PADDED=power_of_two(count),
        OUTPUTS=outputs,
        INPUTS=linear.inputs,
        PACKING=linear.packing and linear.packing.constants(launcher.target),
        PAIRS_PER_ROW=top_k if linear.activation else 1,
        ACTIVATION=linear.activation,
        M=tile.m,
        N=tile.n,
        K=tile.k,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


@jit
def _moe_list_pairs(
    lists: tl.tensor,
    choices: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    expert = tl.program_id(0)
    length = 0
    for first in range(0, tokens * TOP_K, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        mine = (tl.load(choices + pair, pair < tokens * TOP_K, other=-1) == expert).to(tl.int32)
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
    PACKING: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    ACTIVATION: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    # The grid's second axis numbers the tiles of all lists in order. Find this tile's expert.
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
    xs = x + pairs // PAIRS_PER_ROW * INPUTS
    rows = (expert * OUTPUTS + tl.minimum(n, OUTPUTS - 1)).to(tl.int64)
    if PACKING is None:
        total = _tile_sums(xs, listed, weight + rows * INPUTS, INPUTS, M, N, K)
    else:
        total = quant_tile_sums(
            xs,
            listed,
            weight + rows * PACKING.stride,
            plane_shifts(weight, PACKING),
            0,
            INPUTS,
            PACKING,
            M,
            N,
            K,
        )
    store_pairs(total, out, pairs, listed, OUTPUTS, ACTIVATION)


@jit
def _tile_sums(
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
    results: tl.tensor,
    topk_weights: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    token = tl.program_id(0)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        weight = tl.load(topk_weights + pair)
        total += weight * tl.load(results + pair * WIDTH + at, at < WIDTH, other=0.0).to(tl.float32)
    if ACCUMULATE:
        total += tl.load(out + token * WIDTH + at, at < WIDTH, other=0.0)
    tl.store(out + token * WIDTH + at, total, at < WIDTH)
