"""Finds a model's files, in a folder or on the Hub, and lists the tensors in them."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from lazyengine.errors import InvalidRequest
from lazyengine.host.cached_property import cached_property
from lazyengine.validation import wrong_value
from lazyengine.weights.hub import HubSnapshot, open_snapshot
from lazyengine.weights.tensors import TensorOnDisk, read_tensors

ADAPTER_CONFIG = "adapter_config.json"
QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
MTP_PREFIXES = ("mtp.", "model.mtp.")
_MODELOPT_CONFIG = "hf_quant_config.json"
_INDEX = ".index.json"
# In transformers' order of preference. Each may be in shards, with an index in its place.
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    _WEIGHTS[0] + _INDEX,
    ADAPTER_CONFIG,
    _MODELOPT_CONFIG,
)
_INNER_WRAPPERS = "_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module"
# What training adds to tensors' names: torch.compile, FSDP and activation checkpointing at any depth, and
# at the start also DDP and DeepSpeed, Lightning Fabric, TRL's value head and PEFT.
WRAPPERS = (
    rf"^(?:(?:{_INNER_WRAPPERS}|module|_forward_module|pretrained_model|base_model\.model)\.)+",
    rf"(?<=\.)(?:(?:{_INNER_WRAPPERS})\.)+",
)
_WRAPPER = re.compile("|".join(WRAPPERS))
# The tensors of the text model and not of a tower or a draft head. Its group is the number of their layer.
TEXT_TENSOR = re.compile(
    r"(?:model\.|language_model\.|text_model\.)*(?:layers\.(\d+)\.|embed_tokens|lm_head|per_layer_)"
)


@dataclass(frozen=True)
class ModelSource:
    """A Hub id or a folder, and where in that the files are."""

    name: str
    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    subfolder: str = ""

    @classmethod
    def of(
        cls,
        model: object,
        revision: str | None,
        token: str | bool | None,
        argument: str = "model",
        subfolder: object = None,
    ) -> ModelSource:
        if not isinstance(model, str | os.PathLike):
            raise InvalidRequest(
                f"{argument} is a {type(model).__name__}. Pass a Hub id or a folder instead; a loaded model "
                "can be written to one with save_pretrained().",
                field=argument,
            )
        name = os.path.expanduser(os.fspath(model).strip())
        if name.lower().endswith(".gguf"):
            raise InvalidRequest(f"{name} is a GGUF file. Pass the safetensors model that it was made from.")
        if os.path.isfile(name):
            raise InvalidRequest(f"{name} is a file. Pass the folder that holds config.json and the weights.")
        is_path = isinstance(model, os.PathLike) or os.path.isabs(name) or name.startswith(".")
        if is_path and not os.path.isdir(name):
            raise InvalidRequest(f"There is no folder {name}. Pass a model's folder or its Hub id.")
        return cls(name, revision, token, _clean_subfolder(subfolder))

    def __str__(self) -> str:
        return f"{self.name} (subfolder {self.subfolder})" if self.subfolder else self.name

    @property
    def is_local(self) -> bool:
        return os.path.isdir(self.name)

    def below(self, folder: str) -> ModelSource:
        """A folder inside it, at the same commit."""
        inner = replace(self, subfolder=_clean_subfolder(str(PurePosixPath(self.subfolder, folder))))
        if not self.is_local:
            vars(inner)["_snapshot"] = self._snapshot
        return inner

    def describe(self) -> Path:
        """A folder with the model's small JSON files."""
        if not self.find("config.json"):
            raise InvalidRequest(
                f"{self} has no config.json. Pass a model in transformers' format, and not GGUF or an "
                "adapter. If its files are further down, say where with subfolder=."
            )
        return self._folder

    def hub_options(self, trust_remote_code: bool = False) -> dict[str, Any]:
        """The keywords with which one of transformers' ``from_pretrained`` finds its files."""
        options = {
            "revision": self.revision or "main",
            "token": self.token,
            "trust_remote_code": trust_remote_code,
        }
        return options | {"subfolder": self.subfolder} if self.subfolder else options

    def read_config(self) -> dict[str, Any]:
        """config.json, with the quantisation that ModelOpt's older checkpoints state only in its own file."""
        config = read_json(self.describe() / "config.json")
        if not quantization_settings(config) and (path := self.find(_MODELOPT_CONFIG)):
            settings = read_json(path).get("quantization")
            if isinstance(settings, dict) and settings.get("quant_algo"):
                config["quantization_config"] = settings
        return config

    def fetch(self, names: list[str], quiet: bool = False) -> Path:
        """That folder, with those of the named files that the model has."""
        if not self.is_local:
            self._snapshot.download(self._in_repo(names), quiet)
        return self._folder

    def find(self, name: str, quiet: bool = True) -> Path | None:
        """Fetch a file that the model may not have."""
        path = self.fetch([name], quiet) / name
        return path if path.is_file() else None

    def peek(self, name: str) -> list[str] | None:
        """The names of the tensors in a safetensors file, if that has yet to be downloaded."""
        (path,) = self._in_repo([name])
        if self.is_local or not self._snapshot.is_pending(path):
            return None
        return self._snapshot.tensor_names(path)

    @property
    def _folder(self) -> Path:
        return (Path(self.name) if self.is_local else self._snapshot.folder) / self.subfolder

    @cached_property
    def _snapshot(self) -> HubSnapshot:
        """Kept, because the branch may move on while the model loads."""
        return open_snapshot(self.name, self.revision, self.token, self._in_repo(_SMALL_FILES))

    def _in_repo(self, names: Iterable[str]) -> list[str]:
        return [str(PurePosixPath(self.subfolder, name)) for name in names]


