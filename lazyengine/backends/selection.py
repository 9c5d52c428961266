"""Chooses a model's backend."""

from __future__ import annotations

import contextlib
import logging
from functools import partial
from typing import Any

from lazyengine.backends.base import Backend
from lazyengine.backends.fallback.backend import FallbackBackend
from lazyengine.backends.native.backend import NativeBackend
from lazyengine.errors import InvalidRequest
from lazyengine.internals.transformers import forks_keep_default_dtype
from lazyengine.models.hf_config import UnsupportedModel, vision_family
from lazyengine.validation import one_of
from lazyengine.weights.checkpoint import ModelSource, quantization_settings
from lazyengine.weights.lora import Adapter
from lazyengine.weights.pooling_spec import PoolingSpec
from lazyengine.weights.quant.config import quantization_method
from lazyengine.weights.quant.widen import fp8_format

logger = logging.getLogger("lazyengine")
_DEQUANTIZERS = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}


@forks_keep_default_dtype()
def choose_backend(
    model_impl: object,
    source: ModelSource,
    hf_config: dict[str, Any],
    adapter: Adapter | None,
    trust: bool,
    max_model_len: object,
    language_model_only: bool = False,
    pooling: PoolingSpec | None = None,
) -> Backend:
    """With "auto", the native backend if it can run the model. ``trust`` is ``trust_remote_code``."""
    wanted = one_of("model_impl", model_impl or "auto", "auto", "native", "transformers")
    is_quantized = bool(quantization_settings(hf_config))
    is_fp8 = fp8_format(source.name, hf_config) is not None
    if pooling is not None and pooling.generates:  # only our decoder does both
        if wanted != "transformers" and not (trust and hf_config.get("auto_map")):
            with contextlib.suppress(UnsupportedModel):
                return NativeBackend(source, hf_config, adapter, language_model_only, pooling)
        remedy = ' To embed with it instead, pass runner="pooling".' if pooling.modes else ""
        logger.warning("%s only generates, since it cannot also %s natively.%s", source, pooling.task, remedy)
        pooling = None
    fallback = partial(
        FallbackBackend, source, hf_config, adapter, trust, max_model_len, language_model_only, pooling
    )
    if wanted == "transformers" and (is_fp8 or not is_quantized):
        return fallback()
    try:
        if wanted == "auto" and trust and not is_quantized and _needs_own_code(hf_config, pooling):
            raise UnsupportedModel(f"{source.name} has code of its own, which trust_remote_code asks for")
        native = NativeBackend(source, hf_config, adapter, language_model_only, pooling)
    except UnsupportedModel as unsupported:
        reason = unsupported.reason
        if is_quantized and not is_fp8:
            raise _needs_plain_weights(source, hf_config, reason) from None
        if wanted == "native":
            raise UnsupportedModel(reason, f'{unsupported.remedy} Or pass model_impl="auto".') from None
    else:
        if wanted == "transformers":
            raise InvalidRequest(
                f"{source.name} has quantised weights, which only lazyengine's own decoder reads. "
                "Leave model_impl out, or pass a copy that is unquantised or in FP8.",
                field="model_impl",
            )
        return native
    backend = fallback()
    if backend.traits.generates:  # an encoder has no faster path
        widened = " Its FP8 weights are widened, and take twice the memory." if is_fp8 else ""
        logger.warning(
            "%s. It runs on transformers' modules, the slower path, with no prefix cache.%s", reason, widened
        )
    return backend


def _needs_own_code(hf_config: dict[str, Any], pooling: PoolingSpec | None) -> bool:
    """It may read images in another way, or attend both ways to embed. Other such code is passed over."""
    family = vision_family(hf_config)
    sees = family is not None and not family.is_text_first
    return (sees or pooling is not None) and bool(hf_config.get("auto_map"))


def _needs_plain_weights(source: ModelSource, hf_config: dict[str, Any], reason: str) -> InvalidRequest:
    """The quantised model may be its maker's only release, as gpt-oss is."""
    method = quantization_method(quantization_settings(hf_config)[0])
    recipe = ""
    if config_class := _DEQUANTIZERS.get(method):
        recipe = (
            " To make one, load it in transformers with "
            f"quantization_config={config_class}(dequantize=True), and call "
            "save_pretrained(folder, save_original_format=False)."
        )
    return InvalidRequest(
        f"{reason}, so it needs transformers' modules, on which lazyengine cannot run its quantised weights "
        f'({method}). Pass a copy with 16-bit weights, with model_impl="auto" and no quantization.{recipe}'
    )
