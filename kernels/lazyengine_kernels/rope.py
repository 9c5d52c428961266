"""Norm and rotate queries and keys, and write keys and values to their pages.

A row of ``qkv`` holds one token's query heads, key heads and value heads. It is fp32, so that they
are rounded once, after turning. Queries are rotated in place. ``angles[position]`` holds the cosines and
then the sines, in fp32. ``pages[token]`` is the address of the page that the token belongs in.
``norm.weight`` is [2, head_size]: queries, then keys.
"""

from __future__ import annotations

import torch
from torch import Tensor

from lazyengine_kernels.language import cdiv, follow, jit, power_of_two, tl
from lazyengine_kernels.launcher import Launcher
from lazyengine_kernels.norm import Norm
from lazyengine_kernels.paging import PAGE, UNIT, Layer

_HEADS_PER_PROGRAM = 16


def reference(
    qkv: Tensor, layer: Layer, positions: Tensor, pages: Tensor, angles: Tensor, norm: Norm | None = None
) -> None:
    kv_heads, size = layer.pages.heads, layer.pages.head_size
    heads = qkv.view(len(qkv), -1, size)
    turned = heads[:, :-kv_heads]
    if norm is not None:
        counts = torch.tensor([turned.shape[1] - kv_heads, kv_heads], device=qkv.device)
        turned = Norm(norm.weight.repeat_interleave(counts, dim=0), norm.eps)(turned)
    low, high = turned.chunk(2, dim=-1)
    cos, sin = angles[positions, None].chunk(2, dim=-1)
    heads[:, :-kv_heads] = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)

    fresh = heads[:, -2 * kv_heads :].view(-1, 2, kv_heads, size).permute(1, 2, 0, 3)
    addresses, places, start = pages.tolist(), positions.tolist(), 0
    for stop in range(1, len(places) + 1):
        if stop == len(places) or (addresses[stop], places[stop]) != (addresses[start], places[stop - 1] + 1):
            page = layer.pages.view(addresses[start], layer.index)
            page.narrow(2, places[start] % PAGE, stop - start).copy_(fresh[:, :, start:stop])
            start = stop


def launch(
    gpu: Launcher,
    qkv: Tensor,
    layer: Layer,
    positions: Tensor,
    pages: Tensor,
    angles: Tensor,
    norm: Norm | None = None,
) -> None:
    tokens, width = qkv.shape
    gain, eps = norm or (None, None)
    kv_heads, size = layer.pages.heads, layer.pages.head_size
    gpu(
        _rope,
        (tokens, cdiv(width // size, _HEADS_PER_PROGRAM)),
        *(qkv, layer.pages.origin, layer.offset // UNIT, positions, pages, angles, gain, eps),
        HEADS=width // size - 2 * kv_heads,
        KV_HEADS=kv_heads,
        SIZE=size,
        PAGE=PAGE,
        UNIT=UNIT,
        BLOCK=_HEADS_PER_PROGRAM,
        HALF=power_of_two(size // 2),
    )


@jit
def _rope(
    qkv: tl.tensor,
    cache: tl.tensor,
    layer: tl.tensor,
    positions: tl.tensor,
    pages: tl.tensor,
    angles: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    UNIT: tl.constexpr,
    BLOCK: tl.constexpr,
    HALF: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    head = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None]
    at = tl.arange(0, HALF)[None, :]
    inside = (head < HEADS + 2 * KV_HEADS) & (at < SIZE // 2)
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * SIZE + at
    position, page = tl.load(positions + token), tl.load(pages + token)
    cos = tl.load(angles + position * SIZE + at, at < SIZE // 2)
    sin = tl.load(angles + position * SIZE + SIZE // 2 + at, at < SIZE // 2)
    follow(OVERLAP)
    raw_low = tl.load(source, inside, other=0.0).to(tl.float32)
    raw_high = tl.load(source + SIZE // 2, inside, other=0.0).to(tl.float32)

    low, high = raw_low, raw_high
    if gain is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / SIZE + eps)[:, None]
        gains = gain + tl.where(head < HEADS, 0, SIZE) + at
        low *= scale * tl.load(gains, inside).to(tl.float32)
        high *= scale * tl.load(gains + SIZE // 2, inside).to(tl.float32)
    is_value = head >= HEADS + KV_HEADS
    new_low = tl.where(is_value, raw_low, low * cos - high * sin)
    new_high = tl.where(is_value, raw_high, high * cos + low * sin)

    tl.store(source, new_low, inside & (head < HEADS))
    tl.store(source + SIZE // 2, new_high, inside & (head < HEADS))
    # Key heads and value heads follow one another in a page as they do in the row.
    slot = cache + (page + layer) * UNIT + ((head - HEADS) * PAGE + position % PAGE) * SIZE + at
    tl.store(slot, new_low, inside & (head >= HEADS))
    tl.store(slot + SIZE // 2, new_high, inside & (head >= HEADS))
