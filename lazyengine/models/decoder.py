"""The one decoder. It allocates nothing while it runs, so a CUDA graph can replay it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lazyengine.models.spec import LayerSpec, ModelSpec
from lazyengine_kernels.matmul import Linear
from lazyengine_kernels.norm import Norm
from lazyengine_kernels.ops import Ops
from lazyengine_kernels.paging import Layer, Pages, Sequences

Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]


@dataclass(frozen=True)
class Batch:
    """A step's tokens. Token t is ``tape[sources[t]]``; the lists have an entry for each cache group."""

    tape: Tensor
    sources: Tensor
    positions: Tensor
    pages: list[Tensor]  # the address of each token's page
    sequences: list[Sequences]


class _Block(NamedTuple):
    spec: LayerSpec
    group: int
    cache: Layer
    mixer_norm: Norm
    qkv: Linear
    head_norm: Norm | None
    out: Linear
    feed_forward_norm: Norm
    gate_up: Linear
    down: Linear
    last_weight: str


class Decoder:
    """Runs up to ``tokens`` tokens a step. The residual stream is fp32, whatever the weights are."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: dict[str, Tensor],
        pages: list[Pages],
        ops: Ops,
        allocate: Allocate,
        tokens: int,
    ) -> None:
        self._spec, self._weights, self._ops = spec, weights, ops
        self._blocks = [self._block(index, pages) for index in range(len(spec.layers))]
        dtype = weights["embedding"].dtype
        self._residual = allocate((tokens, spec.hidden), torch.float32)
        self._normed = allocate((tokens, spec.hidden), dtype)
        self._qkv = allocate((tokens * max(len(block.qkv.weight) for block in self._blocks),), torch.float32)
        self._inner = allocate((tokens * max(block.spec.feed_forward.size for block in self._blocks),), dtype)
        self._mixed = allocate((tokens * max(block.out.weight.shape[1] for block in self._blocks),), dtype)

    def forward(self, batch: Batch, await_weight: Callable[[str], None]) -> Tensor:
        """Write the tokens' keys and values to the cache, and return their hidden states."""
        ops, count = self._ops, len(batch.positions)
        residual = self._residual[:count]
        await_weight("angles")
        ops.gather(residual, self._weights["embedding"], batch.sources, batch.tape)
        spec = None
        for block in self._blocks:
            if block.spec != spec:
                spec = block.spec
                qkv = _rows(self._qkv, count, len(block.qkv.weight))
                mixed = _rows(self._mixed, count, block.out.weight.shape[1])
                inner = _rows(self._inner, count, spec.feed_forward.size)
            await_weight(block.last_weight)
            self._project(qkv, residual, block.mixer_norm, block.qkv)
            pages, sequences = batch.pages[block.group], batch.sequences[block.group]
            ops.rope(qkv, block.cache, batch.positions, pages, self._weights["angles"], block.head_norm)
            if sequences.decodes:
                ops.decode_attention(mixed, qkv, block.cache, sequences)
            if sequences.longest > 1:
                ops.prefill_attention(mixed, qkv, block.cache, sequences)
            self._add(residual, mixed, block.out)
            self._project(inner, residual, block.feed_forward_norm, block.gate_up)
            self._add(residual, inner, block.down)
        return residual

    def logits(self, out: Tensor, hidden: Tensor) -> None:
        head = self._weights["embedding" if self._spec.tied else "head"]
        self._project(out, hidden, Norm(self._weights["norm"], self._spec.eps), Linear(head))

    def _project(self, out: Tensor, x: Tensor, norm: Norm, linear: Linear) -> None:
        if x.shape[0] == 1:
            self._ops.matvec(out, x, linear, norm)
        else:
            normed = self._normed[: x.shape[0]]
            self._ops.norm(normed, x, norm)
            self._ops.matmul(out, normed, linear)

    def _add(self, residual: Tensor, x: Tensor, linear: Linear) -> None:
        if x.shape[0] == 1:
            self._ops.matvec(residual, x, linear, accumulate=True)
        else:
            self._ops.matmul(residual, x, linear, accumulate=True)

    def _block(self, index: int, pages: list[Pages]) -> _Block:
        spec, weights = self._spec.layers[index], self._weights
        group, members = next(
            (g, group.layers) for g, group in enumerate(self._spec.groups) if index in group.layers
        )

        def norm(name: str) -> Norm:
            return Norm(weights[f"{index}.{name}"], self._spec.eps)

        def linear(name: str) -> Linear:
            return Linear(weights[f"{index}.{name}"], weights.get(f"{index}.{name}.bias"), name == "gate_up")

        head_norm = (
            Norm(weights[f"{index}.head_norm"].view(2, -1), self._spec.eps) if spec.mixer.head_norm else None
        )
        return _Block(
            spec,
            group,
            Layer(pages[group], members.index(index), spec.mixer.window),
            norm("mixer_norm"),
            linear("qkv"),
            head_norm,
            linear("out"),
            norm("feed_forward_norm"),
            linear("gate_up"),
            linear("down"),
            last_weight=f"{index}.down.bias" if spec.feed_forward.bias else f"{index}.down",
        )


def _rows(buffer: Tensor, count: int, width: int) -> Tensor:
    return buffer[: count * width].view(count, width)
