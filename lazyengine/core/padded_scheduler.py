"""Scheduling for transformers' modules, whose KV cache is one padded rectangle for each batch.

Sequences that start in the same step form batches, and each batch takes a forward pass at every step. None
can join a batch later, and one that ends leaves a row that is computed for nothing. A cache is disposable,
though: when the batches have become wasteful, their sequences are preempted and start again together.
"""

from __future__ import annotations

import enum
import math
import sys
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from lazyengine.core.kv_cache import KvCache
from lazyengine.core.scheduler import Scheduler
from lazyengine.core.sequence import Sequence
from lazyengine.core.step import Step

# A batch starts at most half empty. All are regrouped before they take this many times the token budget.
SLACK = 3


class Batching(enum.Enum):
    """Which sequences a model computes together just as it would each alone."""

    ANY_LENGTH = enum.auto()
    SAME_ANSWER_LENGTH = enum.auto()  # with all that the decoder reads before it
    SAME_LENGTH = enum.auto()
    NONE = enum.auto()


@dataclass(eq=False)
class PaddedBatch:
    """``width`` counts the tokens of each row, padding included. ``state`` is the model's.

    If that ``is_stale`` it can take no further step, and the rows start again.
    """

    rows: list[Sequence | None]
    width: int
    state: Any = None
    is_stale: bool = False

    @property
    def sits_out(self) -> bool:
        """Whether no row has its mask yet. A row that is late by itself has to leave the batch."""
        return all(row is None or row.waits_for_guide for row in self.rows)


@dataclass(frozen=True)
class BatchLimits:
    """What may share a batch, and how large a step may be.

    Attributes:
        step_tokens: How many tokens a step should prefill at most. A longer prompt goes alone, and whole.
        pass_tokens: How many could be prefilled in the time that any pass takes.
    """

    batching: Batching
    max_length: int
    step_tokens: int
    pass_tokens: int


class PaddedScheduler(Scheduler):
    """A step holds the rows of all ``batches`` that do not sit out, in order, and each span samples.

    The cache only counts: it decides how many tokens run at once. Each step must be committed before the
    next is planned.
    """

    splits_prompts = False

    def __init__(self, cache: KvCache, slots: int, limits: BatchLimits) -> None:
        super().__init__(cache, slots, max_step_tokens=sys.maxsize)
        self.batches: list[PaddedBatch] = []
        self._limits = limits
        self._batch_of: dict[Sequence, PaddedBatch] = {}
        self._allowed = 0
        self._wasted = 0
        self._late: weakref.WeakSet[Sequence] = weakref.WeakSet()  # have missed a step for want of a mask
        # A long prompt holds everyone up. Its job then rests for the steps that its chunks would have taken.
        self._rests: dict[int, int] = {}

    def plan(self, budget: int | None = None) -> Step | None:
        self._regroup(budget or sys.maxsize)
        self._allowed = min(self._limits.step_tokens, budget or sys.maxsize)
        self._rests = {job: steps - 1 for job, steps in self._rests.items() if steps > 1}
        if (step := super().plan()) is None:
            return None
        for sequence in filter(self._is_long, step.admitted):
            self._rests[sequence.job] = math.ceil(sequence.num_tokens / self._limits.step_tokens)
        spans = {span.sequence: span for span in step.spans}
        self._late.update(sequence for sequence in self.running if sequence.waits_for_guide)
        self._preempt_all(row for row in _rows(self._ready()) if row not in spans)
        for batch in self._ready():
            batch.width += 1
        for rows in self._group(step.admitted):
            self.batches.append(batch := PaddedBatch(list(rows), rows[0].num_tokens))
            self._batch_of.update(dict.fromkeys(rows, batch))
        step.spans = [spans[row] for row in _rows(self._ready())]
        return step

    def _ready(self) -> list[PaddedBatch]:
        return [batch for batch in self.batches if not batch.sits_out]

    def _is_long(self, sequence: Sequence) -> bool:
        return sequence.num_tokens > self._limits.step_tokens

    def _may_join(self, step: Step, sequence: Sequence) -> bool:
        rests = sequence.job in self._rests and self._is_long(sequence)
        if rests and any(other.job != sequence.job for other in self.running):
            return False
        tokens = sum(each.num_tokens for each in (*step.admitted, sequence))
        return (not step.admitted or tokens <= self._allowed) and super()._may_join(step, sequence)

    def _stop_running(self, sequence: Sequence) -> None:
        super()._stop_running(sequence)
        batch = self._batch_of.pop(sequence)
        batch.rows[batch.rows.index(sequence)] = None
        if not any(batch.rows):
            self.batches.remove(batch)
            batch.state = None

    def _regroup(self, budget: int) -> None:
        """Start afresh once that would have paid for itself, or when padding has outgrown its bounds."""
        limits = self._limits
        pool = self.cache.groups[0].pool
        for batch in list(self.batches):
            if batch.is_stale or batch.width + 1 >= limits.max_length:
                self._preempt_all(filter(None, batch.rows))
        ready = self._ready()
        sequences = _rows(ready)
        rows = sum(len(batch.rows) for batch in ready)
        # Regrouping in several steps can leave each of the fewest possible batches split in two.
        passes = len(ready) > 1 and len(ready) + 1 - 2 * len(self._group(sequences))
        waste = max(0, passes) * limits.pass_tokens + rows - len(sequences)
        self._wasted = self._wasted + waste if waste else 0
        tokens = sum(sequence.length for sequence in self.running)
        cells = sum(len(batch.rows) * batch.width for batch in self.batches)
        if tokens < min(self._wasted, budget) or cells > SLACK * pool.capacity * self.cache.block_size:
            self._preempt_all(self.running)
            self._wasted = 0

    def _preempt_all(self, sequences: Iterable[Sequence]) -> None:
        """They return longest first, so that those of like length start together."""
        for sequence in sorted(sequences, key=lambda sequence: sequence.length):
            self._preempt(sequence)

    def _group(self, sequences: Iterable[Sequence]) -> list[list[Sequence]]:
        groups: list[list[Sequence]] = []
        open_groups: dict[object, tuple[list[Sequence], int]] = {}
        for sequence in sorted(sequences, key=lambda sequence: -sequence.num_tokens):
            # A job's masks come together. Among other jobs' rows, a late one would only leave again.
            kind = (self._kind(sequence), sequence.job if sequence in self._late else None)
            rows, tokens = open_groups.get(kind, ([], 0))
            tokens += sequence.num_tokens
            if not rows or not self._fits(len(rows) + 1, rows[0].num_tokens, tokens):
                rows = []
                tokens = sequence.num_tokens
                groups.append(rows)
            rows.append(sequence)
            open_groups[kind] = rows, tokens
        return groups

    def _fits(self, rows: int, width: int, tokens: int) -> bool:
        least = rows * self.cache.block_size  # each is charged a block anyway
        return tokens <= self._limits.step_tokens and rows * width <= 2 * max(tokens, least)

    def _kind(self, sequence: Sequence) -> object:
        """Equal for sequences that may share a batch."""
        batching = self._limits.batching
        request = sequence.request
        if batching is Batching.NONE or request.media is not None or sequence.wants_prompt_logprobs:
            return sequence
        if batching is Batching.ANY_LENGTH:
            return None
        if batching is Batching.SAME_ANSWER_LENGTH:
            return len(request.decoder_start) + sequence.num_tokens - request.encoder_length
        return sequence.num_tokens


def _rows(batches: list[PaddedBatch]) -> list[Sequence]:
    return [row for batch in batches for row in batch.rows if row is not None]
