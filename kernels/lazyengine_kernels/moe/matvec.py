"""``moe_matmul`` for a single token, with the RMSNorm fused in. It reads only that token's top-k experts."""

from __future__ import annotations

from torch import Tensor

from lazyengine_kernels.moe import matmul
from lazyengine_kernels.moe.matmul import Experts, MoeScratch
from lazyengine_kernels.moe.route import Routes
from lazyengine_kernels.packing.dequant import fetch, fetch_row_scales, sum_runs
from lazyengine_kernels.pointwise.activation import activate
from lazyengine_kernels.pointwise.rms_norm import Norm
from lazyengine_kernels.quant.matvec import count_warps
from lazyengine_kernels.runtime.language import cdiv, jit, pdl_fence, pdl_wait, power_of_two, tl
from lazyengine_kernels.runtime.launcher import Launcher

# A program loads all its weights at once, about this many for each of its warps. Reasoned, not tuned.
_WEIGHTS_PER_WARP = 2048


def reference(
    out: Tensor,
    x: Tensor,
    norm: Norm,
    experts: Experts,
    routes: Routes,
    scratch: MoeScratch,
    accumulate: bool = False,
) -> None:
    matmul.reference(out, norm(x), experts, routes, scratch, accumulate)


def launch(
    launcher: Launcher,
    out: Tensor,
    x: Tensor,
    norm: Norm,
    experts: Experts,
    routes: Routes,
    scratch: MoeScratch,
    accumulate: bool = False,
) -> None:
    up, down = experts
    top_k = routes.experts.shape[1]
    hidden = up.inputs
    size = down.inputs
    padded_hidden = power_of_two(hidden)
    # Each program reads the whole input. A quantised row is short compared with that, so it takes more rows.
    rows = 4 if up.packing is None else 8
    launcher(
        _moe_matvec_gate_up,
        (cdiv(2 * size, rows), top_k),
        *(scratch.activations, x, *norm, up.weight, routes.experts),
        HIDDEN=hidden,
        SIZE=size,
        PACKING=up.packing and up.packing.constants(launcher.target),
        ACTIVATION=up.activation,
        N=rows,
        K=padded_hidden,
        num_warps=_warps(4 * padded_hidden) if up.packing is None else count_warps(padded_hidden, up.packing),
    )
    launcher(
        _moe_matvec_down,
        (hidden,),
        *(out, scratch.activations, down.weight, *routes),
        HIDDEN=hidden,
        SIZE=size,
        PACKING=down.packing and down.packing.constants(launcher.target),
        TOP_K=top_k,
        ACCUMULATE=accumulate,
        PADDED_TOP_K=power_of_two(top_k),
        K=power_of_two(size),
        num_warps=_warps(power_of_two(top_k) * power_of_two(size)),
    )


def _warps(weights: int) -> int:
    return min(16, cdiv(weights, _WEIGHTS_PER_WARP))


@jit
def _moe_matvec_gate_up(
    activations: tl.tensor,
    x: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    weight: tl.tensor,
    choices: tl.tensor,
    HIDDEN: tl.constexpr,
    SIZE: tl.constexpr,
    PACKING: tl.constexpr,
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
    if PACKING is None:
        tile = tl.load(
            weight + rows[:, None] * HIDDEN + k, k < HIDDEN, other=0.0, eviction_policy="evict_first"
        )
        values = tl.load(x + k, k < HIDDEN, other=0.0)
        gains = tl.load(gain + k, k < HIDDEN, other=0.0).to(tl.float32)
        sums, squares = tile.to(tl.float32) * (values * gains), values * values
    else:
        codes, words = fetch(weight + rows[:, None] * PACKING.stride, 0, PACKING, K // PACKING.planes, True)
        row_scales = fetch_row_scales(weight + rows[:, None] * PACKING.stride, PACKING)
        sums, squares = sum_runs(codes, words, x, gain, 0, PACKING)
        sums *= row_scales
    total = tl.sum(sums, 1) * tl.rsqrt(tl.sum(squares) / HIDDEN + eps)
    gate, up = tl.split(tl.reshape(total, (N // 2, 2)))
    column = tl.program_id(0) * (N // 2) + tl.arange(0, N // 2)
    tl.store(activations + choice * SIZE + column, activate(gate, ACTIVATION) * up, column < SIZE)


@jit
def _moe_matvec_down(
    out: tl.tensor,
    activations: tl.tensor,
    weight: tl.tensor,
    choices: tl.tensor,
    topk_weights: tl.tensor,
    HIDDEN: tl.constexpr,
    SIZE: tl.constexpr,
    PACKING: tl.constexpr,
    TOP_K: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    PADDED_TOP_K: tl.constexpr,
    K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    n = tl.program_id(0)
    choice = tl.arange(0, PADDED_TOP_K)[:, None]
    k = tl.arange(0, K)[None, :]
    inside = (choice < TOP_K) & (k < SIZE)
    rows = tl.load(choices + choice, choice < TOP_K, other=0).to(tl.int64) * HIDDEN + n
    topk_weight = tl.load(topk_weights + choice, choice < TOP_K, other=0.0)
    if PACKING is None:
        tile = tl.load(weight + rows * SIZE + k, inside, other=0.0, eviction_policy="evict_first")
        pdl_wait(PDL)
        sums = tile.to(tl.float32) * tl.load(activations + choice * SIZE + k, inside, other=0.0).to(
            tl.float32
        )
    else:
        codes, words = fetch(weight + rows * PACKING.stride, 0, PACKING, K // PACKING.planes, True)
        topk_weight *= fetch_row_scales(weight + rows * PACKING.stride, PACKING)
        pdl_wait(PDL)
        sums, _ = sum_runs(codes, words, activations + tl.minimum(choice, TOP_K - 1) * SIZE, None, 0, PACKING)
    total = tl.sum(tl.sum(sums * topk_weight, 0), 0)
    if ACCUMULATE:
        # Each element has one writer, so this is deterministic, and the program need not wait for a load.
        tl.atomic_add(out + n, total, sem="relaxed")
    else:
        tl.store(out + n, total)
