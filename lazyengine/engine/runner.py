"""What the engine asks of a backend's runner, and the work that all runners share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from torch import Tensor

from lazyengine.core.request import TokenLogprobs
from lazyengine.core.step import Span, Step, StepOutput
from lazyengine.device.base import Device, DeviceEvent
from lazyengine.engine.sampler import RESULT_WORDS, Sampler, read_logprobs
from lazyengine.engine.sampler_inputs import PromptLogprobInputs, SamplerInputBuilder
from lazyengine.engine.step_inputs import InputCounts, StepShape
from lazyengine_kernels.ops import Ops

_MIN_STAGING_WORDS = 1 << 15


@dataclass
class StagingBuffer:
    """Pinned host memory for one step in flight. ``done`` is reached once its results are there."""

    results: Tensor
    report: Tensor
    inputs: Tensor
    done: DeviceEvent


@dataclass
class InFlightStep:
    """A step that has been queued on the device. Without ``staging`` it is already over."""

    step: Step
    shape: StepShape
    staging: StagingBuffer | None = None
    prompt_logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)
    pooled: dict[int, bytes] = field(default_factory=dict)
    model_share: float = 1.0  # how much of the model it runs


class Runner(ABC):
    """Queues steps on a device, and reads back their results. Steps finish in the order of their launch."""

    depth: int  # how many may be in flight
    deferred_bytes = 0  # of device memory, which it allocates only once a request needs them

    @abstractmethod
    def launch(self, step: Step) -> InFlightStep:
        """Queue a step's forward pass, and its sampling or pooling."""

    @abstractmethod
    def finish(self, in_flight: InFlightStep) -> StepOutput:
        """Wait for a step."""

    def close(self) -> None:  # noqa: B027 (a runner need not hold any)
        """Let go of device memory that would otherwise wait for the garbage collector."""


class SamplingRunner(Runner):
    """What the runners that use our sampler share."""

    def __init__(
        self,
        device: Device,
        sampler: Sampler,
        inputs: Tensor,
        slots: int,
        depth: int,
        report_words: int = 0,
    ) -> None:
        """``inputs`` is the device memory that each step's inputs are copied to.

        A step may have a *report* of up to ``report_words`` copied back beside its samples.
        """
        self.sampler = sampler
        self.depth = depth
        self.deferred_bytes = sampler.deferred_bytes
        self._device = device
        self._ops = Ops(device.launcher)
        self._inputs = inputs
        self._slots = slots
        self._report_words = report_words
        self._sampler_inputs = SamplerInputBuilder(slots)
        self._idle_staging: list[StagingBuffer] = []
        self._graphs: dict[StepShape, Callable[[], None]] = {}

    def finish(self, in_flight: InFlightStep) -> StepOutput:
        assert in_flight.staging is not None
        results = self._await_results(in_flight.staging)
        sampling = [(index, span) for index, span in enumerate(in_flight.step.spans) if span.samples]
        tokens = results[: len(sampling)].tolist()
        logprobs = {}
        if in_flight.shape.features.logprobs:
            for row, (index, span) in enumerate(sampling):
                if (count := span.sequence.request.sampling.logprobs) is not None:
                    logprobs[index] = read_logprobs(results, in_flight.shape.samples, row, tokens[row], count)
        return StepOutput(tokens, logprobs, in_flight.prompt_logprobs)

    def _admit(self, step: Step) -> None:
        for sequence in step.admitted:
            self._sampler_inputs.admit(sequence)
            if sequence.request.sampling.needs_history:
                self.sampler.write_history(sequence)

    def _graph(self, shape: StepShape, run: Callable[[StepShape], None]) -> Callable[[], None]:
        """Replays ``run(shape)``. It is captured once for each shape."""
        if shape not in self._graphs:
            if shape.features.history or shape.features.masks:
                self.sampler.penalty_memory()  # nothing may be allocated during a capture
            self._graphs[shape] = self._device.capture(partial(run, shape))
        return self._graphs[shape]

    def _submit(
        self,
        step: Step,
        shape: StepShape,
        inputs: np.ndarray,
        run: Callable[[], None],
        report: Tensor | None = None,
    ) -> InFlightStep:
        result_words = shape.samples * (RESULT_WORDS if shape.features.logprobs else 1)
        return InFlightStep(step, shape, self._queue(inputs, run, result_words, report))

    def _queue(
        self, inputs: np.ndarray, run: Callable[[], None], result_words: int, report: Tensor | None = None
    ) -> StagingBuffer:
        """Queue the copy of ``inputs`` to the device, then ``run``, then the copy of the results back."""
        staging = self._idle_staging.pop() if self._idle_staging else None
        if staging is None or len(staging.inputs) < len(inputs):
            sizes = [len(self.sampler.results), self._report_words, max(_MIN_STAGING_WORDS, 2 * len(inputs))]
            results, reported, words = self._device.pinned_words(sum(sizes)).split(sizes)
            staging = StagingBuffer(results, reported, words, self._device.event())
        staging.inputs.numpy()[: len(inputs)] = inputs
        self._ops.copy(self._inputs, staging.inputs, len(inputs))
        run()
        if result_words:
            self._ops.copy(staging.results, self.sampler.results, result_words)
        if report is not None:
            self._ops.copy(staging.report, report, len(report))
        staging.done.record()
        return staging

    def _await_results(self, staging: StagingBuffer) -> np.ndarray:
        """They last until more work is queued."""
        staging.done.wait()
        self._idle_staging.append(staging)
        return staging.results.numpy()

    def _prompt_logprobs(
        self, span: Span, first_row: int, logits_of: Callable[[Tensor], Tensor]
    ) -> list[TokenLogprobs]:
        """Those of a span's prompt tokens. ``logits_of(rows)`` gives logits from the last forward pass."""

        def run(counts: InputCounts) -> None:
            inputs = PromptLogprobInputs.view(self._inputs, counts)
            self.sampler.logprobs(logits_of(inputs.rows), inputs.tokens, inputs.num_logprobs)

        request = span.sequence.request
        count = request.prompt_logprobs or 0
        stop = min(span.stop, request.prompt_length - 1)
        logprobs = []
        for start in range(span.start, stop, self._slots):  # there is room for so many rows of logits
            tokens = request.prompt[start + 1 : min(start + self._slots, stop) + 1]
            rows = len(tokens)
            first = first_row + start - span.start
            counts = InputCounts(samples=rows)
            inputs = PromptLogprobInputs(range(first, first + rows), tokens, [count] * rows).pack(counts)
            results = self._await_results(self._queue(inputs, partial(run, counts), rows * RESULT_WORDS))
            logprobs += [read_logprobs(results, rows, row, token, count) for row, token in enumerate(tokens)]
        return logprobs
