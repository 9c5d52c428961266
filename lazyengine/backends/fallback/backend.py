"""Loads a model as transformers' modules, and puts its engine together in a worker."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from lazyengine.backends.base import (
    LANGUAGE_MODEL_ONLY,
    TEXT_MODEL,
    Backend,
    Footprint,
    ModelTraits,
    PreparedModel,
)
from lazyengine.backends.fallback.modules import list_weights, load_modules
from lazyengine.backends.fallback.pooling_runner import PoolingRunner
from lazyengine.backends.fallback.runner import FallbackRunner, find_variants
from lazyengine.backends.fallback.sizes import FallbackSizes
from lazyengine.backends.fallback.spec import inspect_model, translating_errors
from lazyengine.backends.fallback.token_budget import TokenBudget
from lazyengine.backends.loading import place_on_host, precompile
from lazyengine.core.kv_cache import KvCache
from lazyengine.core.padded_scheduler import PaddedScheduler
from lazyengine.core.speculation import Speculation
from lazyengine.device.base import Device, Upload
from lazyengine.engine.config import EngineConfig
from lazyengine.engine.engine import Engine
from lazyengine.errors import InvalidRequest
from lazyengine.media.prompter import VisionPrompter
from lazyengine.media.whole_processor import WholeProcessor
from lazyengine.models.quantization import quantization_name
from lazyengine.text.prompts import Prompter
from lazyengine.validation import as_int
from lazyengine.weights.checkpoint import ModelSource
from lazyengine.weights.layout import HostWeights, WeightLayout, load_weights
from lazyengine.weights.lora import Adapter
from lazyengine.weights.pooling_spec import PoolingSpec
from lazyengine_kernels.attention.paging import PAGE

# The context of a model whose config states none, unless max_model_len does.
_UNSTATED_LENGTH = 2048


@dataclass(frozen=True, kw_only=True)
class FallbackModel(PreparedModel):
    """``weightless`` is the modules without their weights, which lie in the arena."""

    sizes: FallbackSizes
    weightless: Any = field(repr=False)

    def _build_engine(self, device: Device, upload: Upload) -> Engine:
        sizes = self.sizes
        pool = TokenBudget(sizes, device)
        cache = KvCache(pool.groups, PAGE, host=None, reuse=False)
        scheduler = PaddedScheduler(cache, sizes.max_running, sizes.batch_limits())
        parts = (sizes, self.weightless, self.weights.layout, device, upload, scheduler.batches)
        runner = (
            FallbackRunner(*parts, self.counters) if sizes.spec.pooling is None else PoolingRunner(*parts)
        )
        pool.set_budget(reserved=runner.deferred_bytes)
        return Engine(device, upload, scheduler, runner, pool, None, self.cost)


class FallbackBackend(Backend):
    name = "transformers"

    def __init__(
        self,
        source: ModelSource,
        hf_config: dict[str, Any],
        adapter: Adapter | None,
        trust: bool,
        max_model_len: object,
        language_model_only: bool = False,
        pooling: PoolingSpec | None = None,
    ) -> None:
        self.source = source
        self._adapter = adapter
        self._spec = spec = inspect_model(source, hf_config, adapter, trust, pooling)
        self._sees = bool(spec.vision_parameters) and not language_model_only
        max_positions = spec.max_positions
        if max_positions is None:
            is_set = max_model_len not in (None, -1, "auto")
            max_positions = as_int("max_model_len", max_model_len, low=2) if is_set else _UNSTATED_LENGTH
        self.traits = ModelTraits(
            spec.vocabulary,
            max_positions,
            why_no_images=LANGUAGE_MODEL_ONLY if spec.vision_parameters else TEXT_MODEL,
            has_encoder=spec.has_encoder,
            has_prompt_logprobs=not spec.has_encoder and not spec.replays,
            pooling=pooling,
            pooled_size=0 if pooling is None else len(pooling.modes) * spec.width or 1,
            runs_kernels=pooling is None,
        )

    def enable_lora(self) -> None:
        raise InvalidRequest(
            f"{self.source.name} cannot apply adapters live: it runs on transformers' modules. Leave "
            "enable_lora and lora_modules out, and merge one adapter with adapter=.",
            field="enable_lora",
        )

    def quantize(self, quantization: object) -> None:
        if (held := self._spec.fp8) is not None and quantization_name(quantization) in ("fp8", held.method):
            return
        raise InvalidRequest(
            f"quantization is {quantization_name(quantization)!r}, but {self.source.name} would run on "
            "transformers' modules, which lazyengine does not quantise. Leave it out, or use a model "
            'that loads with model_impl="native".',
            field="quantization",
        )

    def speculate(self, speculation: Speculation) -> Speculation | None:
        if speculation.is_optional:
            return None
        raise InvalidRequest(
            f"{self.source.name} cannot speculate: it runs on transformers' modules, which keep their own "
            "cache. Leave speculative_config out.",
            field="speculative_config",
        )

    def footprint(self, config: EngineConfig) -> Footprint:
        sizes = FallbackSizes(self._spec, config)
        return Footprint(
            weight_bytes=sizes.cost().weight_bytes,
            longest_sequence=lambda room: min(config.max_length, sizes.tokens_within(room)),
            saves_blocks=False,
            can_quantize=False,
        )

    def generation_config(self, saved: dict[str, Any]) -> dict[str, Any]:
        eos = getattr(self._spec.config.get_text_config(decoder=True), "eos_token_id", None)
        applied_by_modules = {"forced_bos_token_id": None} if self._spec.has_encoder else {}
        return {"eos_token_id": eos, **saved, **applied_by_modules}

    def prompter(
        self, config: EngineConfig, tokenizer: Any, chat_template: str | None, mm_processor_kwargs: object
    ) -> Prompter:
        spec = self._spec
        if not self._sees:
            return super().prompter(config, tokenizer, chat_template, mm_processor_kwargs)
        patch_tokens = spec.vision_parameters / spec.parameters
        token = getattr(spec.config, "image_token_id", None)
        placeholder = token if token is not None and 0 <= token < spec.vocabulary else None
        with translating_errors(self.source):
            processor = WholeProcessor(
                self.source.name, spec.hub_options, config.dtype, patch_tokens, placeholder
            )
        processor.set_defaults(mm_processor_kwargs)
        return VisionPrompter(tokenizer, chat_template, processor)

    def load(self, config: EngineConfig, dummy: bool, store_bytes: int | None) -> FallbackModel:
        if config.cache_bytes is not None:
            raise InvalidRequest(
                "kv_cache_memory_bytes cannot be kept to on transformers' modules, which allocate their own "
                "cache. Use gpu_memory_utilization or max_num_seqs.",
                field="kv_cache_memory_bytes",
            )
        sizes = FallbackSizes(self._spec, config)
        cost = sizes.cost()
        folder, _ = place_on_host(cost.weight_bytes, 0)

        def read() -> tuple[Any, HostWeights]:
            with translating_errors(self.source):
                module = load_modules(self._spec, config.dtype, dummy, self._adapter)
            layout = WeightLayout(list_weights(module, dummy))
            return module, load_weights(layout, {}, config.capability is not None, folder)

        # Neither runs in the caller's thread, where `spaces` sends every torch op through Python.
        with ThreadPoolExecutor(2) as threads:
            binaries = threads.submit(precompile, config, partial(find_variants, sizes))
            loaded = threads.submit(read)
        module, weights = loaded.result()
        return FallbackModel(
            config=config,
            cost=cost,
            weights=weights,
            binaries=binaries.result(),
            sizes=sizes,
            weightless=module,
        )
