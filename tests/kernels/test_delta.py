import itertools

import pytest
import torch

from lazyengine_kernels.attention.paging import Pages, SequenceBatch
from lazyengine_kernels.deltanet.common import DeltaShape, Recurrence
from lazyengine_kernels.deltanet.prefill import terms_width

# A sequence's length, its new tokens, and whether it writes the page that it reads.
SPANS = [
    (1, 1, True),
    (9, 1, True),
    (65, 1, False),
    (2, 2, True),
    (7, 2, True),
    (19, 19, True),
    (104, 40, False),
    (210, 150, True),
]


@pytest.mark.parametrize(
    ("shape", "alike"),
    [
        pytest.param(DeltaShape(1, 2, 12, 20, 4), False, id="ragged"),
        pytest.param(DeltaShape(2, 2, 16, 8, 3), True, id="one-token-repeated"),
        pytest.param(DeltaShape(16, 48, 128, 128, 4), False, id="published", marks=pytest.mark.gpu),
    ],
)
def test_a_deltanet_layer(bench, shape, alike):
    lengths, news, _ = zip(*SPANS, strict=True)
    tokens, single = sum(news), torch.float32
    projected = bench.randn(tokens, shape.projected, dtype=single)
    if alike:  # equal keys and strong writes make a chunk's triangular system as hard as it gets
        projected[:] = projected[0].clone()
        projected[:, -2 * shape.value_heads : -shape.value_heads] = 3
    filters, rates = bench.randn(shape.channels, shape.taps), bench.tensor([-5, 0.5, 0.3, -0.3], single)
    rates = rates.repeat_interleave(shape.value_heads // 2)
    states = bench.poisoned(2 * len(SPANS), 2, shape.floats, dtype=single)
    used = shape.matrices + (shape.taps - 1) * shape.channels
    for sequence, (length, new, _) in enumerate(SPANS):
        if length > new:
            states[2 * sequence, 1, :used] = bench.randn(used, dtype=single) * 0.1
    results = []
    for ops in (bench.kernels, bench.reference):
        pages, slab = Pages(bench.poisoned(2, shape.floats, dtype=single)), states.clone()
        addresses = pages.add(slab)
        targets = [
            addresses[2 * s + (not same)] for s, (_, new, same) in enumerate(SPANS) for _ in range(new)
        ]
        tensors = lengths, [0, *itertools.accumulate(news)], [*range(0, len(addresses), 2)], addresses
        step = SequenceBatch(*map(bench.tensor, tensors), news.count(1), max(news)), bench.tensor(targets)
        layer = Recurrence(shape, pages, 1, filters, rates)
        mixed, out = (bench.poisoned(tokens, width, dtype=single) for width in (shape.channels, shape.values))
        ops.conv1d(mixed, projected, layer, *step)
        ops.decode_delta(out, mixed, projected, layer, *step)
        ops.prefill_delta(out, bench.poisoned(tokens, terms_width(shape)), mixed, projected, layer, *step)
        written = slab[~slab[:, :, 0].isnan()]
        matrices, tails = written[:, : shape.matrices], written[:, shape.matrices : used]
        results.append((slab.isnan(), mixed, tails, matrices, out.view(1, -1), out[: news.count(1)]))
    assert torch.equal(results[0][0], results[1][0])
    matmuls = bench.dtype
    names = {"mixed": single, "tails": single, "matrices": matmuls, "out": matmuls, "decoded": single}
    for (name, precision), actual, expected in zip(
        names.items(), results[0][1:], results[1][1:], strict=True
    ):
        bench.assert_close(actual, expected, precision, name)
