"""Turns the arguments of ``from_pretrained`` into an engine, and reads the model's two configs."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from lazyengine.errors import InvalidRequest
from lazyengine.host.gpu import without_starting_cuda
from lazyengine.internals.transformers import check_transformers
from lazyengine.transformers._engine import ModelEngine
from lazyengine.validation import OtherKeywords, field_of, short_cause, wrong_value
from lazyengine.weights.checkpoint import ModelSource, read_json
from lazyengine.weights.lora import find_adapter

logger = logging.getLogger("lazyengine")

# The fields of a model's config that the engine does not read, and which an app may therefore change.
_CHANGEABLE = ("use_cache", "bos_token_id", "eos_token_id", "pad_token_id")
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")
_BITS = {"int4": 4, "fp8": 8}
_KEEP = "To keep this model as it was, import its class from transformers."
_KNOWN = (
    *("dtype", "torch_dtype", "token", "use_auth_token", "revision", "subfolder", "trust_remote_code"),
    *("quantization_config", "load_in_4bit", "load_in_8bit", "config", "generation_config", *_CHANGEABLE),
)
# Where files and weights lie, and which kernels run. None changes an answer.
PLACEMENT = frozenset(
    {"device_map", "max_memory", "low_cpu_mem_usage", "offload_buffers", "offload_folder"}
    | {"offload_state_dict", "attn_implementation", "_attn_implementation", "use_flash_attention_2"}
    | {"experts_implementation", "use_kernels", "use_safetensors", "weights_only"}
    | {"cache_dir", "local_files_only", "resume_download"}
)
_OTHERS = OtherKeywords(
    unknown="from_pretrained() of lazyengine.transformers has no argument {name!r}.",
    refused="from_pretrained() of lazyengine.transformers cannot honour {name}={value}.",
    ignored=PLACEMENT,
    unsupported={
        **dict.fromkeys(("gguf_file", "state_dict", "variant", "proxies", "tp_plan", "rope_scaling"), ()),
        **dict.fromkeys(("force_download", "ignore_mismatched_sizes", "output_loading_info"), (False,)),
        **dict.fromkeys(("output_attentions", "output_hidden_states"), (False,)),
        "return_dict": (True,),
    },
    remedies={"gguf_file": "Pass the safetensors model that it was made from."},
    likeness=0.8,
)


def load(name: Any, arguments: dict[str, Any]) -> tuple[ModelEngine, Any, Any]:
    """The engine, the model's config and its generation config."""
    check_transformers("generation config")
    for key, value in arguments.items():
        if key not in _KNOWN:
            _OTHERS.check(key, value, _KNOWN)
    token = arguments.get("token", arguments.get("use_auth_token"))
    trust = bool(arguments.get("trust_remote_code"))
    named = ModelSource.of(name, arguments.get("revision"), token)
    source, adapter = find_adapter(named, None, arguments.get("subfolder"))
    config = _choose_config(_read_config(source, trust), arguments.get("config"))
    # As in transformers, these do not reach the generation config.
    config.update({key: arguments[key] for key in arguments.keys() & _CHANGEABLE})
    generation_config = arguments.get("generation_config") or _read_generation_config(source)
    quantization = _choose_quantization(arguments)
    options = {
        "model": name,
        "revision": named.revision,
        "subfolder": arguments.get("subfolder"),
        "runner": "generate",
        "hf_token": token,
        "trust_remote_code": trust,
        "dtype": arguments.get("dtype") or arguments.get("torch_dtype") or "auto",
        "quantization": quantization,
        # The app has its own tokenizer. The engine needs one only to set up a vision tower.
        "skip_tokenizer_init": not (sees_images(config) and any(map(source.find, _TOKENIZER_FILES))),
    }
    try:
        engine = ModelEngine(options, source, has_adapter=adapter is not None)
    except InvalidRequest as error:  # whose remedy may name arguments that only LLM has
        raise InvalidRequest(f"{error} {_KEEP}", field=error.field) from error
    if quantization is not None:
        logger.warning(
            "%s gets lazyengine's %s weights for bitsandbytes' %d bits, whose other settings do not apply.",
            *(source, quantization, _BITS[quantization]),
        )
    return engine, config, generation_config


def sees_images(config: Any) -> bool:
    return hasattr(config, "vision_config") or config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def _read_config(source: ModelSource, trust: bool) -> Any:
    source.describe()  # it has the better words for a missing file
    try:
        with without_starting_cuda():
            config = transformers.AutoConfig.from_pretrained(source.name, **source.hub_options(trust))
    except Exception as error:  # a repository's own code can raise anything
        raise InvalidRequest(
            f"transformers cannot read the config of {source} ({short_cause(error)}). Upgrade transformers, "
            "or pass trust_remote_code=True if the model has code of its own."
        ) from error
    if config.is_encoder_decoder:
        raise InvalidRequest(
            f"{source} is an encoder-decoder, which lazyengine.transformers does not run. Use "
            "lazyengine.LLM, or import this model's class from transformers."
        )
    return config


def _choose_config(saved: Any, given: Any) -> Any:
    """The engine reads config.json itself, so a config that differs from it would have no effect."""
    if given is None:
        return saved
    if not isinstance(given, transformers.PreTrainedConfig):
        raise wrong_value("config", given, "Leave it out: the model's own config.json is read.")
    before, after = saved.to_dict(), given.to_dict()
    changed = {key for key in before | after if before.get(key) != after.get(key) and key[0] != "_"}
    if changed := changed - {*_CHANGEABLE, "dtype"}:
        raise InvalidRequest(
            f"config changes {', '.join(sorted(changed))}, but lazyengine reads the model's own config.json. "
            "Leave it out, or save a copy of the model with that config.",
            field="config",
        )
    return given


def _read_generation_config(source: ModelSource) -> Any:
    if (path := source.find("generation_config.json")) is None:
        return transformers.GenerationConfig.from_model_config(source.read_config())
    return transformers.GenerationConfig.from_dict(read_json(path))


def _choose_quantization(arguments: Mapping[str, Any]) -> str | None:
    given = arguments.get("quantization_config")
    widths = arguments if given is None else given
    for ours, bits in _BITS.items():
        if field_of(widths, f"load_in_{bits}bit"):
            return ours
    if given is not None and not isinstance(given, transformers.BitsAndBytesConfig):
        raise InvalidRequest(
            f"quantization_config is a {type(given).__name__}, and lazyengine takes only a "
            "BitsAndBytesConfig. Leave it out for a checkpoint that is already quantised.",
            field="quantization_config",
        )
    return None
