"""A PEFT LoRA, which is merged into the weights as they are read. It costs a lease nothing."""

from __future__ import annotations

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lazyengine.errors import InvalidRequest
from lazyengine.validation import as_float, brief
from lazyengine.weights.checkpoint import (
    ADAPTER_CONFIG,
    ModelSource,
    TensorOnDisk,
    quantization_settings,
    read_header,
    read_json,
)

_WEIGHTS = "adapter_model.safetensors"
_NAME = re.compile(r"(?:base_model\.model\.)?(.+?)(?:\.(lora_.+))?")
_MEDIA = re.compile(r"vision|visual|audio|multi_modal")
# These are applied, or decide only how the adapter was trained and which tensors it holds.
_KNOWN = frozenset(
    {"alpha_pattern", "lora_alpha", "r", "rank_pattern", "use_dora", "use_rslora", "peft_type"}
    | {"auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision", "task_type"}
    | {
        "bias",
        "exclude_modules",
        "layers_pattern",
        "layers_to_transform",
        "modules_to_save",
        "target_modules",
    }
    | {
        "eva_config",
        "init_lora_weights",
        "lora_dropout",
        "megatron_core",
        "qalora_group_size",
        "runtime_config",
    }
)
# Other ways to start an adapter also change the base weights, which it then needs.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_REMEDY = "Merge it with PEFT's merge_and_unload(), save that, and pass the folder as the model."


@dataclass(frozen=True, eq=False)
class _Merged(TensorOnDisk):
    """Rows of a matrix that starts at ``origin``, plus ``up @ down``. DoRA then sets each row's length.

    ``rows`` moves the offset alone, so its distance from ``origin`` says which rows of ``up`` apply.
    """

    origin: int
    up: Tensor
    down: Tensor
    lengths: Tensor | None

    def read_into(self, out: Tensor, first_row: int) -> None:
        super().read_into(rows := torch.empty(out.shape), first_row)
        first = first_row + (self.offset - self.origin) // (self.shape[1] * self.dtype.itemsize)
        rows.addmm_(self.up[first : first + len(rows)], self.down)
        if self.lengths is not None:
            rows *= (self.lengths[first : first + len(rows)] / rows.norm(dim=1))[:, None]
        out.copy_(rows)


