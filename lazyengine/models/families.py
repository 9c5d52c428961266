"""Turns a config.json into a description. An option that we do not implement is refused, never ignored."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from lazyengine.errors import InvalidRequest
from lazyengine.models.spec import Attention, Gated, LayerSpec, ModelSpec

# Kinds whose frequencies do not depend on the sequence's length.
_ROPES = ("default", "linear", "llama3", "yarn")
_SIZES = (
    "head_dim",
    "hidden_size",
    "intermediate_size",
    "max_position_embeddings",
    "num_attention_heads",
    "num_hidden_layers",
    "num_key_value_heads",
    "sliding_window",
    "vocab_size",
)
# Options that change the mathematics in other code that reads these families' configs.
_FOREIGN_OPTIONS = (
    "attn_logit_softcapping",
    "dual_chunk_attention_config",
    "final_logit_softcapping",
    "per_layer_config",
    "rope_interleaved",
    "use_bidirectional_attention",
)


class Unsupported(InvalidRequest):
    """The config is sound, but our decoder does not implement it."""


def _layer(config: Any, mlp_bias: bool = False, **mixer: Any) -> LayerSpec:
    heads = config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    attention = Attention(heads, config.num_key_value_heads or heads, size, **mixer)
    return LayerSpec(attention, Gated(config.intermediate_size, mlp_bias))


def _window(config: Any, index: int) -> int:
    return (config.sliding_window or 0) if config.layer_types[index] == "sliding_attention" else 0


def _llama(config: Any, index: int) -> LayerSpec:
    return _layer(config, config.mlp_bias, qkv_bias=config.attention_bias, out_bias=config.attention_bias)


def _mistral(config: Any, index: int) -> LayerSpec:
    return _layer(config, window=config.sliding_window or 0)


def _qwen2(config: Any, index: int) -> LayerSpec:
    return _layer(config, window=_window(config, index), qkv_bias=True)


def _qwen3(config: Any, index: int) -> LayerSpec:
    bias = config.attention_bias
    return _layer(config, window=_window(config, index), qkv_bias=bias, out_bias=bias, head_norm=True)


FAMILIES: dict[str, Callable[[Any, int], LayerSpec]] = {
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
}


def describe(name: str, settings: dict[str, Any]) -> ModelSpec:
    """The model that the ``settings`` of a config.json define. ``name`` is for errors."""
    family = settings.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise Unsupported(f"{name} has the model_type {family!r}. Use a model of {', '.join(FAMILIES)}.")
    try:
        if (unsupported := _foreign(settings)) is None:
            config = AutoConfig.for_model(**settings)
            _check_sizes(config)
            layers = tuple(FAMILIES[family](config, index) for index in range(config.num_hidden_layers))
            unsupported = _unsupported(config, settings, layers)
        if unsupported is None:
            return ModelSpec(
                vocabulary=config.vocab_size,
                hidden=config.hidden_size,
                eps=float(config.rms_norm_eps),
                tied=config.tie_word_embeddings,
                max_positions=_max_positions(config),
                angles=_angles(config, layers[0].mixer.head_size),
                layers=layers,
            )
    except Exception as error:  # transformers' validators raise many types, and miss some values
        raise InvalidRequest(f"The config.json of {name} is not valid ({error}). Mend it.") from error
    raise Unsupported(f"{name} uses {unsupported}, which lazyengine lacks. Use a model without it.")


def _check_sizes(config: Any) -> None:
    for size in _SIZES:
        if (value := getattr(config, size, None)) is not None and value < 1:
            raise ValueError(f"{size} is {value}")
    if config.num_attention_heads % config.num_key_value_heads:
        raise ValueError("num_attention_heads is no multiple of num_key_value_heads")


def _foreign(settings: dict[str, Any]) -> str | None:
    """A sign that the model only borrows its family's name."""
    known = {f"{family}forcausallm" for family in FAMILIES}
    if others := [name for name in settings.get("architectures") or () if name.lower() not in known]:
        return f"the architecture {others[0]}"
    if quantised := settings.get("quantization_config") or settings.get("quantization"):
        return f"quantised weights ({quantised.get('quant_method', 'of an unnamed kind')})"
    if any(isinstance(value, dict) for value in (settings.get("rope_parameters") or {}).values()):
        return "a rope for each kind of layer"
    return next((option for option in _FOREIGN_OPTIONS if settings.get(option)), None)


def _unsupported(config: Any, settings: dict[str, Any], layers: tuple[LayerSpec, ...]) -> str | None:
    rope, head_size = config.rope_parameters, layers[0].mixer.head_size
    kinds = ["sliding_attention" if layer.mixer.window else "full_attention" for layer in layers]
    window = settings.get("use_sliding_window", True) and settings.get("sliding_window")
    checks = {
        f"hidden_act={config.hidden_act!r}": config.hidden_act not in ("silu", "swish"),
        f"rope_type={rope.get('rope_type')!r}": rope.get("rope_type") not in _ROPES,
        "partial_rotary_factor": (rope.get("partial_rotary_factor") or 1) != 1,
        f"layer_types that a {config.model_type} does not have": (settings.get("layer_types") or kinds)
        != kinds,
        "a sliding_window in a llama": config.model_type == "llama"
        and 0 < (window or 0) < config.max_position_embeddings,
        "attention that is not causal": settings.get("is_causal") is False,
        f"a head size of {head_size}": head_size % 2 or head_size > 256,
    }
    return next((what for what, used in checks.items() if used), None)


def _max_positions(config: Any) -> int:
    rope, limit = config.rope_parameters, config.max_position_embeddings
    if rope["rope_type"] == "yarn" and rope.get("factor"):
        # Qwen's model cards switch YaRN on by adding it to a config whose limit stays as it was.
        limit = max(limit, int(rope["factor"] * rope["original_max_position_embeddings"]))
    return limit


def _angles(config: Any, head_size: int) -> Callable[[torch.Tensor, int], None]:
    rope = config.rope_parameters
    if rope["rope_type"] == "default":
        frequencies, gain = 1 / rope["rope_theta"] ** (torch.arange(0, head_size, 2) / head_size), 1.0
    else:
        frequencies, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)

    def fill(out: torch.Tensor, first: int) -> None:
        turns = torch.outer(torch.arange(first, first + len(out)).float(), frequencies.float())
        torch.cat([turns.cos(), turns.sin()], dim=1, out=out).mul_(gain)

    return fill
