"""A model as a description: what each layer does, and what it keeps between steps."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch

from lazyengine.models.layer_specs import AttentionSpec, LayerSpec, MoeSpec
from lazyengine.models.rope import Rope
from lazyengine_kernels.packing.layout import PackedLayout


class CacheGroupSpec(NamedTuple):
    """Layers that share pages. If they are recurrent, a page holds a state of ``floats`` for each."""

    window: int
    kv_heads: int
    head_size: int
    layers: tuple[int, ...]
    floats: int = 0

    @property
    def recurrent(self) -> bool:
        return self.floats > 0

    def page_shape(self, tokens: int) -> tuple[int, ...]:
        if self.recurrent:
            return len(self.layers), self.floats
        return len(self.layers), 2, self.kv_heads, tokens, self.head_size

    def page_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """A state is rounded again at every token, which 16 bits would not bear."""
        return torch.float32 if self.recurrent else dtype


@dataclass(frozen=True)
class ModelSpec:
    """The layers, and what holds for all of them.

    Attributes:
        norm_shift: What to add to the weights of norms, as a checkpoint has them.
        sandwich: The result of each mixer and feed-forward is normed before it joins the residual stream.
        layer_scalars: Each layer ends by multiplying the residual stream by a weight.
        layer_inputs: The width of an embedding that each token has for each layer, or 0.
        logit_cap: Logits are bent softly to within this, unless it is 0.
        packings: How each quantised weight is held, by its name.
        orders: For those whose columns are sorted into groups, the input that each column is for.
    """

    vocabulary: int
    hidden: int
    eps: float
    tied: bool
    max_positions: int
    layers: tuple[LayerSpec, ...]
    embedding_scale: float = 1.0
    norm_shift: float = 0.0
    sandwich: bool = False
    layer_scalars: bool = False
    layer_inputs: int = 0
    logit_softcap: float = 0.0
    packings: Mapping[str, PackedLayout] = field(default_factory=dict, hash=False)
    orders: Mapping[str, torch.Tensor] = field(default_factory=dict, compare=False)

    @cached_property
    def attentions(self) -> list[AttentionSpec]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionSpec)]

    @cached_property
    def moes(self) -> list[MoeSpec]:
        return [layer.mlp for layer in self.layers if isinstance(layer.mlp, MoeSpec)]

    @cached_property
    def ropes(self) -> list[Rope]:
        return list(dict.fromkeys(mixer.rope for mixer in self.attentions if mixer.rope))

    @property
    def longrope_threshold(self) -> int:
        """The length past which a sequence needs all its keys anew, or 0 if there is none."""
        return max((rope.longrope_threshold for rope in self.ropes), default=0)

    @cached_property
    def groups(self) -> tuple[CacheGroupSpec, ...]:
        """The recurrent one, if any, is the last."""
        members: dict[CacheGroupSpec, list[int]] = {}
        for index, mixer in enumerate(layer.mixer for layer in self.layers):
            if not isinstance(mixer, AttentionSpec):
                members.setdefault(CacheGroupSpec(0, 0, 0, (), mixer.floats), []).append(index)
            elif mixer.source is None:
                members.setdefault(
                    CacheGroupSpec(mixer.window, mixer.kv_heads, mixer.head_size, ()), []
                ).append(index)
        groups = (kind._replace(layers=tuple(layers)) for kind, layers in members.items())
        return tuple(sorted(groups, key=lambda group: group.recurrent))
