"""Queues steps on the device, from CUDA graphs where they only decode, and reads back what they drew."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lazyengine.backends.native.inputs import Encoder, SamplingFeatures, StepShape
from lazyengine.backends.native.sizes import Model
from lazyengine.backends.native.step import RESULT_WORDS, Program
from lazyengine.core.kv_cache import KvCache
from lazyengine.core.request import TokenLogprobs
from lazyengine.core.scheduler import Span, Step, StepOutput
from lazyengine.core.sequence import Sequence
from lazyengine.device.base import Device, DeviceEvent, Upload
from lazyengine_kernels.attention.paging import Pages
from lazyengine_kernels.ops import Ops
from lazyengine_kernels.runtime.language import cdiv, power_of_two

_LEAST_MAILBOX = 1 << 15  # words


@dataclass
class _Mailbox:
    """Host memory for one step in flight: its results, then its words."""

    memory: Tensor
    words: Tensor
    mark: DeviceEvent


@dataclass
class InFlightStep:
    """A step that has been queued."""

    step: Step
    shape: StepShape
    mailbox: _Mailbox
    prompt_logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)


class Runner:
    _program_type, _encoder_type = Program, Encoder

    def __init__(
        self, model: Model, device: Device, upload: Upload, pages: list[Pages], cache: KvCache
    ) -> None:
        self._plan, self._device, self._upload = model.plan, device, upload
        self._encoder = self._encoder_type(cache, model.plan.slots, model.plan.spec.vocabulary)
        self._ops = Ops(device.launcher)
        self._use_graphs = model.plan.graphs and device.launcher is not None
        self._graphs: dict[StepShape, Callable[[], None]] = {}
        self._mailboxes: list[_Mailbox] = []
        self._layout = model.weights.layout
        self.program = self._program_type(
            self._plan, self._layout.views(upload.memory), pages, self._ops, device.allocate
        )

    def launch(self, step: Step) -> InFlightStep:
        self._admit(step)
        spans = step.spans
        features = self._encoder.features(
            [span.sequence for span in spans if span.samples], bool(step.drafts)
        )
        if self._use_graphs and step.is_decode:
            shape = self._decode_shape(step, features)
            run = self._graph(shape)
            self._upload.require(len(self._upload.memory))
        else:
            counts = [span.stop - span.start for span in spans]
            samples = sum(span.samples for span in spans)
            shape = StepShape(sum(counts), len(spans), counts.count(1), max(counts), samples, features)
            if self._use_graphs and self._upload.finished is None:
                # There is time now to capture the graph that these sequences will decode with.
                later = self._encoder.features([span.sequence for span in spans])
                self._graph(StepShape.decode(self._padded(len(spans)), later))
            run = partial(self.program.run, shape, self._await_weight)
        words = self._encoder.encode(spans, shape, step.drafts)
        results = shape.samples * (RESULT_WORDS if features.logprobs else 1)
        flight = InFlightStep(step, shape, self._exchange(words, run, results))
        if not step.is_decode:
            self._score_prompts(flight)
        return flight

    def finish(self, flight: InFlightStep) -> StepOutput:
        """Wait for a step."""
        results, rows = self._open(flight.mailbox), flight.shape.samples
        drawing = [(index, span) for index, span in enumerate(flight.step.spans) if span.samples]
        tokens, logprobs = results[: len(drawing)].tolist(), {}
        if flight.shape.features.logprobs:
            for row, (index, span) in enumerate(drawing):
                if (wanted := span.sequence.request.sampling.logprobs) is not None:
                    logprobs[index] = _read_scores(results, rows, row, tokens[row], wanted)
        return StepOutput(tokens, logprobs, flight.prompt_logprobs)

    def _admit(self, step: Step) -> None:
        for sequence in step.admitted:
            self._encoder.admit(sequence)
            if sequence.request.sampling.needs_history:
                self._write_history(sequence)

    def _await_weight(self, name: str) -> None:
        self._upload.require(self._layout.ends[name])

    def _decode_shape(self, step: Step, features: SamplingFeatures) -> StepShape:
        rows, speculation = len(step.spans), self._plan.speculation
        if speculation is None or not step.drafts:
            return StepShape.decode(self._padded(rows), features)
        if rows <= 1 + len(step.drafts):
            return StepShape.decode(1 + speculation.drafts, features, alone=True)
        return StepShape.decode(min(self._plan.draft_rows, power_of_two(rows)), features)

    def _padded(self, rows: int) -> int:
        """Few enough sizes that capturing stays cheap; each matches a tile of the matrix products."""
        return min(self._plan.slots, power_of_two(rows) if rows <= 64 else 32 * cdiv(rows, 32))

    def _graph(self, shape: StepShape) -> Callable[[], None]:
        if shape not in self._graphs:
            if shape.features.history or shape.features.masks:
                self.program.penalty_memory()
            self._graphs[shape] = self._device.capture(partial(self.program.run, shape))
        return self._graphs[shape]

    def _exchange(self, words: np.ndarray, run: Callable[[], None], results: int) -> _Mailbox:
        """Queue: words in, ``run``, that many words of results out."""
        mailbox = self._mailboxes.pop() if self._mailboxes else None
        if mailbox is None or len(mailbox.words) < len(words):
            reserved = len(self.program.results)
            memory = self._device.mailbox(reserved + max(_LEAST_MAILBOX, 2 * len(words)))
            mailbox = _Mailbox(memory, memory[reserved:], self._device.mark())
        mailbox.words.numpy()[: len(words)] = words
        self._ops.copy(self.program.inbox, mailbox.words, len(words))
        run()
        if results:
            self._ops.copy(mailbox.memory, self.program.results, results)
        mailbox.mark.set()
        return mailbox

    def _open(self, mailbox: _Mailbox) -> np.ndarray:
        """A mailbox's results, which last until the next exchange."""
        mailbox.mark.wait()
        self._mailboxes.append(mailbox)
        return mailbox.memory.numpy()

    def _write_history(self, sequence: Sequence) -> None:
        request, vocabulary = sequence.request, self._plan.spec.vocabulary
        history = np.zeros((3, vocabulary), np.int32)
        history[0] = 2 * np.bincount(
            np.array(sequence.tokens[request.prompt_length :], int), minlength=vocabulary
        )
        history[0, list(request.context)] |= 1
        for token, bias in request.sampling.bias:
            history[1].view(np.float32)[token] = bias
        for token, until in request.sampling.banned_until:
            history[2, token] = max(history[2, token], until)
        self.program.penalty_memory()[0][sequence.slot].copy_(torch.from_numpy(history))

    def _score_prompts(self, flight: InFlightStep) -> None:
        row = 0
        for index, span in enumerate(flight.step.spans):
            if span.sequence.wants_prompt_logprobs and span.start < span.sequence.request.prompt_length - 1:
                flight.prompt_logprobs[index] = self._score(span, row)
            row += span.stop - span.start

    def _score(self, span: Span, row: int) -> list[TokenLogprobs]:
        request, logprobs = span.sequence.request, []
        wanted, stop = request.prompt_logprobs or 0, min(span.stop, request.prompt_length - 1)
        self._upload.require(len(self._upload.memory))
        for start in range(span.start, stop, self._plan.slots):
            tokens = request.tokens[start + 1 : min(start + self._plan.slots, stop) + 1]
            count, first = len(tokens), row + start - span.start
            words = np.array([*range(first, first + count), *tokens, *[wanted] * count], np.int64)
            results = self._open(
                self._exchange(words, partial(self.program.score, count), count * RESULT_WORDS)
            )
            logprobs += [_read_scores(results, count, i, token, wanted) for i, token in enumerate(tokens)]
        return logprobs


def _read_scores(results: np.ndarray, rows: int, row: int, token: int, wanted: int) -> TokenLogprobs:
    bits, ids = results[rows : rows * RESULT_WORDS].reshape(2, rows, -1)[:, row, : 1 + wanted]
    values, (rank, *best) = bits.view(np.float64).tolist(), ids.tolist()
    return ((token, values[0], rank), *zip(best, values[1:], range(1, 1 + wanted), strict=True))