class Adapter:
    def __init__(self, source: ModelSource) -> None:
        self.source = source
        path = source.fetch([ADAPTER_CONFIG]) / ADAPTER_CONFIG
        if not path.is_file():
            raise InvalidRequest(f"{source.name} has no {ADAPTER_CONFIG}. Pass a LoRA that PEFT has saved.")
        self._config = config = read_json(path)
        lacking = [name for name, value in config.items() if value and name not in _KNOWN]
        if config.get("peft_type") != "LORA":
            lacking.append("peft_type")
        if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
            lacking.append("init_lora_weights")
        if lacking:
            raise self.refusal(f"sets {lacking[-1]} to {brief(config.get(lacking[-1]))}")

    @property
    def base(self) -> ModelSource:
        if not (name := self._config.get("base_model_name_or_path")):
            raise InvalidRequest(f"{self.source.name} names no base model. Pass that, and this as adapter=.")
        # It is often a quantised copy, or a folder on the machine that did the training.
        remedy = f"pass the original model, with adapter={self.source.name!r}."
        try:
            base = ModelSource.of(name, self._config.get("revision"), self.source.token)
            config = base.read_config()
        except InvalidRequest as error:
            raise InvalidRequest(
                f"The base of the adapter {self.source.name} cannot be read. {error} Or {remedy}"
            ) from error
        if quantization_settings(config):
            raise InvalidRequest(f"{self.source.name} adapts {name}, which is quantised. Instead, {remedy}")
        return base

    @property
    def has_tokenizer(self) -> bool:
        return (self.source.fetch(["tokenizer_config.json"]) / "tokenizer_config.json").is_file()

    def digest(self) -> bytes:
        """Of its settings and weights, since training saves new ones under the same name."""
        digest = hashlib.sha256(ascii(self._config).encode())
        with self._weights.open("rb") as file:
            while piece := file.read(1 << 20):
                digest.update(piece)
        return digest.digest()

    @cached_property
    def _weights(self) -> Path:
        path = self.source.fetch([_WEIGHTS]) / _WEIGHTS
        if not path.is_file():
            raise InvalidRequest(f"{self.source.name} lacks {_WEIGHTS}. Save it again with a recent PEFT.")
        return path

    def apply(
        self, stored: dict[str, TensorOnDisk], plain: Callable[[str], str], tied: bool
    ) -> dict[str, TensorOnDisk]:
        """A checkpoint's tensors with the adapter in them. ``plain`` spells equivalent names alike."""
        path = self._weights
        stored = {plain(name): tensor for name, tensor in stored.items()}
        factors: defaultdict[str, dict[str, TensorOnDisk]] = defaultdict(dict)
        held = {name: tensor for name, tensor in read_header(path).items() if not _MEDIA.search(name)}
        # Sharded training can save a file without tensors, or tensors without values.
        if not held or any(0 in tensor.shape for tensor in held.values()):
            raise InvalidRequest(
                f"{path} is empty or incomplete for the text model, which is all that runs. Gather the "
                "adapter's weights and save it again."
            )
        for name, tensor in held.items():
            module, part = _NAME.fullmatch(name.replace(".base_layer.", ".")).groups()  # type: ignore[union-attr]
            if tied and re.search(r"\b(lm_head|embed_tokens)\b", module):
                raise self.refusal(f"changes {module}, which this model ties to another table")
            if part is not None:
                factors[module][part.removesuffix(".weight")] = tensor
            else:
                self._check_fit(module, stored.get(plain(module)), tensor.shape)
                stored[plain(module)] = tensor
        for module, parts in factors.items():
            name = plain(f"{module}.weight")
            stored[name] = self._merge(module, stored.get(name), parts)
        return stored

    def _merge(self, module: str, base: TensorOnDisk | None, parts: dict[str, TensorOnDisk]) -> TensorOnDisk:
        is_dora = bool(self._config.get("use_dora"))
        factors = {"lora_A", "lora_B", "lora_magnitude_vector"} if is_dora else {"lora_A", "lora_B"}
        if parts.keys() == {"lora_embedding_A", "lora_embedding_B"}:
            up, down = parts["lora_embedding_A"].read().float().T, parts["lora_embedding_B"].read().float().T
        elif parts.keys() == factors:
            up, down = parts["lora_B"].read().float(), parts["lora_A"].read().float()
        else:
            raise self.refusal(f"has {', '.join(sorted(parts))} for {module}")
        self._check_fit(module, base, (len(up), *down.shape[1:]))
        assert base is not None
        rank = len(down)
        scale = self._alpha(module) / (math.sqrt(rank) if self._config.get("use_rslora") else rank)
        lengths = parts["lora_magnitude_vector"].read().float() if is_dora else None
        return _Merged(base.path, base.offset, base.dtype, base.shape, base.offset, up * scale, down, lengths)

    def _alpha(self, module: str) -> float:
        patterns: dict[str, Any] = self._config.get("alpha_pattern") or {}
        own = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
        return as_float("lora_alpha", next(own, self._config.get("lora_alpha", 8)))

    def _check_fit(self, name: str, base: TensorOnDisk | None, shape: tuple[int, ...]) -> None:
        if base is None or base.shape != shape:
            found = "has no such tensor" if base is None else f"has {base.shape}"
            raise InvalidRequest(
                f"{self.source.name} makes {name} of the shape {shape}, and the model {found}. Pass the "
                f"model that it was trained on, named as {self._config.get('base_model_name_or_path')!r}."
            )

    def refusal(self, what: str) -> InvalidRequest:
        return InvalidRequest(
            f"The adapter {self.source.name} {what}, which lazyengine cannot merge. {_REMEDY}"
        )


def find_adapter(model: ModelSource, adapter: object) -> tuple[ModelSource, Adapter | None]:
    """The base model and its adapter, if ``adapter`` is given or ``model`` is one."""
    if adapter is not None:
        return model, Adapter(ModelSource.of(adapter, None, model.token, "adapter"))
    if model.is_adapter:
        return (found := Adapter(model)).base, found
    return model, None
