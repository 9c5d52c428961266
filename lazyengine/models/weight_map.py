"""Which of a checkpoint's tensors make up each of the decoder's weights.

Parts are named as in a text-only checkpoint that fuses nothing. ``standardise`` makes others look so.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lazyengine.models.layer_specs import AttentionSpec, LayerSpec, MlpSpec, MoeSpec
from lazyengine.models.rope import Rope
from lazyengine.models.spec import ModelSpec
from lazyengine.weights.layout import Divisible, WeightSpec, check_shape
from lazyengine_kernels.deltanet.common import DeltaShape

Parts = list[tuple[str, int]]  # names, each with its number of rows

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
CLASSIFIER = "score.weight"  # which a reranker may have in place of the head
_TEXT_MODEL = re.compile(
    r"^(model\.)?(language_model\.|text_model\.)+(model\.)?"
    r"|^(?=layers\.|embed_tokens|norm\.|per_layer_)"  # an embedder is saved without its head's wrapper
)
# The shared expert's gate is repeated so that the router's outputs stay a multiple of this.
_ROUTER_ALIGNMENT = 16


@dataclass
class Listing:
    """Collects weights whose names start with ``ours``, from tensors whose names start with ``theirs``."""

    spec: ModelSpec
    dtype: torch.dtype
    ours: str = ""
    theirs: str = "model."
    weights: list[WeightSpec] = field(default_factory=list)

    def matrix(self, name: str, parts: Parts, *width: int, bias: bool = False) -> None:
        self._add(name, [(f"{part}.weight", rows) for part, rows in parts], width, self.dtype)
        if bias:
            self._add(f"{name}.bias", [(f"{part}.bias", rows) for part, rows in parts], (), self.dtype)

    def vector(self, name: str, parts: Parts, convert: Callable[[Tensor], object] | None = None) -> None:
        self._add(name, parts, (), torch.float32, convert)

    def norm(self, name: str, *parts: str, size: int = 0) -> None:
        rows = [(f"{part}.weight", size or self.spec.hidden) for part in parts]
        if self.spec.norm_shift:  # in 16 bits, the sum would lose most digits of a small weight
            self.vector(name, rows, partial(Tensor.add_, other=self.spec.norm_shift))
        else:
            self._add(name, rows, (), self.dtype)

    def _add(
        self,
        name: str,
        parts: Parts,
        width: tuple[int, ...],
        dtype: torch.dtype,
        convert: Callable[[Tensor], object] | None = None,
    ) -> None:
        shape = (sum(rows for _, rows in parts), *width)
        sources = tuple((self.theirs + part, rows) for part, rows in parts)
        interleaved = "gate_up" in name  # the kernels take gate and up rows in alternation
        self.weights.append(WeightSpec(self.ours + name, shape, dtype, sources, interleaved, convert=convert))


def list_weights(spec: ModelSpec, dtype: torch.dtype, positions: int) -> list[WeightSpec]:
    """Every tensor, in the order of first use, so that a device can start before the last arrives."""
    model = Listing(spec, dtype)
    table = (spec.vocabulary, spec.hidden)
    model.weights.append(WeightSpec("embedding", table, dtype, ((EMBEDDING, spec.vocabulary),)))
    for number, rope in enumerate(spec.ropes):
        model.weights += rope_weights(rope, str(number), positions)
    if width := spec.layer_inputs * len(spec.layers):
        model.matrix("layer_embedding", [("embed_tokens_per_layer", spec.vocabulary)], width)
        model.matrix("layer_projection", [("per_layer_model_projection", width)], spec.hidden)
        model.norm("layer_norm", "per_layer_projection_norm", size=spec.layer_inputs)
    for index, layer in enumerate(spec.layers):
        listing = Listing(spec, dtype, f"{index}.", f"model.layers.{index}.")
        _list_layer(listing, spec, layer)
        model.weights += listing.weights
    model.norm("norm", "norm")
    if not spec.tied:
        model.weights.append(WeightSpec("head", table, dtype, ((HEAD, spec.vocabulary),)))
    return [held for weight in model.weights for held in _as_held(spec, weight)]


def list_matrices(spec: ModelSpec, roles: tuple[str, ...]) -> list[WeightSpec]:
    """The weights that have one of the roles, as if none were quantised."""
    plain = replace(spec, packings={}, orders={})
    return [weight for weight in list_weights(plain, torch.float32, 0) if weight.role in roles]


def rope_weights(rope: Rope, suffix: str, positions: int) -> Iterator[WeightSpec]:
    yield WeightSpec(f"cos_sin{suffix}", rope.shape(positions), torch.float32, compute=rope.fill)
    if rope.axes:
        fill = partial(_fill_with, rope.axes)
        yield WeightSpec(f"rope_axes{suffix}", (len(rope.axes),), torch.int64, compute=fill)


def _fill_with(values: tuple[int, ...], out: Tensor, first: int) -> None:
    out.copy_(torch.tensor(values[first : first + len(out)]))


class WeightCount(NamedTuple):
    total: int
    active: int  # those that one token's matmuls read


def count_parameters(spec: ModelSpec) -> WeightCount:
    return _count(spec, torch.float32, lambda weight: math.prod(weight.unpacked_shape))


def count_bytes(spec: ModelSpec, dtype: torch.dtype) -> WeightCount:
    return _count(spec, dtype, lambda weight: weight.size)


def _count(spec: ModelSpec, dtype: torch.dtype, measure: Callable[[WeightSpec], int]) -> WeightCount:
    sizes = {weight.name: measure(weight) for weight in list_weights(spec, dtype, 0)}
    idle = sizes.get("layer_embedding", 0) + (0 if spec.tied else sizes["embedding"])
    for index, layer in enumerate(spec.layers):
        if isinstance(moe := layer.mlp, MoeSpec):
            experts = sizes[f"{index}.experts_gate_up"] + sizes[f"{index}.experts_down"]
            count = moe.experts + 1 if moe.shared and not layer.shared_apart else moe.experts
            idle += experts // count * (moe.experts - moe.top_k)
    return WeightCount(sum(sizes.values()), sum(sizes.values()) - idle)


def _as_held(spec: ModelSpec, weight: WeightSpec) -> Iterator[WeightSpec]:
    """The weight as it lies in memory: packed if it is quantised, and after its act-order if it has one."""
    if (order := spec.orders.get(weight.name)) is not None:
        yield WeightSpec(
            f"{weight.name}.order",
            (len(order),),
            torch.int32,
            compute=lambda out, first: out.copy_(order[first : first + len(out)]),
        )
    if (packing := spec.packings.get(weight.name)) is not None:
        weight = replace(
            weight, shape=(weight.shape[0], packing.row_bytes), dtype=torch.uint8, packing=packing
        )
    yield weight


def _list_layer(add: Listing, spec: ModelSpec, layer: LayerSpec) -> None:
    add.norm("mixer_norm", "input_layernorm")
    if isinstance(layer.mixer, AttentionSpec):
        _list_attention(add, layer.mixer, spec.hidden)
    else:
        _list_delta(add, layer.mixer, spec.hidden, layer.rates_apart)
    if spec.sandwich:
        add.norm("after_mixer", "post_attention_layernorm")
    add.norm("mlp_norm", "pre_feedforward_layernorm" if spec.sandwich else "post_attention_layernorm")
    if isinstance(layer.mlp, MlpSpec):
        _list_mlp(add, layer.mlp, spec.hidden)
    else:
        _list_moe(add, layer.mlp, spec.hidden, layer.shared_apart)
    if spec.sandwich:
        add.norm("after_mlp", "post_feedforward_layernorm")
    if spec.layer_inputs:
        add.matrix("input_gate", [("per_layer_input_gate", spec.layer_inputs)], spec.hidden)
        add.matrix("input_out", [("per_layer_projection", spec.hidden)], spec.layer_inputs)
        add.norm("after_input", "post_per_layer_input_norm")
    if spec.layer_scalars:
        add.vector("scalar", [("layer_scalar", 1)])


def _list_attention(add: Listing, mixer: AttentionSpec, hidden: int) -> None:
    size = mixer.head_size
    keys = mixer.kv_heads * size
    queries = [("self_attn.q_proj", mixer.heads * size)]
    gates = []
    norms = ["self_attn.q_norm"]
    if mixer.gated:
        queries = _queries_and_gates(mixer)[0::2]
        gates = _queries_and_gates(mixer)[1::2]
    if mixer.source is None:
        # With `keys_as_values`, holding k_proj twice costs under 1% of the weights, and saves a kernel.
        queries += [
            ("self_attn.k_proj", keys),
            (f"self_attn.{'k' if mixer.keys_as_values else 'v'}_proj", keys),
        ]
        norms.append("self_attn.k_norm")
    add.matrix("qkv", queries + gates, hidden, bias=mixer.qkv_bias)
    if mixer.head_norm:
        add.norm("head_norm", *norms, size=size)
    add.matrix("out", [("self_attn.o_proj", hidden)], mixer.heads * size, bias=mixer.out_bias)


def _list_delta(add: Listing, mixer: DeltaShape, hidden: int, apart: bool) -> None:
    rows = {"qkv": mixer.channels, "z": mixer.values, "b": mixer.value_heads, "a": mixer.value_heads}
    parts = [(f"linear_attn.in_proj_{part}", count) for part, count in rows.items()]
    add.matrix("qkv", parts[:2] if apart else parts, hidden)
    if apart:
        add.matrix("qkv_end", parts[2:], hidden)
    add.matrix("filters", [("linear_attn.conv1d", mixer.channels)], 1, mixer.taps)
    add.vector(
        "rates", [("linear_attn.A_log", mixer.value_heads), ("linear_attn.dt_bias", mixer.value_heads)]
    )
    add.vector("head_norm", [("linear_attn.norm.weight", mixer.value_size)])  # `norm_shift` never applies
    add.matrix("out", [("linear_attn.out_proj", hidden)], mixer.values)


def _list_mlp(add: Listing, mlp: MlpSpec, hidden: int, module: str = "mlp") -> None:
    add.matrix("gate_up", _gates_and_ups([module], mlp), hidden, bias=mlp.bias)
    add.matrix("down", [(f"{module}.down_proj", hidden)], mlp.size, bias=mlp.bias)


def _list_moe(add: Listing, moe: MoeSpec, hidden: int, apart: bool) -> None:
    if apart:
        _list_mlp(add, moe.expert, hidden, "mlp.shared_expert")
    if moe.parallel_dense:
        _list_mlp(add, moe.parallel_dense, hidden)
        add.norm("after_dense", "post_feedforward_layernorm_1")
        add.vector("router_norm", [("router.scale", hidden)], partial(Tensor.mul_, other=hidden**-0.5))
        add.matrix("router", [("router.proj", moe.experts)], hidden)
        add.vector("router_scales", [("router.per_expert_scale", moe.experts)])
        add.norm("experts_norm", "pre_feedforward_layernorm_2")
        add.norm("after_experts", "post_feedforward_layernorm_2")
    else:
        # The shared expert's gate is appended to the router, in so many copies.
        if apart:
            copies = moe.expert.size  # one for each value that it gates
        elif moe.shared:
            copies = _ROUTER_ALIGNMENT - moe.experts % _ROUTER_ALIGNMENT
        else:
            copies = 0
        add.matrix("router", [("mlp.gate", moe.experts), *[("mlp.shared_expert_gate", 1)] * copies], hidden)
    _, experts = _experts(moe)
    if moe.shared and not apart:
        experts.append("mlp.shared_expert")
    add.matrix("experts_gate_up", _gates_and_ups(experts, moe.expert), hidden)
    add.matrix("experts_down", [(f"{expert}.down_proj", hidden) for expert in experts], moe.expert.size)


def _queries_and_gates(mixer: AttentionSpec) -> Parts:
    """A gated q_proj as its runs of rows: a head's queries, then its gates, and so on for each head."""
    return [(f"self_attn.q_proj[{run}]", mixer.head_size) for run in range(2 * mixer.heads)]


