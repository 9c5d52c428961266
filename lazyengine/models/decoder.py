"""The decoder of every native model. It allocates nothing while it runs, so a CUDA graph can replay it."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from torch import Tensor

from lazyengine.host.cached_property import cached_property
from lazyengine.models.layer_specs import AttentionSpec
from lazyengine.models.layers import CachePlaces, Layer, build_layers
from lazyengine.models.spec import ModelSpec
from lazyengine.models.workspace import ForwardBatch, NamedWeights, Workspace
from lazyengine_kernels.fp8 import matmul as fp8_matmul
from lazyengine_kernels.linear.matmul import LoraSite


def fp8_matrices(spec: ModelSpec) -> frozenset[str]:
    """The matrices that can take FP8 activations: the layers' dense ones, if the model is an FP8 model.

    A 4-bit model keeps some matrices in FP8 because they suffer most from rounding, so it gets none.
    """
    if any(packing.bits != 8 for packing in spec.packings.values()):
        return frozenset()
    return frozenset(name for name in _dense_packed(spec) if fp8_matmul.supports(spec.packings[name]))


def _dense_packed(spec: ModelSpec) -> set[str]:
    return {name for name in spec.packings if name[0].isdigit() and "experts" not in name}


class Decoder:
    """Matmuls take the workspace's dtype, and the residual stream is fp32.

    Attributes:
        unpacked: How many dequantised weights the workspace needs room for.
    """

    def __init__(
        self, places: CachePlaces, work: Workspace, sites: Mapping[str, LoraSite], fp8_inputs: frozenset[str]
    ) -> None:
        self._spec = spec = places.spec
        self._weights = NamedWeights(
            places.weights, spec.packings, spec.eps, sites=sites, fp8_inputs=fp8_inputs
        )
        self._ops = work.ops
        self.workspace = work
        self._residual = work.reserve("residual", spec.hidden)
        if width := spec.layer_inputs * len(spec.layers):
            self._inputs = work.reserve("layer_inputs", width)
            self._projected = work.reserve("qkv", width)
        mixers = (layer.mixer for layer in spec.layers)
        sources = [mixer.source if isinstance(mixer, AttentionSpec) else None for mixer in mixers]
        owners = [index if source is None else source for index, source in enumerate(sources)]
        self._layers = build_layers(spec, self._weights, work, places, owners)
        self._last_owner = max(owners)
        for name in fp8_inputs:
            work.reserve_for_fp8(spec.packings[name].inputs)
        # A long prefill dequantises each other dense matrix of a layer in turn, so the largest needs room.
        dense = _dense_packed(spec) - fp8_inputs
        self.unpacked = max(
            (len(places.weights[name]) * spec.packings[name].inputs for name in dense), default=0
        )

    def forward(
        self, batch: ForwardBatch, await_weight: Callable[[str], None], embeddings: Tensor | None = None
    ) -> Tensor:
        """Write the tokens' keys, values and states to the cache, and return their hidden states.

        The workspace must have begun the step. ``embeddings`` gets a copy of the tokens' own.
        """
        residual = self._embed(batch, await_weight, embeddings)
        self._run(self._layers, residual, batch, await_weight)
        return residual

    def fill_cache(self, batch: ForwardBatch, await_weight: Callable[[str], None]) -> None:
        """``forward`` without hidden states. It stops once the last layer with a cache has written to it."""
        residual = self._embed(batch, await_weight, None)
        self._run(self._layers[: self._last_owner], residual, batch, await_weight)
        last = self._layers[self._last_owner]
        await_weight(last.last_weight)
        last.mixer.store(residual, batch)

    @cached_property
    def cache_share(self) -> float:
        """About the share of ``forward``'s work that ``fill_cache`` does, by the size of the weights."""
        sizes = [0] * len(self._layers)
        for name, weight in self._weights.tensors.items():
            if (layer := name.partition(".")[0]).isdigit():
                sizes[int(layer)] += weight.nbytes
        return sum(sizes[: self._last_owner + 1]) / sum(sizes)

    @property
    def hidden_states(self) -> Tensor:
        """What the last ``forward`` returned."""
        return self.workspace[self._residual]

    def _embed(
        self, batch: ForwardBatch, await_weight: Callable[[str], None], embeddings: Tensor | None
    ) -> Tensor:
        residual = self.workspace[self._residual]
        await_weight("0.mixer_norm")
        table = self._weights.linear("embedding")
        self._ops.gather(residual, table.weight, batch.token_sources, batch.token_buffer, table.packing)
        self._put_images(residual, batch, level=0)
        if embeddings is not None:
            self._ops.scale_softcap(embeddings, residual)
        if self._spec.layer_inputs:
            self._embed_for_layers(residual, batch)
        if self._spec.embedding_scale != 1:
            self._ops.scale_softcap(residual, residual, self._spec.embedding_scale)
        return residual

    def _run(
        self, layers: list[Layer], residual: Tensor, batch: ForwardBatch, await_weight: Callable[[str], None]
    ) -> None:
        for depth, (mixer, rest, last_weight) in enumerate(layers, 1):
            await_weight(last_weight)
            mixer(residual, batch)
            for part in rest:
                part(residual)
            self._put_images(residual, batch, level=depth)

    def _put_images(self, residual: Tensor, batch: ForwardBatch, level: int) -> None:
        """Level 0 replaces the tokens' own embeddings, before those are scaled. A later one is added."""
        factor = 1.0 if level else 1 / self._spec.embedding_scale
        for row, levels in batch.images.rows if batch.images else ():
            for values in levels[level : level + 1]:
                self._ops.scale_softcap(
                    residual[row : row + len(values)], values, factor, accumulate=level > 0
                )

    def _embed_for_layers(self, unscaled: Tensor, batch: ForwardBatch) -> None:
        """Gemma 4's per-layer inputs: (a second embedding + RMSNorm(projection of the first)) / sqrt(2)."""
        ops = self._ops
        work = self.workspace
        size = self._spec.layer_inputs
        inputs = work[self._inputs]
        projected = work[self._projected]
        embedded = work[work.normed]
        ops.gather(inputs, self._weights["layer_embedding"], batch.token_sources, batch.token_buffer)
        ops.scale_softcap(inputs, inputs, size**0.5)
        ops.scale_softcap(embedded, unscaled)
        work.matmul(projected, embedded, self._weights.linear("layer_projection"))
        ops.add_norm(inputs.view(-1, size), projected.view(-1, size), self._weights.norm("layer_norm"))
        ops.scale_softcap(inputs, inputs, 0.5**0.5)
