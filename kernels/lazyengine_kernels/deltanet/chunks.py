"""The part of a DeltaNet prefill that needs no state, and so runs on all chunks of tokens at once.

Within a chunk, what each token writes depends linearly on what the earlier ones wrote. Solving that
triangular system turns the recurrence into matmuls (Yang, Kautz and Hatamizadeh, "Gated Delta
Networks", 2024). With S as the state before the chunk, and a row for each token:

    writes = own_writes - erasers @ S.T
    results = queries @ S.T + scores @ writes
    S = S * (the chunk's decay) + writes.T @ keys

For each token and head, ``terms`` gets the eraser, the query, the key and the scores, in that order and with
their decays. ``out`` gets the own writes.
"""

from __future__ import annotations

from lazyengine_kernels.deltanet.common import softplus
from lazyengine_kernels.runtime.language import jit, pdl_wait, tl


@jit
def log_decays(steps: tl.tensor, real: tl.tensor, rates: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    """From pointers to some tokens' step sizes, and to their head's entry in ``Recurrence.rates``."""
    biased = tl.load(steps, real, other=0.0) + tl.load(rates + HEADS)
    return tl.where(real, -tl.exp(tl.load(rates)) * softplus(biased), 0.0)


@jit
def _invert(lower: tl.tensor, C: tl.constexpr, LEVELS: tl.constexpr) -> tl.tensor:
    """The inverse of the identity plus a strictly lower triangle, from diagonal blocks that double in size.

    Every intermediate value is an entry of the result. A power series would instead subtract huge terms
    from one another when keys repeat.
    """
    i, j = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))
    for level in tl.static_range(1, LEVELS):
        corners = tl.where((i ^ j) >> level == 1, lower, 0.0)
        half = tl.dot(inverse, corners, input_precision="tf32x3")
        inverse -= tl.dot(half, inverse, input_precision="tf32x3")
    return inverse


@jit
def _solve(inverse: tl.tensor, right: tl.tensor) -> tl.tensor:
    """``inverse @ right``, with twice the digits of ``right``'s type for the inverse.

    When keys repeat, each row of the inverse nearly cancels, and the errors of all rows add up in the state.
    """
    coarse = inverse.to(right.dtype)
    fine = (inverse - coarse.to(tl.float32)).to(right.dtype)
    return tl.dot(coarse, right, tl.dot(fine, right))


@jit
def _delta_chunks(
    out: tl.tensor,
    terms: tl.tensor,
    convolved: tl.tensor,
    projected: tl.tensor,
    rates: tl.tensor,
    starts: tl.tensor,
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
    DTYPE: tl.constexpr = terms.dtype.element_ty
    head = tl.program_id(0)
    sequence = first_sequence + tl.program_id(2)
    first = tl.load(starts + sequence).to(tl.int32) + tl.program_id(1) * C
    stop = tl.load(starts + sequence + 1).to(tl.int32)
    pdl_wait(PDL)
    if first >= stop:
        return
    c = tl.arange(0, C)
    k = tl.arange(0, PADDED)[None, :]
    token = first + c
    real = (token < stop)[:, None]
    source = convolved + token[:, None] * CHANNELS + head // (HEADS // KEY_HEADS) * KEY + k
    queries = tl.load(source, real & (k < KEY), other=0.0)
    keys = tl.load(source + KEY_HEADS * KEY, real & (k < KEY), other=0.0)
    scalars = projected + (token + 1) * ROW - 2 * HEADS + head
    strengths = tl.sigmoid(tl.load(scalars, token < stop, other=0.0))
    # How much of the old state remains at each token.
    log_remaining = tl.cumsum(log_decays(scalars + HEADS, token < stop, rates + head, HEADS), 0)
    remaining = tl.exp(log_remaining)
    queries *= tl.rsqrt((tl.sum(queries * queries, 1) + 1e-6) * KEY)[:, None]
    keys *= tl.rsqrt(tl.sum(keys * keys, 1) + 1e-6)[:, None]
    row = terms + (token[:, None] * HEADS + head) * (3 * PADDED + C)
    tl.store(row + PADDED + k, queries * remaining[:, None], real)
    tl.store(row + 2 * PADDED + k, keys * tl.exp(tl.min(log_remaining, 0) - log_remaining)[:, None], real)

    # In the [C, C] matrices a row is a later token and a column an earlier one.
    keys = keys.to(DTYPE)
    decays = tl.exp(tl.minimum(log_remaining[:, None] - log_remaining[None, :], 0.0))
    scores = tl.where(c[:, None] >= c[None, :], tl.dot(queries.to(DTYPE), tl.trans(keys)) * decays, 0.0)
    tl.store(row + 3 * PADDED + c[None, :], scores, real)
    overlaps = tl.dot(keys, tl.trans(keys)) * decays * strengths[:, None]
    inverse = _invert(tl.where(c[:, None] > c[None, :], overlaps, 0.0), C, LEVELS) * strengths[None, :]
    tl.store(row + k, _solve(inverse * remaining[None, :], keys), real)
    for start in tl.static_range(0, VALUE, V):
        v = start + tl.arange(0, V)[None, :]
        place = token[:, None] * CHANNELS + 2 * KEY_HEADS * KEY + head * VALUE + v
        values = tl.load(convolved + place, real & (v < VALUE), other=0.0).to(DTYPE)
        own_writes = _solve(inverse, values)
        tl.store(out + (token[:, None] * HEADS + head) * VALUE + v, own_writes, real & (v < VALUE))
