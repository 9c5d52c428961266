"""Finds each of the decoder's tensors in a checkpoint, and merges an adapter into them."""

from __future__ import annotations

import re
from dataclasses import replace

from lazyengine.backends.native.vision.base import Tower
from lazyengine.errors import InvalidRequest
from lazyengine.models.spec import ModelSpec
from lazyengine.models.vision.weight_map import tower_name
from lazyengine.models.weight_map import (
    CLASSIFIER,
    EMBEDDING,
    HEAD,
    plain_name,
    standardise,
    tensor_shapes,
    unused_tensors,
)
from lazyengine.weights.changes import Change
from lazyengine.weights.checkpoint import ModelSource
from lazyengine.weights.layout import check_shape
from lazyengine.weights.lora import Adapter
from lazyengine.weights.merge_plan import ModelOutline, plan_merge
from lazyengine.weights.quant.assemble import CheckpointFormat
from lazyengine.weights.quant.qweight import QuantizedTensor
from lazyengine.weights.tensors import TensorOnDisk, same_values, transpose_stack

_MEDIA = re.compile(r"vision|visual|audio|multi_modal|connector")
_TABLES = (EMBEDDING, HEAD, "model.embed_tokens_per_layer.weight")


def outline(spec: ModelSpec, tower: Tower | None, classifies: bool = False) -> ModelOutline:
    of_tower = {} if tower is None else tower.shapes
    tower_modules = {name.rpartition(".")[0] for name in of_tower} - {""}
    shapes = tensor_shapes(spec) | of_tower
    if classifies:
        shapes[CLASSIFIER] = (1, spec.hidden)
    unused = set(unused_tensors(spec))

    def rename(name: str) -> str | None:
        if tower_name(name).rpartition(".")[0] in tower_modules:
            return tower_name(name)
        name = plain_name(name)
        return None if name in unused or _MEDIA.search(name) else name

    tables = tuple(name for name in _TABLES if name in shapes)
    return ModelOutline(
        shapes, rename, tables, tied=(EMBEDDING, HEAD) if spec.tied else (), flat_convolutions=True
    )


def find_tensors(
    source: ModelSource, stored: dict[str, TensorOnDisk], spec: ModelSpec, quantized: CheckpointFormat | None
) -> dict[str, TensorOnDisk]:
    """Those that ``spec`` describes, among the ``stored``. They have no LM head if it is tied after all."""
    if source.read_config()["model_type"] == "qwen3_vl_moe":
        stored = _with_upright_experts(spec, stored)
    tensors = standardise(spec, stored if quantized is None else quantized.assemble(stored))
    if quantized is not None and not any(isinstance(each, QuantizedTensor) for each in tensors.values()):
        raise InvalidRequest(
            f"The config.json of {source.name} says that its weights are quantised "
            f"({quantized.method}), but none is. Delete its quantization_config."
        )
    if spec.tied:
        _drop_equal_head(tensors)
    return tensors


def merge_adapter(
    tensors: dict[str, TensorOnDisk], spec: ModelSpec, tower: Tower | None, classifies: bool, adapter: Adapter
) -> dict[str, Change]:
    """Change the decoder's ``tensors``, and return the changes that are due to the tower's."""
    model = replace(outline(spec, tower, classifies), held_apart=HEAD in tensors)
    changes = plan_merge(adapter, model).changes
    of_tower = {name: changes.pop(name) for name in (tower.shapes if tower else ()) if name in changes}
    if spec.tied:
        tensors.setdefault(HEAD, check_shape(tensors, EMBEDDING, model.shapes[EMBEDDING]))
    for name, change in standardise(spec, changes).items():
        tensors[name] = change.over(check_shape(tensors, name, model.shapes[name]))
    if spec.tied:
        _drop_equal_head(tensors)
    return of_tower


def _with_upright_experts(spec: ModelSpec, stored: dict[str, TensorOnDisk]) -> dict[str, TensorOnDisk]:
    """Qwen publishes each expert as [inputs, outputs], and its FP8 scales likewise.

    A square matrix does not show which way it lies, so the others decide for it.
    """
    shapes = tensor_shapes(spec)
    stacks = {name: tensor for name, tensor in stored.items() if ".experts." in name and tensor.shape[2:]}
    if all(shapes.get(plain_name(name), tensor.shape) == tensor.shape for name, tensor in stacks.items()):
        return stored
    return stored | {name: transpose_stack(tensor) for name, tensor in stacks.items()}


def _drop_equal_head(tensors: dict[str, TensorOnDisk]) -> None:
    """A tied table may be saved under either name or both. Like transformers, keep two that differ."""
    if HEAD in tensors and same_values(tensors.setdefault(EMBEDDING, tensors[HEAD]), tensors[HEAD]):
        del tensors[HEAD]
