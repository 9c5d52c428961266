"""``experts_matmul`` for a single token, with the norm fused in. It reads only the chosen experts."""

from __future__ import annotations

from torch import Tensor

from lazyengine_kernels.activation import activate
from lazyengine_kernels.experts_matmul import Experts, Room, mix
from lazyengine_kernels.language import cdiv, fence, follow, jit, power_of_two, tl
from lazyengine_kernels.launcher import Launcher
from lazyengine_kernels.norm import Norm
from lazyengine_kernels.route import Routes

# A program loads all its weights at once, about this many for each of its warps. Reasoned, not tuned.
_WEIGHTS_A_WARP = 2048


def reference(
    out: Tensor, x: Tensor, norm: Norm, experts: Experts, routes: Routes, room: Room, accumulate: bool = False
) -> None:
    mix(out, norm(x), experts, routes, accumulate)


def launch(
    gpu: Launcher,
    out: Tensor,
    x: Tensor,
    norm: Norm,
    experts: Experts,
    routes: Routes,
    room: Room,
    accumulate: bool = False,
) -> None:
    _, hidden, size = experts.down.shape
    chosen, whole = routes.experts.shape[1], power_of_two(hidden)
    gpu(
        _experts_up,
        (cdiv(size, 2), chosen),
        *(room.inner, x, *norm, experts.gate_up, routes.experts),
        HIDDEN=hidden,
        SIZE=size,
        ACTIVATION=experts.activation,
        N=4,
        K=whole,
        num_warps=_warps(4 * whole),
    )
    gpu(
        _experts_down,
        (hidden,),
        *(out, room.inner, experts.down, *routes),
        HIDDEN=hidden,
        SIZE=size,
        CHOSEN=chosen,
        ACCUMULATE=accumulate,
        PLACES=power_of_two(chosen),
        K=power_of_two(size),
        num_warps=_warps(power_of_two(chosen) * power_of_two(size)),
    )


def _warps(weights: int) -> int:
    return min(16, cdiv(weights, _WEIGHTS_A_WARP))


@jit
def _experts_up(
    inner: tl.tensor,
    x: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    weight: tl.tensor,
    choices: tl.tensor,
    HIDDEN: tl.constexpr,
    SIZE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    fence(OVERLAP)  # so that the next kernel may read the routes early
    choice, n, k = tl.program_id(1), tl.program_id(0) * N + tl.arange(0, N), tl.arange(0, K)[None, :]
    rows = tl.load(choices + choice).to(tl.int64) * (2 * SIZE) + tl.minimum(n, 2 * SIZE - 1)
    tile = tl.load(weight + rows[:, None] * HIDDEN + k, k < HIDDEN, other=0.0, eviction_policy="evict_first")
    values = tl.load(x + k, k < HIDDEN, other=0.0)
    gains = tl.load(gain + k, k < HIDDEN, other=0.0).to(tl.float32)
    total = tl.sum(tile.to(tl.float32) * (values * gains), 1) * tl.rsqrt(
        tl.sum(values * values) / HIDDEN + eps
    )
    gate, up = tl.split(tl.reshape(total, (N // 2, 2)))
    column = tl.program_id(0) * (N // 2) + tl.arange(0, N // 2)
    tl.store(inner + choice * SIZE + column, activate(gate, ACTIVATION) * up, column < SIZE)


@jit
def _experts_down(
    out: tl.tensor,
    inner: tl.tensor,
    weight: tl.tensor,
    choices: tl.tensor,
    shares: tl.tensor,
    HIDDEN: tl.constexpr,
    SIZE: tl.constexpr,
    CHOSEN: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    PLACES: tl.constexpr,
    K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    n, choice, k = tl.program_id(0), tl.arange(0, PLACES)[:, None], tl.arange(0, K)[None, :]
    inside = (choice < CHOSEN) & (k < SIZE)
    rows = tl.load(choices + choice, choice < CHOSEN, other=0).to(tl.int64) * HIDDEN + n
    tile = tl.load(weight + rows * SIZE + k, inside, other=0.0, eviction_policy="evict_first")
    share = tl.load(shares + choice, choice < CHOSEN, other=0.0)
    follow(OVERLAP)
    values = tl.load(inner + choice * SIZE + k, inside, other=0.0).to(tl.float32)
    total = tl.sum(tl.sum(tile.to(tl.float32) * values * share, 0), 0)
    if ACCUMULATE:
        # One writer for each element, so this repeats exactly, and the program need not wait for a load.
        tl.atomic_add(out + n, total, sem="relaxed")
    else:
        tl.store(out + n, total)
