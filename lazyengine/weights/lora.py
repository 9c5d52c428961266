"""Finds a PEFT LoRA and its base. It is merged as the weights are read, and so costs a lease nothing."""

from __future__ import annotations

import hashlib
import logging
from dataclasses import replace
from pathlib import Path

from lazyengine.errors import InvalidRequest
from lazyengine.host.cached_property import cached_property
from lazyengine.validation import brief
from lazyengine.weights.checkpoint import (
    ADAPTER_CONFIG,
    ModelSource,
    find_weights,
    quantization_settings,
    read_json,
)
from lazyengine.weights.quant.widen import fp8_format
from lazyengine.weights.tensors import TensorOnDisk, read_tensors

logger = logging.getLogger("lazyengine")
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# These are applied, or decide only how the adapter was trained and which tensors it holds.
_KNOWN = frozenset(
    {"alpha_pattern", "lora_alpha", "r", "rank_pattern", "use_dora", "use_rslora", "peft_type"}
    | {"auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision", "task_type"}
    | {"bias", "exclude_modules", "layers_pattern", "layers_to_transform", "lora_bias", "modules_to_save"}
    | {"ensure_weight_tying", "target_modules", "target_parameters", "trainable_token_indices"}
    | {"corda_config", "eva_config", "init_lora_weights", "loftq_config", "lora_dropout", "runtime_config"}
    | {"fan_in_fan_out", "megatron_config", "megatron_core", "qalora_group_size"}
)
# Other ways to start an adapter also change the base weights, which it then needs.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
# These change what the factors mean.
_VARIANTS = ("kasa_config", "use_bdlora", "use_qalora")
# No weights could stand for these, so PEFT cannot merge them either.
_LIVE_OPTIONS = ("alora_invocation_tokens", "arrow_config", "layer_replication")
_LIVE_TYPES = frozenset(
    {"ADAPTION_PROMPT", "CARTRIDGE", "CPT", "POLY", "XLORA"}
    | {"MULTITASK_PROMPT_TUNING", "PREFIX_TUNING", "PROMPT_TUNING", "P_TUNING"}
)
MERGE_FIRST = "Merge it with PEFT's merge_and_unload(), save that, and pass the folder as the model."
CANNOT_BE_MERGED = "Nor can PEFT: run it with PEFT itself, or train a plain LoRA."


