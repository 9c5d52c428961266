"""``moe_matmul`` for a single token, with the norm fused in. It reads only the chosen experts."""

from __future__ import annotations

from torch import Tensor

from lazyengine_kernels.moe.matmul import Experts, MoeScratch, mix
from lazyengine_kernels.moe.route import Routes
from lazyengine_kernels.packing.dequant import fetch, sum_runs
from lazyengine_kernels.pointwise.activation import activate
from lazyengine_kernels.pointwise.rms_norm import Norm
from lazyengine_kernels.quant.matvec import count_warps
from lazyengine_kernels.runtime.language import cdiv, jit, pdl_fence, pdl_wait, power_of_two, tl
from lazyengine_kernels.runtime.launcher import Launcher

# A program loads all its weights at once, about this many for each of its warps. Reasoned, not tuned.
_WEIGHTS_A_WARP = 2048


def reference(
    out: Tensor,
    x: Tensor,
    norm: Norm,
    experts: Experts,
    routes: Routes,
    room: MoeScratch,
    accumulate: bool = False,
) -> None:
    mix(out, norm(x), experts, routes, accumulate)


def launch(
    gpu: Launcher,
    out: Tensor,
    x: Tensor,
    norm: Norm,
    experts: Experts,
    routes: Routes,
    room: MoeScratch,
    accumulate: bool = False,
) -> None:
    (up, down) = experts
    chosen = routes.experts.shape[1]
    hidden = up.inputs
    size = down.inputs
    whole = power_of_two(hidden)
    rows = 4 if up.packing is None else 8  # a row of codes is short beside the input that each program reads
    gpu(
        _moe_matvec_gate_up,
        (cdiv(2 * size, rows), chosen),
        *(room.inner, x, *norm, up.weight, routes.experts),
        HIDDEN=hidden,
        SIZE=size,
        FORM=up.packing and up.packing.form(gpu.target),
        ACTIVATION=up.gated,
        N=rows,
        K=whole,
        num_warps=_warps(4 * whole) if up.packing is None else count_warps(whole, up.packing),
    )
    gpu(
        _moe_matvec_down,
        (hidden,),
        *(out, room.inner, down.weight, *routes),
        HIDDEN=hidden,
        SIZE=size,
        FORM=down.packing and down.packing.form(gpu.target),
        CHOSEN=chosen,
        ACCUMULATE=accumulate,
        PLACES=power_of_two(chosen),
        K=power_of_two(size),
        num_warps=_warps(power_of_two(chosen) * power_of_two(size)),
    )


def _warps(weights: int) -> int:
    return min(16, cdiv(weights, _WEIGHTS_A_WARP))


@jit
def _moe_matvec_gate_up(
    inner: tl.tensor,
    x: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    weight: tl.tensor,
    choices: tl.tensor,
    HIDDEN: tl.constexpr,
    SIZE: tl.constexpr,
    FORM: tl.constexpr,
    ACTIVATION: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_fence(PDL)  # so that the next kernel may read the routes early
    choice = tl.program_id(1)
    n = tl.program_id(0) * N + tl.arange(0, N)
    k = tl.arange(0, K)[None, :]
    rows = tl.load(choices + choice).to(tl.int64) * (2 * SIZE) + tl.minimum(n, 2 * SIZE - 1)
    if FORM is None:
        tile = tl.load(
            weight + rows[:, None] * HIDDEN + k, k < HIDDEN, other=0.0, eviction_policy="evict_first"
        )
        values = tl.load(x + k, k < HIDDEN, other=0.0)
        gains = tl.load(gain + k, k < HIDDEN, other=0.0).to(tl.float32)
        sums, squares = tile.to(tl.float32) * (values * gains), values * values
    else:
        codes, words = fetch(weight + rows[:, None] * FORM.stride, 0, FORM, K // FORM.planes, True)
        sums, squares = sum_runs(codes, words, x, gain, 0, FORM)
    total = tl.sum(sums, 1) * tl.rsqrt(tl.sum(squares) / HIDDEN + eps)
    gate, up = tl.split(tl.reshape(total, (N // 2, 2)))
    column = tl.program_id(0) * (N // 2) + tl.arange(0, N // 2)
    tl.store(inner + choice * SIZE + column, activate(gate, ACTIVATION) * up, column < SIZE)


@jit
def _moe_matvec_down(
    out: tl.tensor,
    inner: tl.tensor,
    weight: tl.tensor,
    choices: tl.tensor,
    shares: tl.tensor,
    HIDDEN: tl.constexpr,
    SIZE: tl.constexpr,
    FORM: tl.constexpr,
    CHOSEN: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    PLACES: tl.constexpr,
    K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    n = tl.program_id(0)
    choice = tl.arange(0, PLACES)[:, None]
    k = tl.arange(0, K)[None, :]
    inside = (choice < CHOSEN) & (k < SIZE)
    rows = tl.load(choices + choice, choice < CHOSEN, other=0).to(tl.int64) * HIDDEN + n
    share = tl.load(shares + choice, choice < CHOSEN, other=0.0)
    if FORM is None:
        tile = tl.load(weight + rows * SIZE + k, inside, other=0.0, eviction_policy="evict_first")
        pdl_wait(PDL)
        sums = tile.to(tl.float32) * tl.load(inner + choice * SIZE + k, inside, other=0.0).to(tl.float32)
    else:
        codes, words = fetch(weight + rows * FORM.stride, 0, FORM, K // FORM.planes, True)
        pdl_wait(PDL)
        sums, _ = sum_runs(codes, words, inner + tl.minimum(choice, CHOSEN - 1) * SIZE, None, 0, FORM)
    total = tl.sum(tl.sum(sums * share, 0), 0)
    if ACCUMULATE:
        # One writer for each element, so this repeats exactly, and the program need not wait for a load.
        tl.atomic_add(out + n, total, sem="relaxed")
    else:
        tl.store(out + n, total)
