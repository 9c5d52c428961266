"""Which of a model's matrices are quantised, and how: by one of our presets, or as in its checkpoint."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Container
from dataclasses import replace
from typing import NamedTuple

import torch

from lazyengine.errors import InvalidRequest
from lazyengine.models.layer_specs import AttentionSpec, MoeSpec
from lazyengine.models.spec import ModelSpec
from lazyengine.models.weight_map import list_matrices
from lazyengine.validation import wrong_value
from lazyengine.weights.layout import WeightSpec
from lazyengine.weights.quant.qweight import GRAIN, NVFP4, QuantizedTensor, QuantScheme
from lazyengine.weights.tensors import TensorOnDisk
from lazyengine_kernels.packing.layout import PackedLayout

logger = logging.getLogger("lazyengine")

_FP8 = QuantScheme(8, 0)  # a group of 0 is a whole row
_INT4 = QuantScheme(4, 32)
_TABLES = ("embedding", "head")
_PROJECTIONS = ("qkv", "out", "gate_up", "down", "experts_gate_up", "experts_down")
# "int4" keeps qkv in FP8. It is a ninth of a layer, and in 4 bits causes a quarter of SmolLM2's loss.
PRESETS = {
    "fp8": dict.fromkeys((*_TABLES, *_PROJECTIONS), _FP8),
    "int4": dict.fromkeys(_PROJECTIONS, _INT4) | dict.fromkeys((*_TABLES, "qkv"), _FP8),
    "nvfp4": dict.fromkeys(_PROJECTIONS, NVFP4) | dict.fromkeys(_TABLES, _FP8),
}


def quantization_name(quantization: object) -> str:
    """``LLM``'s argument as one of our presets, or as the method of a checkpoint."""
    # vLLM also names a format by the kernel that it would read it with.
    name = str(quantization).strip().lower().removesuffix("_marlin").replace("_", "-")
    name = "modelopt" if name in ("modelopt-fp4", "modelopt-mixed") else name
    if name not in (*PRESETS, "awq", "gptq", "compressed-tensors", "modelopt"):
        raise wrong_value(
            "quantization",
            quantization,
            'Pass "fp8", "int4" or "nvfp4" to quantise a model as it loads. '
            "A checkpoint in AWQ, GPTQ, compressed-tensors, ModelOpt or FP8 needs no argument.",
        )
    return name


def by_preset(spec: ModelSpec, name: str) -> ModelSpec:
    if not (spec := _pack(spec, PRESETS[name].get)).packings:
        raise InvalidRequest(
            f"quantization is {name!r}, but no matrix of this model has rows of a multiple of {GRAIN} "
            "weights. Leave it out.",
            field="quantization",
        )
    return spec


def with_small_head(spec: ModelSpec) -> ModelSpec:
    """The spec with its output head in 4 bits, if its rows allow that."""
    return replace(spec, packings={**spec.packings, **_pack(spec, {"head": _INT4}.get).packings})


def assuming(spec: ModelSpec, scheme: QuantScheme, left_out: Container[str] = ()) -> ModelSpec:
    """The spec as most checkpoints of a scheme would make it, for when the tensors are not at hand."""
    return _pack(spec, dict.fromkeys(_PROJECTIONS, scheme).get, left_out)


def as_stored(spec: ModelSpec, stored: dict[str, TensorOnDisk]) -> ModelSpec:
    """Keep the checkpoint's quantised values wherever one kernel can read all the parts of a fused matrix."""
    spec = _set_apart(spec, stored)
    packings = {}
    orders = {}
    widened = []  # those that are dequantised to 16 bits, each with the reason
    for weight in list_matrices(spec, (*_PROJECTIONS, "head")):
        formats = _formats(weight, stored)
        if formats <= {None}:  # no part is quantised
            continue
        common = formats.pop()
        if formats or common is None:
            widened.append((weight, "parts that are quantised in different ways or orders, or not at all"))
        elif common.order and weight.role.startswith("experts"):
            widened.append((weight, "experts in act-order"))
        elif (packing := _packing(weight, common.scheme)) is None:
            widened.append((weight, f"rows that are no multiple of {GRAIN} weights"))
        else:
            packings[weight.name] = packing
            if common.order:
                orders[weight.name] = torch.frombuffer(bytearray(common.order), dtype=torch.int64)
    if widened:
        first, reason = widened[0]
        logger.warning(
            "No kernel reads %d of the quantised matrices, such as the one with %s, which has %s. They keep "
            'their values, but take %.2f GiB in 16 bits. The original model with quantization="int4" or '
            '"fp8" may be smaller.',
            len(widened),
            first.parts[0][0],
            reason,
            sum(math.prod(weight.shape) for weight, _ in widened) / 2**29,
        )
    return replace(spec, packings=packings, orders=orders)


class _Format(NamedTuple):
    scheme: QuantScheme
    order: bytes  # act-order as int64, or empty without it


def _formats(weight: WeightSpec, stored: dict[str, TensorOnDisk]) -> set[_Format | None]:
    """The ways in which a weight's parts are quantised, with None for an unquantised part."""

    def format_of(part: TensorOnDisk | None) -> _Format | None:
        if not isinstance(part, QuantizedTensor):
            return None
        order = part.read_order()
        return _Format(part.scheme, b"" if order is None else order.long().numpy().tobytes())

    return {format_of(stored.get(name)) for name, _ in weight.parts}


def _set_apart(spec: ModelSpec, stored: dict[str, TensorOnDisk]) -> ModelSpec:
    """Unfuse the matrices whose parts are quantised differently, where ``LayerSpec`` allows it."""
    weights = {weight.name: weight for weight in list_matrices(spec, _PROJECTIONS)}

    def is_mixed(index: int, *roles: str) -> bool:
        return any(len(_formats(weights[f"{index}.{role}"], stored)) > 1 for role in roles)

    layers = []
    for index, layer in enumerate(spec.layers):
        mixer = layer.mixer
        mlp = layer.mlp
        # The second matmul's result has to start on a 16-byte boundary.
        if not isinstance(mixer, AttentionSpec) and (mixer.channels + mixer.values) % 4 == 0:
            layer = replace(layer, rates_apart=is_mixed(index, "qkv"))
        if isinstance(mlp, MoeSpec) and mlp.shared:
            is_apart = layer.shared_apart or is_mixed(index, "experts_gate_up", "experts_down")
            layer = replace(layer, shared_apart=is_apart)
        layers.append(layer)
    return replace(spec, layers=tuple(layers))


def _pack(
    spec: ModelSpec, scheme_of: Callable[[str], QuantScheme | None], left_out: Container[str] = ()
) -> ModelSpec:
    schemes = (
        (weight, scheme_of(weight.role))
        for weight in list_matrices(spec, _TABLES + _PROJECTIONS)
        if not weight.parts or any(name.removesuffix(".weight") not in left_out for name, _ in weight.parts)
    )
    packings = ((weight.name, scheme and _packing(weight, scheme)) for weight, scheme in schemes)
    return replace(spec, packings={name: packing for name, packing in packings if packing})


def _packing(weight: WeightSpec, scheme: QuantScheme) -> PackedLayout | None:
    inputs = weight.shape[1]
    return None if inputs % GRAIN else PackedLayout(scheme.bits, inputs, min(scheme.group or inputs, inputs))
