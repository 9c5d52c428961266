"""A model as a description: what each layer does, and where its weights come from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from lazyengine.host.weights import Weight


@dataclass(frozen=True)
class Attention:
    """A mixer. Each token sees the ``window`` latest, or all if that is 0."""

    heads: int
    kv_heads: int
    head_size: int
    window: int = 0
    qkv_bias: bool = False
    out_bias: bool = False
    head_norm: bool = False


@dataclass(frozen=True)
class Gated:
    """A feed-forward of the form down(silu(gate(x)) * up(x))."""

    size: int
    bias: bool = False


@dataclass(frozen=True)
class LayerSpec:
    mixer: Attention
    feed_forward: Gated


class CacheGroup(NamedTuple):
    """Layers whose keys and values share pages."""

    window: int
    kv_heads: int
    head_size: int
    layers: tuple[int, ...]

    def page_shape(self, tokens: int) -> tuple[int, ...]:
        return len(self.layers), 2, self.kv_heads, tokens, self.head_size


@dataclass(frozen=True)
class ModelSpec:
    """``angles(out, first)`` fills rows with rope's cosines and then sines, from position ``first`` on."""

    vocabulary: int
    hidden: int
    eps: float
    tied: bool
    max_positions: int
    angles: Callable[[torch.Tensor, int], object]
    layers: tuple[LayerSpec, ...]

    @cached_property
    def groups(self) -> tuple[CacheGroup, ...]:
        members: dict[tuple[int, int, int], list[int]] = {}
        for index, layer in enumerate(self.layers):
            mixer = layer.mixer
            members.setdefault((mixer.window, mixer.kv_heads, mixer.head_size), []).append(index)
        return tuple(CacheGroup(*kind, tuple(layers)) for kind, layers in members.items())

    def weights(self, dtype: torch.dtype, positions: int) -> list[Weight]:
        """Every tensor, in the order of first use, so that a device can start before the last arrives."""
        angles = (positions, self.layers[0].mixer.head_size)
        table, rows = (self.vocabulary, self.hidden), (("model.embed_tokens.weight", self.vocabulary),)
        return [
            Weight("embedding", table, dtype, rows, twin="lm_head.weight" if self.tied else None),
            Weight("angles", angles, torch.float32, compute=self.angles),
            *(w for index in range(len(self.layers)) for w in self._layer_weights(index, dtype)),
            Weight("norm", (self.hidden,), dtype, (("model.norm.weight", self.hidden),)),
            *([] if self.tied else [Weight("head", table, dtype, (("lm_head.weight", self.vocabulary),))]),
        ]

    def _layer_weights(self, index: int, dtype: torch.dtype) -> list[Weight]:
        mixer, feed_forward, hidden = self.layers[index].mixer, self.layers[index].feed_forward, self.hidden
        weights: list[Weight] = []

        def add(name: str, parts: dict[str, int], *width: int, kind: str = "weight") -> None:
            sources = tuple((f"model.layers.{index}.{part}.{kind}", rows) for part, rows in parts.items())
            shape = (sum(parts.values()), *width)
            suffix = ".bias" if kind == "bias" else ""
            weights.append(Weight(f"{index}.{name}{suffix}", shape, dtype, sources, name == "gate_up"))

        def add_linear(name: str, parts: dict[str, int], width: int, bias: bool) -> None:
            add(name, parts, width)
            if bias:
                add(name, parts, kind="bias")

        queries, keys = mixer.heads * mixer.head_size, mixer.kv_heads * mixer.head_size
        add("mixer_norm", {"input_layernorm": hidden})
        qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
        add_linear("qkv", qkv, hidden, mixer.qkv_bias)
        if mixer.head_norm:
            add("head_norm", {"self_attn.q_norm": mixer.head_size, "self_attn.k_norm": mixer.head_size})
        add_linear("out", {"self_attn.o_proj": hidden}, queries, mixer.out_bias)
        add("feed_forward_norm", {"post_attention_layernorm": hidden})
        gate_up = {"mlp.gate_proj": feed_forward.size, "mlp.up_proj": feed_forward.size}
        add_linear("gate_up", gate_up, hidden, feed_forward.bias)
        add_linear("down", {"mlp.down_proj": hidden}, feed_forward.size, feed_forward.bias)
        return weights
