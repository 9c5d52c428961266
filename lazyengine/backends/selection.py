"""Chooses between our decoder and transformers' modules, and makes what the two do not share."""

from __future__ import annotations

import contextlib
import hashlib
import logging
from dataclasses import replace
from typing import Any

from lazyengine.backends.fallback import sizes as fallback
from lazyengine.backends.fallback.spec import inspect_model, translating_errors
from lazyengine.backends.loading import prepare
from lazyengine.backends.native.sizes import Model, Plan
from lazyengine.errors import InvalidRequest
from lazyengine.frontend.engine_args import one_of
from lazyengine.frontend.input_processor import NO_IMAGES
from lazyengine.media.processor import MultimodalProcessor, VisionPrompter
from lazyengine.models import quantization as presets
from lazyengine.models.hf_config import UnsupportedModel, describe
from lazyengine.models.weight_map import plain_name
from lazyengine.text.prompts import Prompter
from lazyengine.validation import as_int, brief
from lazyengine.weights.checkpoint import ModelSource, list_tensors, read_json
from lazyengine.weights.lora import Adapter
from lazyengine.weights.quant.config import recognise
from lazyengine.weights.quant.qweight import QuantizedTensor

logger = logging.getLogger("lazyengine")

# The context of a model whose config states none, unless max_model_len does.
_UNSTATED_LENGTH = 2048
# Where older multimodal checkpoints keep their chat template. Only a processor reads it, not a tokenizer.
_PROCESSOR_TEMPLATE = "chat_template.json"


class Native:
    name = "native"
    plan_type: type[Plan] = Plan
    spec: Any

    def __init__(self, source: ModelSource, config: dict[str, Any]) -> None:
        self._source, self._format = source, recognise(source.name, config)
        self.spec = describe(source.name, config)
        if self._format is not None:
            self.spec = presets.assuming(self.spec, self._format.scheme)

    def quantize(self, quantization: object) -> None:
        """Apply our recipe of that name, or check that the checkpoint already is what it says."""
        if quantization is None:
            return
        wanted, name = _quantization_name(quantization), self._source.name
        if (held := self._format) is not None:
            if wanted not in (held.method, "fp8" if held.scheme.bits == 8 else "int4"):
                raise InvalidRequest(
                    f"quantization is {wanted!r}, but {name} is already quantised, to {held.scheme.bits} "
                    f"bits ({held.method}). Leave it out, or pass the unquantised model."
                )
        elif wanted in presets.PRESETS:
            self.spec = presets.by_preset(self.spec, wanted)
        else:
            raise InvalidRequest(
                f"quantization is {wanted!r}, but {name} is not quantised. Pass a checkpoint in that format, "
                'or "fp8" or "int4" to quantise this one as it loads.'
            )

    def prompter(self, plan: Plan, tokenizer: Any, chat_template: str | None, mm_options: object) -> Prompter:
        if mm_options:
            raise InvalidRequest(f"mm_processor_kwargs is set, but {NO_IMAGES[self.name]}")
        if chat_template is None and not getattr(tokenizer, "chat_template", None):
            with contextlib.suppress(InvalidRequest):  # a base model has no such file
                path = self._source.fetch([_PROCESSOR_TEMPLATE]) / _PROCESSOR_TEMPLATE
                tokenizer.chat_template = read_json(path).get("chat_template")
        return Prompter(tokenizer, chat_template)

    def unapplied(self, generation: dict[str, Any]) -> dict[str, Any]:
        """What the modules leave to the engine of a generation_config.json."""
        return generation

    def prepare(self, plan: Plan, dummy: bool, store_bytes: int | None, adapter: Adapter | None) -> Model:
        if adapter is not None and self._format is not None:
            raise InvalidRequest(
                f"The adapter {adapter.source.name} cannot be merged into weights that are already "
                'quantised. Pass the original model, with this adapter and quantization="fp8" or "int4".'
            )
        if dummy:
            return prepare(plan, None, store_bytes)
        stored = list_tensors(self._source)
        if adapter is not None:
            stored = adapter.apply(stored, plain_name, plan.spec.tied)
        stored = plan.spec.select(stored if self._format is None else self._format.assemble(stored))
        if self._format is not None:
            if not any(isinstance(tensor, QuantizedTensor) for tensor in stored.values()):
                raise InvalidRequest(
                    f"The config.json of {self._source.name} says that its weights are quantised "
                    f"({self._format.method}), but none is. Delete its quantization_config."
                )
            plan = replace(plan, spec=presets.as_stored(plan.spec, stored))
        origin = (self._source, plan.dtype, sorted(plan.spec.packings.items()), adapter and adapter.digest())
        return replace(
            prepare(plan, stored, store_bytes), origin=hashlib.sha256(ascii(origin).encode()).digest()
        )


