import numpy as np
import pytest
import torch
from scipy import stats

from lazyengine_kernels.ops import Ops
from lazyengine_kernels.sampling.logprobs import MAX_LOGPROBS
from lazyengine_kernels.sampling.sample import SampleBatch

# temperature, top_k, top_p, min_p
SETTINGS = [
    (0, 0, 1, 0),
    (1, 0, 1, 0),
    (0.7, 0, 0.9, 0),
    (2, 5, 1, 0),
    (3, 40, 0.3, 0),
    (1.5, 0, 1, 0.2),
    (4, 9, 0.8, 0.4),
    (9, 0, 1e-6, 0),
    (1, 10**6, 1, 0),
]


def sample(ops, logits, settings, seeds, positions, history=None):
    rows, device = len(logits), logits.device
    out, latest = (torch.full((rows,), -1, device=device) for _ in range(2))
    batch = SampleBatch(
        torch.tensor(settings, dtype=torch.float64, device=device),
        torch.tensor(seeds, device=device),
        torch.tensor(positions, device=device),
        slots=torch.arange(rows, device=device).flip(0),
        top_k=any(row[1] for row in settings),
        top_p=any(row[2] < 1 for row in settings),
    )
    ops.sample(out, logits, batch, latest, history)
    assert torch.equal(latest.flip(0), out)
    return out.tolist()


@pytest.mark.parametrize("rows", [SETTINGS, SETTINGS[:2], SETTINGS[2:3] * 3, SETTINGS[3:4] * 3])
def test_the_kernel_samples_what_the_reference_samples(bench, rows):
    logits = bench.randn(len(rows), 4500, dtype=torch.float32) * 2
    logits[:, 100:900] = -torch.inf
    seeds = torch.randint(2**62, (len(rows),)).tolist()
    histories = torch.zeros(2, len(rows), 3, 4500, dtype=torch.int32, device=bench.device)
    positions = list(range(7, 7 + len(rows)))
    tokens = sample(bench.kernels, logits, rows, seeds, positions, histories[0])
    assert tokens == sample(bench.reference, logits, rows, seeds, positions, histories[1])
    assert torch.equal(*histories) and histories[0].sum() == 2 * len(rows)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_broken_logits_still_give_a_token_of_the_vocabulary(bench):
    logits = bench.poisoned(4, 100, dtype=torch.float32)
    logits[2:] = -torch.inf
    for ops in (bench.kernels, bench.reference):
        tokens = sample(ops, logits, [SETTINGS[0], SETTINGS[6]] * 2, [1] * 4, [1] * 4)
        assert all(0 <= token < 100 for token in tokens)


def exact_distribution(logits, temperature, top_k, top_p, min_p):
    p = (logits.double() / temperature).softmax(0).numpy()
    p[p < min_p * p.max()] = 0
    order = np.argsort(-p)
    p[order[top_k or len(p) :]] = 0
    p[order[np.cumsum(p[order]) - p[order] >= top_p * p.sum()]] = 0
    return p / p.sum()


def assert_frequencies(ops, device, settings, vary, samples):
    logits = torch.randn(50, generator=torch.Generator().manual_seed(1))
    tokens = []
    for first in range(0, samples, 250):
        varied, fixed = list(range(first, first + 250)), [12345] * 250
        seeds, positions = (varied, fixed) if vary == "seed" else (fixed, varied)
        tokens += sample(ops, logits.repeat(250, 1).to(device), [settings] * 250, seeds, positions)
    counts, p = np.bincount(tokens, minlength=50), exact_distribution(logits, *settings)
    assert counts[p == 0].sum() == 0
    assert stats.chisquare(counts[p > 0], p[p > 0] * samples).pvalue > 1e-3


@pytest.mark.parametrize("vary", ["seed", "position"])
@pytest.mark.parametrize("settings", SETTINGS[1:7])
def test_frequencies_match_the_exact_distribution(settings, vary):
    assert_frequencies(Ops(None), "cpu", settings, vary, samples=5000)


@pytest.mark.gpu
@pytest.mark.parametrize("settings", SETTINGS[1:7])
def test_frequencies_on_the_gpu(bench, settings):
    assert_frequencies(bench.kernels, bench.device, settings, "position", samples=50_000)


def test_penalties(bench):
    logits = bench.randn(3, 2100, dtype=torch.float32)
    history = torch.randint(0, 9, (4, 3, 2100), dtype=torch.int32, device=bench.device)
    history[:, 1] = bench.randn(4, 2100, dtype=torch.float32).view(torch.int32)
    settings = bench.tensor([[1, 1.3, 0.5, 0.25], [0, 2, 2, 2], [1, 0.8, -1, 0]], torch.float64)
    arguments = (logits, history, bench.tensor([3, 1, 0]), bench.tensor([6, 0, 8]), settings)
    out, expected = torch.empty_like(logits), torch.empty_like(logits)
    bench.kernels.penalties(out, *arguments)
    bench.reference.penalties(expected, *arguments)
    torch.testing.assert_close(out, expected)
    assert out[0].isinf().any() and torch.equal(out[1], logits[1])


@pytest.mark.parametrize("vocabulary", [37, 8197])
def test_logprobs(bench, vocabulary):
    logits, wanted = bench.randn(3, vocabulary, dtype=torch.float32) * 3, [0, 3, MAX_LOGPROBS]
    results = []
    for ops in (bench.kernels, bench.reference):
        values = bench.poisoned(3, 1 + MAX_LOGPROBS, dtype=torch.float64)
        ids = torch.zeros_like(values, dtype=torch.int64)
        ops.logprobs(values, ids, logits, bench.tensor([0, vocabulary - 1, 20]), bench.tensor(wanted))
        results.append([(values[row, : 1 + n], ids[row, : 1 + n]) for row, n in enumerate(wanted)])
    torch.testing.assert_close(*results, atol=1e-5, rtol=0)


def test_token_mask(bench):
    logits, allowed = bench.randn(2, 2100, dtype=torch.float32), torch.rand(2, 2112) < 0.5
    masks = torch.from_numpy(np.packbits(allowed.numpy(), axis=1, bitorder="little").view(np.int64))
    for ops in (bench.kernels, bench.reference):
        out = logits.clone()
        ops.token_mask(out, out, masks.to(bench.device))
        assert torch.equal(out.cpu(), logits.cpu().where(allowed[:, :2100], -torch.inf))
