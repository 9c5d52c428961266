"""Runs a step through transformers' modules, and draws from their logits as the native path does."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lazyengine.backends.fallback.batch import ModuleBatch, warm_up
from lazyengine.backends.fallback.modules import attach
from lazyengine.backends.native.inputs import Encoder, SamplingFeatures, StepShape
from lazyengine.backends.native.runner import InFlightStep, Runner
from lazyengine.backends.native.sizes import Plan
from lazyengine.backends.native.step import RESULT_WORDS, Program
from lazyengine.core.padded_scheduler import PaddedBatch, PaddedScheduler
from lazyengine.core.request import TokenLogprobs
from lazyengine.core.scheduler import Span, Step
from lazyengine.device.base import Device, Upload
from lazyengine.errors import OutOfMemory
from lazyengine_kernels.ops import Ops
from lazyengine_kernels.runtime.launcher import Recorder, Target, Variant

if TYPE_CHECKING:
    from lazyengine.backends.fallback.sizes import FallbackModel

# The logit of a token that the model can read but not write. With -inf, a sum over such tokens is NaN.
_NEVER = -1e30


class Sampler(Program):
    """A program without a decoder: it draws from the rows of ``given``, and scores them."""

    given: Tensor

    def run(self, shape: StepShape, await_weight: Callable[[str], None] = lambda name: None) -> None:
        sizes = shape.sizes(0, self._plan.spec.vocabulary)
        fields = dict(zip(sizes, self.inbox[: sum(sizes.values())].split([*sizes.values()]), strict=True))
        self._draw(self._compute_logits(shape.samples, None), fields, shape.features)

    def _build_decoder(self, weights: object, pages: object) -> Any:
        return None

    def _compute_logits(self, count: int, rows: Tensor | None) -> Tensor:
        logits, given = self._logits[:count], self.given if rows is None else self.given[rows]
        width = min(logits.shape[1], given.shape[1])
        logits[:, :width] = given[:, :width]
        if width < logits.shape[1]:
            logits[:, width:] = _NEVER
        return logits


def find_variants(plan: Plan, target: Target) -> set[Variant]:
    def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    ops = Ops(recorder := Recorder(target))
    sampler = Sampler(plan, {}, [], ops, allocate)
    sampler.given = allocate((1, plan.spec.vocabulary), plan.dtype)
    ops.copy(sampler.inbox, sampler.results, 1)
    for features in (
        SamplingFeatures(),
        SamplingFeatures(top_k=True, top_p=True, history=True, logprobs=True, masks=True),
    ):
        sampler.run(StepShape.decode(1, features))
    return recorder.variants


class _Pageless(Encoder):
    def _pages(self, spans: list[Span], pad: list[int]) -> tuple[list[int], list[int], list[int]]:
        return [], [], []


class FallbackRunner(Runner):
    program: Sampler
    _program_type, _encoder_type = Sampler, _Pageless

    def __init__(
        self, model: FallbackModel, device: Device, upload: Upload, scheduler: PaddedScheduler
    ) -> None:
        super().__init__(model, device, upload, [], scheduler.cache)
        self._batches = scheduler.batches
        self.module = attach(model.hollow, self._layout.views(upload.memory), device.name)
        self._new_batch = partial(ModuleBatch, self.module, device.name, model.plan.spec.replays)
        if device.name == "cuda":
            warm_up(model.plan.dtype, device.name)

    def launch(self, step: Step) -> InFlightStep:
        self._admit(step)
        # Any module may read any weight, so none can start early.
        self._upload.require(len(self._upload.memory))
        logprobs: dict[int, list[TokenLogprobs]] = {}
        try:
            self.program.given = torch.cat([self._pass(batch, step, logprobs) for batch in self._batches])
        except RuntimeError as error:
            # On a MIG slice, torch fails in NVML while it words its own error.
            if not isinstance(error, torch.OutOfMemoryError) and "NVML" not in str(error):
                raise
            raise OutOfMemory(
                f"transformers' modules ran out of GPU memory on {len(step.spans):,} sequences of up to "
                f"{max(span.stop for span in step.spans):,} tokens. Lower max_num_seqs, send a shorter "
                "prompt or smaller images, or use a smaller model."
            ) from error
        last = [span._replace(start=span.stop - 1) for span in step.spans]
        shape = StepShape.decode(len(last), self._encoder.features([span.sequence for span in last]))
        results = shape.samples * (RESULT_WORDS if shape.features.logprobs else 1)
        mailbox = self._exchange(
            self._encoder.encode(last, shape, {}), partial(self.program.run, shape), results
        )
        return InFlightStep(step, shape, mailbox, logprobs)

    def _pass(self, batch: PaddedBatch, step: Step, logprobs: dict[int, list[TokenLogprobs]]) -> Tensor:
        """The logits of the next token for each row that has a sequence."""
        self._device.heartbeat.beat()
        sequences = [row for row in batch.rows if row is not None]
        if batch.state is not None:
            logits = batch.state.decode([0 if row is None else row.tokens[-1] for row in batch.rows])[:, -1]
            if len(sequences) == len(batch.rows):
                return logits
            return logits[[index for index, row in enumerate(batch.rows) if row is not None]]
        batch.state, scored = self._new_batch(), sequences[0].wants_prompt_logprobs
        logits = batch.state.prefill(sequences, every_token=scored)
        if scored:
            index = [span.sequence for span in step.spans].index(sequences[0])
            self.program.given = logits[0]
            logprobs[index] = self._score(step.spans[index], 0)
        return logits[:, -1].clone()  # a view would keep those of every token