class Transformers(Native):
    name = "transformers"
    plan_type = fallback.FallbackPlan

    def __init__(
        self, source: ModelSource, config: dict[str, Any], trust: bool, max_model_len: object
    ) -> None:
        self._source, self.spec = source, inspect_model(source, config, trust)
        if self.spec.max_positions is None:
            is_set = max_model_len not in (None, -1, "auto")
            length = as_int("max_model_len", max_model_len, low=2) if is_set else _UNSTATED_LENGTH
            self.spec = replace(self.spec, max_positions=length)

    def quantize(self, quantization: object) -> None:
        if quantization is not None:
            raise InvalidRequest(
                f"quantization is {_quantization_name(quantization)!r}, but {self._source.name} would run on "
                "transformers' modules, which lazyengine does not quantise. Leave it out, or use a model "
                'that loads with model_impl="native".'
            )

    def prompter(self, plan: Plan, tokenizer: Any, chat_template: str | None, mm_options: object) -> Prompter:
        spec = self.spec
        if not spec.vision_parameters:
            return super().prompter(plan, tokenizer, chat_template, mm_options)
        patch_tokens = spec.vision_parameters / spec.parameters
        with translating_errors(spec.source):
            processor = MultimodalProcessor(
                spec.source.name, spec.hub_options, plan.dtype, patch_tokens, mm_options
            )
        return VisionPrompter(tokenizer, chat_template, processor)

    def unapplied(self, generation: dict[str, Any]) -> dict[str, Any]:
        ends = getattr(self.spec.config.get_text_config(decoder=True), "eos_token_id", None)
        forced = {"forced_bos_token_id": None} if self.spec.has_encoder else {}
        return {"eos_token_id": ends, **generation, **forced}

    def prepare(self, plan: Plan, dummy: bool, store_bytes: int | None, adapter: Adapter | None) -> Model:
        assert isinstance(plan, fallback.FallbackPlan)
        if adapter is not None:
            raise adapter.refusal("is for a model that runs on transformers' modules")
        if plan.cache_bytes is not None:
            raise InvalidRequest(
                "kv_cache_memory_bytes cannot be kept to on transformers' modules, which allocate their own "
                "cache. Use gpu_memory_utilization or max_num_seqs."
            )
        return fallback.prepare(plan, dummy)


def _quantization_name(quantization: object) -> str:
    # vLLM also names a format by the kernel that it would read it with.
    name = str(quantization).strip().lower().removesuffix("_marlin").replace("_", "-")
    if name not in (*presets.PRESETS, "awq", "gptq", "compressed-tensors"):
        raise InvalidRequest(
            f'quantization is {brief(quantization)}. Pass "fp8" or "int4" to quantise a model as it loads. '
            "A checkpoint in AWQ, GPTQ, compressed-tensors or FP8 needs no argument."
        )
    return name


def choose(
    model_impl: object, source: ModelSource, config: dict[str, Any], trust: bool, max_model_len: object
) -> Native:
    wanted = one_of("model_impl", model_impl or "auto", "auto", "native", "transformers")
    if wanted == "transformers":
        return Transformers(source, config, trust, max_model_len)
    try:
        return Native(source, config)
    except UnsupportedModel as unsupported:
        reason = str(unsupported).rpartition(". ")[0]
        if wanted == "native":
            raise UnsupportedModel(f'{unsupported} Or pass model_impl="auto".') from None
    chosen = Transformers(source, config, trust, max_model_len)
    logger.warning("%s. It runs on transformers' modules, the slower path, with no prefix cache.", reason)
    return chosen