def _gates_and_ups(modules: list[str], mlp: MlpSpec) -> Parts:
    return [(f"{module}.{half}_proj", mlp.size) for module in modules for half in ("gate", "up")]


def _experts(moe: MoeSpec) -> tuple[str, list[str]]:
    """The name of the module that holds the experts, and the name of each."""
    module = "experts" if moe.parallel_dense else "mlp.experts"
    return module, [f"{module}.{number}" for number in range(moe.experts)]


def plain_name(name: str) -> str:
    """What a tensor would be called in a text-only checkpoint."""
    return _TEXT_MODEL.sub("model.", name).replace("model.lm_head.", "lm_head.")


def standardise(spec: ModelSpec, stored: dict[str, Divisible]) -> dict[str, Divisible]:
    """Lift the text model out of a multimodal checkpoint, and take fused tensors apart. Nothing is read."""
    stored = {plain_name(name): tensor for name, tensor in stored.items()}
    for index, layer in enumerate(spec.layers):
        prefix = f"model.layers.{index}."
        for name, shape, parts in _fusions(layer, spec.hidden):
            kind = ".bias" if name.endswith(".bias") else ".weight"
            if prefix + name in stored and prefix + parts[0][0] + kind not in stored:
                whole = check_shape(stored, prefix + name, shape)
                first = 0
                width: tuple[int, ...] = shape[1:][-1:]
                for part, rows in parts:
                    stored[prefix + part + kind] = whole.rows(first, (rows, *width))
                    first += rows
                del stored[prefix + name]
    for name in unused_tensors(spec):
        stored.pop(name, None)
    return stored


