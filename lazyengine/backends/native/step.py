"""What the device runs for a step: the decoder, then sampling, on memory that never moves."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from lazyengine.backends.native.inputs import SamplingFeatures, StepShape
from lazyengine.backends.native.sizes import Plan
from lazyengine.models.decoder import Allocate, Decoder, ForwardBatch
from lazyengine_kernels.attention.paging import PAGE, Pages, SequenceBatch
from lazyengine_kernels.ops import Ops
from lazyengine_kernels.runtime.language import cdiv
from lazyengine_kernels.sampling.count_accepted import DraftRows
from lazyengine_kernels.sampling.logprobs import MAX_LOGPROBS
from lazyengine_kernels.sampling.sample import SampleBatch

# A row of results: its token, then its log-probabilities and their ids if any were asked for.
RESULT_WORDS = 1 + 2 * (1 + MAX_LOGPROBS)


class Program:
    """Reads a step from ``inbox`` and leaves its draws in ``results``."""

    def __init__(
        self,
        plan: Plan,
        weights: dict[str, Tensor],
        pages: list[Pages],
        ops: Ops,
        allocate: Allocate,
    ) -> None:
        self._plan, self._ops, self._allocate = plan, ops, allocate
        spec, slots, samples, groups = plan.spec, plan.slots, plan.samples, len(plan.spec.groups)
        self._decoder = self._build_decoder(weights, pages)
        largest = StepShape(plan.chunk, samples, 0, 0, samples, SamplingFeatures(masks=True, drafts=True))
        words = (
            sum(largest.sizes(groups, spec.vocabulary).values())
            + 1
            + groups * slots * cdiv(plan.max_length, PAGE)
        )
        self._tape = allocate((slots + 1 + words,), torch.int64)
        self._latest, self.inbox = self._tape[: slots + 1], self._tape[slots + 1 :]
        self.results = allocate((samples * RESULT_WORDS,), torch.int64)
        self._last = allocate((samples, spec.hidden), torch.float32)
        self._logits = allocate((samples, spec.vocabulary), torch.float32)
        self._penalty_memory: tuple[Tensor, Tensor] | None = None
        self._hidden = self._last

    @property
    def deferred_bytes(self) -> int:
        """What the first penalty, bias or mask will allocate."""
        return (3 * (self._plan.slots + 1) + self._plan.samples) * self._plan.spec.vocabulary * 4

    def penalty_memory(self) -> tuple[Tensor, Tensor]:
        """Each slot's history, and room for penalised logits."""
        if self._penalty_memory is None:
            samples, vocabulary = self._logits.shape
            history = self._allocate((self._plan.slots + 1, 3, vocabulary), torch.int32)
            self._penalty_memory = history, self._allocate((samples, vocabulary), torch.float32)
        return self._penalty_memory

    def run(self, shape: StepShape, await_weight: Callable[[str], None] = lambda name: None) -> None:
        """``await_weight(name)`` holds later ops back until that weight and all before it have arrived."""
        groups = len(self._plan.spec.groups)
        sizes = shape.sizes(groups, self._plan.spec.vocabulary)
        *parts, addresses = self.inbox.split([*sizes.values(), len(self.inbox) - sum(sizes.values())])
        fields = dict(zip(sizes, parts, strict=True))
        lengths, starts = fields["lengths"], fields["starts"]
        sequences = [
            SequenceBatch(lengths, starts, tables, addresses, shape.decodes, shape.longest, shape.alone)
            for tables in fields["tables"].chunk(groups)
        ]
        batch = ForwardBatch(
            self._tape, fields["sources"], fields["positions"], list(fields["pages"].chunk(groups)), sequences
        )
        self._hidden = self._decoder.forward(batch, await_weight)
        if shape.samples:
            await_weight("norm" if self._plan.spec.tied else "head")
            rows = None if shape.samples == shape.tokens else fields["rows"]
            self._draw(self._compute_logits(shape.samples, rows), fields, shape.features)

    def score(self, count: int) -> None:
        """Log-probabilities for rows of the last step. The inbox holds rows, tokens and counts wanted."""
        rows, tokens, wanted = self.inbox[: 3 * count].chunk(3)
        self._logprobs(self._compute_logits(count, rows), tokens, wanted)

    def _build_decoder(self, weights: dict[str, Tensor], pages: list[Pages]) -> Decoder:
        plan = self._plan
        return Decoder(plan.spec, weights, pages, self._ops, self._allocate, plan.chunk, plan.dtype)

    def _compute_logits(self, count: int, rows: Tensor | None) -> Tensor:
        hidden, logits = self._hidden, self._logits[:count]
        if rows is not None:
            hidden = self._last[:count]
            self._ops.gather(hidden, self._hidden, rows)
        self._decoder.logits(logits, hidden)
        return logits

    def _draw(self, logits: Tensor, fields: dict[str, Tensor], features: SamplingFeatures) -> None:
        count, slots, places = len(logits), fields["slots"], fields["places"]
        settings, penalties = (
            fields[name].view(torch.float64).view(count, 4) for name in ("settings", "penalties")
        )
        shaped, history, tokens = logits, None, self.results[:count]
        drafts = DraftRows(fields["tokens"], fields["drafts"]) if features.drafts else None
        if features.history:
            history, room = self.penalty_memory()
            shaped = room[:count]
            self._ops.penalties(shaped, logits, history, slots, places, penalties, drafts)
        if features.masks:
            penalised, shaped = shaped, self.penalty_memory()[1][:count]
            self._ops.token_mask(shaped, penalised, fields["masks"].view(count, -1))
        samples = SampleBatch(
            settings, fields["seeds"], places, slots, features.top_k, features.top_p, drafts
        )
        self._ops.sample(tokens, shaped, samples, self._latest, history)
        if features.logprobs:
            self._logprobs(logits, tokens, fields["wanted"])

    def _logprobs(self, logits: Tensor, tokens: Tensor, wanted: Tensor) -> None:
        count = len(logits)
        values, ids = self.results[count : count * RESULT_WORDS].view(2, count, 1 + MAX_LOGPROBS)
        self._ops.logprobs(values.view(torch.float64), ids, logits, tokens, wanted)
