"""Finds each of the decoder's tensors, in a checkpoint and its adapter."""

from __future__ import annotations

import re
from dataclasses import replace

from lazyengine.errors import InvalidRequest
from lazyengine.models.spec import ModelSpec
from lazyengine.models.weight_map import (
    EMBEDDING,
    HEAD,
    plain_name,
    standardise,
    tensor_shapes,
    unused_tensors,
)
from lazyengine.weights.checkpoint import ModelSource, list_tensors
from lazyengine.weights.layout import check_shape
from lazyengine.weights.lora import Adapter
from lazyengine.weights.merge_plan import ModelOutline, plan_merge
from lazyengine.weights.quant.assemble import CheckpointFormat
from lazyengine.weights.quant.qweight import QuantizedTensor
from lazyengine.weights.tensors import TensorOnDisk, same_values

_MEDIA = re.compile(r"vision|visual|audio|multi_modal")
_TABLES = (EMBEDDING, HEAD, "model.embed_tokens_per_layer.weight")


def outline(spec: ModelSpec) -> ModelOutline:
    shapes = tensor_shapes(spec)
    unused = set(unused_tensors(spec))

    def rename(name: str) -> str | None:
        name = plain_name(name)
        return None if name in unused or _MEDIA.search(name) else name

    tables = tuple(name for name in _TABLES if name in shapes)
    return ModelOutline(shapes, rename, tables, tied=(EMBEDDING, HEAD) if spec.tied else ())


def find_tensors(
    source: ModelSource, spec: ModelSpec, quantized: CheckpointFormat | None, adapter: Adapter | None
) -> dict[str, TensorOnDisk]:
    """Download the checkpoint that ``spec`` describes. The result has no LM head if it is tied after all."""
    tensors = list_tensors(source)
    tensors = standardise(spec, tensors if quantized is None else quantized.assemble(tensors))
    if quantized is not None and not any(isinstance(each, QuantizedTensor) for each in tensors.values()):
        raise InvalidRequest(
            f"The config.json of {source.name} says that its weights are quantised "
            f"({quantized.method}), but none is. Delete its quantization_config."
        )
    if spec.tied:
        _drop_equal_head(tensors)
    if adapter is not None:
        _merge(tensors, spec, adapter)
    return tensors


def _merge(tensors: dict[str, TensorOnDisk], spec: ModelSpec, adapter: Adapter) -> None:
    model = replace(outline(spec), held_apart=HEAD in tensors)
    if spec.tied:
        tensors.setdefault(HEAD, check_shape(tensors, EMBEDDING, model.shapes[EMBEDDING]))
    for name, change in standardise(spec, plan_merge(adapter, model).changes).items():
        tensors[name] = change.over(check_shape(tensors, name, model.shapes[name]))
    if spec.tied:
        _drop_equal_head(tensors)


def _drop_equal_head(tensors: dict[str, TensorOnDisk]) -> None:
    """A tied table may be saved under either name or both. Like transformers, keep two that differ."""
    if HEAD in tensors and same_values(tensors.setdefault(EMBEDDING, tensors[HEAD]), tensors[HEAD]):
        del tensors[HEAD]
