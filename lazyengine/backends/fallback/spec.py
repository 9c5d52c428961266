"""What transformers would build from a config.json, found out before any weight is read."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from lazyengine.backends.fallback.merge import outline
from lazyengine.core.padded_scheduler import Batching
from lazyengine.errors import InvalidRequest, LazyEngineError
from lazyengine.host.gpu import without_starting_cuda
from lazyengine.internals.transformers import (
    build_from_config,
    check_transformers,
    has_model_for,
    has_own_decode_loop,
    is_recurrent,
    layer_configs,
    per_layer_settings,
)
from lazyengine.weights.checkpoint import QUANTIZATION_KEYS, ModelSource
from lazyengine.weights.lora import Adapter
from lazyengine.weights.merge_plan import plan_merge
from lazyengine.weights.pooling_spec import PoolingSpec
from lazyengine.weights.quant.assemble import CheckpointFormat
from lazyengine.weights.quant.widen import fp8_format

_LENGTHS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")
_AUTO_CLASSES = ("AutoModelForImageTextToText", "AutoModelForCausalLM", "AutoModelForSeq2SeqLM")
_OTHER_USES = 'Use a language model. To embed text with an encoder, pass runner="pooling".'

# Model types with limits that nothing in their classes shows.
# Padding changes their answers.
_UNPADDED = {"git", "kosmos-2.5", "llama4", "llama4_text"}
# Any other sequence in the batch changes their answers, for example because the state lies in the modules.
_UNBATCHED = {"recurrent_gemma", "reformer", "rwkv"}
# Their answers change if the tokens generated so far are prefilled in one pass with the prompt.
_REPLAYED = {"cpmant", "fsmt", "moshi", "paligemma", "xlm", "xlnet"}


@dataclass(frozen=True)
class FallbackSpec:
    """What is known of a model's modules before they are loaded.

    Attributes:
        hub_options: The keywords for each ``from_pretrained``.
        max_positions: The context that the config states, if it states one.
        parameters: The number of parameters that each token passes through.
        vision_parameters: The same for each patch of an image. 0 if the model takes no images.
        cache_values: An estimate of the numbers that are cached for each token.
        keeps_logits: A pass can leave out the logits of all tokens but the last.
        pooling: None for a model that generates.
        fp8: The checkpoint's format, if its weights are widened as they load. ``config`` does not show it.
    """

    source: ModelSource
    hub_options: dict[str, Any] = field(repr=False)
    model_class: Any
    config: Any = field(repr=False)
    vocabulary: int
    max_positions: int | None
    depth: int
    width: int
    parameters: int
    vision_parameters: int
    cache_values: int
    keeps_logits: bool
    recurrent: bool
    batching: Batching
    pooling: PoolingSpec | None = None
    fp8: CheckpointFormat | None = None

    @property
    def has_encoder(self) -> bool:
        return bool(self.config.is_encoder_decoder)

    @property
    def replays(self) -> bool:
        """Whether an answer is resumed by decoding its tokens again, one at a time."""
        return self.config.model_type in _REPLAYED


def inspect_model(
    source: ModelSource,
    settings: dict[str, Any],
    adapter: Adapter | None,
    trust_remote_code: bool,
    pooling: PoolingSpec | None = None,
) -> FallbackSpec:
    """The model that the ``settings`` of a config.json define, or the reason why it cannot run."""
    # Not in the caller's thread, where `spaces` sends every torch op through Python.
    with ThreadPoolExecutor(1) as thread, translating_errors(source):
        return thread.submit(_inspect, source, settings, adapter, trust_remote_code, pooling).result()


@contextlib.contextmanager
def translating_errors(source: ModelSource) -> Iterator[None]:
    """Surrounds what transformers does at load, so that it starts no CUDA and fails with our error."""
    try:
        with without_starting_cuda():
            yield
    except (LazyEngineError, MemoryError):
        raise
    except Exception as error:  # a model's code can raise anything
        cause = " ".join(str(error).split())[:400]
        if "trust_remote_code" in str(error):
            raise _needs_trust(source) from error
        raise InvalidRequest(
            f"transformers {transformers.__version__} cannot load {source.name} ({type(error).__name__}: "
            f"{cause}). Check the model's files, or install what it needs."
        ) from error


def _needs_trust(source: ModelSource) -> InvalidRequest:
    return InvalidRequest(
        f"{source.name} needs the repository's own code. Pass trust_remote_code=True if you trust that."
    )


def _inspect(
    source: ModelSource,
    settings: dict[str, Any],
    adapter: Adapter | None,
    trust: bool,
    pooling: PoolingSpec | None,
) -> FallbackSpec:
    check_transformers("fallback")
    family = settings.get("model_type")
    if not settings.get("auto_map") and not (
        isinstance(family, str) and family in transformers.CONFIG_MAPPING
    ):
        raise InvalidRequest(
            f"{source.name} has the model_type {family!r}, which transformers {transformers.__version__} "
            "does not know. Upgrade transformers, or use another model."
        )
    hub_options = source.hub_options(trust)
    config = transformers.AutoConfig.from_pretrained(source.name, **hub_options)
    _forget_quantization(config)
    with torch.device("meta"):
        module = (
            _build(source, config, trust)
            if pooling is None
            else _build_pooling(source, config, trust, pooling)
        )
    if pooling is None:
        _check_generates(source, module)
    text = module.config.get_text_config(decoder=True)
    accepted = set(inspect.signature(module.forward).parameters)
    tables = (module.get_input_embeddings(), module.get_output_embeddings())
    sizes = [getattr(table, "num_embeddings", 0) or getattr(table, "out_features", 0) for table in tables]
    resized = adapter and plan_merge(adapter, outline(module)).vocabulary
    vision = _vision_parameters(module, accepted) if pooling is None else 0
    if vision:
        check_transformers("images")
    depth = _first(text, "num_hidden_layers", "num_layers") or 1
    width = _first(text, "hidden_size") or 1
    return FallbackSpec(
        source,
        hub_options,
        type(module),
        config,
        vocabulary=resized or max(*sizes, _first(text, "vocab_size") or 0),
        max_positions=_max_positions(module, text),
        depth=depth,
        width=width,
        parameters=module.num_parameters() - vision,
        vision_parameters=vision,
        cache_values=_cache_values(text, depth, width),
        keeps_logits="logits_to_keep" in accepted,
        recurrent=pooling is None and is_recurrent(module, text),
        batching=_batching(module, text, accepted) if pooling is None else _pooling_batching(text, pooling),
        pooling=pooling,
        fp8=fp8_format(source.name, settings),
    )


def _forget_quantization(config: Any) -> None:
    """transformers would otherwise put modules of its own in the place of the quantised ones."""
    for level in filter(None, (config, getattr(config, "text_config", None))):
        for key in QUANTIZATION_KEYS:
            if getattr(level, key, None):
                delattr(level, key)


def _build(source: ModelSource, config: Any, trust: bool) -> Any:
    """The class that was saved, or else the one that transformers picks for generating."""
    own = getattr(config, "auto_map", None) or {}
    own_classes = [name for name in (*_AUTO_CLASSES, "AutoModel") if name in own]
    if own_classes and trust:
        config.name_or_path = source.name
        return getattr(transformers, own_classes[0]).from_config(
            config, trust_remote_code=True, code_revision=source.revision
        )
    saved = next(iter(config.architectures or ()), "")
    if (known := getattr(transformers, saved, None)) and isinstance(config, known.config_class):
        return build_from_config(known, config)
    if own_classes:
        raise _needs_trust(source)
    # For an encoder-decoder, the causal class is its decoder alone.
    names = [name for name in _AUTO_CLASSES if not (config.is_encoder_decoder and "Causal" in name)]
    for auto in (getattr(transformers, name) for name in names):
        if has_model_for(auto, config):
            return auto.from_config(config, trust_remote_code=False)
    raise InvalidRequest(f"{source.name} is a {config.model_type}, which generates no text. {_OTHER_USES}")


def _build_pooling(source: ModelSource, config: Any, trust: bool, pooling: PoolingSpec) -> Any:
    """The classifier, or the model without any head. Of an encoder-decoder, only the encoder."""
    name = "AutoModelForSequenceClassification" if pooling.classifies else "AutoModel"
    auto = getattr(transformers, name)
    if trust and name in (getattr(config, "auto_map", None) or ()):
        config.name_or_path = source.name
        module = auto.from_config(config, trust_remote_code=True, code_revision=source.revision)
    elif pooling.modes and has_model_for(transformers.AutoModelForTextEncoding, config):
        module = transformers.AutoModelForTextEncoding.from_config(config, trust_remote_code=False)
    else:
        module = auto.from_config(config, trust_remote_code=False)
    if module.main_input_name != "input_ids":
        raise InvalidRequest(f"{source.name} reads {module.main_input_name}. Use a model of text.")
    return module


def _check_generates(source: ModelSource, module: Any) -> None:
    kind = type(module)
    if not isinstance(module, transformers.GenerationMixin):
        lack = "generates no text"
    elif module.main_input_name != "input_ids":
        lack = f"reads {module.main_input_name}, not a text prompt"
    elif has_own_decode_loop(kind):
        lack = "generates in a way of its own, not one token after another"
    else:
        return
    raise InvalidRequest(f"{source.name} is a {kind.__name__}, which {lack}. {_OTHER_USES}")


def _first(config: Any, *names: str) -> int | None:
    """The first of these sizes that the config has."""
    sizes = (getattr(config, name, None) for name in names if name not in per_layer_settings(config))
    return next((size for size in sizes if isinstance(size, int) and size > 0), None)


def _max_positions(module: Any, text: Any) -> int | None:
    """RoBERTa and its kin count positions from past their padding token."""
    limit = _first(text, *_LENGTHS)
    table = getattr(getattr(module.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return limit if limit is None or padding is None else limit - padding - 1


def _vision_parameters(module: Any, accepted: set[str]) -> int:
    if "image" not in module.input_modalities and "pixel_values" not in accepted:  # some do not list it
        return 0
    named = module.named_parameters()
    return max(1, sum(weight.numel() for name, weight in named if "vision" in name or "visual" in name))


def _cache_values(text: Any, depth: int, width: int) -> int:
    """The numbers cached for a token, if every layer kept keys and values. Few models cache more."""
    total = 0
    for layer in layer_configs(text, depth):
        heads = _first(layer, "num_attention_heads") or 1
        size = _first(layer, "qk_head_dim", "head_dim") or max(1, width // heads)
        total += 2 * (_first(layer, "num_key_value_heads") or heads) * size
    return total


def has_longrope(config: Any) -> bool:
    return "longrope" in str(getattr(config.get_text_config(decoder=True), "rope_parameters", ""))


def _pooling_batching(text: Any, pooling: PoolingSpec) -> Batching:
    """Padding goes on the right. A decoder's classifier needs a token for it, to find where a row ends."""
    is_blind = pooling.classifies and getattr(text, "pad_token_id", None) is None
    return Batching.NONE if is_blind else Batching.ANY_LENGTH


def _batching(module: Any, text: Any, accepted: set[str]) -> Batching:
    if module.config.model_type in _UNBATCHED | _REPLAYED:
        return Batching.NONE
    if module.config.model_type in _UNPADDED or module.is_remote_code():
        return Batching.SAME_LENGTH
    if has_longrope(text):  # a batch's longest row picks the rope
        return Batching.SAME_LENGTH
    if module.config.is_encoder_decoder:
        return Batching.SAME_ANSWER_LENGTH
    if is_recurrent(module, text) or not {"attention_mask", "position_ids"} <= accepted:
        return Batching.SAME_LENGTH
    return Batching.ANY_LENGTH
