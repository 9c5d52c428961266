"""The gated delta rule for the sequences of a step that have one new token."""

from __future__ import annotations

from torch import Tensor

from lazyengine_kernels.attention.paging import SequenceBatch
from lazyengine_kernels.deltanet.common import Recurrence, locate, reference_delta_rule, softplus
from lazyengine_kernels.runtime.language import cdiv, jit, pdl_wait, tl
from lazyengine_kernels.runtime.launcher import Launcher

_VALUES = 16  # rows of a head's state for each program: they do not depend on one another


def reference(
    out: Tensor, convolved: Tensor, projected: Tensor, layer: Recurrence, batch: SequenceBatch, pages: Tensor
) -> None:
    reference_delta_rule(out, convolved, projected, layer, batch, pages, range(batch.decodes))


def launch(
    launcher: Launcher,
    out: Tensor,
    convolved: Tensor,
    projected: Tensor,
    layer: Recurrence,
    batch: SequenceBatch,
    pages: Tensor,
) -> None:
    launcher(
        _decode_delta,
        (cdiv(layer.shape.value_size, _VALUES), layer.shape.value_heads, batch.decodes),
        *(out, convolved, projected, layer.rates, *layer.arguments(batch, pages)),
        **layer.constants(),
        V=_VALUES,
    )


@jit
def _decode_delta(
    out: tl.tensor,
    convolved: tl.tensor,
    projected: tl.tensor,
    rates: tl.tensor,
    states: tl.tensor,
    layer: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    tables: tl.tensor,
    addresses: tl.tensor,
    pages: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROW: tl.constexpr,
    PADDED: tl.constexpr,
    UNIT: tl.constexpr,
    V: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, _, past, before, after = locate(
        states, layer, lengths, starts, tables, addresses, pages, tl.program_id(2), UNIT
    )
    head = tl.program_id(1)
    v = tl.program_id(0) * V + tl.arange(0, V)
    k = tl.arange(0, PADDED)[None, :]
    cell = (head * VALUE + v[:, None]) * KEY + k
    inside = (v < VALUE)[:, None] & (k < KEY)
    # An earlier step wrote the state, so it may be read before `pdl_wait`. A new sequence starts from zero.
    state = tl.load(before + cell, inside & (v < VALUE * tl.minimum(past, 1))[:, None], other=0.0)
    rate = tl.exp(tl.load(rates + head))
    bias = tl.load(rates + HEADS + head)
    pdl_wait(PDL)

    # Each row loads the query and the key for itself, so that no sum crosses from warp to warp.
    queries = tl.broadcast_to(
        convolved + row * CHANNELS + head // (HEADS // KEY_HEADS) * KEY + k, (V, PADDED)
    )
    query = tl.load(queries, inside, other=0.0)
    key = tl.load(queries + KEY_HEADS * KEY, inside, other=0.0)
    value = tl.load(convolved + row * CHANNELS + 2 * KEY_HEADS * KEY + head * VALUE + v, v < VALUE, other=0.0)
    strength = tl.sigmoid(tl.load(projected + (row + 1) * ROW - 2 * HEADS + head))
    step = tl.load(projected + (row + 1) * ROW - HEADS + head)
    query *= tl.rsqrt((tl.sum(query * query, 1) + 1e-6) * KEY)[:, None]
    key *= tl.rsqrt(tl.sum(key * key, 1) + 1e-6)[:, None]

    state *= tl.exp(-rate * softplus(step + bias))
    state += ((value - tl.sum(state * key, 1)) * strength)[:, None] * key
    tl.store(out + (row * HEADS + head) * VALUE + v, tl.sum(state * query, 1), v < VALUE)
    tl.store(after + cell, state, inside)
