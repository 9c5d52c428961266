"""``out = values * activation(gates)``. With a ``norm``, each head of the values gets an RMSNorm first.

Both may be wider than ``out``: their columns are read from ``values_at`` and ``gates_at`` on.
``out`` may be ``values``.
"""

from __future__ import annotations

from torch import Tensor

from lazyengine_kernels.pointwise.activation import REFERENCES, activate
from lazyengine_kernels.pointwise.rms_norm import Norm
from lazyengine_kernels.runtime.language import cdiv, jit, pdl_wait, power_of_two, tl
from lazyengine_kernels.runtime.launcher import Launcher

_BLOCK = 1024


def reference(
    out: Tensor,
    values: Tensor,
    gates: Tensor,
    activation: int,
    values_at: int = 0,
    gates_at: int = 0,
    norm: Norm | None = None,
) -> None:
    values = values.narrow(1, values_at, out.shape[1])
    gates = gates.narrow(1, gates_at, out.shape[1])
    if norm is not None:
        values = norm(values.unflatten(1, (-1, len(norm.weight)))).flatten(1)
    out.copy_(values * REFERENCES[activation](gates))


def launch(
    launcher: Launcher,
    out: Tensor,
    values: Tensor,
    gates: Tensor,
    activation: int,
    values_at: int = 0,
    gates_at: int = 0,
    norm: Norm | None = None,
) -> None:
    rows, width = out.shape
    gain, eps = norm or (None, None)
    size = _BLOCK if norm is None else len(norm.weight)
    heads = cdiv(_BLOCK, power_of_two(size))
    launcher(
        _gate,
        (rows, cdiv(width, heads * size)),
        *(out, values, gates, values_at, gain, eps),
        WIDTH=width,
        VALUES=values.shape[1],
        GATES=gates.shape[1],
        GATES_AT=gates_at,
        ACTIVATION=activation,
        HEADS=heads,
        SIZE=size,
        PADDED=power_of_two(size),
    )


@jit
def _gate(
    out: tl.tensor,
    values: tl.tensor,
    gates: tl.tensor,
    values_at: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    VALUES: tl.constexpr,
    GATES: tl.constexpr,
    GATES_AT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    at = tl.arange(0, PADDED)[None, :]
    column = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None] * SIZE + at
    inside = (at < SIZE) & (column < WIDTH)
    pdl_wait(PDL)
    x = tl.load(values + row * VALUES + values_at + column, inside, other=0.0).to(tl.float32)
    gate = tl.load(gates + row * GATES + GATES_AT + column, inside, other=0.0).to(tl.float32)
    if gain is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1) / SIZE + eps)[:, None]
        x *= scale * tl.load(gain + at, at < SIZE, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, x * activate(gate, ACTIVATION), inside)
