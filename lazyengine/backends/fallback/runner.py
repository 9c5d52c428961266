"""Runs a step through transformers' modules, and hands their logits to our sampler."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lazyengine.backends.fallback.batch import ModuleBatch, warm_up
from lazyengine.backends.fallback.decode_graphs import DecodeGraphs
from lazyengine.backends.fallback.graph_batch import GraphBatch
from lazyengine.backends.fallback.sizes import FallbackSizes, naming_memory_errors
from lazyengine.backends.weightless import attach, detach
from lazyengine.core.padded_scheduler import PaddedBatch
from lazyengine.core.request import TokenLogprobs
from lazyengine.core.step import Step
from lazyengine.device.base import Allocate, Device, Upload, allocate_meta
from lazyengine.engine.runner import InFlightStep, SamplingRunner
from lazyengine.engine.sampler import Sampler
from lazyengine.engine.sampler_inputs import SamplerInputs
from lazyengine.engine.step_inputs import SamplingFeatures, StepShape
from lazyengine.host.counters import SharedCounters
from lazyengine.weights.layout import WeightLayout
from lazyengine_kernels.ops import Ops
from lazyengine_kernels.runtime.launcher import Recorder, Target, Variant

# The logit of a token that the model can read but not write. With -inf, a sum over such tokens is NaN.
_NEVER = -1e30


class _SamplingStep:
    """What our own kernels run of a step: the sampler, on a copy of the modules' logits."""

    def __init__(self, sizes: FallbackSizes, ops: Ops, allocate: Allocate) -> None:
        config = sizes.config
        self.vocabulary = sizes.spec.vocabulary
        largest = StepShape.decode(config.slots, SamplingFeatures(masks=True))
        self.inputs = allocate((SamplerInputs.size(largest.counts(self.vocabulary)),), torch.int64)
        self.latest_tokens = allocate((config.slots + 1,), torch.int64)
        self.sampler = Sampler(config, self.vocabulary, ops, allocate, self.latest_tokens)
        self._logits = allocate((config.slots, self.vocabulary), torch.float32)

    def run(self, shape: StepShape) -> None:
        """Sample from the logits that ``widen`` took last."""
        inputs = SamplerInputs.view(self.inputs, shape.counts(self.vocabulary))
        self.sampler.sample(self._logits[: shape.samples], inputs, shape.features)

    def widen(self, logits: Tensor) -> Tensor:
        """The logits in fp32, with a column for each token of the vocabulary."""
        wide = self._logits[: len(logits)]
        width = min(self.vocabulary, logits.shape[1])
        wide[:, :width] = logits[:, :width]
        if width < self.vocabulary:
            wide[:, width:] = _NEVER
        return wide


def find_variants(sizes: FallbackSizes, target: Target) -> set[Variant]:
    """The kernels that a lease could launch, found by sampling from meta tensors."""
    recorder = Recorder(target)
    ops = Ops(recorder)
    step = _SamplingStep(sizes, ops, allocate_meta)
    ops.copy(step.inputs, step.sampler.results, 1)
    for features in (SamplingFeatures(), SamplingFeatures.all_but_drafts()):
        step.run(StepShape.decode(1, features))
    return recorder.variants


class FallbackRunner(SamplingRunner):
    """Only one step is in flight, since without a graph the modules take each token from the host."""

    def __init__(
        self,
        sizes: FallbackSizes,
        weightless: Any,
        layout: WeightLayout,
        device: Device,
        upload: Upload,
        batches: list[PaddedBatch],
        counters: SharedCounters,
    ) -> None:
        """``batches`` is the scheduler's own list, which it keeps in the order of each step's spans."""
        self._sampling = _SamplingStep(sizes, Ops(device.launcher), device.allocate)
        super().__init__(device, self._sampling.sampler, self._sampling.inputs, sizes.config.slots, depth=1)
        self._upload = upload
        self._batches = batches
        self._replays = sizes.spec.replays
        self._module = attach(weightless, layout.views(upload.memory), device.name)
        self._decode_graphs = DecodeGraphs(
            sizes, self._module, device, self._sampling.latest_tokens, counters
        )
        self._graphs_sampler = sizes.config.graphs and device.launcher is not None
        if device.name == "cuda":
            warm_up(sizes.config.dtype, device.name)

    def launch(self, step: Step) -> InFlightStep:
        self._admit(step)
        self._upload.require_all()  # any module may read any weight, so none can start early
        prompt_logprobs: dict[int, list[TokenLogprobs]] = {}
        batches = [batch for batch in self._batches if not batch.sits_out]
        with naming_memory_errors(step):
            self._sampling.widen(
                torch.cat([self._forward(batch, step, prompt_logprobs) for batch in batches])
            )
        features = self._sampler_inputs.features([span.sequence for span in step.spans])
        shape = StepShape.decode(len(step.spans), features)
        counts = shape.counts(self._sampling.vocabulary)
        inputs = self._sampler_inputs.build(step.spans, {}, counts).pack(counts)
        in_flight = self._submit(step, shape, inputs, self._sampler_of(shape, batches))
        in_flight.prompt_logprobs = prompt_logprobs
        for batch in batches:
            self._decode_graphs.run_ahead(batch)
        return in_flight

    def close(self) -> None:
        self._batches.clear()
        detach(self._module)
        self._device.release_cublas()

    def _sampler_of(self, shape: StepShape, batches: list[PaddedBatch]) -> Callable[[], None]:
        """Between the graphs of forward passes, it is a graph too."""
        if self._graphs_sampler and all(isinstance(batch.state, GraphBatch) for batch in batches):
            return self._graph(shape, self._sampling.run)
        return partial(self._sampling.run, shape)

    def _forward(
        self, batch: PaddedBatch, step: Step, prompt_logprobs: dict[int, list[TokenLogprobs]]
    ) -> Tensor:
        """The logits of the next token, for each row of a batch that still has a sequence."""
        self._device.heartbeat.beat()
        sequences = [row for row in batch.rows if row is not None]
        if batch.state is not None:
            if isinstance(batch.state, GraphBatch):
                logits = batch.state.logits
            else:
                tokens = [0 if row is None else row.tokens[-1] for row in batch.rows]
                logits = batch.state.decode(tokens)[:, -1]
            if len(sequences) == len(batch.rows):
                return logits
            return logits[[index for index, row in enumerate(batch.rows) if row is not None]]
        batch.state = ModuleBatch(self._module, self._device.name, self._replays)
        every_token = sequences[0].wants_prompt_logprobs  # such a sequence has a batch to itself
        logits = batch.state.prefill(sequences, every_token=every_token)
        if every_token:
            index = [span.sequence for span in step.spans].index(sequences[0])
            prompt_logprobs[index] = self._prompt_logprobs(
                step.spans[index], 0, lambda rows: self._sampling.widen(logits[0][rows])
            )
        return logits[:, -1].clone()  # a view would keep those of every token
