"""Choose each token's experts from its logits, and weigh them."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from lazyengine_kernels.runtime.language import jit, pdl_wait, power_of_two, tl
from lazyengine_kernels.runtime.launcher import Launcher


class Routes(NamedTuple):
    experts: Tensor  # [tokens, chosen] int32, none twice in a row
    shares: Tensor  # [tokens, chosen] fp32


class MoeRouter(NamedTuple):
    """A softmax over ``experts`` logits, or over the chosen ones if ``normalised``, times their ``scales``.

    If there is a ``shared`` expert, it has the next number, is every token's last choice, and is weighed
    by the sigmoid of the next logit.
    """

    experts: int
    normalised: bool = True
    shared: bool = False
    scales: Tensor | None = None


def reference(routes: Routes, logits: Tensor, router: MoeRouter) -> None:
    shares, experts = logits[:, : router.experts].softmax(1).topk(routes.experts.shape[1] - router.shared)
    if router.normalised:
        shares = shares / shares.sum(1, keepdim=True)
    if router.scales is not None:
        shares = shares * router.scales[experts]
    if router.shared:
        experts = torch.cat([experts, torch.full_like(experts[:, :1], router.experts)], dim=1)
        shares = torch.cat([shares, logits[:, router.experts, None].sigmoid()], dim=1)
    routes.experts.copy_(experts)
    routes.shares.copy_(shares)


def launch(gpu: Launcher, routes: Routes, logits: Tensor, router: MoeRouter) -> None:
    tokens, chosen = routes.experts.shape
    gpu(
        _route,
        (tokens,),
        *(*routes, logits, router.scales),
        ROW=logits.shape[1],
        EXPERTS=router.experts,
        CHOSEN=chosen,
        NORMALISED=router.normalised,
        SHARED=int(router.shared),
        BLOCK=power_of_two(router.experts),
        PLACES=power_of_two(chosen),
        num_warps=1,  # whose reductions need no barrier
    )


@jit
def _route(
    experts: tl.tensor,
    shares: tl.tensor,
    all_logits: tl.tensor,
    scales: tl.tensor,
    ROW: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    NORMALISED: tl.constexpr,
    SHARED: tl.constexpr,
    BLOCK: tl.constexpr,
    PLACES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    expert = tl.arange(0, BLOCK)
    place = tl.arange(0, PLACES)
    pdl_wait(PDL)
    logits = tl.load(all_logits + token * ROW + expert, expert < EXPERTS, other=0.0)
    # Even a row of NaN must choose experts that exist, each once: they become addresses.
    logits = tl.where(expert < EXPERTS, tl.where(logits > -1e30, logits, -1e30), -float("inf"))
    peak = tl.max(logits)
    mass = tl.sum(tl.exp(logits - peak))
    winners = tl.full((PLACES,), EXPERTS, tl.int32)
    scores = tl.full((PLACES,), -float("inf"), tl.float32)
    for turn in tl.static_range(CHOSEN - SHARED):
        best = tl.max(logits)
        winner = tl.min(tl.where(logits == best, expert, BLOCK))
        winners = tl.where(place == turn, winner, winners)
        scores = tl.where(place == turn, best, scores)
        logits = tl.where(expert == winner, -float("inf"), logits)
    weights = tl.exp(scores - peak)
    if NORMALISED:
        mass = tl.sum(weights)
    weights /= mass
    if scales is not None:
        weights *= tl.load(scales + winners, winners < EXPERTS, other=0.0).to(tl.float32)
    if SHARED:
        weights = tl.where(
            winners < EXPERTS, weights, tl.sigmoid(tl.load(all_logits + token * ROW + EXPERTS))
        )
    tl.store(experts + token * CHOSEN + place, winners, place < CHOSEN)
    tl.store(shares + token * CHOSEN + place, weights, place < CHOSEN)
