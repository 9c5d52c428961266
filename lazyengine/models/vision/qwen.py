"""The towers of Qwen2.5-VL, and of Qwen3-VL, whose tower Qwen3.5 has without its DeepStack."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from lazyengine.models.vision.parts import CHANNELS, activation_of, axial_rope, dense
from lazyengine.models.vision.spec import (
    BlockSpec,
    Conversion,
    DenseSpec,
    NormSpec,
    PatchGrid,
    PositionTable,
    Stage,
    TowerSpec,
)
from lazyengine_kernels.pointwise.activation import EXACT_GELU

_EPS = 1e-6
_STEM = "visual.patch_embed.proj"


def qwen3(config: Any) -> TowerSpec:
    vision = config.vision_config
    width = vision.hidden_size
    joined = width * vision.spatial_merge_size**2
    side = math.isqrt(vision.num_position_embeddings)

    def block(name: str) -> BlockSpec:
        norms = [NormSpec(f"{name}.norm{number}", width, _EPS, layer_norm=True) for number in (1, 2)]
        size = vision.intermediate_size
        up = dense(f"{name}.mlp.linear_fc1", size, width, activation_of(vision.hidden_act))
        down = dense(f"{name}.mlp.linear_fc2", width, size)
        return BlockSpec(norms[0], *_attention(name, width), norms[1], up, down)

    def merger(name: str, normed: int) -> tuple[Stage, ...]:
        return (
            NormSpec(f"{name}.norm", normed, _EPS, layer_norm=True),
            dense(f"{name}.linear_fc1", joined, joined, EXACT_GELU),
            dense(f"{name}.linear_fc2", vision.out_hidden_size, joined),
        )

    taps = vision.deepstack_visual_indexes if config.model_type.startswith("qwen3_vl") else ()
    return replace(
        _common(vision, bias=True),
        table=PositionTable(
            "visual.pos_embed.weight", vision.num_position_embeddings, 4, partial(_bilinear, side)
        ),
        blocks=tuple(block(f"visual.blocks.{index}") for index in range(vision.depth)),
        projector=merger("visual.merger", width),
        deepstack={
            index: merger(f"visual.deepstack_merger_list.{taps.index(index)}", joined)
            for index in range(vision.depth)
            if index in taps
        },
    )


def qwen2_5(config: Any) -> TowerSpec:
    vision = config.vision_config
    width = vision.hidden_size
    joined = width * vision.spatial_merge_size**2

    def block(index: int) -> BlockSpec:
        name = f"visual.blocks.{index}"
        norms = [NormSpec(f"{name}.norm{number}", width, _EPS) for number in (1, 2)]
        size = vision.intermediate_size
        halves = ((f"{name}.mlp.gate_proj", size), (f"{name}.mlp.up_proj", size))
        up = DenseSpec(halves, width, activation=activation_of(vision.hidden_act), gated=True)
        down = dense(f"{name}.mlp.down_proj", width, size)
        windowed = index not in vision.fullatt_block_indexes
        return BlockSpec(norms[0], *_attention(name, width), norms[1], up, down, windowed)

    return replace(
        _common(vision, bias=False),
        blocks=tuple(map(block, range(vision.depth))),
        window=vision.window_size // vision.spatial_merge_size // vision.patch_size,
        projector=(
            NormSpec("visual.merger.ln_q", width, _EPS),
            dense("visual.merger.mlp.0", joined, joined, EXACT_GELU),
            dense("visual.merger.mlp.2", vision.out_hidden_size, joined),
        ),
    )


def _common(vision: Any, bias: bool) -> TowerSpec:
    """An image is a video of equal frames. So we keep one frame, and add up the frames' weights."""
    width = vision.hidden_size
    frames = vision.temporal_patch_size
    area = vision.patch_size**2
    head_size = width // vision.num_heads
    summed = Conversion(
        (width, CHANNELS * frames * area), lambda weight: weight.view(width, CHANNELS, frames, area).sum(2)
    )
    return TowerSpec(
        cut=partial(_cut, vision.spatial_merge_size, frames, area),
        patch_values=CHANNELS * area,
        merge=vision.spatial_merge_size,
        width=width,
        stem=(dense(_STEM, width, CHANNELS * area, bias=bias),),
        table=None,
        projector=(),
        kv_heads=vision.num_heads,
        head_size=head_size,
        rope=axial_rope(head_size, vision.rope_parameters["rope_theta"], axes=(0, 1)),
        conversions={f"{_STEM}.weight": summed},
    )


def _attention(block: str, width: int) -> tuple[DenseSpec, DenseSpec]:
    return dense(f"{block}.attn.qkv", 3 * width, width), dense(f"{block}.attn.proj", width, width)


def _cut(merge: int, frames: int, area: int, inputs: Mapping[str, Any]) -> list[np.ndarray]:
    """The processor has already put each token's patches together."""
    grids = np.asarray(inputs["image_grid_thw"])
    images = np.split(np.asarray(inputs["pixel_values"]), grids.prod(1).cumsum()[:-1])
    return [
        patches.reshape(height // merge, width // merge, merge, merge, CHANNELS, frames, area)[..., 0, :]
        for patches, (_, height, width) in zip(images, grids, strict=True)
    ]


def _bilinear(side: int, grid: PatchGrid) -> tuple[np.ndarray, np.ndarray]:
    """Stretch a square table over the crop, corner to corner."""

    def neighbours(at: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        place = at * (side - 1) / max(1, length - 1)
        low = place.astype(np.int64)
        share = place - low
        return np.stack([low, np.minimum(low + 1, side - 1)], 1), np.stack([1 - share, share], 1)

    rows, row_weights = neighbours(grid.y, grid.height)
    columns, column_weights = neighbours(grid.x, grid.width)
    index = rows[:, :, None] * side + columns[:, None, :]
    weights = row_weights[:, :, None] * column_weights[:, None, :]
    return index.reshape(-1, 4), weights.reshape(-1, 4)
