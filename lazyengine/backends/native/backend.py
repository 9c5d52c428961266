"""Loads a model for our own decoder."""

from __future__ import annotations

import hashlib
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

from lazyengine.backends.base import (
    LANGUAGE_MODEL_ONLY,
    TEXT_MODEL,
    Backend,
    Footprint,
    ModelTraits,
)
from lazyengine.backends.loading import place_on_host, precompile
from lazyengine.backends.native.drafts.loading import HeadSource
from lazyengine.backends.native.dry_run import find_variants, workspace_bytes
from lazyengine.backends.native.image_format import image_format
from lazyengine.backends.native.lora.packer import AdapterPacker
from lazyengine.backends.native.model import NativeModel
from lazyengine.backends.native.pooling import as_language_model, score_logits, with_pad_token
from lazyengine.backends.native.sizes import NativeSizes
from lazyengine.backends.native.tensors import find_tensors, merge_adapter, outline
from lazyengine.backends.native.vision.base import Tower
from lazyengine.backends.native.vision.loading import describe_tower, find_tower_tensors
from lazyengine.core.speculation import Speculation
from lazyengine.engine.config import EngineConfig
from lazyengine.errors import InvalidRequest
from lazyengine.host.kv_store import BlockStore
from lazyengine.media.crop_processor import CropProcessor
from lazyengine.media.processor import warn_of_blindness
from lazyengine.media.prompter import VisionPrompter
from lazyengine.models.draft.spec import DraftHeadSpec
from lazyengine.models.hf_config import UnsupportedModel, describe, vision_family
from lazyengine.models.lora_sites import with_shared_experts_apart
from lazyengine.models.quantization import PRESETS, as_stored, assuming, by_preset, quantization_name
from lazyengine.models.spec import ModelSpec
from lazyengine.models.weight_map import EMBEDDING, HEAD
from lazyengine.text.prompts import Prompter
from lazyengine.weights.checkpoint import MTP_PREFIXES, ModelSource, list_tensors
from lazyengine.weights.layout import WeightLayout, load_weights
from lazyengine.weights.lora import Adapter
from lazyengine.weights.merge_plan import plan_merge
from lazyengine.weights.pooling_spec import PoolingSpec
from lazyengine.weights.quant.config import recognise
from lazyengine.weights.quant.left_out import LeftOut
from lazyengine.weights.tensors import TensorOnDisk
from lazyengine_kernels.attention.paging import PAGE

logger = logging.getLogger("lazyengine")