def unused_tensors(spec: ModelSpec) -> Iterator[str]:
    """Published checkpoints hold these although a layer that shares another's cache has no use for them."""
    for index, layer in enumerate(spec.layers):
        if isinstance(layer.mixer, AttentionSpec) and layer.mixer.source is not None:
            yield from (
                f"model.layers.{index}.self_attn.{name}.weight" for name in ("k_proj", "v_proj", "k_norm")
            )


def tensor_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    """Every tensor that a checkpoint may hold for the text model, fused or not, by its plain name."""
    weights = list_weights(replace(spec, tied=False), torch.float32, 0)
    shapes = {name: (rows, *weight.unpacked_shape[1:]) for weight in weights for name, rows in weight.parts}
    for index, layer in enumerate(spec.layers):
        for name, shape, _ in _fusions(layer, spec.hidden):
            shapes[f"model.layers.{index}.{name}"] = shape
    return shapes


def _fusions(layer: LayerSpec, hidden: int) -> Iterator[tuple[str, tuple[int, ...], Parts]]:
    """The tensors that a checkpoint may hold in place of several: name, shape, and the parts in order."""
    mixer = layer.mixer
    mlp = layer.mlp
    if isinstance(mixer, AttentionSpec):
        queries = mixer.heads * mixer.head_size
        keys = mixer.kv_heads * mixer.head_size
        if mixer.gated:
            yield "self_attn.q_proj.weight", (2 * queries, hidden), _queries_and_gates(mixer)
            yield "self_attn.q_proj.bias", (2 * queries,), _queries_and_gates(mixer)
        parts = [("self_attn.q_proj", queries), ("self_attn.k_proj", keys), ("self_attn.v_proj", keys)]
        yield "self_attn.qkv_proj.weight", (queries + 2 * keys, hidden), parts
    if isinstance(mlp, MlpSpec):
        yield "mlp.gate_up_proj.weight", (2 * mlp.size, hidden), _gates_and_ups(["mlp"], mlp)
    else:
        module, experts = _experts(mlp)
        expert = mlp.expert
        yield (
            f"{module}.gate_up_proj",
            (len(experts), 2 * expert.size, hidden),
            _gates_and_ups(experts, expert),
        )
        downs = [(f"{each}.down_proj", hidden) for each in experts]
        yield f"{module}.down_proj", (len(experts), hidden, expert.size), downs
