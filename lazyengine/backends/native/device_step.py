"""What the device runs for a step: the decoder's forward pass, the output head, and the sampler."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lazyengine.backends.native.drafts.verifier import Verifier
from lazyengine.backends.native.inputs import NativeInputs
from lazyengine.backends.native.sizes import NativeSizes
from lazyengine.device.base import Allocate
from lazyengine.engine.sampler import Sampler
from lazyengine.engine.step_inputs import InputCounts, SamplingFeatures, StepShape
from lazyengine.models.decoder import Decoder
from lazyengine.models.draft.head import DraftHead
from lazyengine.models.layers import CachePlaces
from lazyengine.models.output_head import OutputHead
from lazyengine.models.workspace import ForwardBatch, ImageRows, StepAdapters, StepImages, Workspace
from lazyengine_kernels.attention.paging import PAGE, CacheSlots, Pages, SequenceBatch
from lazyengine_kernels.lora.common import UNIT_BYTES, AdapterMemory
from lazyengine_kernels.ops import Ops
from lazyengine_kernels.runtime.language import cdiv


class DeviceStep:
    """Reads a step from ``inputs``, and leaves its tokens in ``sampler.results``.

    All its memory stays where it is, so a CUDA graph can replay ``run``.

    Attributes:
        token_buffer: See ``TokenPlaces``. One gather from it finds every token id, whether the host sent it,
            the previous step sampled it, or a draft head made it.
        report: What the host needs of it after a step that verified drafts.
    """

    def __init__(
        self, sizes: NativeSizes, weights: dict[str, Tensor], pages: list[Pages], ops: Ops, allocate: Allocate
    ) -> None:
        spec, config = sizes.spec, sizes.config
        self._spec = spec
        self._generates = sizes.generates
        places = sizes.token_places
        self.token_buffer = allocate((places.inputs.start + self._max_input_words(sizes),), torch.int64)
        latest_tokens = self.token_buffer[places.latest]
        self.inputs = self.token_buffer[places.inputs]
        self.report = self.token_buffer[places.kept.start : places.drafts.stop]
        work = Workspace(ops, spec.hidden, config.dtype)
        cache = CachePlaces(spec, weights, pages)
        self.decoder = Decoder(cache, work, sizes.lora_sites, sizes.fp8_inputs)
        self.adapter_memory = None
        if config.lora is not None:
            self.adapter_memory = AdapterMemory(allocate((UNIT_BYTES,), torch.uint8), config.dtype)
        self._verifier = (
            None if config.speculation is None else Verifier(sizes, pages, ops, allocate, self.token_buffer)
        )
        self._draft_head = None
        if sizes.head is not None:
            self._draft_head = DraftHead(sizes.head, weights, cache, work, allocate, sizes.max_entries - 1)
        work.allocate(allocate, sizes.max_step_tokens, self.decoder.unpacked)
        self.head = OutputHead(spec, weights, self.decoder.workspace, allocate, config.max_samples)
        self.sampler = Sampler(config, spec.vocabulary, ops, allocate, latest_tokens)

    def run(
        self,
        shape: StepShape,
        await_weight: Callable[[str], None] = lambda name: None,
        images: Sequence[ImageRows] = (),
    ) -> None:
        """``await_weight(name)`` holds later ops back until that weight and all before it are uploaded."""
        inputs = NativeInputs.view(self.inputs, self.counts(shape))
        verifier = self._verifier if shape.entries else None
        draft_head = self._draft_head
        batch = self._batch(inputs, shape, list(images))
        adapters = None
        if self.adapter_memory is not None and shape.adapted_sites:
            adapters = StepAdapters(self.adapter_memory, inputs.adapters, shape.adapted_sites)
        self.decoder.workspace.begin(shape.tokens, adapters)
        if verifier is not None:
            verifier.locate(inputs)
        if self.only_fills_cache(shape):
            self.decoder.fill_cache(batch, await_weight)
            return
        hidden = self.decoder.forward(
            batch, await_weight, None if draft_head is None else draft_head.embeddings
        )
        if draft_head is not None and verifier is None:  # while the output head may still be uploading
            draft_head.follow(hidden, batch, None, await_weight)
        if shape.samples:
            await_weight(self.head.last_weight)
            if self._generates:
                logits = self.head(hidden, None if shape.samples == shape.tokens else inputs.logit_rows)
                self.sampler.sample(logits, inputs, shape.features)
            if shape.pools:
                self.head.normalise(hidden, inputs.logit_rows)
        if verifier is not None:
            accepted = verifier.accept(inputs, batch, self.sampler.results)
            if draft_head is not None:
                draft_head.follow(hidden, batch, accepted, await_weight)
                draft_head.start_from(verifier.state(shape.entries - 1).rows)

    def only_fills_cache(self, shape: StepShape) -> bool:
        """Whether nothing reads the step's hidden states."""
        return not shape.samples and not shape.scores_prompt and self._draft_head is None

    def draft(self, entries: int, features: SamplingFeatures) -> None:
        """After a step with so many entries, make one more draft for each of its sequences."""
        assert self._verifier is not None and self._draft_head is not None
        self._verifier.draft(self._draft_head, entries, features)

    def logits_of(self, rows: Tensor) -> Tensor:
        """The logits of further tokens of the last step."""
        return self.head(self.decoder.hidden_states, rows)

    def counts(self, shape: StepShape) -> InputCounts:
        return shape.counts(self._spec.vocabulary, len(self._spec.groups))

    def _batch(self, inputs: NativeInputs, shape: StepShape, rows: list[ImageRows]) -> ForwardBatch:
        groups = len(self._spec.groups)
        slots = [CacheSlots(pages, inputs.slot_offsets) for pages in inputs.slot_pages.chunk(groups)]
        sequences = [
            SequenceBatch(
                inputs.lengths,
                inputs.starts,
                tables,
                inputs.addresses,
                shape.decodes,
                shape.longest,
                shape.alone,
            )
            for tables in inputs.tables.chunk(groups)
        ]
        images = StepImages(rows, inputs.grid_positions.view(-1, 3), inputs.horizons) if rows else None
        log = self._verifier.log if self._verifier is not None and shape.entries else None
        if self._verifier is not None and log is not None:
            sequences[-1] = self._verifier.recurrent_batch(inputs)
        return ForwardBatch(
            self.token_buffer, inputs.token_sources, inputs.positions, slots, sequences, images, log
        )

    def _max_input_words(self, sizes: NativeSizes) -> int:
        config = sizes.config
        features = SamplingFeatures(masks=True, drafts=True)
        largest = StepShape.decode(config.max_samples, features)
        largest = largest._replace(
            tokens=sizes.max_step_tokens,
            has_images=sizes.tower is not None,
            entries=sizes.max_entries,
            adapted_sites=sizes.all_lora_sites,
        )
        addresses = 1 + len(self._spec.groups) * config.slots * cdiv(config.max_length, PAGE)
        return NativeInputs.size(self.counts(largest)) + addresses
