"""The MoE router: choose each token's top-k experts from its logits, and give each a weight."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from lazyengine_kernels.runtime.language import jit, pdl_wait, power_of_two, tl
from lazyengine_kernels.runtime.launcher import Launcher


class Routes(NamedTuple):
    experts: Tensor  # [tokens, top_k] int32. No token has the same expert twice.
    topk_weights: Tensor  # [tokens, top_k] fp32


class MoeRouter(NamedTuple):
    """How logits become routing weights: a softmax over the first ``experts`` of them.

    Attributes:
        normalised: The softmax is over the top k only.
        shared: There is also a shared expert, whose number is ``experts``. It is every token's last choice,
            and its weight is the sigmoid of the logit with that number.
        scales: A factor for each expert's weight.
    """

    experts: int
    normalised: bool = True
    shared: bool = False
    scales: Tensor | None = None


def reference(routes: Routes, logits: Tensor, router: MoeRouter) -> None:
    routed = routes.experts.shape[1] - int(router.shared)
    topk_weights, experts = logits[:, : router.experts].softmax(1).topk(routed)
    if router.normalised:
        topk_weights = topk_weights / topk_weights.sum(1, keepdim=True)
    if router.scales is not None:
        topk_weights = topk_weights * router.scales[experts]
    if router.shared:
        experts = torch.cat([experts, torch.full_like(experts[:, :1], router.experts)], dim=1)
        topk_weights = torch.cat([topk_weights, logits[:, router.experts, None].sigmoid()], dim=1)
    routes.experts.copy_(experts)
    routes.topk_weights.copy_(topk_weights)


def launch(launcher: Launcher, routes: Routes, logits: Tensor, router: MoeRouter) -> None:
    tokens, top_k = routes.experts.shape
    launcher(
        _route,
        (tokens,),
        *(*routes, logits, router.scales),
        ROW=logits.shape[1],
        EXPERTS=router.experts,
        TOP_K=top_k,
        NORMALISED=router.normalised,
        SHARED=int(router.shared),
        BLOCK=power_of_two(router.experts),
        PADDED_TOP_K=power_of_two(top_k),
        num_warps=1,  # reductions within one warp need no barrier
    )


@jit
def _route(
    experts: tl.tensor,
    topk_weights: tl.tensor,
    all_logits: tl.tensor,
    scales: tl.tensor,
    ROW: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALISED: tl.constexpr,
    SHARED: tl.constexpr,
    BLOCK: tl.constexpr,
    PADDED_TOP_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    expert = tl.arange(0, BLOCK)
    choice = tl.arange(0, PADDED_TOP_K)
    pdl_wait(PDL)
    logits = tl.load(all_logits + token * ROW + expert, expert < EXPERTS, other=0.0)
    # Even a row of NaN must choose experts that exist, each once: they become addresses.
    logits = tl.where(expert < EXPERTS, tl.where(logits > -1e30, logits, -1e30), -float("inf"))
    row_max = tl.max(logits)
    row_sum = tl.sum(tl.exp(logits - row_max))
    winners = tl.full((PADDED_TOP_K,), EXPERTS, tl.int32)
    scores = tl.full((PADDED_TOP_K,), -float("inf"), tl.float32)
    for rank in tl.static_range(TOP_K - SHARED):
        best = tl.max(logits)
        winner = tl.min(tl.where(logits == best, expert, BLOCK))
        winners = tl.where(choice == rank, winner, winners)
        scores = tl.where(choice == rank, best, scores)
        logits = tl.where(expert == winner, -float("inf"), logits)
    weights = tl.exp(scores - row_max)
    if NORMALISED:
        row_sum = tl.sum(weights)
    weights /= row_sum
    if scales is not None:
        weights *= tl.load(scales + winners, winners < EXPERTS, other=0.0).to(tl.float32)
    if SHARED:
        weights = tl.where(
            winners < EXPERTS, weights, tl.sigmoid(tl.load(all_logits + token * ROW + EXPERTS))
        )
    tl.store(experts + token * TOP_K + choice, winners, choice < TOP_K)
    tl.store(topk_weights + token * TOP_K + choice, weights, choice < TOP_K)
