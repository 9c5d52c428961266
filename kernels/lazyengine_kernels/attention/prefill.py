"""Paged attention, as in FlashAttention, for the sequences of a step that have several new tokens."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from lazyengine_kernels.attention.common import (
    empty_state,
    online_softmax_step,
    reference_attention,
    shape_constants,
)
from lazyengine_kernels.attention.paging import UNIT, LayerCache, SequenceBatch
from lazyengine_kernels.runtime.language import cdiv, jit, pdl_wait, tl
from lazyengine_kernels.runtime.launcher import Launcher, Target


class PrefillTile(NamedTuple):
    m: int  # queries
    n: int  # keys at a time
    warps: int
    stages: int
    registers: int = 255  # at most, for each thread


_WIDE = PrefillTile(32, 16, 8, 2)  # heads of up to 512 within 99 KiB of shared memory
_FEW_QUERIES = 1024  # too few to fill the GPU in tiles of 128


def reference(out: Tensor, qkv: Tensor, layer: LayerCache, batch: SequenceBatch) -> None:
    reference_attention(out, qkv, layer, batch, range(batch.decodes, len(batch.lengths)))


def choose_tile(target: Target, head_size: int, queries: int) -> PrefillTile:
    """Hopper's were measured on an H100, with the inputs of benchmarks/kernels/tune.py.

    The others are chosen to fit 99 KiB of shared memory.
    """
    if not target.hopper_tiles:
        return PrefillTile(64, 32, 4, 2) if head_size > 128 else PrefillTile(64, 64, 4, 3)
    if head_size > 128:
        return PrefillTile(128, 64, 8, 3)
    if queries <= _FEW_QUERIES:
        return PrefillTile(64, 64, 4, 5)
    # With half the registers, two programs share a multiprocessor.
    return PrefillTile(128, 64, 8, 3 if head_size > 64 else 5, registers=128)


def launch(launcher: Launcher, out: Tensor, qkv: Tensor, layer: LayerCache, batch: SequenceBatch) -> None:
    assert out.dtype == layer.pages.base_page.dtype
    shape = shape_constants(out, qkv, layer)
    tile = _WIDE if shape["SIZE"] > 256 else choose_tile(launcher.target, shape["SIZE"], batch.longest)
    launcher(
        _prefill_attention,
        (shape["HEADS"], cdiv(batch.longest, tile.m), len(batch.lengths) - batch.decodes),
        *(out, qkv, layer.pages.base_page, layer.offset // UNIT),
        *(batch.lengths, batch.starts, batch.tables, batch.addresses, batch.horizons, batch.decodes),
        **shape,
        M=tile.m,
        N=tile.n,
        RELOAD=launcher.target.hopper_tiles and tile is not _WIDE,
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=tile.registers,
    )


@jit
def _prefill_attention(
    out: tl.tensor,
    qkv: tl.tensor,
    cache: tl.tensor,
    layer: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    tables: tl.tensor,
    addresses: tl.tensor,
    all_horizons: tl.tensor,
    first_sequence: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    ROW: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP_SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    PAGE: tl.constexpr,
    UNIT: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    RELOAD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    head = tl.program_id(0)
    sequence = first_sequence + tl.program_id(2)
    first_query = (
        tl.num_programs(1) - 1 - tl.program_id(1)
    ) * M  # the last queries see most keys, so start first
    row = tl.load(starts + sequence).to(tl.int32)
    count = tl.load(starts + sequence + 1).to(tl.int32) - row
    if first_query >= count:
        return
    length = tl.load(lengths + sequence).to(tl.int32)
    table = addresses + tl.load(tables + sequence)
    keys = cache + layer * UNIT + head // (HEADS // KV_HEADS) * PAGE * SIZE

    m = first_query + tl.arange(0, M)
    at = tl.arange(0, PADDED)[None, :]
    inside = (m < count)[:, None] & (at < SIZE)
    queries = tl.load(qkv + ((row + m)[:, None] * ROW + head) * SIZE + at, inside, other=0.0).to(
        cache.dtype.element_ty
    )
    if RELOAD:
        # Hopper can multiply the queries straight from shared memory, which spares registers. Triton leaves
        # only a tile there that was loaded in its final type, so they pass through this program's output.
        rounded = out + ((row + m)[:, None] * HEADS + head) * SIZE + at
        tl.store(rounded, queries, inside)
        tl.debug_barrier()
        queries = tl.load(rounded, inside, other=0.0)
    positions = length - count + m
    first_position = length - count + first_query
    if all_horizons is None:
        horizons = positions
        first_horizon = first_position
        end = tl.minimum(first_position + M, length)
    else:
        horizons = tl.load(all_horizons + row + m, m < count, other=0).to(tl.int32)
        first_horizon = tl.load(all_horizons + row + first_query).to(tl.int32)
        end = tl.max(horizons) + 1

    state = empty_state(M, PADDED)
    if WINDOW:
        masked_from = tl.maximum(first_position - WINDOW + 1, 0) // N * N
    else:
        masked_from = (first_horizon + 1) // N * N
        for start in range(0, masked_from, N):
            state = online_softmax_step(
                state, queries, positions, horizons, keys, table, start, length,
                False, KV_HEADS, SIZE, PADDED, SCALE, SOFTCAP_SCALE, WINDOW, PAGE, UNIT, N,
            )  # fmt: skip
    for start in range(masked_from, end, N):
        state = online_softmax_step(
            state, queries, positions, horizons, keys, table, start, length,
            True, KV_HEADS, SIZE, PADDED, SCALE, SOFTCAP_SCALE, WINDOW, PAGE, UNIT, N,
        )  # fmt: skip
    _, row_sum, acc = state
    # The compiler cannot see that this is zero, and so holds no addresses in registers across the loops.
    hidden_zero = tl.program_id(2) // tl.num_programs(2)
    m = first_query + hidden_zero + tl.arange(0, M)
    inside = (m < count)[:, None] & (at < SIZE)
    result = acc * (1 / tl.where(m < count, row_sum, 1.0))[:, None]
    tl.store(out + ((row + m)[:, None] * HEADS + head) * SIZE + at, result, inside)