class Adapter:
    """An adapter's files. Building it reads only its config, and refuses what that shows to be unusable."""

    def __init__(self, source: ModelSource, further_down: str = "say where with subfolder=") -> None:
        """``further_down`` is the remedy for an adapter whose files lie in a subfolder."""
        self.source = source
        if (path := source.find(ADAPTER_CONFIG)) is None:
            raise InvalidRequest(
                f"{source} has no {ADAPTER_CONFIG}. Pass a LoRA that PEFT has saved. If its files are "
                f"further down, {further_down}."
            )
        self.config = read_json(path)
        self._check_options()

    def _check_options(self) -> None:
        config = self.config

        def refusal(option: str, remedy: str) -> InvalidRequest:
            return self.refusal(f"sets {option} to {brief(config.get(option))}", remedy)

        if (kind := str(config.get("peft_type"))) != "LORA":
            raise refusal("peft_type", CANNOT_BE_MERGED if kind in _LIVE_TYPES else MERGE_FIRST)
        for option in filter(config.get, _LIVE_OPTIONS + _VARIANTS):
            raise refusal(option, CANNOT_BE_MERGED if option in _LIVE_OPTIONS else MERGE_FIRST)
        start = config.get("init_lora_weights") or False
        if (start.lower() if isinstance(start, str) else start) not in _PLAIN_STARTS:
            raise refusal("init_lora_weights", MERGE_FIRST)
        if unknown := [name for name, value in config.items() if value and name not in _KNOWN]:
            logger.warning(
                "lazyengine ignores %s in the config of the adapter %s.", brief(unknown), self.source
            )

    @property
    def base(self) -> ModelSource:
        """The model that it names. That is often a quantised copy, or a folder where it was trained."""
        source = self.source
        argument = f"adapter={source.name!r}"
        if source.subfolder:
            argument += f", subfolder={source.subfolder!r}"
        remedy = f"Pass an unquantised copy of the base as the model, with {argument}."
        if not source.is_local and source.find("config.json"):
            remedy += (
                f" If {source} also holds weights with the adapter merged in, download it to a folder and "
                f"delete {ADAPTER_CONFIG}."
            )
        if not (name := self.config.get("base_model_name_or_path")):
            raise InvalidRequest(f"The adapter {source} names no base model. {remedy}")
        try:
            base = ModelSource.of(name, self.config.get("revision"), source.token)
            config = base.read_config()
        except InvalidRequest as error:
            raise InvalidRequest(
                f"The base of the adapter {source} cannot be read. {error} {remedy}"
            ) from error
        if quantization_settings(config) and fp8_format(name, config) is None:
            raise InvalidRequest(f"{source} adapts {name}, which is quantised. {remedy}")
        return base

    @property
    def rank(self) -> int:
        """The highest that its config gives any module."""
        return int(max([self.config.get("r") or 0, *(self.config.get("rank_pattern") or {}).values()]))

    def download(self) -> Path:
        """The folder that then holds its config and weights."""
        return self._weights.parent

    @cached_property
    def tensors(self) -> dict[str, TensorOnDisk]:
        """Downloads them if need be."""
        return {name: tensor for name, tensor in read_tensors(self._weights).items() if tensor.is_float}

    def digest(self) -> bytes:
        """Of its settings and weights, since training saves new ones under the same name."""
        digest = hashlib.sha256(ascii(self.config).encode())
        with self._weights.open("rb") as file:
            while piece := file.read(1 << 20):
                digest.update(piece)
        return digest.digest()

    @cached_property
    def _weights(self) -> Path:
        for name in _WEIGHTS:
            if path := self.source.find(name, quiet=False):
                return path
        raise InvalidRequest(
            f"{self.source} lacks {' and '.join(_WEIGHTS)}. Download or save the adapter again. If the "
            f"folder holds a merged model, delete its {ADAPTER_CONFIG}."
        )

    def refusal(self, what: str, remedy: str = MERGE_FIRST) -> InvalidRequest:
        return InvalidRequest(f"The adapter {self.source} {what}, which lazyengine cannot merge. {remedy}")


def find_adapter(
    model: ModelSource, adapter: object, subfolder: object = None
) -> tuple[ModelSource, Adapter | None]:
    """The base model and its adapter, if ``adapter`` is given or ``model`` holds one.

    ``subfolder`` is the adapter's if there is one, as in PEFT, and otherwise the model's.
    """
    if adapter is not None:
        base = model
        found = Adapter(ModelSource.of(adapter, None, model.token, "adapter", subfolder))
    else:
        model = ModelSource.of(model.name, model.revision, model.token, subfolder=subfolder)
        if not model.find(ADAPTER_CONFIG):
            return model, None
        found = Adapter(model)
        # transformers' rule. On the Hub, the weights beside an adapter often have it merged in already.
        if model.is_local and model.find("config.json") and find_weights(model):
            logger.warning(
                "%s holds a model and an adapter, which is merged into it. If those weights already include "
                "the adapter, delete %s.",
                *(model, ADAPTER_CONFIG),
            )
            return model, found
        base = found.base
    if base.find(ADAPTER_CONFIG) and base.describe() != found.source.fetch([]):
        logger.warning("The adapter in %s is left out: %s takes its place.", base, found.source)
    return base, found


def find_tokenizer(base: ModelSource, adapter: Adapter | None) -> ModelSource:
    """The adapter's before the base's. Of each, a subfolder's before that of the folder above."""
    owners = [base] if adapter is None else [adapter.source, base]
    places = [place for owner in owners for place in (owner, replace(owner, subfolder=""))]
    *first, last = dict.fromkeys(places)
    return next((place for place in first if place.find("tokenizer_config.json")), last)
