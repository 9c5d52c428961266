"""``TowerSpec``: what a vision tower does to an image's patches. Modules are named as in its checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lazyengine.models.rope import Rope

# The rows of a tower's rope table, and so the most patches along a side of a crop.
MAX_SIDE = 10_240


class NormSpec(NamedTuple):
    """An RMSNorm, or with ``layer_norm`` a LayerNorm. ``shift`` is added to its weight, if it has one."""

    module: str
    width: int
    eps: float
    layer_norm: bool = False
    shift: float = 0.0
    has_weight: bool = True


class DenseSpec(NamedTuple):
    """Linear layers with one input, side by side. ``modules`` pairs each with its number of outputs.

    Attributes:
        gated: The two are a gate and an up projection, and give ``activation(gate) * up``.
        clipped: As in Gemma 4, each clamps its input and its output to bounds of its own.
    """

    modules: tuple[tuple[str, int], ...]
    inputs: int
    bias: bool = True
    activation: int = 0
    gated: bool = False
    clipped: bool = False

    @property
    def name(self) -> str:
        return self.modules[0][0]

    @property
    def rows(self) -> int:
        return sum(rows for _, rows in self.modules)

    @property
    def outputs(self) -> int:
        return self.rows // 2 if self.gated else self.rows


class PoolSpec(NamedTuple):
    """``factor`` times the mean of a token's patches. ``standardizer`` names a centre and a scale."""

    width: int
    factor: float = 1.0
    standardizer: tuple[str, ...] = ()


# A token's patches follow one another. So a stage that is wider than its input joins them, at no cost.
Stage = NormSpec | DenseSpec | PoolSpec


class PatchGrid(NamedTuple):
    """Where each patch of a crop lies, among ``height`` by ``width`` of them."""

    y: np.ndarray
    x: np.ndarray
    height: int
    width: int


class PositionTable(NamedTuple):
    """Learned position embeddings. For each patch, ``locate`` gives ``taps`` rows and their weights."""

    name: str
    rows: int
    taps: int
    locate: Callable[[PatchGrid], tuple[np.ndarray, np.ndarray]]


class BlockSpec(NamedTuple):
    """A pre-norm transformer block, in which each patch sees its whole crop, or if ``windowed`` its window.

    Attributes:
        head_norms: The RMSNorms of each query's and key's head. Values then get one without a weight.
        after_attention: A sandwich norm, as is ``after_mlp``.
    """

    attention_norm: NormSpec
    qkv: DenseSpec
    out: DenseSpec
    mlp_norm: NormSpec
    up: DenseSpec
    down: DenseSpec
    windowed: bool = False
    head_norms: tuple[str, ...] = ()
    after_attention: NormSpec | None = None
    after_mlp: NormSpec | None = None

    @property
    def stages(self) -> list[Stage]:
        return [part for part in self if isinstance(part, NormSpec | DenseSpec)]


class Conversion(NamedTuple):
    """The shape of a checkpoint's tensor, and what makes it ours, unless that only takes another shape."""

    shape: tuple[int, ...]
    convert: Callable[[Tensor], Tensor] | None = None


@dataclass(frozen=True)
class TowerSpec:
    """The stem, the position embeddings, the blocks, and the projector into the decoder's width.

    Attributes:
        cut: From a processor's arrays for one prompt, each crop as [rows, columns, merge, merge, ...pixels].
        patch_values: The numbers in a patch.
        merge: A token stands for a square of so many patches a side.
        scale: What attention's scores are multiplied by, if not head_size ** -0.5.
        rope: Its two axes are y and x.
        window: The side of a window, in tokens.
        deepstack: As in Qwen3-VL, more projectors, each after a block. The results of the first are added
            to the decoder's hidden states after its first layer, and so on.
    """

    cut: Callable[[Mapping[str, Any]], list[np.ndarray]]
    patch_values: int
    merge: int
    width: int
    stem: tuple[Stage, ...]
    table: PositionTable | None
    projector: tuple[Stage, ...]
    blocks: tuple[BlockSpec, ...] = ()
    kv_heads: int = 0
    head_size: int = 0
    scale: float | None = None
    rope: Rope | None = None
    window: int = 0
    deepstack: Mapping[int, tuple[Stage, ...]] = field(default_factory=dict)
    conversions: Mapping[str, Conversion] = field(default_factory=dict)

    @property
    def patches_per_token(self) -> int:
        return self.merge**2

    @property
    def outputs(self) -> int:
        last = self.projector[-1]
        assert isinstance(last, DenseSpec)
        return last.outputs

    def flops(self, tokens: int) -> int:
        """Of a crop with so many tokens."""
        patches = tokens * self.patches_per_token
        projectors = [stage for stages in (self.projector, *self.deepstack.values()) for stage in stages]
        total = 2 * (patches * sum(_sizes(self.stem)) + tokens * sum(_sizes(projectors)))
        for block in self.blocks:
            seen = self.window**2 * self.patches_per_token if block.windowed else patches
            total += patches * (2 * sum(_sizes(block.stages)) + 4 * seen * block.out.inputs)
        return total


def _sizes(stages: tuple[Stage, ...] | list[Stage]) -> Iterator[int]:
    return (stage.rows * stage.inputs for stage in stages if isinstance(stage, DenseSpec))
