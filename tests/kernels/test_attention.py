import itertools
import random
from dataclasses import replace

import pytest
import torch

from lazyengine_kernels.attention.paging import PAGE, CacheSlots, LayerCache, Pages, SequenceBatch
from lazyengine_kernels.attention.rope_and_store import HeadLayout
from lazyengine_kernels.pointwise.rms_norm import Norm

SHAPES = [(3, 1, 64), (4, 2, 24), (2, 2, 128)]  # query heads, key heads, head size


def scattered_pages(bench, kv_heads, size, count):
    """Poisoned pages of two layers, in two allocations and in no order."""
    shape = (2, 2, kv_heads, PAGE, size)
    pages = Pages(bench.poisoned(*shape))
    addresses = [a for _ in range(2) for a in pages.add(bench.poisoned(count // 2 + 1, *shape))]
    random.Random(0).shuffle(addresses)
    return pages, addresses


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [*SHAPES, (20, 4, 16)])
@pytest.mark.parametrize("positions", [[70, 5, 62, 63, 64, 65], [9, 9, 9, 0, 99, 3]], ids=["in order", "any"])
def test_rope(bench, heads, kv_heads, size, normed, positions):
    offsets = [6, 5, 62, 63, 0, 1]
    qkv = bench.randn(len(positions), (heads + 2 * kv_heads) * size, dtype=torch.float32)
    cos_sin = bench.randn(100, size, dtype=torch.float32)
    norm = Norm(bench.randn(2, size), 0.01) if normed else None
    results = []
    for ops in (bench.kernels, bench.reference):
        pages, addresses = scattered_pages(bench, kv_heads, size, 4)
        homes = [addresses[i] for i in (0, 1, 2, 2, 3, 3)]
        rotated = qkv.clone()
        slots = CacheSlots(bench.tensor(homes), bench.tensor(offsets))
        ops.rope_and_store(rotated, LayerCache(pages, 1, 0), bench.tensor(positions), slots, cos_sin, norm)
        written = [pages.view(home, 1)[:, :, offset] for home, offset in zip(homes, offsets, strict=True)]
        results.append(torch.cat([rotated[:, : heads * size], torch.stack(written).flatten(1)], dim=1))
        touched = sum(int((~pages.view(a, layer).isnan()).sum()) for a in addresses for layer in (0, 1))
        assert touched == len(positions) * 2 * kv_heads * size
    bench.assert_close(*results)


def filled_batch(bench, kv_heads, size, window, spans):
    """Sequences of (length, new tokens). Pages that lie behind the window stay poisoned."""
    pages, addresses = scattered_pages(bench, kv_heads, size, sum(-(-n // PAGE) for n, _ in spans))
    tables = [0, *itertools.accumulate(-(-length // PAGE) for length, _ in spans)][:-1]
    for table, (length, new) in zip(tables, spans, strict=True):
        first = max(0, length - new - window + 1) // PAGE * PAGE if window else 0
        for start in range(first, length, PAGE):
            count = min(PAGE, length - start)
            pages.view(addresses[table + start // PAGE], 1)[:, :, :count] = bench.randn(
                2, kv_heads, count, size
            )
    lengths, news = zip(*spans, strict=True)
    tensors = map(bench.tensor, (lengths, [0, *itertools.accumulate(news)], tables, addresses))
    return LayerCache(pages, 1, window), SequenceBatch(*tensors, decodes=news.count(1), longest=max(news))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window", "length"),
    [(3, 1, 64, 0, 194), (4, 2, 24, 2, 131), (16, 2, 128, 100, 333), (2, 1, 16, 7, 4)],
)
def test_a_single_sequences_drafts_share_its_keys(bench, heads, kv_heads, size, window, length):
    layer, batch = filled_batch(bench, kv_heads, size, window, [(length, 4)])
    layer.pages.base_page.zero_()
    addresses = torch.cat([bench.tensor([0]), batch.addresses])
    fields = [*range(length - 3, length + 1), 1], [*range(6)], [1, 1, 1, 1, 0]  # the last row is padding
    batch = SequenceBatch(*map(bench.tensor, fields), addresses, decodes=5, longest=1, alone=True)
    qkv = bench.randn(5, (heads + 2 * kv_heads) * size, dtype=torch.float32) * 2
    out, expected = bench.poisoned(6, heads * size), bench.poisoned(5, heads * size)
    bench.kernels.decode_attention(out[:5], qkv, layer, batch)
    bench.reference.decode_attention(expected, qkv, layer, batch)
    bench.assert_close(out[:4], expected[:4])
    assert out[4].isfinite().all() and out[5].isnan().all()


@pytest.mark.parametrize("window", [0, 7, 100])
@pytest.mark.parametrize(("heads", "kv_heads", "size"), SHAPES)
@pytest.mark.parametrize(
    "spans",
    [[(333, 1)], [(1, 1), (64, 1), (65, 1), (200, 1), (128, 1), (2, 2), (140, 140), (270, 131)]],
    ids=["alone", "mixed"],
)
def test_attention(bench, heads, kv_heads, size, window, spans):
    layer, batch = filled_batch(bench, kv_heads, size, window, spans)
    tokens = sum(new for _, new in spans)
    qkv = bench.randn(tokens, (heads + 2 * kv_heads) * size, dtype=torch.float32) * 2
    out, expected = bench.poisoned(tokens, heads * size), bench.poisoned(tokens, heads * size)
    for ops, result in ((bench.kernels, out), (bench.reference, expected)):
        ops.decode_attention(result, qkv, layer, batch)
        if batch.longest > 1:
            ops.prefill_attention(result, qkv, layer, batch)
    bench.assert_close(out, expected)


@pytest.mark.parametrize(("size", "window"), [(64, 0), (128, 0), (128, 100), (256, 0)])
def test_attention_in_the_tiles_for_many_sequences_and_many_queries(bench, size, window):
    spans = [*((length, 1) for length in range(20, 200, 20)), (1100, 1030), (9, 5)]
    layer, batch = filled_batch(bench, 1, size, window, spans)
    qkv = bench.randn(1044, 3 * size, dtype=torch.float32) * 2
    out, expected = bench.poisoned(1045, size), bench.poisoned(1044, size)
    for ops, result in ((bench.kernels, out[:-1]), (bench.reference, expected)):
        ops.decode_attention(result, qkv, layer, batch)
        ops.prefill_attention(result, qkv, layer, batch)
    bench.assert_close(out[:-1], expected)
    assert out[-1].isnan().all()


@pytest.mark.parametrize(("size", "window"), [(72, 0), (64, 0), (24, 30)])
def test_attention_both_ways_within_runs(bench, size, window):
    layer, batch = filled_batch(bench, 1, size, window, [(70, 70), (300, 210)])
    horizons = [69] * 70 + [*range(90, 100), *[250] * 151, *range(251, 297), 299, 299, 299]
    qkv = bench.randn(280, 4 * size, dtype=torch.float32) * 2
    out, expected, causal = (bench.poisoned(280, 2 * size) for _ in range(3))
    bench.kernels.prefill_attention(out, qkv, layer, replace(batch, horizons=bench.tensor(horizons)))
    bench.reference.prefill_attention(expected, qkv, layer, replace(batch, horizons=bench.tensor(horizons)))
    bench.assert_close(out, expected)
    bench.reference.prefill_attention(causal, qkv, layer, batch)
    assert not torch.allclose(causal[80:230], expected[80:230], atol=0.1)


@pytest.mark.parametrize(
    ("size", "layout", "axes"),
    [
        (72, HeadLayout(), [0] * 18 + [1] * 18),
        (32, HeadLayout(span=12), [0, 1, 2, 0, 1, 0]),
        (16, HeadLayout(query_beta=0.3, query_period=20), None),
    ],
)
def test_rope_on_several_axes_or_with_growing_queries(bench, size, layout, axes):
    qkv = bench.randn(3, 5 * size, dtype=torch.float32)
    cos_sin = bench.randn(100, layout.span or size, dtype=torch.float32)
    positions = bench.tensor([[7, 0, 99], [19, 5, 5], [60, 61, 2]] if axes else [19, 20, 99])
    results = []
    for ops in (bench.kernels, bench.reference):
        pages, (home, *_) = scattered_pages(bench, 1, size, 1)
        rows, slots = qkv.clone(), CacheSlots(bench.tensor([home] * 3), bench.tensor([0, 1, 2]))
        cache = LayerCache(pages, 1, 0)
        ops.rope_and_store(rows, cache, positions, slots, cos_sin, None, layout, axes and bench.tensor(axes))
        results.append(torch.cat([rows[:, : 3 * size], pages.view(home, 1)[0, 0, :3]], dim=1))
    bench.assert_close(*results)


@pytest.mark.parametrize(
    ("size", "scale", "softcap", "row"), [(24, 0.3, 2.0, 4), (256, None, 0.0, 6), (512, 0.03, 0.0, 2)]
)
def test_attention_with_other_scores_and_rows(bench, size, scale, softcap, row):
    layer, batch = filled_batch(bench, 1, size, 50, [(100, 1), (70, 37)])
    layer = replace(layer, scale=scale, softcap=softcap)
    qkv = bench.randn(38, row * size, dtype=torch.float32) * 2
    out, expected = bench.poisoned(38, 2 * size), bench.poisoned(38, 2 * size)
    for ops, result in ((bench.kernels, out), (bench.reference, expected)):
        ops.decode_attention(result, qkv, layer, batch)
        ops.prefill_attention(result, qkv, layer, batch)
    bench.assert_close(out, expected)


@pytest.mark.parametrize(
    ("size", "rotated", "layout"),
    [
        (24, 0, HeadLayout()),
        (24, 18, HeadLayout(span=18)),
        (256, 64, HeadLayout(span=64, gates=True)),
        (512, 128, HeadLayout(value_norm=True)),
        (16, 4, HeadLayout(value_norm=True, queries_only=True)),
    ],
)
def test_rope_with_other_head_layouts(bench, size, rotated, layout):
    row = 3 * (1 + layout.gates) + 4 * (not layout.queries_only)
    qkv, norm = bench.randn(2, row * size, dtype=torch.float32), Norm(bench.randn(2, size), 0.01)
    cos_sin = bench.randn(100, rotated, dtype=torch.float32) if rotated else None
    results = []
    for ops in (bench.kernels, bench.reference):
        pages, (home, *_) = scattered_pages(bench, 2, size, 1)
        rows = qkv.clone()
        where = bench.tensor([70, 71]), CacheSlots(bench.tensor([home] * 2), bench.tensor([6, 7]))
        ops.rope_and_store(rows, LayerCache(pages, 1, 0), *where, cos_sin, norm, layout)
        written = pages.view(home, 1)[~pages.view(home, 1).isnan()]
        assert len(written) == (0 if layout.queries_only else 2 * 4 * size)
        results.append(torch.cat([rows[:, : 3 * size].flatten(), rows[:, 7 * size :].flatten(), written]))
    bench.assert_close(*results)