def _clean_subfolder(subfolder: object) -> str:
    if subfolder is None:
        return ""
    if isinstance(subfolder, str | os.PathLike):
        place = os.fspath(subfolder).strip()
        if not _is_outside(place):
            return "/".join(PureWindowsPath(place).parts)
    raise wrong_value("subfolder", subfolder, 'Name a folder inside the model\'s, such as "checkpoint-500".')


def _is_outside(name: str) -> bool:
    """Judged by name, since the Hub's cache links every file to a place outside its folder."""
    place = PureWindowsPath(name)  # which knows both kinds of separator
    return bool(place.anchor) or ".." in place.parts


def read_json_value(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())  # from bytes, a BOM or UTF-16 is understood
    except OSError as error:
        raise InvalidRequest(f"{path} cannot be read ({error.strerror}). Check its permissions.") from error
    except ValueError as error:
        raise InvalidRequest(f"{path} is not valid JSON ({error}). Mend it or download it again.") from error


def read_json(path: Path) -> dict[str, Any]:
    if not isinstance(content := read_json_value(path), dict):
        raise InvalidRequest(f"{path} should hold a JSON object. Mend it or download it again.")
    return content


def quantization_settings(config: dict[str, Any]) -> list[Any]:
    """Whatever a config.json says about quantised weights, in each of the places where makers put it."""
    levels = [level for level in (config, config.get("text_config")) if isinstance(level, dict)]
    return [level[key] for level in levels for key in QUANTIZATION_KEYS if level.get(key)]


def unwrap(name: str) -> str:
    """A tensor's name without what training added to it."""
    return _WRAPPER.sub("", name)


def find_weights(source: ModelSource) -> Path | None:
    """The weights that transformers would take, or their index. A single file is downloaded."""
    if isinstance(named := source.read_config().get("transformers_weights"), str):
        _check_inside(source.describe() / "config.json", named)
        return source.find(named, quiet=False)
    for name in _WEIGHTS:
        # Saving a model in one file can leave the index of an earlier save beside it.
        index = source.find(name + _INDEX)
        if found := source.find(name, quiet=index is not None) or index:
            return found
    return None


def tensor_names(source: ModelSource) -> list[str]:
    """It downloads no weights, unless they are a single ``.bin``."""
    names: Iterable[str] | None = source.peek(_WEIGHTS[0])
    if names is None and (found := find_weights(source)):
        names = _read_index(found) if found.name.endswith(_INDEX) else read_tensors(found)
    return [unwrap(name) for name in names or ()]


def fetch_weights(source: ModelSource, needless: tuple[str, ...] = ()) -> tuple[list[Path], dict[str, str]]:
    """Download the weights if need be. Gives their files, and from an index the file of each tensor.

    A shard is left out if each of its tensors starts with one of the ``needless`` prefixes.
    """
    if (found := find_weights(source)) is None:
        raise InvalidRequest(
            f"{source} lacks {' and '.join(_WEIGHTS)}, whole or in shards: download the model again, or "
            "write it with save_pretrained()."
        )
    if not found.name.endswith(_INDEX):
        return [found], {}
    homes = _read_index(found)
    names = sorted({home for name, home in homes.items() if not name.startswith(needless)})
    folder = source.fetch(names)
    for name in names:
        if not (folder / name).exists():
            raise InvalidRequest(f"{source} lacks {name}, which its index names: download the model again.")
    return [folder / name for name in names], homes


def list_tensors(source: ModelSource, needless: tuple[str, ...] = ()) -> dict[str, TensorOnDisk]:
    """Download the weights if need be, and check that every file is whole.

    Integers and FP8 are listed only if config.json states a quantisation, whose format must assemble them.
    """
    files, homes = fetch_weights(source, needless)
    folder = source.describe()
    paths = {home: folder / home for home in set(homes.values())}
    held = {
        name: tensor
        for file in files
        for name, tensor in read_tensors(file).items()
        if name not in homes or paths[homes[name]] == file
    }
    tensors = {unwrap(name): held.get(unwrap(name), tensor) for name, tensor in held.items()}
    if any(".lora_A." in name and TEXT_TENSOR.match(name) for name in tensors):
        raise InvalidRequest(
            f"{source} holds the state dict of a PEFT model, which does not say how to scale its LoRA. Load "
            "it into that model, and call save_pretrained() to get an adapter."
        )
    if quantization_settings(source.read_config()):
        return tensors
    _refuse_codes(source, tensors)
    return {name: tensor for name, tensor in tensors.items() if tensor.is_float}


def _refuse_codes(source: ModelSource, tensors: dict[str, TensorOnDisk]) -> None:
    for name, tensor in tensors.items():
        is_weight = name.endswith((".weight", ".qweight", ".weight_packed", "_proj"))
        if is_weight and not tensor.is_float and TEXT_TENSOR.match(name):
            raise InvalidRequest(
                f"{source.name} holds {name} as {tensor.dtype}, but its config.json has no "
                "quantization_config to say how to read that. If the settings are in quantize_config.json or "
                'quant_config.json, copy them there with a "quant_method" of "gptq" or "awq". '
                f"A ModelOpt checkpoint needs its {_MODELOPT_CONFIG}. Or pass the "
                'unquantised model, with quantization="fp8" or "int4".'
            )


def _read_index(path: Path) -> dict[str, str]:
    """The file that holds each tensor."""
    homes = read_json(path).get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(file, str) for file in homes.values()):
        raise InvalidRequest(f"{path} has no weight_map from tensors to files. Mend it or download it again.")
    for file in set(homes.values()):
        _check_inside(path, file)
    return homes


def _check_inside(path: Path, file: str) -> None:
    if _is_outside(file):
        raise InvalidRequest(
            f"{path} names {file!r}, which is outside the model's folder. Put the weights in the folder "
            "and name them relative to it."
        )
