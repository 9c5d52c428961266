"""Finds a model's files, and reads tensors from its safetensors without mapping them."""

from __future__ import annotations

import glob
import json
import os
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any

import huggingface_hub
import safetensors
import torch
from huggingface_hub.utils.tqdm import tqdm

from lazyengine.errors import InvalidRequest

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
_CODES = {
    "I8": torch.int8,
    "U8": torch.uint8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "U32": torch.uint32,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
}
# The tensors of the text model and not of a tower or a draft head. Its group is the number of their layer.
TEXT_TENSOR = re.compile(r"(?:model\.|language_model\.)*(?:layers\.(\d+)\.|embed_tokens|lm_head|per_layer_)")


@dataclass(frozen=True)
class ModelSource:
    """A Hub id or a folder."""

    name: str
    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)

    @classmethod
    def of(
        cls, model: object, revision: str | None, token: str | bool | None, argument: str = "model"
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
        return cls(name, revision, token)

    @property
    def is_adapter(self) -> bool:
        return (self._folder / ADAPTER_CONFIG).is_file() and not (self._folder / "config.json").is_file()

    def describe(self) -> Path:
        """A folder with the model's small JSON files."""
        if not (self._folder / "config.json").is_file():
            raise InvalidRequest(
                f"{self.name} has no config.json. Pass a model in transformers' format, and not GGUF."
            )
        return self._folder

    def read_config(self) -> dict[str, Any]:
        return read_json(self.describe() / "config.json")

    def fetch(self, names: list[str]) -> Path:
        """That folder, with those of the named files that the model has."""
        lacking = [name for name in names if not (self._folder / name).exists()]
        if lacking and not os.path.isdir(self.name):
            # A snapshot's folder is named for its commit. The branch may have moved on since.
            self._download(lacking, self._folder.name)
        return self._folder

    @cached_property
    def _folder(self) -> Path:
        if os.path.isdir(self.name):
            return Path(self.name)
        names = ["config.json", "generation_config.json", _INDEX, ADAPTER_CONFIG]
        return self._download(names, self.revision, _NoBar)

    def _download(self, names: list[str], revision: str | None, bar: Any = None) -> Path:
        patterns = [glob.escape(name) for name in names]
        try:
            folder = huggingface_hub.snapshot_download(
                self.name, revision=revision, token=self.token, allow_patterns=patterns, tqdm_class=bar
            )
        except Exception as error:  # the Hub's client lets its HTTP library's own errors through
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise InvalidRequest(
                f"{self.name!r} is no folder, and could not be fetched from the Hugging Face Hub ({cause}). "
                "Check the spelling and the revision; a private or gated model needs hf_token or HF_TOKEN."
            ) from error
        return Path(folder)


class _NoBar(tqdm):
    def __init__(self, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **settings | {"disable": True})


@dataclass(frozen=True)
class TensorOnDisk:
    """Where a tensor lies on disk."""

    path: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def is_float(self) -> bool:
        """Whether its values are weights as they stand. Integers and FP8 mean nothing without a scale."""
        return self.dtype in _FLOATS.values()

    def rows(self, first: int, shape: tuple[int, ...]) -> TensorOnDisk:
        """The rows from ``first`` on, of this vector or of this matrix with its leading dimensions joined."""
        width = self.shape[-1] if len(self.shape) > 1 else 1
        return replace(self, offset=self.offset + first * width * self.dtype.itemsize, shape=shape)

    def read(self) -> torch.Tensor:
        """All of it, in its own dtype."""
        values = torch.empty(self.shape, dtype=self.dtype)
        if values.numel():
            self.read_into(values.view(-1, *self.shape[1:][-1:]), 0)
        return values

    def read_into(self, out: torch.Tensor, first_row: int) -> None:
        """Fill ``out`` with as many rows as it has, converting them if need be."""
        assert self.is_float or out.dtype == self.dtype, "codes were taken for weights"
        direct = out.dtype == self.dtype and out.is_contiguous()
        rows = out if direct else torch.empty(out.shape, dtype=self.dtype)
        with self.path.open("rb") as file:
            file.seek(self.offset + first_row * rows[0].nbytes)
            if file.readinto(rows.view(torch.uint8).numpy().data) != rows.nbytes:
                raise InvalidRequest(f"{self.path} was cut short while it was read. Download it again.")
        if not direct:
            out.copy_(rows)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, a BOM or UTF-16 is understood
    except OSError as error:
        raise InvalidRequest(f"{path} cannot be read ({error.strerror}). Check its permissions.") from error
    except ValueError as error:
        raise InvalidRequest(f"{path} is not valid JSON ({error}). Mend it or download it again.") from error
    if not isinstance(content, dict):
        raise InvalidRequest(f"{path} should hold a JSON object. Mend it or download it again.")
    return content


def quantization_settings(config: dict[str, Any]) -> list[Any]:
    """Whatever a config.json says about quantised weights, in each of the places where makers put it."""
    levels = [level for level in (config, config.get("text_config")) if isinstance(level, dict)]
    keys = ("quantization_config", "compression_config", "quantization")
    return [level[key] for level in levels for key in keys if level.get(key)]


def list_tensors(source: ModelSource) -> dict[str, TensorOnDisk]:
    """Download the weights if need be, and check that every file is whole.

    Integers and FP8 are listed only if config.json states a quantisation, whose format must assemble them.
    """
    folder = source.describe()
    tensors = {}
    # Saving a model in one file can leave the index of an earlier save beside it.
    sharded = (folder / _INDEX).exists() and not (folder / _SINGLE).exists()
    homes = _read_index(folder / _INDEX) if sharded else {}
    files = sorted(set(homes.values())) or [_SINGLE]
    source.fetch(files)
    for file in files:
        if not (folder / file).exists():
            raise InvalidRequest(
                f"{source.name} lacks {file}. Weights must be safetensors: download the model again, or "
                "convert it with save_pretrained()."
            )
        held = read_header(folder / file, codes=True)
        tensors.update({name: place for name, place in held.items() if homes.get(name, file) == file})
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
                'quant_config.json, copy them there with a "quant_method" of "gptq" or "awq". Or pass the '
                'unquantised model, with quantization="fp8" or "int4".'
            )


def _read_index(path: Path) -> dict[str, str]:
    """The file that holds each tensor."""
    homes = read_json(path).get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(file, str) for file in homes.values()):
        raise InvalidRequest(f"{path} has no weight_map from tensors to files. Mend it or download it again.")
    for file in set(homes.values()):
        # Judged by name, since the Hub's cache links every file to a place outside its folder.
        place = PureWindowsPath(file)  # which knows both kinds of separator
        if place.anchor or ".." in place.parts:
            raise InvalidRequest(
                f"{path} names {file!r}, which is outside the model's folder. Put the weights in the folder "
                "and name them relative to it."
            )
    return homes


def read_header(path: Path, codes: bool = False) -> dict[str, TensorOnDisk]:
    """A file's floating-point tensors, and with ``codes`` its integers and FP8 too."""
    try:
        with safetensors.safe_open(path, "numpy"):  # checks the header against the file's length
            pass
    except (safetensors.SafetensorError, OSError) as error:
        raise InvalidRequest(
            f"{path} is truncated or damaged ({error}). Delete it and download it again; in a git clone, "
            "run `git lfs pull`."
        ) from error
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    dtypes = _FLOATS | _CODES if codes else _FLOATS
    return {
        name: TensorOnDisk(
            path, 8 + length + entry["data_offsets"][0], dtypes[entry["dtype"]], tuple(entry["shape"])
        )
        for name, entry in header.items()
        if entry["dtype"] in dtypes
    }