class NativeBackend(Backend):
    name = "native"

    def __init__(
        self,
        source: ModelSource,
        hf_config: dict[str, Any],
        adapter: Adapter | None,
        language_model_only: bool = False,
        pooling: PoolingSpec | None = None,
    ) -> None:
        """Raises ``UnsupportedModel`` for a model that no family describes."""
        self.source = source
        self._adapter = adapter
        generates = pooling is None or pooling.generates
        self._classifies = pooling is not None and pooling.classifies
        if pooling is not None:
            hf_config = as_language_model(source.name, hf_config, pooling)
            pooling = with_pad_token(pooling, hf_config)
        spec = describe(source.name, hf_config)
        self._base = spec = spec if generates else replace(spec, tied=True)  # so it holds no output head
        self._format = recognise(source.name, hf_config)
        self._preset: str | None = None
        if adapter is not None and self._format is not None:
            raise InvalidRequest(
                f"The adapter {adapter.source} cannot be merged into weights that are already quantised. "
                'Pass the original model in 16 bits, with this adapter and quantization="fp8" or "int4". '
                "Or apply it live, with lora_modules."
            )
        self._hf_config = hf_config
        self._head: HeadSource | None = None
        self._tower: Tower | None = None
        self._why_no_tower: str | None = None
        self._processor: CropProcessor | None = None
        why_no_images = (
            LANGUAGE_MODEL_ONLY if language_model_only or not generates else self._find_tower(hf_config)
        )
        if adapter is not None:
            resized = plan_merge(adapter, outline(spec, self._tower, self._classifies)).vocabulary
            spec = replace(spec, vocabulary=resized or spec.vocabulary)
        self._spec = self._as_announced(spec)
        pooled_size = (
            0 if pooling is None else spec.hidden if pooling.modes else len(pooling.score_tokens) or 1
        )
        self.traits = ModelTraits(
            spec.vocabulary, spec.max_positions, why_no_images, pooling=pooling, pooled_size=pooled_size
        )

    def _as_announced(self, spec: ModelSpec) -> ModelSpec:
        """Quantised as config.json says. The tensors have the last word."""
        return spec if self._format is None else assuming(spec, self._format.scheme, LeftOut(self._hf_config))

    def _find_tower(self, hf_config: dict[str, Any]) -> str:
        """It returns why the model takes no images, should that be so."""
        family = vision_family(hf_config)
        if family is None or (family.is_text_first and not hf_config.get("vision_config")):
            return TEXT_MODEL
        try:
            tower = describe_tower(family, hf_config)
            if self._adapter is not None:
                plan_merge(self._adapter, outline(self._base, tower))
        except InvalidRequest as error:
            if not family.is_text_first:
                reason = f"{self.source.name} has a vision tower that lazyengine cannot run ({error})"
                raise UnsupportedModel(reason, "Pass language_model_only=True.") from error
            self._why_no_tower = _cannot_load(error)
            return f'{self._why_no_tower}. Send text alone, or pass model_impl="transformers".'
        self._tower = tower
        return TEXT_MODEL

    def enable_lora(self) -> None:
        self._spec = self._as_announced(with_shared_experts_apart(self._spec))

    def quantize(self, quantization: object) -> None:
        """Apply our preset of that name, or check that the checkpoint already is what it says."""
        wanted = quantization_name(quantization)
        name = self.source.name
        if (held := self._format) is not None:
            if wanted not in (held.method, held.scheme.name):
                raise InvalidRequest(
                    f"quantization is {wanted!r}, but {name} is already quantised, to {held.scheme.bits} "
                    f"bits ({held.method}). Leave it out, or pass the unquantised model.",
                    field="quantization",
                )
        elif wanted in PRESETS:
            self._preset = wanted
            self._spec = by_preset(self._spec, wanted)
        else:
            raise InvalidRequest(
                f"quantization is {wanted!r}, but {name} is not quantised. Pass a checkpoint in that format, "
                'or "fp8", "int4" or "nvfp4" to quantise this one as it loads.',
                field="quantization",
            )

    def speculate(self, speculation: Speculation) -> Speculation | None:
        if not speculation.has_head:
            return speculation
        text = self._hf_config.get("text_config") or self._hf_config
        if speculation.is_optional and not text.get("mtp_num_hidden_layers"):
            return None
        try:
            self._head = HeadSource.of(speculation, self.source, self._hf_config, self._spec)
        except InvalidRequest as error:
            self._go_on_without_head(speculation, error)
            return None
        return speculation

    def _go_on_without_head(self, speculation: Speculation, error: InvalidRequest) -> None:
        """Unless it was asked for."""
        if speculation.model is not None:
            raise error
        reason = f"{self.source.name} has no MTP head to draft with: {str(error).rstrip('.')}."
        if not speculation.is_optional:
            raise InvalidRequest(
                f'{reason} Leave speculative_config out, or pass {{"method": "ngram"}}.',
                field="speculative_config",
            ) from error
        logger.warning("%s It goes on without drafts; speculative_config=None says so in advance.", reason)

    def _sizes(
        self, spec: ModelSpec, config: EngineConfig, tower: Tower | None, head: DraftHeadSpec | None
    ) -> NativeSizes:
        spec = replace(spec, has_mtp=head is not None and head.is_mtp)
        return NativeSizes(spec, config, tower, head, self.traits.pooling is not None, self.traits.generates)

    def footprint(self, config: EngineConfig) -> Footprint:
        head = None
        if self._head is not None and config.speculation is not None:
            head = self._head.quantized(config, self._preset)
        sizes = self._sizes(self._spec, config, self._tower, head)
        tower_bytes = 0 if self._tower is None else self._tower.weight_bytes(config.dtype)
        return Footprint(
            weight_bytes=WeightLayout(sizes.weights).size + tower_bytes,
            longest_sequence=lambda room: sizes.longest_sequence(room - workspace_bytes(sizes)),
            saves_blocks=self.traits.generates,
            can_quantize=self._format is None and not self._spec.packings,
            image_bytes=tower_bytes,
        )

    def prompter(
        self, config: EngineConfig, tokenizer: Any, chat_template: str | None, mm_processor_kwargs: object
    ) -> Prompter:
        source = self.source
        if (tower := self._tower) is None:
            if self._why_no_tower is not None:
                warn_of_blindness(source.name, self._why_no_tower)
            return super().prompter(config, tokenizer, chat_template, mm_processor_kwargs)
        form = image_format(tower, NativeSizes(self._spec, config, tower))
        self._processor = CropProcessor(source.name, source.hub_options(), tokenizer, form)
        self._processor.set_defaults(mm_processor_kwargs)
        return VisionPrompter(tokenizer, chat_template, self._processor, tower.family.is_text_first)

    def load(self, config: EngineConfig, dummy: bool, store_bytes: int | None) -> NativeModel:
        spec = self._spec
        stored = None if dummy else list_tensors(self.source, needless=MTP_PREFIXES)
        tensors, tower_tensors = (None, None) if stored is None else self._find_tensors(stored)
        if tensors is not None and spec.tied and HEAD in tensors and self.traits.generates:
            spec = replace(spec, tied=False)
            if self._preset is not None:
                spec = by_preset(spec, self._preset)
        if tensors is not None and self._format is not None:
            spec = as_stored(spec, tensors)
        tower = self._tower if self._processor is not None and self._processor.works else None
        head = self._load_head(config, spec, tensors)
        if head is None and self._head is not None:
            config = replace(config, speculation=None)
        sizes = self._sizes(spec, config, tower, head)
        layout = WeightLayout(sizes.weights)
        tower_layout = WeightLayout([] if tower is None else tower.weights(config.dtype))
        folder, store_bytes = place_on_host(layout.size + tower_layout.size, store_bytes)
        load = partial(load_weights, huge_pages=config.capability is not None, folder=folder)
        # Neither runs in the caller's thread, where `spaces` sends every torch op through Python.
        with ThreadPoolExecutor(2) as threads:
            binaries = threads.submit(precompile, config, partial(find_variants, sizes))
            weights = threads.submit(load, layout, tensors)
            tower_weights = None if tower is None else threads.submit(load, tower_layout, tower_tensors)
            tower_bytes = threads.submit(sizes.tower_bytes)
            pooling = self.traits.pooling
            scores = None if pooling is None else threads.submit(score_logits, pooling, spec, tensors)
        adapter_hash = self._adapter and self._adapter.digest()
        identity = (
            self.source,
            config.dtype,
            sorted(spec.packings.items()),
            sorted(sizes.fp8_inputs),
            adapter_hash,
        )
        return NativeModel(
            config=config,
            cost=sizes.cost(),
            weights=weights.result(),
            binaries=binaries.result(),
            store=_block_store(sizes, store_bytes),
            model_hash=hashlib.sha256(ascii(identity).encode()).digest(),
            sizes=sizes,
            tower_weights=None if tower_weights is None else tower_weights.result(),
            score_logits=None if scores is None else scores.result(),
            pack_adapter=self._adapter_packer(spec, config, tensors or {}),
            spare_bytes=tower_bytes.result() + sizes.adapter_bytes(),
        )

    def _adapter_packer(
        self, spec: ModelSpec, config: EngineConfig, tensors: dict[str, TensorOnDisk]
    ) -> AdapterPacker | None:
        if config.lora is None:
            return None
        tower = self._tower
        model = outline(spec, tower)
        return AdapterPacker(
            spec,
            model,
            frozenset(() if tower is None else tower.shapes),
            {name: tensors.get(name) or tensors[EMBEDDING] for name in model.tables if tensors},
            config.dtype,
            config.lora.max_rank,
            huge_pages=config.capability is not None,
        )

    def _load_head(
        self,
        config: EngineConfig,
        spec: ModelSpec,
        tensors: dict[str, TensorOnDisk] | None,
    ) -> DraftHeadSpec | None:
        """It adds the head's tensors to the decoder's, unless the weights are to be random."""
        if self._head is None or config.speculation is None:
            return None
        if tensors is None:
            return self._head.quantized(config, self._preset)
        try:
            head, own = self._head.load(config, self._preset, spec, tensors, self.source, self._format)
        except InvalidRequest as error:
            self._go_on_without_head(config.speculation, error)
            return None
        tensors.update(own)
        return head

    def _find_tensors(
        self, stored: dict[str, TensorOnDisk]
    ) -> tuple[dict[str, TensorOnDisk], dict[str, TensorOnDisk] | None]:
        """The decoder's tensors, and the tower's unless it is left out."""
        tensors = find_tensors(self.source, stored, self._base, self._format)
        changes = (
            {}
            if self._adapter is None
            else merge_adapter(tensors, self._base, self._tower, self._classifies, self._adapter)
        )
        if self._tower is None or self._processor is None or not self._processor.works:
            return tensors, None
        try:
            return tensors, find_tower_tensors(self._tower, stored, self._format, changes)
        except InvalidRequest as error:
            self._processor.disable(_cannot_load(error))
            return tensors, None


def _cannot_load(error: InvalidRequest) -> str:
    return f"its vision tower cannot be loaded ({str(error).rstrip('.')})"


def _block_store(sizes: NativeSizes, size: int) -> BlockStore | None:
    """None unless it has room for a block of each cache group, rounded up to a page of host memory."""
    if not sizes.config.reuse_blocks or size < sum(block + 4096 for block in sizes.page_bytes):
        return None
    return BlockStore(size, sizes.page_bytes, PAGE, sizes.store_shares)
