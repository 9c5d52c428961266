"""Paged attention for the sequences of a step that bring one token.

With few sequences, each one's keys are split among many programs, and a second kernel joins the parts.
One sequence and its drafts share programs, which read its keys once for all of them.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from lazyengine_kernels.attention.common import attend, empty_state, online_softmax_step, shape_constants
from lazyengine_kernels.attention.paging import UNIT, LayerCache, SequenceBatch
from lazyengine_kernels.runtime.language import cdiv, jit, pdl_wait, power_of_two, prefetch, tl
from lazyengine_kernels.runtime.launcher import SCRATCH_FLOATS, Launcher, Target

_MAX_SPLITS = 32


class DecodeTile(NamedTuple):
    n: int
    warps: int
    stages: int
    occupancy: int  # programs wanted for each multiprocessor


_WIDE = DecodeTile(32, 8, 2, 1)  # heads of up to 512 within 99 KiB of shared memory


def reference(out: Tensor, qkv: Tensor, layer: LayerCache, batch: SequenceBatch) -> None:
    attend(out, qkv, layer, batch, range(batch.decodes))


def choose_tile(target: Target, head_size: int) -> DecodeTile:
    """Measured on an H200 by benchmarks/tune.py, up to a head size of 128."""
    if head_size > 128:
        return DecodeTile(32, 4, 3, 1)
    return DecodeTile(64, 4 if head_size > 64 else 2, 5, 1)


def launch(gpu: Launcher, out: Tensor, qkv: Tensor, layer: LayerCache, batch: SequenceBatch) -> None:
    shape = shape_constants(out, qkv, layer)
    heads, kv_heads, size, padded = (shape[name] for name in ("HEADS", "KV_HEADS", "SIZE", "PADDED"))
    tile = _WIDE if size > 256 else choose_tile(gpu.target, size)
    most = max(1, (16 if size > 256 else 32) // (heads // kv_heads)) if batch.alone else 1
    teams = cdiv(batch.decodes, most)
    together = cdiv(batch.decodes, teams)
    splits = max(1, min(_MAX_SPLITS, tile.occupancy * gpu.multiprocessors // (teams * kv_heads)))
    # On an H100, prefetching each program's first page saves a batch 1% of a step, and one sequence nothing.
    ahead = int(gpu.target.hopper_tiles and splits == 1)
    assert splits == 1 or batch.decodes * heads * splits * (padded + 4) <= SCRATCH_FLOATS
    gpu(
        _decode_attention,
        (splits, kv_heads, teams),
        *(out, gpu.scratch, qkv, layer.pages.base_page, layer.offset // UNIT),
        *(batch.lengths, batch.tables, batch.addresses, batch.decodes, ahead),
        **shape,
        TOGETHER=together,
        M=max(16, power_of_two(together * heads // kv_heads)),
        N=tile.n,
        num_warps=tile.warps,
        num_stages=tile.stages,
        spare_cache=True,
    )
    if splits > 1 or out.is_meta:  # a recording has to cover every multiprocessor count
        grid = (batch.decodes * heads,)
        gpu(
            _decode_attention_merge,
            grid,
            out,
            gpu.scratch,
            splits,
            SIZE=size,
            PADDED=padded,
            SPLITS=_MAX_SPLITS,
        )


@jit
def _decode_attention(
    out: tl.tensor,
    parts: tl.tensor,
    qkv: tl.tensor,
    cache: tl.tensor,
    layer: tl.tensor,
    lengths: tl.tensor,
    tables: tl.tensor,
    addresses: tl.tensor,
    count: tl.tensor,
    ahead: tl.tensor,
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
    TOGETHER: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    split, splits = tl.program_id(0), tl.num_programs(0)
    kv_head = tl.program_id(1)
    sequence = tl.program_id(2) * TOGETHER
    length = tl.load(lengths + sequence).to(tl.int32)
    table = addresses + tl.load(tables + sequence)
    keys = cache + layer * UNIT + kv_head * PAGE * SIZE
    first = tl.maximum(length - WINDOW, 0) // N * N if WINDOW else 0
    # The rows of the tile are the query heads that share this key head, for each token in turn.
    GROUP: tl.constexpr = HEADS // KV_HEADS
    m = tl.arange(0, M)
    head = kv_head * GROUP + m % GROUP
    is_head = m < TOGETHER * GROUP
    positions = tl.zeros((M,), tl.int32) + length - 1
    if TOGETHER > 1:
        sequence += m // GROUP
        is_head &= sequence < count
        # Padding takes the first token's place, so that it too sees a key.
        positions = tl.maximum(positions, tl.load(lengths + sequence, is_head, other=0).to(tl.int32) - 1)
        length = tl.max(positions) + 1
    share = tl.cdiv(tl.cdiv(length - first, N), splits) * N
    begin = first + split * share
    end = tl.minimum(first + (split + 1) * share, length)
    lane = tl.arange(0, 128)
    block = begin // PAGE + lane // 2
    wanted = (lane < 2 * ahead) & (block * PAGE < end)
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
            state, queries, positions, keys, table, start, length,
            True, KV_HEADS, SIZE, PADDED, SCALE, SOFTCAP_SCALE, WINDOW, PAGE, UNIT, N,
        )  # fmt: skip
    peak, mass, total = state
    if splits == 1:
        tl.store(out + (sequence * HEADS + head)[:, None] * SIZE + at, total / mass[:, None], inside)
    else:
        # A part is the weighted sum, the peak and the mass, padded to stay aligned.
        part = parts + ((sequence * HEADS + head) * splits + split) * (PADDED + 4)
        tl.store(part[:, None] + at, total, is_head[:, None])
        tl.store(part + PADDED, peak, is_head)
        tl.store(part + PADDED + 1, mass, is_head)


@jit
def _decode_attention_merge(
    out: tl.tensor,
    parts: tl.tensor,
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
    part = parts + (head * splits + split) * (PADDED + 4)
    totals = tl.load(part[:, None] + at[None, :], (split < splits)[:, None], other=0.0)
    peaks = tl.load(part + PADDED, split < splits, other=-1e30)
    masses = tl.load(part + PADDED + 1, split < splits, other=0.0)
    fade = tl.exp2(peaks - tl.max(peaks))
    tl.store(out + head * SIZE + at, tl.sum(totals * fade[:, None], 0) / tl.sum(masses * fade), at < SIZE)
