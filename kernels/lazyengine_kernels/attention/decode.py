"""Paged attention for the sequences of a step that have one new token.

With few sequences, each one's keys are split among many programs (split-KV, as in Flash-Decoding), and a
second kernel merges the partial results. In speculative decoding of a single sequence, its draft tokens
share programs, which read the keys once for all of them.
"""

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
from lazyengine_kernels.runtime.language import cdiv, jit, pdl_wait, power_of_two, prefetch, tl
from lazyengine_kernels.runtime.launcher import SCRATCH_FLOATS, Launcher, Target

_MAX_SPLITS = 32


class DecodeTile(NamedTuple):
    n: int  # keys at a time
    warps: int
    stages: int
    occupancy: int  # programs wanted for each multiprocessor


_WIDE = DecodeTile(32, 8, 2, 1)  # heads of up to 512 within 99 KiB of shared memory


def reference(out: Tensor, qkv: Tensor, layer: LayerCache, batch: SequenceBatch) -> None:
    reference_attention(out, qkv, layer, batch, range(batch.decodes))


def choose_tile(target: Target, head_size: int, token_tiles: int) -> DecodeTile:
    """Measured on an H200 by benchmarks/kernels/tune.py, up to a head size of 128."""
    if head_size > 128:
        return DecodeTile(32, 4, 3, 1)
    if head_size > 64 and token_tiles > 8 and not target.hopper_tiles:
        # Timed in sm_120's PTX on an H100. Larger tiles take L1 cache from quant/matmul_few_rows.py.
        return DecodeTile(32, 2, 5, 1)
    return DecodeTile(64, 4 if head_size > 64 else 2, 5, 1)


