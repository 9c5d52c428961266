"""Which of a model's matrices are held as codes: by our recipe, or as its checkpoint has them."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from lazyengine.errors import InvalidRequest
from lazyengine.host.checkpoint import Stored
from lazyengine.host.codes import GRAIN, Quantised, Scheme
from lazyengine.host.weights import Weight
from lazyengine.models.spec import ModelSpec
from lazyengine_kernels.packing import Packing

logger = logging.getLogger("lazyengine")

_FP8, _INT4 = Scheme(8, 0), Scheme(4, 32)  # a group of 0 is a whole row
_TABLES = ("embedding", "head")
_PROJECTIONS = ("qkv", "out", "gate_up", "down", "experts_gate_up", "experts_down")
# Queries, keys and values are a ninth of a layer, and in 4 bits they cause over a quarter of its error.
RECIPES = {
    "fp8": dict.fromkeys((*_TABLES, *_PROJECTIONS), _FP8),
    "int4": dict.fromkeys(_PROJECTIONS, _INT4) | dict.fromkeys((*_TABLES, "qkv"), _FP8),
}


def by_recipe(spec: ModelSpec, name: str) -> ModelSpec:
    if not (spec := _pack(spec, RECIPES[name].get)).packings:
        raise InvalidRequest(
            f"quantization is {name!r}, but no matrix of this model has rows of a multiple of {GRAIN} "
            "weights. Leave it out."
        )
    return spec


def assuming(spec: ModelSpec, scheme: Scheme) -> ModelSpec:
    """As most checkpoints of a scheme are, for when its tensors are not at hand."""
    return _pack(spec, dict.fromkeys(_PROJECTIONS, scheme).get)


def as_stored(spec: ModelSpec, stored: dict[str, Stored]) -> ModelSpec:
    """Keep the checkpoint's own codes wherever one kernel can read all of a matrix's parts."""
    orders: dict[str, Tensor] = {}
    packings, widened, rounded = {}, [], []
    for weight in _matrices(spec, _PROJECTIONS + _TABLES[1:]):
        parts = {name: stored.get(name) for name, _ in weight.parts}
        coded = [part for part in parts.values() if isinstance(part, Quantised)]
        if not coded:
            continue
        plain = [name for name, part in parts.items() if not isinstance(part, Quantised)]
        scheme, order = coded[0].scheme, coded[0].read_order()
        alike = all(part.scheme == scheme and _same(part.read_order(), order) for part in coded)
        routed = _role(weight).startswith("experts")
        # A shared expert lies among the others. Widening those for its sake would undo the quantisation.
        if not alike or (routed and order is not None) or not all(".shared_expert." in n for n in plain):
            widened.append(weight)
        elif packing := _packing(weight, scheme):
            packings[weight.name] = packing
            orders |= {} if order is None else {weight.name: order}
            rounded += plain
        else:
            widened.append(weight)
    if widened:
        logger.warning(
            "No kernel reads %d of the quantised matrices, such as the one with %s, whose parts differ in "
            "form. They keep their values, but take %.2f GiB in 16 bits.",
            *(len(widened), widened[0].parts[0][0], sum(math.prod(w.shape) for w in widened) / 2**29),
        )
    if rounded:
        logger.warning("The checkpoint's shared experts are unquantised, and are quantised like the others.")
    return replace(spec, packings=packings, orders=orders)


def _pack(spec: ModelSpec, scheme_of: Callable[[str], Scheme | None]) -> ModelSpec:
    schemes = ((weight, scheme_of(_role(weight))) for weight in _matrices(spec, _TABLES + _PROJECTIONS))
    packings = ((weight.name, scheme and _packing(weight, scheme)) for weight, scheme in schemes)
    return replace(spec, packings={name: packing for name, packing in packings if packing})


def _matrices(spec: ModelSpec, roles: tuple[str, ...]) -> Iterator[Weight]:
    plain = replace(spec, packings={}, orders={})
    return (weight for weight in plain.weights(torch.float32, 0) if _role(weight) in roles)


def _role(weight: Weight) -> str:
    return weight.name.rpartition(".")[2]


def _packing(weight: Weight, scheme: Scheme) -> Packing | None:
    inputs = weight.shape[1]
    return None if inputs % GRAIN else Packing(scheme.bits, inputs, min(scheme.group or inputs, inputs))


def _same(one: Tensor | None, other: Tensor | None) -> bool:
    return one is other if one is None or other is None else torch.equal(one, other)
