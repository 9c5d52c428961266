"""Speculative decoding: count a step's accepted tokens in each slot's history, which the penalties read.

A sequence with drafts takes a row for its latest token, and then one for each draft token. A draft is
accepted if the row before it sampled that token. A row's sample counts if no draft up to it was rejected.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from lazyengine_kernels.runtime.language import jit, pdl_wait, tl
from lazyengine_kernels.runtime.launcher import Launcher

MAX_DRAFTS = 16


class DraftRows(NamedTuple):
    """For each row, in int64: its draft token, and that draft's number among its sequence's.

    Drafts are numbered from 1. A row that is no draft has the number 0, and its token is not read.
    """

    tokens: Tensor
    numbers: Tensor

    def assumed(self, row: int) -> slice:
        """The rows of the drafts that must be accepted for this row's sample to count."""
        return slice(row + 1 - int(self.numbers[row]), row + 1)


def reference(history: Tensor, sampled: Tensor, slots: Tensor, drafts: DraftRows) -> None:
    for row, token in enumerate(sampled.tolist()):
        rows = drafts.assumed(row)
        if drafts.tokens[rows].equal(sampled[rows.start - 1 : row]):
            history[slots[row], 0, token] += 2


def launch(launcher: Launcher, history: Tensor, sampled: Tensor, slots: Tensor, drafts: DraftRows) -> None:
    launcher(
        _count_accepted,
        (len(sampled),),
        history,
        sampled,
        slots,
        *drafts,
        VOCABULARY=history.shape[2],
        MAX_DRAFTS=MAX_DRAFTS,
    )


@jit
def _count_accepted(
    history: tl.tensor,
    sampled: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    numbers: tl.tensor,
    VOCABULARY: tl.constexpr,
    MAX_DRAFTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    row = tl.program_id(0)
    back = tl.arange(0, MAX_DRAFTS)
    at = row - back
    assumed = back < tl.load(numbers + row)
    rejected = tl.load(tokens + at, assumed, other=0) != tl.load(sampled + (at - 1), assumed, other=0)
    if tl.sum(rejected.to(tl.int32)) == 0:
        tl.atomic_add(history + tl.load(slots + row) * 3 * VOCABULARY + tl.load(sampled + row), 2)
