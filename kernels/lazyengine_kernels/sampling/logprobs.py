"""The log-probability and rank of one token in each row, and the row's likeliest tokens.

``values`` (float64) and ``ids`` (int64) are [rows, 1 + MAX_LOGPROBS]. Column 0 gets the token's
log-probability and its rank; the next ``wanted[row]`` columns get the likeliest tokens, best first.
"""

from __future__ import annotations

from torch import Tensor

from lazyengine_kernels.runtime.language import cdiv, jit, pdl_wait, power_of_two, tl
from lazyengine_kernels.runtime.launcher import SCRATCH_FLOATS, Launcher

MAX_LOGPROBS = 20
_CHUNK = 4096
# A chunk's record: 32 floats for its best logits, 32 for their ids. The last three of the first 32
# hold its maximum, its sum of exp(logit - maximum), and how many of its logits exceed that of `tokens[row]`.
_RECORD = 64


def reference(values: Tensor, ids: Tensor, logits: Tensor, tokens: Tensor, wanted: Tensor) -> None:
    chosen = logits.gather(1, tokens[:, None])
    total = logits.logsumexp(1, keepdim=True)
    values[:, :1] = chosen - total
    ids[:, 0] = (logits > chosen).sum(1) + 1
    best = logits.topk(int(wanted.max()))
    values[:, 1 : 1 + best.values.shape[1]] = best.values - total
    ids[:, 1 : 1 + best.values.shape[1]] = best.indices


def launch(
    launcher: Launcher, values: Tensor, ids: Tensor, logits: Tensor, tokens: Tensor, wanted: Tensor
) -> None:
    rows, vocabulary = logits.shape
    chunks = cdiv(vocabulary, _CHUNK)
    assert rows * chunks * _RECORD <= SCRATCH_FLOATS
    common = (launcher.scratch, logits, tokens, wanted)
    launcher(_logprobs_chunks, (chunks, rows), *common, VOCABULARY=vocabulary, CHUNK=_CHUNK)
    launcher(
        _logprobs_merge,
        (rows,),
        *common,
        values,
        ids,
        chunks,
        VOCABULARY=vocabulary,
        CHUNKS=power_of_two(chunks),
        MAX_LOGPROBS=MAX_LOGPROBS,
    )


@jit
def _take_best(logits: tl.tensor, ids: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    best = tl.max(logits)
    winner = tl.min(tl.where(logits == best, ids, 1 << 24))
    return best, winner, tl.where(ids == winner, -float("inf"), logits)


@jit
def _logprobs_chunks(
    scratch: tl.tensor,
    all_logits: tl.tensor,
    tokens: tl.tensor,
    wanted: tl.tensor,
    VOCABULARY: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    row = tl.program_id(1)
    ids = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    logits = tl.load(all_logits + row * VOCABULARY + ids, ids < VOCABULARY, -float("inf"))
    chosen = tl.load(all_logits + row * VOCABULARY + tl.load(tokens + row))
    record = scratch + (row * tl.num_programs(0) + tl.program_id(0)) * 64
    maximum = tl.max(logits)
    tl.store(record + 29, maximum)
    tl.store(record + 30, tl.sum(tl.exp(logits - maximum)))
    tl.store(record + 31, tl.sum((logits > chosen).to(tl.float32)))
    for rank in range(tl.load(wanted + row).to(tl.int32)):
        best, winner, logits = _take_best(logits, ids)
        tl.store(record + rank, best)
        tl.store(record + 32 + rank, winner.to(tl.float32))


@jit
def _logprobs_merge(
    scratch: tl.tensor,
    all_logits: tl.tensor,
    tokens: tl.tensor,
    wanted: tl.tensor,
    out_values: tl.tensor,
    out_ids: tl.tensor,
    chunks: tl.tensor,
    VOCABULARY: tl.constexpr,
    CHUNKS: tl.constexpr,
    MAX_LOGPROBS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    row = tl.program_id(0)
    chunk = tl.arange(0, CHUNKS)
    records = scratch + row * chunks * 64
    out = row * (1 + MAX_LOGPROBS)
    maxima = tl.load(records + chunk * 64 + 29, chunk < chunks, -float("inf"))
    sums = tl.load(records + chunk * 64 + 30, chunk < chunks, 0.0)
    total = tl.max(maxima) + tl.log(tl.sum(sums * tl.exp(maxima - tl.max(maxima))))
    tl.store(out_values + out, tl.load(all_logits + row * VOCABULARY + tl.load(tokens + row)) - total)
    tl.store(out_ids + out, tl.sum(tl.load(records + chunk * 64 + 31, chunk < chunks, 0.0)).to(tl.int32) + 1)

    count = tl.load(wanted + row).to(tl.int32)
    at = tl.arange(0, CHUNKS * 32)
    entry = records + at // 32 * 64 + at % 32
    inside = (at // 32 < chunks) & (at % 32 < count)
    logits = tl.load(entry, inside, -float("inf"))
    ids = tl.load(entry + 32, inside, -1.0).to(tl.int32)
    for rank in range(count):
        best, winner, logits = _take_best(logits, ids)
        tl.store(out_values + out + 1 + rank, best - total)
        tl.store(out_ids + out + 1 + rank, winner)
