"""A draft head's weights. They share a layout with the target's, so theirs and their parts' names differ."""

from __future__ import annotations

from dataclasses import replace

import torch

from lazyengine.models.draft.spec import DraftHeadSpec
from lazyengine.models.spec import ModelSpec
from lazyengine.models.weight_map import Listing, count_bytes, list_weights
from lazyengine.weights.layout import WeightSpec

PREFIX = "draft."
PART_PREFIX = "draft/"
LAST_TO_FOLLOW = f"{PREFIX}0.out"  # following a step takes no weight after this one
ORDERING = "masked_embedding.token_ordering"


def list_head_weights(head: DraftHeadSpec, target: ModelSpec, dtype: torch.dtype) -> list[WeightSpec]:
    """What a prefill needs comes first. The embedding and the rope tables are the target's."""
    model = head.model
    first = Listing(model, dtype, theirs="model." if head.is_mtp else "")
    last = Listing(model, dtype, theirs="")
    if head.is_mtp:
        first.norm("input_norms", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        first.matrix("fc", [("fc", model.hidden)], 2 * target.hidden)
    else:
        first.matrix("fc", [("pre_projection", model.hidden)], 2 * target.hidden)
        last.matrix("post", [("post_projection", target.hidden)], model.hidden)
    if head.centroids:
        last.matrix("centroids", [("masked_embedding.centroids", head.centroids)], model.hidden)
        last.weights.append(
            WeightSpec("ordering", (model.vocabulary,), torch.int64, ((ORDERING, model.vocabulary),))
        )
    shared = ("embedding", "cos_sin", "rope_axes", *(["head"] if head.shares_output else []))
    own = [weight for weight in list_weights(model, dtype, 0) if not weight.name.startswith(shared)]
    return [
        replace(w, name=PREFIX + w.name, parts=tuple((PART_PREFIX + part, rows) for part, rows in w.parts))
        for w in (*first.weights, *own, *last.weights)
    ]


def in_upload_order(target: list[WeightSpec], own: list[WeightSpec], head: DraftHeadSpec) -> list[WeightSpec]:
    """An MTP head follows a prompt while the output head arrives. The first token waits for no draft."""
    early = 1 + [weight.name for weight in own].index(LAST_TO_FOLLOW) if head.is_mtp else 0
    output = next((index for index, weight in enumerate(target) if weight.name == "head"), len(target))
    late = [replace(weight, is_late=True) for weight in own[early:]]
    return [*target[:output], *own[:early], *target[output:], *late]


def count_draft_bytes(head: DraftHeadSpec, target: ModelSpec, dtype: torch.dtype) -> int:
    """Those that one draft reads."""
    sizes = {
        weight.name.removeprefix(PREFIX): weight.size for weight in list_head_weights(head, target, dtype)
    }
    output = {weight.name: weight.size for weight in list_weights(head.model, dtype, 0)}["head"]
    read = count_bytes(head.model, dtype).active + sizes["fc"] + sizes.get("post", 0)
    return read - output if head.centroids else read
