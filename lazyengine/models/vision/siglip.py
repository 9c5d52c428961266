"""SigLIP, which reads square crops of one size, with the projectors of Gemma 3 and of Idefics 3."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lazyengine.models.vision.parts import CHANNELS, activation_of, by_token, dense
from lazyengine.models.vision.spec import (
    BlockSpec,
    Conversion,
    DenseSpec,
    NormSpec,
    PatchGrid,
    PoolSpec,
    PositionTable,
    TowerSpec,
)


def gemma3(config: Any) -> TowerSpec:
    vision = config.vision_config
    if vision.model_type != "siglip_vision_model":
        raise ValueError(f"its tower is a {vision.model_type}")
    width = vision.hidden_size
    hidden = config.text_config.hidden_size
    side = vision.image_size // vision.patch_size
    tower = _siglip(vision, "vision_tower", side // math.isqrt(config.mm_tokens_per_image), np.arange(side))
    norm = NormSpec("multi_modal_projector.mm_soft_emb_norm", width, vision.layer_norm_eps, shift=1.0)
    projection = "multi_modal_projector.mm_input_projection_weight"
    return replace(
        tower,
        projector=(*tower.projector, PoolSpec(width), norm, dense(projection, hidden, width, bias=False)),
        conversions={projection: Conversion((width, hidden), Tensor.t)},
    )


def idefics3(config: Any) -> TowerSpec:
    """Its pixel shuffle is the joining of a token's patches."""
    vision = config.vision_config
    merge = config.scale_factor
    tower = _siglip(vision, "vision_model", merge, _buckets(vision.image_size // vision.patch_size))
    joined = vision.hidden_size * merge**2
    projection = dense(
        "connector.modality_projection.proj", config.text_config.hidden_size, joined, bias=False
    )
    return replace(tower, projector=(*tower.projector, projection))


def _siglip(vision: Any, name: str, merge: int, places: np.ndarray) -> TowerSpec:
    """``places`` is the table's row or column for each row or column of patches."""
    width = vision.hidden_size
    size = vision.intermediate_size
    patch_values = CHANNELS * vision.patch_size**2

    def norm(module: str) -> NormSpec:
        return NormSpec(module, width, vision.layer_norm_eps, layer_norm=True)

    def block(layer: str) -> BlockSpec:
        return BlockSpec(
            norm(f"{layer}.layer_norm1"),
            DenseSpec(tuple((f"{layer}.self_attn.{part}_proj", width) for part in "qkv"), width),
            dense(f"{layer}.self_attn.out_proj", width, width),
            norm(f"{layer}.layer_norm2"),
            dense(f"{layer}.mlp.fc1", size, width, activation_of(vision.hidden_act)),
            dense(f"{layer}.mlp.fc2", width, size),
        )

    table = f"{name}.embeddings.position_embedding.weight"
    return TowerSpec(
        cut=partial(_cut, len(places), vision.patch_size, merge),
        patch_values=patch_values,
        merge=merge,
        width=width,
        stem=(dense(f"{name}.embeddings.patch_embedding", width, patch_values),),
        table=PositionTable(table, len(places) ** 2, 1, partial(_look_up, places)),
        blocks=tuple(block(f"{name}.encoder.layers.{index}") for index in range(vision.num_hidden_layers)),
        projector=(norm(f"{name}.post_layernorm"),),
        kv_heads=vision.num_attention_heads,
        head_size=width // vision.num_attention_heads,
    )


def _cut(side: int, patch: int, merge: int, inputs: Mapping[str, Any]) -> list[np.ndarray]:
    """Pixels past the last whole patch are dropped, as a convolution would."""
    pixels = np.asarray(inputs["pixel_values"])
    height, width = pixels.shape[-2:]
    if (height // patch, width // patch) != (side, side):
        raise ValueError(f"the tower takes crops of {side * patch} pixels a side, not {width} by {height}")
    crops = pixels.reshape(-1, CHANNELS, height, width)[..., : side * patch, : side * patch]
    if (mask := inputs.get("pixel_attention_mask")) is not None:  # a batch is padded with whole crops
        crops = crops[np.asarray(mask).reshape(len(crops), -1).any(1)]
    patches = crops.reshape(-1, CHANNELS, side, patch, side, patch).transpose(0, 2, 4, 1, 3, 5)
    return [by_token(crop, merge) for crop in patches]


def _look_up(places: np.ndarray, grid: PatchGrid) -> tuple[np.ndarray, np.ndarray]:
    index = (places[grid.y] * len(places) + places[grid.x])[:, None]
    return index, np.ones(index.shape)


def _buckets(side: int) -> np.ndarray:
    """Idefics 3 places a patch by its fraction of the side, in fp32. Rounding can put it one place early."""
    fractions = torch.arange(side) * (1 / torch.tensor(side))
    return torch.searchsorted(torch.arange(1 / side, 1, 1 / side), fractions, right=True).numpy()
