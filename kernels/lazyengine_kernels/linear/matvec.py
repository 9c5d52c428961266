"""``matmul`` for a single row, with the RMSNorm before it fused in too. Decoding spends its time here."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from lazyengine_kernels.linear import matmul
from lazyengine_kernels.linear.matmul import Linear
from lazyengine_kernels.pointwise.activation import activate
from lazyengine_kernels.pointwise.rms_norm import Norm
from lazyengine_kernels.runtime.language import cdiv, jit, pdl_wait, power_of_two, tl
from lazyengine_kernels.runtime.launcher import Launcher


class MatvecTile(NamedTuple):
    n: int
    k: int
    warps: int


def reference(
    out: Tensor, x: Tensor, linear: Linear, norm: Norm | None = None, accumulate: bool = False
) -> None:
    matmul.reference(out, x if norm is None else norm(x), linear, accumulate)


def choose_tile(outputs: int, inputs: int, normed: bool) -> MatvecTile:
    """Measured on an H100 by benchmarks/kernels/tune_step.py, since speed depends on the kernels around."""
    padded_inputs = power_of_two(inputs)
    if normed and outputs <= 12288:  # queries, keys and values
        tile = MatvecTile(4, 512, 4)
    elif (
        not normed and padded_inputs <= 4096
    ):  # whole rows are loaded early, while attention leaves memory idle
        tile = MatvecTile(4, padded_inputs, 8 if padded_inputs == 4096 else 4)
    elif padded_inputs == 4096:
        tile = MatvecTile(2, padded_inputs, 4)
    else:
        tile = MatvecTile(2, 1024, 4)
    return tile._replace(k=min(tile.k, padded_inputs))


def launch(
    launcher: Launcher,
    out: Tensor,
    x: Tensor,
    linear: Linear,
    norm: Norm | None = None,
    accumulate: bool = False,
) -> None:
    outputs, inputs = linear.weight.shape
    tile = choose_tile(outputs, inputs, norm is not None)
    gain, eps = norm or (None, None)
    launcher(
        _matvec,
        (cdiv(outputs, tile.n),),
        *(out, x, linear.weight, linear.bias, gain, eps),
        OUTPUTS=outputs,
        INPUTS=inputs,
        ACTIVATION=linear.activation,
        ACCUMULATE=accumulate,
        N=tile.n,
        K=tile.k,
        num_warps=tile.warps,
    )


@jit
def _matvec(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    n = tl.program_id(0) * N + tl.arange(0, N)
    k = tl.arange(0, K)[None, :]
    ws = weight + tl.minimum(n, OUTPUTS - 1).to(tl.int64)[:, None] * INPUTS + k
    # Weights are loaded a tile ahead. With PDL, the first load runs beside the previous kernel.
    next_tile = tl.load(ws, k < INPUTS, other=0.0, eviction_policy="evict_first")
    pdl_wait(PDL)
    sums = tl.zeros((N, K), tl.float32)
    squares = tl.zeros((1, K), tl.float32)
    for start in range(0, INPUTS, K):
        tile = next_tile
        next_tile = tl.load(ws + start + K, start + K + k < INPUTS, other=0.0, eviction_policy="evict_first")
        values = tl.load(x + start + k, start + k < INPUTS, other=0.0).to(tl.float32)
        if gain is not None:
            squares += values * values
            values *= tl.load(gain + start + k, start + k < INPUTS, other=0.0).to(tl.float32)
        sums += tile.to(tl.float32) * values
    total = tl.sum(sums, 1)
    if gain is not None:
        total *= tl.rsqrt(tl.sum(squares) / INPUTS + eps)
    epilogue(total, out, bias, OUTPUTS, ACTIVATION, ACCUMULATE, N)


@jit
def epilogue(
    total: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """Add the bias to N sums, apply any gated activation, and store or accumulate the result."""
    n = tl.program_id(0) * N + tl.arange(0, N)
    if bias is not None:
        total += tl.load(bias + n, n < OUTPUTS).to(tl.float32)
    if ACTIVATION:
        gate, up = tl.split(tl.reshape(total, (N // 2, 2)))
        column = tl.program_id(0) * (N // 2) + tl.arange(0, N // 2)
        tl.store(out + column, activate(gate, ACTIVATION) * up, column < OUTPUTS // 2)
    else:
        if ACCUMULATE:
            total += tl.load(out + n, n < OUTPUTS)
        tl.store(out + n, total, n < OUTPUTS)
