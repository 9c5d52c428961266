"""What a layer can be: a mixer, which looks at earlier tokens, and then a feed-forward."""

from __future__ import annotations

from dataclasses import dataclass

from lazyengine.models.rope import Rope
from lazyengine_kernels.deltanet.common import DeltaShape
from lazyengine_kernels.pointwise.activation import SILU


@dataclass(frozen=True)
class AttentionSpec:
    """Each token sees the ``window`` latest, or all if that is 0.

    Attributes:
        scale: What scores are multiplied by, if not head_size ** -0.5.
        cap: Scores are bent softly to within this, unless it is 0.
        head_norm: Each head of the queries and the keys is normed.
        value_norm: So is each head of the values, without a weight.
        keys_as_values: The keys' projection gives the values too.
        gated: The queries' projection also gives a sigmoid gate for each output.
        source: The earlier layer whose keys and values this one reads, having none of its own.
    """

    heads: int
    kv_heads: int
    head_size: int
    rope: Rope | None
    window: int = 0
    scale: float | None = None
    softcap: float = 0.0
    qkv_bias: bool = False
    out_bias: bool = False
    head_norm: bool = False
    value_norm: bool = False
    keys_as_values: bool = False
    gated: bool = False
    source: int | None = None


@dataclass(frozen=True)
class MlpSpec:
    """down(activation(gate(x)) * up(x))."""

    size: int
    bias: bool = False
    activation: int = SILU


@dataclass(frozen=True)
class MoeSpec:
    """Gated feed-forwards of which a router picks ``top_k`` for each token.

    Attributes:
        normalised: The shares of the chosen ones add up to one.
        shared: One more expert serves every token, weighed by a gate of its own.
        beside: Gemma's form. This one runs too, both results are normed, and the router has its own scales.
    """

    expert: MlpSpec
    experts: int
    top_k: int
    normalised: bool = True
    shared: bool = False
    parallel_dense: MlpSpec | None = None


@dataclass(frozen=True)
class LayerSpec:
    """Makers leave small, sensitive matrices unquantised, and one matrix cannot hold both kinds.

    Attributes:
        rates_apart: DeltaNet's projections b and a are a matrix of their own, not the end of its first.
        shared_apart: The shared expert is a feed-forward of its own, not the last of the experts.
    """

    mixer: AttentionSpec | DeltaShape
    mlp: MlpSpec | MoeSpec
    rates_apart: bool = False
    shared_apart: bool = False
