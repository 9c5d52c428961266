"""Gemma 4's tower, and what its unified models have in the place of one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from lazyengine.models.vision.parts import CHANNELS, activation_of, axial_rope, by_token, dense
from lazyengine.models.vision.spec import (
    BlockSpec,
    Conversion,
    DenseSpec,
    NormSpec,
    PatchGrid,
    PoolSpec,
    PositionTable,
    Stage,
    TowerSpec,
)

_UNIFIED_EPS = 1e-5


def gemma4(config: Any) -> TowerSpec:
    vision = config.vision_config
    width = vision.hidden_size
    size = vision.head_dim
    side = vision.position_embedding_size
    patch_values = CHANNELS * vision.patch_size**2
    blocks = tuple(
        _block(vision, f"vision_tower.encoder.layers.{i}") for i in range(vision.num_hidden_layers)
    )
    table = "vision_tower.patch_embedder.position_embedding_table"
    conversions = {table: Conversion((2, side, width))}
    for block in blocks:
        for module, rows in block.qkv.modules[:2]:
            conversions[f"{module}.weight"] = Conversion((rows, width), partial(_pair_halves, size))
        for module in block.head_norms:
            conversions[f"{module}.weight"] = Conversion((size,), partial(_pair_halves, size))
    standardizer = ("vision_tower.std_bias", "vision_tower.std_scale") if vision.standardize else ()
    return TowerSpec(
        cut=partial(_cut, vision.pooling_kernel_size),
        patch_values=patch_values,
        merge=vision.pooling_kernel_size,
        width=width,
        stem=(dense("vision_tower.patch_embedder.input_proj", width, patch_values, bias=False),),
        table=PositionTable(table, 2 * side, 2, partial(_by_axis, side, 1, side)),
        blocks=blocks,
        projector=(PoolSpec(width, width**0.5, standardizer), *_embedder(config, width)),
        kv_heads=vision.num_key_value_heads,
        head_size=size,
        scale=1.0,
        rope=axial_rope(size, vision.rope_parameters["rope_theta"], axes=(1, 0)),
        conversions=conversions,
    )


def unified(config: Any) -> TowerSpec:
    """It has no blocks, and one large patch for each token."""
    vision = config.vision_config
    width = vision.mm_embed_dim
    side = vision.mm_posemb_size
    patch_values = CHANNELS * vision.model_patch_size**2

    def norm(module: str, size: int) -> NormSpec:
        return NormSpec(f"embed_vision.{module}", size, _UNIFIED_EPS, layer_norm=True)

    table = "embed_vision.pos_embedding"
    return TowerSpec(
        cut=partial(_cut_large, vision.patch_size, vision.pooling_kernel_size),
        patch_values=patch_values,
        merge=1,
        width=width,
        stem=(
            norm("patch_ln1", patch_values),
            dense("embed_vision.patch_dense", width, patch_values),
            norm("patch_ln2", width),
        ),
        table=PositionTable(table, 2 * side, 2, partial(_by_axis, side, 2, 1)),
        projector=(norm("pos_norm", width), *_embedder(config, width)),
        conversions={table: Conversion((side, 2, width))},
    )


def _block(vision: Any, layer: str) -> BlockSpec:
    width = vision.hidden_size
    size = vision.intermediate_size
    queries = vision.num_attention_heads * vision.head_dim
    keys = vision.num_key_value_heads * vision.head_dim

    def norm(module: str) -> NormSpec:
        return NormSpec(f"{layer}.{module}_layernorm", width, vision.rms_norm_eps)

    def linear(owner: str, inputs: int, **outputs: int) -> DenseSpec:
        modules = tuple((f"{layer}.{owner}.{name}_proj.linear", rows) for name, rows in outputs.items())
        return DenseSpec(modules, inputs, bias=False, clipped=vision.use_clipped_linears)

    up = linear("mlp", width, gate=size, up=size)
    return BlockSpec(
        norm("input"),
        linear("self_attn", width, q=queries, k=keys, v=keys),
        linear("self_attn", queries, o=width),
        norm("pre_feedforward"),
        up._replace(activation=activation_of(vision.hidden_activation), gated=True),
        linear("mlp", size, down=width),
        head_norms=(f"{layer}.self_attn.q_norm", f"{layer}.self_attn.k_norm"),
        after_attention=norm("post_attention"),
        after_mlp=norm("post_feedforward"),
    )


def _embedder(config: Any, width: int) -> tuple[Stage, ...]:
    return (
        NormSpec("embed_vision.norm", width, config.vision_config.rms_norm_eps, has_weight=False),
        dense("embed_vision.embedding_projection", config.text_config.hidden_size, width, bias=False),
    )


def _pair_halves(head_size: int, weight: Tensor) -> Tensor:
    """Gemma 4 pairs a head's first quarter with its second, and ours the first half with the second.

    Swapping the middle quarters of queries and keys alike changes no score.
    """
    return weight.unflatten(0, (-1, 2, 2, head_size // 4)).transpose(1, 2)


def _images(inputs: Mapping[str, Any]) -> Iterator[np.ndarray]:
    """Each as [height, width, values] patches, without the processor's padding."""
    for patches, positions in zip(inputs["pixel_values"], inputs["image_position_ids"], strict=True):
        width, height = np.asarray(positions).max(0) + 1
        yield np.asarray(patches)[: height * width].reshape(height, width, -1)


def _cut(merge: int, inputs: Mapping[str, Any]) -> list[np.ndarray]:
    return [by_token(2 * patches - 1, merge) for patches in _images(inputs)]


def _cut_large(patch: int, merge: int, inputs: Mapping[str, Any]) -> list[np.ndarray]:
    """Join the small patches of Gemma 4's processor, which unlike the unified one needs no torchvision."""

    def join(patches: np.ndarray) -> np.ndarray:
        if patches.shape[-1] > patch * patch * CHANNELS:  # they are the unified processor's
            return by_token(patches, 1)
        small = by_token(patches, merge)
        rows, columns = small.shape[:2]
        return small.reshape(rows, columns, 1, 1, merge, merge, patch, patch * CHANNELS).swapaxes(5, 6)

    return [join(patches) for patches in _images(inputs)]


def _by_axis(side: int, step: int, y_start: int, grid: PatchGrid) -> tuple[np.ndarray, np.ndarray]:
    """One row of the table for x and one for y. Those of an axis lie ``step`` apart."""
    if max(grid.height, grid.width) > side:
        raise ValueError(f"the tower takes at most {side:,} patches along a side")
    index = np.stack([grid.x * step, grid.y * step + y_start], 1)
    return index, np.ones(index.shape)
