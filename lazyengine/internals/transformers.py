"""The private names of transformers, for its modules and its processors."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from lazyengine.internals.names import require

_TESTED = "5.17 to 5.27"
_GEMMA4_TORCHVISION = "transformers.models.gemma4.image_processing_gemma4"
_GEMMA4_PILLOW = "transformers.models.gemma4.image_processing_pil_gemma4"
_NAMES = {
    "fallback": (
        "transformers:PreTrainedModel._from_config",
        "transformers:AutoModelForCausalLM._model_mapping",
        "transformers:PreTrainedModel._can_compile_fullgraph",
        "transformers:GenerationMixin._sample",
        "transformers:GenerationMixin._supports_default_dynamic_cache",
        "transformers:GenerationMixin._update_model_kwargs_for_generation",
        "transformers:PreTrainedConfig.is_heterogeneous",
        "transformers:PreTrainedConfig.per_layer_attributes",
        "transformers:PreTrainedConfig.per_layer_config",
        "conv_states in transformers.cache_utils:LinearAttentionLayer",
    ),
    "dummy weights": ("transformers.initialization:no_init_weights",),
    "rwkv": ("transformers:RwkvModel._rescale_layers", "layers_are_rescaled in transformers:RwkvModel"),
    "images": (
        "transformers.processing_utils:ProcessorMixin.valid_processor_kwargs",
        "transformers.image_processing_utils:BaseImageProcessor.valid_kwargs",
    ),
    "generation config": ("transformers:GenerationMixin._prepare_generation_config",),
    "gemma4 images": (_GEMMA4_PILLOW,),
    "crops": (
        "transformers:ProcessorMixin.check_argument_for_proper_class",
        "transformers:ProcessorMixin.get_attributes",
        "transformers:ProcessorMixin.get_text_with_replacements",
    ),
}


def check_transformers(feature: str) -> None:
    require("transformers", _TESTED, _NAMES[feature])


@contextlib.contextmanager
def forks_keep_default_dtype() -> Iterator[None]:
    """A process that is forked during the block gets the default dtype from before it.

    transformers changes that for all threads while it builds modules, and a fork would never change it back.
    """
    dtypes = _dtypes_for_forks()
    dtypes.append(torch.get_default_dtype())
    try:
        yield
    finally:
        dtypes.pop()


@functools.cache
def _dtypes_for_forks() -> list[torch.dtype]:
    """It has an item for each open block. Only the first was surely read outside a build."""
    dtypes: list[torch.dtype] = []

    def restore() -> None:
        if dtypes:
            torch.set_default_dtype(dtypes[0])

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=restore)
    return dtypes


def build_from_config(model_class: Any, config: Any) -> Any:
    return model_class._from_config(config)


def build_uninitialized(model_class: Any, config: Any, dtype: Any) -> Any:
    """A model whose parameters are left unwritten."""
    check_transformers("dummy weights")
    from transformers.initialization import no_init_weights

    with no_init_weights():
        return model_class._from_config(config, dtype=dtype)


def has_model_for(auto_class: Any, config: Any) -> bool:
    return type(config) in auto_class._model_mapping


def has_own_decode_loop(model_class: Any) -> bool:
    usual = transformers.GenerationMixin
    return model_class.generate is not usual.generate or model_class._sample is not usual._sample


def is_recurrent(module: Any, config: Any) -> bool:
    """Whether any layer keeps something other than keys and values."""
    # `_is_stateful` is optional: transformers 5.23 has it, and 5.25 does not.
    if getattr(module, "_is_stateful", False) or not module._supports_default_dynamic_cache():
        return True
    layers = transformers.DynamicCache(config=config).layers
    return any(hasattr(layer, "conv_states") or _is_models_own(layer) for layer in layers)


def _is_models_own(cache_layer: Any) -> bool:
    """Such a layer may keep anything. DeepSeek-V4's in transformers 5.25 pool padding with real tokens."""
    return bool(type(cache_layer).__module__ != transformers.DynamicCache.__module__)


def takes_static_cache(module: Any) -> bool:
    """Whether its decoder is written for keys beyond the newest token, which the mask hides."""
    return any(getattr(part, "_can_compile_fullgraph", False) for part in (module, module.get_decoder()))


def masks_windows(module: Any) -> bool:
    """Whether its code makes masks for a sliding window or for chunks at all."""
    sources = {sys.modules.get(type(part).__module__) for part in module.modules()}
    makers = ("create_sliding_window_causal_mask", "create_chunked_causal_mask")
    return any(hasattr(source, maker) for source in sources for maker in makers)


def layer_configs(config: Any, depth: int) -> Any:
    """A config for each layer. Most models have the same for all."""
    return config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config] * depth


def per_layer_settings(config: Any) -> Any:
    """The names of the settings that differ between layers. Reading one from ``config`` raises."""
    return getattr(config, "per_layer_attributes", None) or ()


def next_inputs(module: Any, outputs: Any, inputs: dict[str, Any], has_encoder: bool) -> dict[str, Any]:
    """The cache, masks and positions for the pass that follows the one that gave ``outputs``."""
    return module._update_model_kwargs_for_generation(outputs, inputs, is_encoder_decoder=has_encoder)


def merge_generation_config(model: Any, given: Any, arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A call's ``arguments``, over its ``given`` config, over the model's, over transformers' defaults.

    It also returns the arguments that are no settings. Of ``model`` it needs only the two configs.
    """
    return transformers.GenerationMixin._prepare_generation_config(model, given, **arguments)


class PreparesGenerationConfig:
    """What a pipeline of transformers 5.17 asks of its model, beside the public names."""

    def _prepare_generation_config(
        self, generation_config: Any, **arguments: Any
    ) -> tuple[Any, dict[str, Any]]:
        return merge_generation_config(self, generation_config, arguments)


def processor_class(name: str) -> Any:
    """In transformers 5.20, Gemma 4's imports two helpers from the image processor that needs torchvision.

    Pillow's has the same two, and stands in for it during that import.
    """
    if name != "Gemma4Processor" or transformers.utils.is_torchvision_available():
        return getattr(transformers, name)
    check_transformers("gemma4 images")
    sys.modules[_GEMMA4_TORCHVISION] = importlib.import_module(_GEMMA4_PILLOW)
    try:
        return getattr(transformers, name)
    finally:
        sys.modules.pop(_GEMMA4_TORCHVISION, None)


def image_options(processor: Any) -> set[str]:
    """The keywords that a processor takes for its images. A repository's own processor may declare none."""
    of_processor = getattr(getattr(processor, "valid_processor_kwargs", None), "__annotations__", {})
    kinds = (of_processor.get("images_kwargs"), getattr(processor.image_processor, "valid_kwargs", None))
    return {name for kind in kinds for name in getattr(kind, "__annotations__", ())}


def rescale_rwkv_layers(module: Any) -> None:
    """Divide an RWKV model's weights in place, as its first pass would. Other models are left alone."""
    if module.config.model_type == "rwkv":
        check_transformers("rwkv")
    for part in module.modules():
        if hasattr(part, "_rescale_layers") and not part.layers_are_rescaled:
            part._rescale_layers()
