"""The parts of a layer that see each token alone. Calling one adds its result to the residual stream.

A ``scalar`` multiplies the stream afterwards.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from lazyengine.models.layer_specs import MlpSpec, MoeSpec
from lazyengine.models.workspace import Buffer, NamedWeights, OutputProjection, Workspace
from lazyengine_kernels.moe.matmul import Experts, MoeScratch
from lazyengine_kernels.moe.route import MoeRouter, Routes
from lazyengine_kernels.pointwise.activation import SIGMOID


class GatedMlp:
    def __init__(self, spec: MlpSpec, weights: NamedWeights, work: Workspace, scalar: Tensor | None) -> None:
        self._work = work
        self._norm = weights.norm("feed_forward_norm")
        self._gate_up = weights.linear("gate_up", spec.activation)
        self._inner = work.reserve("inner", spec.size, work.dtype)
        self._exit = OutputProjection(
            work, weights.linear("down"), weights.optional_norm("after_feed_forward"), scalar
        )

    def __call__(self, residual: Tensor) -> None:
        self._exit(residual, self.expand(residual))

    def expand(self, residual: Tensor) -> Tensor:
        inner = self._work[self._inner]
        self._work.project(inner, residual, self._norm, self._gate_up)
        return inner


class Moe:
    """The device chooses the experts, so a graph replays it whatever they are."""

    def __init__(self, spec: MoeSpec, weights: NamedWeights, work: Workspace) -> None:
        self._work = work
        self._logits = work.reserve("router", len(weights["router"]))
        self._norm = weights.optional_norm("experts_norm") or weights.norm("feed_forward_norm")
        self._router_norm = weights.optional_norm("router_norm") or self._norm
        self._linear = weights.linear("router")
        self._router = MoeRouter(spec.experts, spec.normalised, spec.shared, weights.get("router_scales"))
        count = spec.experts + spec.shared
        top_k = spec.top_k + spec.shared
        hidden = work.normed.width
        both = weights.linear("experts_gate_up", spec.expert.activation), weights.linear("experts_down")
        self._experts = Experts(
            *(each._replace(weight=each.weight.unflatten(0, (count, -1))) for each in both)
        )
        self._routes = work.reserve("choices", top_k, torch.int32), work.reserve("shares", top_k)
        self._room = (
            work.reserve("lists", 2 * count, torch.int32),
            work.reserve("inner", top_k * spec.expert.size, work.dtype),
            work.reserve("outer", top_k * hidden, work.dtype),
        )

    def __call__(self, residual: Tensor) -> None:
        self.mix(residual, residual, accumulate=True)

    def mix(self, out: Tensor, x: Tensor, accumulate: bool = False) -> None:
        work = self._work
        ops = self._work.ops
        routes = Routes(*[work[each] for each in self._routes])
        room = MoeScratch(*[work[each] for each in self._room])
        work.project(work[self._logits], x, self._router_norm, self._linear)
        ops.route(routes, work[self._logits], self._router)
        if x.shape[0] == 1:
            ops.moe_matvec(out, x, self._norm, self._experts, routes, room, accumulate)
            return
        if self._norm is not self._router_norm:  # otherwise the projection has left it there
            ops.rms_norm(work[work.normed], x, self._norm)
        ops.moe_matmul(out, work[work.normed], self._experts, routes, room, accumulate)


class SharedExpertMoe(Moe):
    """Routed experts, and a shared one that is held apart. The router's last outputs are its gate."""

    def __init__(self, spec: MoeSpec, weights: NamedWeights, work: Workspace) -> None:
        super().__init__(replace(spec, shared=False), weights, work)
        self._gate_up = weights.linear("gate_up", spec.expert.activation)
        self._down = weights.linear("down")
        self._shared = work.reserve("shared", spec.expert.size, work.dtype)

    def __call__(self, residual: Tensor) -> None:
        work = self._work
        inner = self._work[self._shared]
        work.project(inner, residual, self._norm, self._gate_up)
        super().__call__(residual)
        work.ops.gate(inner, inner, work[self._logits], SIGMOID, gates_at=self._router.experts)
        work.multiply(residual, inner, self._down, accumulate=True)


class ParallelMoe:
    """A gated feed-forward and a routed one side by side. Each is normed, and then their sum is."""

    def __init__(self, spec: MoeSpec, weights: NamedWeights, work: Workspace, scalar: Tensor | None) -> None:
        assert spec.parallel_dense is not None
        self._work = work
        self._scalar = scalar
        self._down = weights.linear("down")
        self._gated = GatedMlp(spec.parallel_dense, weights, work, None)
        self._routed = Moe(spec, weights, work)
        self._norms = [weights.norm(f"after_{name}") for name in ("beside", "experts", "feed_forward")]
        self._branch, self._sum = (work.reserve(name, work.normed.width) for name in ("branch", "sum"))

    def __call__(self, residual: Tensor) -> None:
        work = self._work
        ops = self._work.ops
        branch = work[self._branch]
        total = work[self._sum]
        (after_beside, after_experts, after_both) = self._norms
        work.multiply(branch, self._gated.expand(residual), self._down)
        ops.rms_norm(total, branch, after_beside)
        self._routed.mix(branch, residual)
        ops.add_norm(total, branch, after_experts)
        ops.add_norm(residual, total, after_both, self._scalar)


class PerLayerInput:
    """Lets in the token's embedding for layer ``index``, through a gate that the residual stream opens."""

    def __init__(
        self,
        index: int,
        inputs: Buffer,
        activation: int,
        weights: NamedWeights,
        work: Workspace,
        scalar: Tensor | None,
    ) -> None:
        self._work = work
        self._inputs = inputs
        self._activation = activation
        self._linear = weights.linear("input_gate")
        size = len(weights["input_gate"])
        self._column = index * size
        self._gates = work.reserve("qkv", size)
        self._inner = work.reserve("inner", size, work.dtype)
        self._exit = OutputProjection(work, weights.linear("input_out"), weights.norm("after_input"), scalar)

    def __call__(self, residual: Tensor) -> None:
        work = self._work
        x = residual
        if residual.shape[0] > 1:  # a product of many rows takes them in the weights' type
            x = work[work.normed]
            work.ops.scale_softcap(x, residual)
        work.multiply(work[self._gates], x, self._linear)
        work.ops.gate(
            work[self._inner], work[self._inputs], work[self._gates], self._activation, self._column
        )
        self._exit(residual, work[self._inner])
