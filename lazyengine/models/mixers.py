"""Attention and DeltaNet, the *mixers*: the half of a layer that looks at earlier tokens.

Calling one adds its result to the residual stream.
"""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from lazyengine.models.layer_specs import AttentionSpec
from lazyengine.models.workspace import ForwardBatch, NamedWeights, OutputProjection, Workspace
from lazyengine_kernels.attention.paging import LayerCache, Pages
from lazyengine_kernels.attention.rope_and_store import HeadLayout
from lazyengine_kernels.deltanet.common import DeltaShape, Recurrence
from lazyengine_kernels.deltanet.prefill import terms_width
from lazyengine_kernels.pointwise.activation import SIGMOID, SILU
from lazyengine_kernels.pointwise.rms_norm import Norm


class Mixer:
    """RMSNorm and the input projection, ``_mix`` with the cache group ``group``, the output projection."""

    def __init__(self, weights: NamedWeights, work: Workspace, group: int) -> None:
        self._work = work
        self._group = group
        self._norm = weights.norm("mixer_norm")
        self._linear = weights.linear("qkv")
        # DeltaNet's b and a, if they are held apart. See `LayerSpec.rates_apart`.
        self._qkv_end = None if weights.get("qkv_end") is None else weights.linear("qkv_end")
        end_width = len(self._qkv_end.weight) if self._qkv_end else 0
        self._qkv = work.reserve("qkv", len(weights["qkv"]) + end_width)
        self._mixed = work.reserve("mixed", weights.linear("out").inputs, work.dtype)
        self._out = OutputProjection(work, weights.linear("out"), weights.optional_norm("after_mixer"))

    def __call__(self, residual: Tensor, batch: ForwardBatch) -> None:
        mixed = self._work[self._mixed]
        self._mix(mixed, self._project(residual, batch), batch)
        self._out(residual, mixed)

    def store(self, residual: Tensor, batch: ForwardBatch) -> None:
        """Write to the cache as a call does, and leave the residual stream alone."""
        self._mix(self._work[self._mixed], self._project(residual, batch), batch)

    def _project(self, residual: Tensor, batch: ForwardBatch) -> Tensor:
        qkv = self._room_for_qkv(batch)
        if self._qkv_end is None:
            self._work.norm_matmul(qkv, residual, self._norm, self._linear)
        else:
            width = len(self._linear.weight)
            self._work.norm_matmul(qkv[:, :width], residual, self._norm, self._linear)
            self._work.norm_matmul(qkv[:, width:], residual, self._norm, self._qkv_end)
        return qkv

    def _room_for_qkv(self, batch: ForwardBatch) -> Tensor:
        return self._work[self._qkv]

    def _mix(self, mixed: Tensor, qkv: Tensor, batch: ForwardBatch) -> None:
        raise NotImplementedError


class AttentionMixer(Mixer):
    def __init__(
        self,
        spec: AttentionSpec,
        weights: NamedWeights,
        work: Workspace,
        group: int,
        pages: Pages,
        index_in_page: int,
        cos_sin: Tensor | None,
        rope_axes: Tensor | None,
    ) -> None:
        super().__init__(weights, work, group)
        self._cache = LayerCache(
            pages, index_in_page, spec.window, spec.scale, spec.softcap, spec.skips_first
        )
        self._cos_sin = cos_sin
        self._rope_axes = rope_axes
        self._sees_whole_images = spec.sees_whole_images
        self._layout = HeadLayout(
            span=spec.rope.span if spec.rope else 0,
            value_norm=spec.value_norm,
            queries_only=spec.source is not None,
            gates=spec.gated,
            query_beta=spec.query_beta,
            query_period=spec.query_period,
        )
        self._head_norm = (
            Norm(weights["head_norm"].view(-1, spec.head_size), weights.eps) if spec.head_norm else None
        )

    def store(self, residual: Tensor, batch: ForwardBatch) -> None:
        self._rotate_and_store(self._project(residual, batch), batch)

    def _rotate_and_store(self, qkv: Tensor, batch: ForwardBatch) -> None:
        slots = batch.slots[self._group]
        positions, axes = batch.positions, None
        if batch.images is not None and self._rope_axes is not None:
            positions, axes = batch.images.positions, self._rope_axes
        self._work.ops.rope_and_store(
            qkv, self._cache, positions, slots, self._cos_sin, self._head_norm, self._layout, axes
        )

    def _mix(self, mixed: Tensor, qkv: Tensor, batch: ForwardBatch) -> None:
        ops = self._work.ops
        sequences = batch.sequences[self._group]
        if batch.images is not None and self._sees_whole_images:
            sequences = replace(sequences, horizons=batch.images.horizons)
        self._rotate_and_store(qkv, batch)
        if sequences.decodes:
            ops.decode_attention(mixed, qkv, self._cache, sequences)
        if sequences.longest > 1:
            ops.prefill_attention(mixed, qkv, self._cache, sequences)
        if self._layout.gates:
            ops.gate(mixed, mixed, qkv, SIGMOID, gates_at=qkv.shape[1] - mixed.shape[1])


class DeltaMixer(Mixer):
    def __init__(
        self,
        shape: DeltaShape,
        weights: NamedWeights,
        work: Workspace,
        group: int,
        pages: Pages,
        index_in_page: int,
    ) -> None:
        super().__init__(weights, work, group)
        self._layer = Recurrence(shape, pages, index_in_page, weights["filters"].flatten(1), weights["rates"])
        self._head_norm = weights.norm("head_norm")
        self._convolved = work.reserve("convolved", shape.channels)
        self._recalled = work.reserve("recalled", shape.values)
        self._terms = work.reserve("activations", terms_width(shape), work.dtype)

    def _room_for_qkv(self, batch: ForwardBatch) -> Tensor:
        if batch.log is None:
            return self._work[self._qkv]
        return batch.log.projected[self._layer.number, : len(batch.positions)]

    def _mix(self, mixed: Tensor, qkv: Tensor, batch: ForwardBatch) -> None:
        ops = self._work.ops
        pages = batch.slots[self._group].pages
        sequences = batch.sequences[self._group]
        convolved = self._work[self._convolved]
        recalled = self._work[self._recalled]
        if batch.log is None:
            ops.conv1d(convolved, qkv, self._layer, sequences, pages)
            if sequences.decodes:
                ops.decode_delta(recalled, convolved, qkv, self._layer, sequences, pages)
            if sequences.longest > 1:
                terms = self._work[self._terms]
                ops.prefill_delta(recalled, terms, convolved, qkv, self._layer, sequences, pages)
        else:
            updates = batch.log.updates[self._layer.number, : len(qkv)]
            ops.verify_delta(recalled, updates, convolved, qkv, self._layer, sequences, pages)
        ops.gate(mixed, recalled, qkv, SILU, gates_at=convolved.shape[1], norm=self._head_norm)
