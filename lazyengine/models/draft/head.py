"""Runs a draft head: it follows each of the target's steps, and then makes one draft a call."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from lazyengine.device.base import Allocate
from lazyengine.models.draft.spec import DraftHeadSpec
from lazyengine.models.draft.weight_map import LAST_TO_FOLLOW, PREFIX
from lazyengine.models.layers import CachePlaces, build_layers
from lazyengine.models.workspace import ForwardBatch, NamedWeights, Workspace
from lazyengine_kernels.deltanet.common import Accepted
from lazyengine_kernels.pointwise.rms_norm import Norm


class DraftHead:
    """An MTP head shares the target's workspace, since it too takes every token of a prompt.

    Its row for token i joins that token's embedding with the target's hidden state for token i - 1. So the
    row depends on no later token, and is cached like any other. Token 0 has no such row.
    """

    def __init__(
        self,
        spec: DraftHeadSpec,
        weights: dict[str, Tensor],
        places: CachePlaces,
        target_work: Workspace,
        allocate: Allocate,
        max_rows: int,
    ) -> None:
        target = places.spec
        model = spec.model
        own = {
            name.removeprefix(PREFIX): tensor for name, tensor in weights.items() if name.startswith(PREFIX)
        }
        self._spec = spec
        self._places = places
        self._ops = target_work.ops
        self._weights = NamedWeights(own, model.packings, model.eps)
        self._target = NamedWeights(weights, target.packings, target.eps)
        self._target_work = target_work
        self._normed = target_work.reserve("target_hidden", target.hidden)
        self._work = work = (
            target_work if spec.is_mtp else Workspace(self._ops, model.hidden, target_work.dtype)
        )
        self._layers = build_layers(model, self._weights, work, places, spec.cache_layers)
        self._embedded = work.reserve("embedded", target.hidden)
        self._previous = work.reserve("previous_hidden", target.hidden)
        self._joined = work.reserve("joined", 2 * target.hidden, work.dtype)
        self._residual = work.reserve("draft_residual", model.hidden)
        self._scores = work.reserve("centroid_scores", max(1, spec.centroids))
        if not spec.is_mtp:
            work.allocate(allocate, max_rows, 0)
        self._hidden = allocate((max_rows, target.hidden), torch.float32)
        self._logits = allocate((max_rows, model.vocabulary), torch.float32)

    @property
    def embeddings(self) -> Tensor | None:
        """Where the target should leave a copy of its step's input embeddings, if anywhere."""
        return self._work[self._embedded] if self._spec.is_mtp else None

    def follow(
        self,
        hidden: Tensor,
        batch: ForwardBatch,
        accepted: Accepted | None,
        await_weight: Callable[[str], None],
    ) -> None:
        """Take the target's hidden states of a step. Without a cache, only a step with drafts matters."""
        if not self._spec.is_mtp and accepted is None:
            return
        normed = self._target_work[self._normed]
        await_weight(LAST_TO_FOLLOW)
        self._ops.rms_norm(normed, hidden, self._target.norm("norm"))
        if not self._spec.is_mtp:
            return
        work = self._work
        previous = work[self._previous]
        sequences = batch.sequences[-1]
        if sequences.longest > 1:
            self._ops.scale_softcap(previous[1:], normed[:-1])
        offset = self._places.spec.hidden_state_offset
        states = self._places.pages[-1]
        self._ops.carry_hidden(previous, normed, states, offset, sequences, batch.slots[-1].pages, accepted)
        self._layers[0].mixer.store(self._project(previous), batch)

    def start_from(self, rows: Tensor) -> None:
        """Choose the rows of the step that it has followed, from whose hidden states it will draft."""
        self._ops.gather(self._hidden[: len(rows)], self._target_work[self._normed], rows)

    def draft(self, batch: ForwardBatch) -> Tensor:
        """The logits of each row's next draft. Its hidden state moves on."""
        work = self._work
        rows = len(batch.positions)
        hidden = self._hidden[:rows]
        work.begin(rows)
        table = self._target.linear("embedding")
        self._ops.gather(
            work[self._embedded], table.weight, batch.token_sources, batch.token_buffer, table.packing
        )
        residual = self._project(hidden)
        for mixer, rest, _ in self._layers:
            mixer(residual, batch)
            for part in rest:
                part(residual)
        norm = self._weights.norm("norm")
        normed = work[work.normed]
        self._ops.rms_norm(normed, residual, norm)
        if self._spec.is_mtp:
            self._ops.rms_norm(hidden, residual, norm)
        else:
            work.matmul(hidden, normed, self._weights.linear("post"))
        return self._logits_of(normed)

    def _project(self, hidden: Tensor) -> Tensor:
        work = self._work
        norm = None
        if self._spec.is_mtp:
            norm = Norm(self._weights["input_norms"].view(2, -1), self._weights.eps)
        self._ops.join(
            work[self._joined], work[self._embedded], hidden, self._places.spec.embedding_scale, norm
        )
        work.matmul(work[self._residual], work[self._joined], self._weights.linear("fc"))
        return work[self._residual]

    def _logits_of(self, normed: Tensor) -> Tensor:
        spec = self._spec
        work = self._work
        logits = self._logits[: len(normed)]
        if spec.centroids:
            scores = work[self._scores]
            ordering = self._weights["ordering"].view(spec.centroids, -1)
            work.matmul(scores, normed, self._weights.linear("centroids"))
            self._ops.centroid_logits(
                logits, normed, self._weights["head"], scores, ordering, spec.top_centroids
            )
        elif spec.shares_output:
            work.matmul(
                logits, normed, self._target.linear("embedding" if self._places.spec.tied else "head")
            )
        else:
            work.matmul(logits, normed, self._weights.linear("head"))
        return logits
