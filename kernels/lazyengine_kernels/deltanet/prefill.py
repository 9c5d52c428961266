"""The gated delta rule for the sequences of a step that have several new tokens, a chunk at a time.

One kernel prepares every chunk (chunks.py), and the one here carries the state through them. The matmuls
take their operands in the type of ``terms``, and the state is accumulated in fp32.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from lazyengine_kernels.attention.paging import SequenceBatch
from lazyengine_kernels.deltanet.chunks import _delta_chunks, log_decays
from lazyengine_kernels.deltanet.common import DeltaShape, Recurrence, locate, reference_delta_rule
from lazyengine_kernels.runtime.language import cdiv, jit, pdl_wait, tl
from lazyengine_kernels.runtime.launcher import Launcher, Target

MAX_KEY_SIZE = 128


class DeltaTile(NamedTuple):
    chunk: int  # tokens
    chunk_warps: int
    values: int  # rows of a head's state for each program
    warps: int
    stages: int


_MAX_CHUNK = 64


def choose_tile(target: Target) -> DeltaTile:
    """Measured on an H200 by benchmarks/kernels/tune_delta.py."""
    return DeltaTile(32, 2, 16, 4, 3)


def terms_width(shape: DeltaShape) -> int:
    """The elements of ``terms`` that each token needs."""
    return shape.value_heads * (3 * shape.padded_key_size + _MAX_CHUNK)


def reference(
    out: Tensor,
    terms: Tensor,
    convolved: Tensor,
    projected: Tensor,
    layer: Recurrence,
    batch: SequenceBatch,
    pages: Tensor,
) -> None:
    reference_delta_rule(
        out, convolved, projected, layer, batch, pages, range(batch.decodes, len(batch.lengths))
    )


def launch(
    launcher: Launcher,
    out: Tensor,
    terms: Tensor,
    convolved: Tensor,
    projected: Tensor,
    layer: Recurrence,
    batch: SequenceBatch,
    pages: Tensor,
) -> None:
    """``terms`` is memory to work in."""
    shape = layer.shape
    tile = choose_tile(launcher.target)
    sequences = len(batch.lengths) - batch.decodes
    launcher(
        _delta_chunks,
        (shape.value_heads, cdiv(batch.longest, tile.chunk), sequences),
        *(out, terms, convolved, projected, layer.rates, batch.starts, batch.decodes),
        **layer.constants(),
        V=shape.padded_key_size,
        C=tile.chunk,
        LEVELS=tile.chunk.bit_length() - 1,
        num_warps=tile.chunk_warps,
    )
    launcher(
        _prefill_delta,
        (cdiv(shape.value_size, tile.values), shape.value_heads, sequences),
        *(out, terms, projected, layer.rates, *layer.arguments(batch, pages), batch.decodes),
        **layer.constants(),
        V=tile.values,
        C=tile.chunk,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


@jit
def _prefill_delta(
    out: tl.tensor,
    terms: tl.tensor,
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
    PDL: tl.constexpr,
) -> None:
    """It computes the transposes of chunks.py's formulas, so that the state never leaves its registers."""
    DTYPE: tl.constexpr = terms.dtype.element_ty
    row, count, past, before, after = locate(
        states, layer, lengths, starts, tables, addresses, pages, first_sequence + tl.program_id(2), UNIT
    )
    head = tl.program_id(1)
    c = tl.arange(0, C)
    v = (tl.program_id(0) * V + tl.arange(0, V))[:, None]
    k = tl.arange(0, PADDED)[None, :]
    cell = (head * VALUE + v) * KEY + k
    inside = (v < VALUE) & (k < KEY)
    pdl_wait(PDL)
    state = tl.load(before + cell, inside & (v < VALUE * tl.minimum(past, 1)), other=0.0)
    for start in range(0, count, C):
        token = row + start + c
        real = start + c < count
        source = terms + (token[:, None] * HEADS + head) * (3 * PADDED + C)
        erasers = tl.load(source + k, real[:, None], other=0.0)
        queries = tl.load(source + PADDED + k, real[:, None], other=0.0)
        keys = tl.load(source + 2 * PADDED + k, real[:, None], other=0.0)
        scores = tl.load(source + 3 * PADDED + c[None, :], real[:, None], other=0.0)
        place = out + (token[None, :] * HEADS + head) * VALUE + v
        present = real[None, :] & (v < VALUE)
        steps = projected + (token + 1) * ROW - HEADS + head
        decay = tl.exp(tl.sum(log_decays(steps, real, rates + head, HEADS), 0))
        rounded = state.to(DTYPE)
        writes = (tl.load(place, present, other=0.0) - tl.dot(rounded, tl.trans(erasers))).to(DTYPE)
        tl.store(place, tl.dot(writes, tl.trans(scores), tl.dot(rounded, tl.trans(queries))), present)
        state = tl.dot(writes, keys, state * decay)
    tl.store(after + cell, state, inside)
