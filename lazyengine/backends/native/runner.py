"""Launches the native decoder's steps: from a CUDA graph if they only decode, or else kernel by kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from lazyengine.backends.native.device_step import DeviceStep
from lazyengine.backends.native.drafts.shapes import verifying_shape
from lazyengine.backends.native.inputs import add_images, build_inputs
from lazyengine.backends.native.lora.pool import AdapterPool
from lazyengine.backends.native.sizes import NativeSizes
from lazyengine.backends.native.vision.embedder import ImageEmbedder
from lazyengine.backends.native.vision.pieces import find_image_pieces
from lazyengine.core.kv_cache import KvCache
from lazyengine.core.step import Span, Step, StepOutput
from lazyengine.device.base import Device, Upload
from lazyengine.engine.runner import InFlightStep, SamplingRunner
from lazyengine.engine.step_inputs import SamplingFeatures, StepShape
from lazyengine.weights.layout import WeightLayout
from lazyengine_kernels.attention.paging import Pages
from lazyengine_kernels.ops import Ops
from lazyengine_kernels.runtime.language import cdiv, power_of_two


class NativeRunner(SamplingRunner):
    def __init__(
        self,
        sizes: NativeSizes,
        layout: WeightLayout,
        device: Device,
        upload: Upload,
        pages: list[Pages],
        cache: KvCache,
        embedder: ImageEmbedder | None,
    ) -> None:
        weights = layout.views(upload.memory)
        self.device_step = DeviceStep(sizes, weights, pages, Ops(device.launcher), device.allocate)
        step = self.device_step
        report_words = max(len(step.report), step.head.selected.nbytes // 8 if sizes.pools else 0)
        super().__init__(device, step.sampler, step.inputs, sizes.config.slots, device.depth, report_words)
        self._sizes = sizes
        self._config = sizes.config
        self._layout = layout
        self._upload = upload
        self._cache = cache
        self._embedder = embedder
        self._adapters = None
        if step.adapter_memory is not None and sizes.config.lora is not None:
            self._adapters = AdapterPool(device, step.adapter_memory, sizes.config.lora.max_adapters)
        self._use_graphs = sizes.config.graphs and device.launcher is not None
        self._draft_graphs: dict[tuple[int, SamplingFeatures], Callable[[], None]] = {}

    def launch(self, step: Step) -> InFlightStep:
        self._admit(step)
        sampling = [span.sequence for span in step.spans if span.samples]
        features = self._sampler_inputs.features(sampling, step.verifies)
        embedder = self._embedder
        pieces = [] if embedder is None else find_image_pieces(step)
        sites = 0 if self._adapters is None else self._adapters.prepare(step)
        pools = self._sizes.pools and any(sequence.request.pooling for sequence in sampling)
        report = None
        if step.verifies:
            report = self.device_step.report
            shape = verifying_shape(self._sizes, len(step.first_rows), len(step.spans), features, sites)
            run = self._verify_and_draft(shape, step.draft_depth)
            self._upload.require_all()
        elif self._use_graphs and step.is_decode and not pieces and not pools:
            shape = self._decode_shape(len(step.spans), features, sites)
            run = self._graph(shape, self.device_step.run)
            self._upload.require_all()
        else:
            shape = _exact_shape(step, features)._replace(
                has_images=bool(pieces), adapted_sites=sites, pools=pools
            )
            if pools:
                report = self.device_step.head.selected[: shape.samples].view(-1).view(torch.int64)
            images = [] if embedder is None else embedder.embed(pieces)
            run = partial(self.device_step.run, shape, self._await_weight, images)
        counts = self.device_step.counts(shape)
        inputs = build_inputs(step, counts, self._sampler_inputs, self._cache, self._sizes)
        if embedder is not None and pieces:
            add_images(inputs, step, pieces, embedder.tower.pad_token)
        if self._adapters is not None and sites:
            inputs.adapters = self._adapters.addresses(step, shape.tokens)
        in_flight = self._submit(step, shape, inputs.pack(counts), run, report)
        if self.device_step.only_fills_cache(shape):
            in_flight.model_share = self.device_step.decoder.cache_share
        if not step.is_decode:
            self._add_prompt_logprobs(in_flight)
        return in_flight

    def finish(self, in_flight: InFlightStep) -> StepOutput:
        output = super().finish(in_flight)
        step = in_flight.step
        assert in_flight.staging is not None
        if in_flight.shape.pools:
            return replace(output, pooled=self._pooled(step, in_flight.staging.report.numpy()))
        if not step.verifies:
            return output
        report = in_flight.staging.report.numpy()
        firsts = step.first_rows
        ends = zip(firsts, [*firsts[1:], len(step.spans)], report[: len(firsts)].tolist(), strict=True)
        rejected = {row for first, stop, kept in ends for row in range(first + kept, stop)}
        drafts = {}
        for sequence in (step.spans[row].sequence for row in firsts):
            if sequence.is_guided and sequence.slot is not None:  # no other needs them on the host
                start = self._sizes.draft_place(sequence.slot) - self._sizes.token_places.kept.start
                drafts[sequence] = report[start : start + step.draft_depth].tolist()
        return replace(output, rejected=rejected, next_drafts=drafts)

    def close(self) -> None:
        if self._embedder is not None:
            self._embedder.close()
        if self._adapters is not None:
            self._adapters.close()

    def _pooled(self, step: Step, report: np.ndarray) -> dict[int, bytes]:
        words = self._sizes.spec.hidden // 2
        sampling = [index for index, span in enumerate(step.spans) if span.samples]
        return {
            index: report[row * words : (row + 1) * words].tobytes()
            for row, index in enumerate(sampling)
            if step.spans[index].sequence.request.pooling
        }

    def _await_weight(self, name: str) -> None:
        self._upload.require(self._layout.ends[name])

    def _verify_and_draft(self, shape: StepShape, depth: int) -> Callable[[], None]:
        """One graph makes a draft at any depth, so a change of depth captures little."""
        verify: Callable[[], None] = partial(self.device_step.run, shape)
        key = shape.entries, SamplingFeatures(top_k=shape.features.top_k, top_p=shape.features.top_p)
        draft: Callable[[], None] = partial(self.device_step.draft, *key)
        if self._use_graphs:
            verify = self._graph(shape, self.device_step.run)
            if depth and key not in self._draft_graphs:
                self._draft_graphs[key] = self._device.capture(draft)
            draft = self._draft_graphs.get(key, draft)

        def run() -> None:
            verify()
            for _ in range(depth):
                draft()

        return run

    def _decode_shape(self, rows: int, features: SamplingFeatures, sites: int) -> StepShape:
        """Padded to few enough sizes that capturing stays cheap. Each matches a tile of the matmuls."""
        padded = min(self._config.slots, power_of_two(rows) if rows <= 64 else 32 * cdiv(rows, 32))
        return StepShape.decode(padded, features, adapted_sites=sites)

    def _add_prompt_logprobs(self, in_flight: InFlightStep) -> None:
        row = 0
        for index, span in enumerate(in_flight.step.spans):
            if _scores_prompt(span):
                self._upload.require_all()
                in_flight.prompt_logprobs[index] = self._prompt_logprobs(
                    span, row, self.device_step.logits_of
                )
            row += span.stop - span.start


def _scores_prompt(span: Span) -> bool:
    return span.sequence.wants_prompt_logprobs and span.start < span.sequence.request.prompt_length - 1


def _exact_shape(step: Step, features: SamplingFeatures) -> StepShape:
    tokens = [span.stop - span.start for span in step.spans]
    samples = sum(span.samples for span in step.spans)
    shape = StepShape(sum(tokens), len(tokens), tokens.count(1), max(tokens), samples, features)
    return shape._replace(scores_prompt=any(map(_scores_prompt, step.spans)))
