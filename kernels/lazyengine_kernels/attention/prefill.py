"""Paged attention for the sequences of a step that bring more than one token."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from lazyengine_kernels.attention.common import attend, empty_state, online_softmax_step, shape_constants
from lazyengine_kernels.attention.paging import UNIT, LayerCache, SequenceBatch
from lazyengine_kernels.runtime.language import cdiv, jit, pdl_wait, tl
from lazyengine_kernels.runtime.launcher import Launcher, Target


class PrefillTile(NamedTuple):
    m: int
    n: int
    warps: int
    stages: int


_WIDE = PrefillTile(32, 16, 8, 2)  # heads of up to 512 within 99 KiB of shared memory


def reference(out: Tensor, qkv: Tensor, layer: LayerCache, batch: SequenceBatch) -> None:
    attend(out, qkv, layer, batch, range(batch.decodes, len(batch.lengths)))


def choose_tile(target: Target, head_size: int) -> PrefillTile:
    """Hopper's was measured on an H200 by benchmarks/tune.py. The others fit 99 KiB of shared memory."""
    if head_size > 128:
        return PrefillTile(64, 32, 4, 2)
    return PrefillTile(128, 64, 8, 5) if target.hopper_tiles else PrefillTile(64, 64, 4, 3)


def launch(gpu: Launcher, out: Tensor, qkv: Tensor, layer: LayerCache, batch: SequenceBatch) -> None:
    shape = shape_constants(out, qkv, layer)
    tile = _WIDE if shape["SIZE"] > 256 else choose_tile(gpu.target, shape["SIZE"])
    gpu(
        _prefill_attention,
        (shape["HEADS"], cdiv(batch.longest, tile.m), len(batch.lengths) - batch.decodes),
        *(out, qkv, layer.pages.base_page, layer.offset // UNIT),
        *(batch.lengths, batch.starts, batch.tables, batch.addresses, batch.decodes),
        **shape,
        M=tile.m,
        N=tile.n,
        num_warps=tile.warps,
        num_stages=tile.stages,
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
    skipped: tl.tensor,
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
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    head = tl.program_id(0)
    sequence = skipped + tl.program_id(2)
    top = (tl.num_programs(1) - 1 - tl.program_id(1)) * M  # the longest rows go first
    row = tl.load(starts + sequence).to(tl.int32)
    count = tl.load(starts + sequence + 1).to(tl.int32) - row
    if top >= count:
        return
    length = tl.load(lengths + sequence).to(tl.int32)
    table = addresses + tl.load(tables + sequence)
    keys = cache + layer * UNIT + head // (HEADS // KV_HEADS) * PAGE * SIZE

    m = top + tl.arange(0, M)
    at = tl.arange(0, PADDED)[None, :]
    inside = (m < count)[:, None] & (at < SIZE)
    queries = tl.load(qkv + ((row + m)[:, None] * ROW + head) * SIZE + at, inside, other=0.0).to(
        cache.dtype.element_ty
    )
    positions = length - count + m
    lowest = length - count + top

    state = empty_state(M, PADDED)
    if WINDOW:
        masked_from = tl.maximum(lowest - WINDOW + 1, 0) // N * N
    else:
        masked_from = (lowest + 1) // N * N
        for start in range(0, masked_from, N):
            state = online_softmax_step(
                state, queries, positions, keys, table, start, length,
                False, KV_HEADS, SIZE, PADDED, SCALE, SOFTCAP_SCALE, WINDOW, PAGE, UNIT, N,
            )  # fmt: skip
    for start in range(masked_from, tl.minimum(lowest + M, length), N):
        state = online_softmax_step(
            state, queries, positions, keys, table, start, length,
            True, KV_HEADS, SIZE, PADDED, SCALE, SOFTCAP_SCALE, WINDOW, PAGE, UNIT, N,
        )  # fmt: skip
    _, mass, total = state
    mass = tl.where(m < count, mass, 1.0)
    tl.store(out + ((row + m)[:, None] * HEADS + head) * SIZE + at, total / mass[:, None], inside)
