"""Apply logit biases, banned tokens, and the repetition, presence and frequency penalties.

They come from a table that each sequence keeps. ``history[slot]`` is int32 of shape [3, vocabulary], and
holds for each token:

0. twice the number of times that it was generated, plus one if the prompt holds it;
1. the bits of its fp32 bias;
2. the position before which it may not be sampled.

In speculative decoding, the row of a draft token counts that draft and those before it as generated too.
"""

from __future__ import annotations

import torch
from torch import Tensor

from lazyengine_kernels.runtime.language import cdiv, jit, pdl_wait, tl
from lazyengine_kernels.runtime.launcher import Launcher
from lazyengine_kernels.sampling.count_accepted import DraftRows

_BLOCK = 2048


def reference(
    out: Tensor,
    logits: Tensor,
    history: Tensor,
    slots: Tensor,
    positions: Tensor,
    penalties: Tensor,
    drafts: DraftRows | None = None,
) -> None:
    """A row of ``penalties`` is: whether its slot has a history, repetition, presence, frequency."""
    out.copy_(logits)
    for row, (active, repetition, presence, frequency) in enumerate(penalties.tolist()):
        if active:
            seen, bias, banned_until = history[slots[row]]
            if drafts is not None:
                seen = seen + 2 * drafts.tokens[drafts.assumed(row)].bincount(minlength=len(seen))
            values = logits[row] + bias.view(torch.float32)
            values = torch.where(
                seen > 0, torch.where(values > 0, values / repetition, values * repetition), values
            )
            values -= frequency * (seen // 2) + presence * (seen > 1)
            out[row] = values.masked_fill(positions[row] < banned_until, -torch.inf)


def launch(
    launcher: Launcher,
    out: Tensor,
    logits: Tensor,
    history: Tensor,
    slots: Tensor,
    positions: Tensor,
    penalties: Tensor,
    drafts: DraftRows | None = None,
) -> None:
    rows, vocabulary = logits.shape
    grid = (cdiv(vocabulary, _BLOCK), rows)
    launcher(
        _penalties,
        grid,
        out,
        logits,
        history,
        slots,
        positions,
        penalties,
        *(drafts or (None, None)),
        VOCABULARY=vocabulary,
        BLOCK=_BLOCK,
    )


@jit
def _penalties(
    out: tl.tensor,
    logits: tl.tensor,
    history: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    penalties: tl.tensor,
    drafts: tl.tensor,
    numbers: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    row = tl.program_id(1)
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = token < VOCABULARY
    values = tl.load(logits + row * VOCABULARY + token, inside)
    if tl.load(penalties + 4 * row) != 0:
        repetition = tl.load(penalties + 4 * row + 1).to(tl.float32)
        presence = tl.load(penalties + 4 * row + 2).to(tl.float32)
        frequency = tl.load(penalties + 4 * row + 3).to(tl.float32)
        record = history + tl.load(slots + row) * 3 * VOCABULARY + token
        seen = tl.load(record, inside)
        if drafts is not None:
            for back in range(tl.load(numbers + row).to(tl.int32)):
                seen += 2 * (token == tl.load(drafts + row - back)).to(tl.int32)
        values += tl.load(record + VOCABULARY, inside).to(tl.float32, bitcast=True)
        values = tl.where(seen > 0, tl.where(values > 0, values / repetition, values * repetition), values)
        values -= frequency * (seen // 2) + tl.where(seen > 1, presence, 0.0)
        banned = tl.load(positions + row) < tl.load(record + 2 * VOCABULARY, inside)
        values = tl.where(banned, -float("inf"), values)
    tl.store(out + row * VOCABULARY + token, values, inside)
