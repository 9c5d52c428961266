"""The gated delta rule for the sequences of a step that have several new tokens, a chunk at a time.

Within a chunk, what each token writes depends linearly on what the earlier ones wrote. Solving that
triangular system turns the recurrence into matmuls (Yang, Kautz and Hatamizadeh, "Gated Delta
Networks", 2024). The matmuls take their operands as TF32, and the state is accumulated in fp32.
"""

from __future__ import annotations

from torch import Tensor

from lazyengine_kernels.attention.paging import SequenceBatch
from lazyengine_kernels.deltanet.common import Recurrence, locate, reference_delta_rule, softplus
from lazyengine_kernels.runtime.language import cdiv, jit, pdl_wait, tl
from lazyengine_kernels.runtime.launcher import Launcher

MAX_KEY_SIZE = 128
# These give the largest tile that stays in registers at MAX_KEY_SIZE.
_LEVELS = 4  # a chunk has 2 ** _LEVELS tokens
_VALUES = 16  # rows of a head's state for each program


def reference(
    out: Tensor, convolved: Tensor, projected: Tensor, layer: Recurrence, batch: SequenceBatch, pages: Tensor
) -> None:
    reference_delta_rule(
        out, convolved, projected, layer, batch, pages, range(batch.decodes, len(batch.lengths))
    )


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
        _prefill_delta,
        (cdiv(layer.shape.value_size, _VALUES), layer.shape.value_heads, len(batch.lengths) - batch.decodes),
        *(out, convolved, projected, layer.rates, *layer.arguments(batch, pages), batch.decodes),
        **layer.constants(),
        V=_VALUES,
        C=1 << _LEVELS,
        LEVELS=_LEVELS,
        num_warps=2,
        num_stages=1,
    )


@jit
def _invert(upper: tl.tensor, C: tl.constexpr, LEVELS: tl.constexpr) -> tl.tensor:
    """The inverse of the identity plus a strictly upper triangle, from diagonal blocks that double in size.

    Every intermediate value is an entry of the result. A power series would instead subtract huge terms
    from one another when keys repeat.
    """
    i, j = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -upper, 0.0))
    for level in tl.static_range(1, LEVELS):
        corners = tl.where((i ^ j) >> level == 1, upper, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners), inverse)
    return inverse


@jit
def _prefill_delta(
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
    first_sequence: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROW: tl.constexpr,
    PADDED: tl.constexpr,
    UNIT: tl.constexpr,
    V: tl.constexpr,
    C: tl.constexpr,
    LEVELS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    row, count, past, before, after = locate(
        states, layer, lengths, starts, tables, addresses, pages, first_sequence + tl.program_id(2), UNIT
    )
    head = tl.program_id(1)
    c = tl.arange(0, C)
    v = (tl.program_id(0) * V + tl.arange(0, V))[:, None]
    k = tl.arange(0, PADDED)[None, :]
    cell = (head * VALUE + v) * KEY + k
    inside = (v < VALUE) & (k < KEY)
    state = tl.load(before + cell, inside & (v < VALUE * tl.minimum(past, 1)), other=0.0)
    rate = tl.exp(tl.load(rates + head))
    bias = tl.load(rates + HEADS + head)

    # In the [C, C] matrices a row is an earlier token and a column a later one.
    for start in range(0, count, C):
        token = row + start + c
        real = start + c < count
        source = convolved + token[:, None] * CHANNELS + head // (HEADS // KEY_HEADS) * KEY + k
        queries = tl.load(source, real[:, None] & (k < KEY), other=0.0)
        keys = tl.load(source + KEY_HEADS * KEY, real[:, None] & (k < KEY), other=0.0)
        column = head * VALUE + v
        present = real[None, :] & (v < VALUE)
        values = tl.load(
            convolved + token[None, :] * CHANNELS + 2 * KEY_HEADS * KEY + column, present, other=0.0
        )
        scalars = projected + (token + 1) * ROW - 2 * HEADS + head
        strengths = tl.sigmoid(tl.load(scalars, real, other=0.0))[None, :]
        log_decays = tl.where(real, -rate * softplus(tl.load(scalars + HEADS, real, other=0.0) + bias), 0.0)
        queries *= tl.rsqrt((tl.sum(queries * queries, 1) + 1e-6) * KEY)[:, None]
        keys *= tl.rsqrt(tl.sum(keys * keys, 1) + 1e-6)[:, None]

        # How much of the old state remains at each token, and how much of one token's write at a later one.
        log_remaining = tl.cumsum(log_decays, 0)
        log_chunk_decay = tl.min(log_remaining, 0)
        remaining = tl.exp(log_remaining)[None, :]
        decays = tl.exp(tl.minimum(log_remaining[None, :] - log_remaining[:, None], 0.0))
        key_overlaps = tl.where(
            c[:, None] < c[None, :], tl.dot(keys, tl.trans(keys)) * decays * strengths, 0.0
        )
        errors = (values - tl.dot(state, tl.trans(keys)) * remaining) * strengths
        writes = tl.dot(errors, _invert(key_overlaps, C, LEVELS))
        scores = tl.where(c[:, None] <= c[None, :], tl.dot(keys, tl.trans(queries)) * decays, 0.0)
        results = tl.dot(writes, scores, tl.dot(state, tl.trans(queries)) * remaining)
        tl.store(out + token[None, :] * (HEADS * VALUE) + column, results, present)
        state = tl.dot(
            writes * tl.exp(log_chunk_decay - log_remaining)[None, :], keys, state * tl.exp(log_chunk_decay)
        )
    tl.store(after + cell, state, inside)
