"""Which of a model's matrices are held as codes: by our recipe, or as its checkpoint has them."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from lazyengine.errors import InvalidRequest
from lazyengine.models.layer_specs import AttentionSpec, MoeSpec
from lazyengine.models.spec import ModelSpec
from lazyengine.models.weight_map import list_weights
from lazyengine.validation import brief
from lazyengine.weights.checkpoint import TensorOnDisk
from lazyengine.weights.layout import WeightSpec
from lazyengine.weights.quant.qweight import GRAIN, QuantizedTensor, QuantScheme
from lazyengine_kernels.packing.layout import PackedLayout

logger = logging.getLogger("lazyengine")

_FP8 = QuantScheme(8, 0)
_INT4 = QuantScheme(4, 32)  # a group of 0 is a whole row
_TABLES = ("embedding", "head")
_PROJECTIONS = ("qkv", "out", "gate_up", "down", "experts_gate_up", "experts_down")
# Queries, keys and values are a ninth of a layer, and in 4 bits cause a quarter of SmolLM2's loss.
PRESETS = {
    "fp8": dict.fromkeys((*_TABLES, *_PROJECTIONS), _FP8),
    "int4": dict.fromkeys(_PROJECTIONS, _INT4) | dict.fromkeys((*_TABLES, "qkv"), _FP8),
}


def quantization_name(quantization: object) -> str:
    """``LLM``'s argument as one of our presets, or as the method of a checkpoint."""
    # vLLM also names a format by the kernel that it would read it with.
    name = str(quantization).strip().lower().removesuffix("_marlin").replace("_", "-")
    if name not in (*PRESETS, "awq", "gptq", "compressed-tensors"):
        raise InvalidRequest(
            f'quantization is {brief(quantization)}. Pass "fp8" or "int4" to quantise a model as it loads. '
            "A checkpoint in AWQ, GPTQ, compressed-tensors or FP8 needs no argument.",
            field="quantization",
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


def assuming(spec: ModelSpec, scheme: QuantScheme) -> ModelSpec:
    """As most checkpoints of a scheme are, for when its tensors are not at hand."""
    return _pack(spec, dict.fromkeys(_PROJECTIONS, scheme).get)


def as_stored(spec: ModelSpec, stored: dict[str, TensorOnDisk]) -> ModelSpec:
    """Keep the checkpoint's own codes wherever one kernel can read all of a matrix's parts."""
    spec = _set_apart(spec, stored)
    packings = {}
    orders = {}
    widened = []
    for weight in _matrices(spec, (*_PROJECTIONS, "head")):
        if not (forms := _forms(weight, stored)) - {None}:
            continue
        form = forms.pop()
        if forms or form is None:
            widened.append((weight, "parts that are quantised in different ways or orders, or not at all"))
        elif form.order and _role(weight).startswith("experts"):
            widened.append((weight, "experts in act-order"))
        elif (packing := _packing(weight, form.scheme)) is None:
            widened.append((weight, f"rows that are no multiple of {GRAIN} weights"))
        else:
            packings[weight.name] = packing
            if form.order:
                orders[weight.name] = torch.frombuffer(bytearray(form.order), dtype=torch.int64)
    if widened:
        logger.warning(
            "No kernel reads %d of the quantised matrices, such as the one with %s, which has %s. They keep "
            'their values, but take %.2f GiB in 16 bits. The original model with quantization="int4" or '
            '"fp8" may be smaller.',
            *(len(widened), widened[0][0].parts[0][0], widened[0][1]),
            sum(math.prod(weight.shape) for weight, _ in widened) / 2**29,
        )
    return replace(spec, packings=packings, orders=orders)


class _Form(NamedTuple):
    scheme: QuantScheme
    order: bytes  # of int64, and empty for the plain one


def _forms(weight: WeightSpec, stored: dict[str, TensorOnDisk]) -> set[_Form | None]:
    """Those of a weight's parts, with None for an unquantised one."""

    def form(part: TensorOnDisk | None) -> _Form | None:
        if not isinstance(part, QuantizedTensor):
            return None
        order = part.read_order()
        return _Form(part.scheme, b"" if order is None else order.long().numpy().tobytes())

    return {form(stored.get(name)) for name, _ in weight.parts}


def _set_apart(spec: ModelSpec, stored: dict[str, TensorOnDisk]) -> ModelSpec:
    weights = {weight.name: weight for weight in _matrices(spec, _PROJECTIONS)}

    def is_mixed(index: int, *roles: str) -> bool:
        return any(len(_forms(weights[f"{index}.{role}"], stored)) > 1 for role in roles)

    layers = []
    for index, layer in enumerate(spec.layers):
        mixer = layer.mixer
        mlp = layer.mlp
        # The second product's result has to start on a 16-byte boundary.
        if not isinstance(mixer, AttentionSpec) and (mixer.channels + mixer.values) % 4 == 0:
            layer = replace(layer, rates_apart=is_mixed(index, "qkv"))
        if isinstance(mlp, MoeSpec) and mlp.shared:
            layer = replace(layer, shared_apart=is_mixed(index, "experts_gate_up", "experts_down"))
        layers.append(layer)
    return replace(spec, layers=tuple(layers))


def _pack(spec: ModelSpec, scheme_of: Callable[[str], QuantScheme | None]) -> ModelSpec:
    schemes = ((weight, scheme_of(_role(weight))) for weight in _matrices(spec, _TABLES + _PROJECTIONS))
    packings = ((weight.name, scheme and _packing(weight, scheme)) for weight, scheme in schemes)
    return replace(spec, packings={name: packing for name, packing in packings if packing})


def _matrices(spec: ModelSpec, roles: tuple[str, ...]) -> Iterator[WeightSpec]:
    plain = replace(spec, packings={}, orders={})
    return (weight for weight in list_weights(plain, torch.float32, 0) if _role(weight) in roles)


def _role(weight: WeightSpec) -> str:
    return weight.name.rpartition(".")[2]


def _packing(weight: WeightSpec, scheme: QuantScheme) -> PackedLayout | None:
    inputs = weight.shape[1]
    return None if inputs % GRAIN else PackedLayout(scheme.bits, inputs, min(scheme.group or inputs, inputs))