def launch(launcher: Launcher, out: Tensor, qkv: Tensor, layer: LayerCache, batch: SequenceBatch) -> None:
    shape = shape_constants(out, qkv, layer)
    heads, kv_heads = shape["HEADS"], shape["KV_HEADS"]
    size, padded = shape["SIZE"], shape["PADDED"]
    # A program takes one token, or as many of a single sequence's tokens as fit in its tile.
    max_tokens = max(1, (16 if size > 256 else 32) // (heads // kv_heads)) if batch.alone else 1
    token_tiles = cdiv(batch.decodes, max_tokens)
    tokens = cdiv(batch.decodes, token_tiles)
    tile = _WIDE if size > 256 else choose_tile(launcher.target, size, token_tiles)
    splits = max(1, min(_MAX_SPLITS, tile.occupancy * launcher.multiprocessors // (token_tiles * kv_heads)))
    # On an H100, prefetching each program's first page saves a batch 1% of a step, and one sequence nothing.
    prefetch_pages = int(launcher.target.hopper_tiles and splits == 1)
    assert splits == 1 or batch.decodes * heads * splits * (padded + 4) <= SCRATCH_FLOATS
    launcher(
        _decode_attention,
        (splits, kv_heads, token_tiles),
        *(out, launcher.scratch, qkv, layer.pages.base_page, layer.offset // UNIT),
        *(batch.lengths, batch.tables, batch.addresses, batch.decodes, prefetch_pages),
        **shape,
        SKIPS_FIRST=layer.skips_first,
        TOKENS=tokens,
        M=max(16, power_of_two(tokens * heads // kv_heads)),
        N=tile.n,
        num_warps=tile.warps,
        num_stages=tile.stages,
        spare_cache=True,
    )
    if splits > 1 or out.is_meta:  # a dry run must find the merge too, whatever the GPU's size
        grid = (batch.decodes * heads,)
        launcher(
            _decode_attention_merge,
            grid,
            out,
            launcher.scratch,
            splits,
            SIZE=size,
            PADDED=padded,
            SPLITS=_MAX_SPLITS,
        )


@jit
def _decode_attention(
    out: tl.tensor,
    partials: tl.tensor,
    qkv: tl.tensor,
    cache: tl.tensor,
    layer: tl.tensor,
    lengths: tl.tensor,
    tables: tl.tensor,
    addresses: tl.tensor,
    count: tl.tensor,
    prefetch_pages: tl.tensor,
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
    SKIPS_FIRST: tl.constexpr,
    TOKENS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    split, splits = tl.program_id(0), tl.num_programs(0)
    kv_head = tl.program_id(1)
    sequence = tl.program_id(2) * TOKENS
    length = tl.load(lengths + sequence).to(tl.int32)
    table = addresses + tl.load(tables + sequence)
    keys = cache + layer * UNIT + kv_head * PAGE * SIZE
    first = tl.maximum(length - WINDOW, 0) // N * N if WINDOW else 0
    # The tile's rows are the query heads that share this key head, for one token after another.
    GROUP: tl.constexpr = HEADS // KV_HEADS
    m = tl.arange(0, M)
    head = kv_head * GROUP + m % GROUP
    is_head = m < TOKENS * GROUP
    positions = tl.zeros((M,), tl.int32) + length - 1
    if TOKENS > 1:
        sequence += m // GROUP
        is_head &= sequence < count
        # Rows of padding take the first token's position, so that they too see a key.
        positions = tl.maximum(positions, tl.load(lengths + sequence, is_head, other=0).to(tl.int32) - 1)
        length = tl.max(positions) + 1
    keys_per_split = tl.cdiv(tl.cdiv(length - first, N), splits) * N
    begin = first + split * keys_per_split
    end = tl.minimum(first + (split + 1) * keys_per_split, length)
    # Two lanes prefetch a page: one its keys, and one its values.
    lane = tl.arange(0, 128)
    block = begin // PAGE + lane // 2
    wanted = (lane < 2 * prefetch_pages) & (block * PAGE < end)
    page = keys + tl.load(table + block, wanted, other=0) * UNIT + lane % 2 * KV_HEADS * PAGE * SIZE
    prefetch(page, tl.where(wanted, PAGE * SIZE, 0), PDL)
    pdl_wait(PDL)

    at = tl.arange(0, PADDED)[None, :]
    inside = is_head[:, None] & (at < SIZE)
    queries = tl.load(qkv + (sequence * ROW + head)[:, None] * SIZE + at, inside, other=0.0).to(
        cache.dtype.element_ty
    )

    state = empty_state(M, PADDED)
    for start in range(begin, end, N):
        state = online_softmax_step(
            state, queries, positions, positions, keys, table, start, length,
            True, KV_HEADS, SIZE, PADDED, SCALE, SOFTCAP_SCALE, WINDOW, PAGE, UNIT, N, SKIPS_FIRST,
        )  # fmt: skip
    row_max, row_sum, acc = state
    if splits == 1:
        tl.store(out + (sequence * HEADS + head)[:, None] * SIZE + at, acc / row_sum[:, None], inside)
    else:
        # A partial result is `acc`, `row_max` and `row_sum`, padded to stay aligned.
        partial = partials + ((sequence * HEADS + head) * splits + split) * (PADDED + 4)
        tl.store(partial[:, None] + at, acc, is_head[:, None])
        tl.store(partial + PADDED, row_max, is_head)
        tl.store(partial + PADDED + 1, row_sum, is_head)


@jit
def _decode_attention_merge(
    out: tl.tensor,
    partials: tl.tensor,
    splits: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    head = tl.program_id(0)
    split = tl.arange(0, SPLITS)
    at = tl.arange(0, PADDED)
    partial = partials + (head * splits + split) * (PADDED + 4)
    accs = tl.load(partial[:, None] + at[None, :], (split < splits)[:, None], other=0.0)
    row_maxima = tl.load(partial + PADDED, split < splits, other=-1e30)
    row_sums = tl.load(partial + PADDED + 1, split < splits, other=0.0)
    correction = tl.exp2(row_maxima - tl.max(row_maxima))
    tl.store(
        out + head * SIZE + at,
        tl.sum(accs * correction[:, None], 0) / tl.sum(row_sums * correction),
        at < SIZE,
    )
