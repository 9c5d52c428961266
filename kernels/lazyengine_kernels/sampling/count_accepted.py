"""Count in each slot's history the draws of a step that stand: those that follow no wrong draft.

A sequence with drafts takes a row for its latest token, and then one for each draft. A draft is right if
the row before it drew that token.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from lazyengine_kernels.runtime.language import jit, pdl_wait, tl
from lazyengine_kernels.runtime.launcher import Launcher

MAX_DRAFTS = 16


class DraftRows(NamedTuple):
    """For each row, in int64: its token, and which of its sequence's drafts that is, from 1, or else 0."""

    tokens: Tensor
    numbers: Tensor

    def behind(self, row: int) -> slice:
        """The rows of the drafts that this row takes to be right."""
        return slice(row + 1 - int(self.numbers[row]), row + 1)


def reference(history: Tensor, drawn: Tensor, slots: Tensor, drafts: DraftRows) -> None:
    for row, token in enumerate(drawn.tolist()):
        rows = drafts.behind(row)
        if drafts.tokens[rows].equal(drawn[rows.start - 1 : row]):
            history[slots[row], 0, token] += 2


def launch(gpu: Launcher, history: Tensor, drawn: Tensor, slots: Tensor, drafts: DraftRows) -> None:
    gpu(
        _count_accepted,
        (len(drawn),),
        history,
        drawn,
        slots,
        *drafts,
        VOCABULARY=history.shape[2],
        MAX_DRAFTS=MAX_DRAFTS,
    )


@jit
def _count_accepted(
    history: tl.tensor,
    drawn: tl.tensor,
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
    behind = back < tl.load(numbers + row)
    wrong = tl.load(tokens + at, behind, other=0) != tl.load(drawn + (at - 1), behind, other=0)
    if tl.sum(wrong.to(tl.int32)) == 0:
        tl.atomic_add(history + tl.load(slots + row) * 3 * VOCABULARY + tl.load(drawn + row), 2)
