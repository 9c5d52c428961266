"""How transformers' modules are to run, and what the main process prepares for them."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from lazyengine.backends.fallback.modules import list_weights, load_modules
from lazyengine.backends.fallback.runner import find_variants
from lazyengine.backends.fallback.spec import FallbackSpec, translating_errors
from lazyengine.backends.loading import place_on_host
from lazyengine.backends.native.precompile import precompile
from lazyengine.backends.native.sizes import Model, Plan
from lazyengine.core import cost_model
from lazyengine.core.padded_scheduler import SLACK, Batching, BatchLimits
from lazyengine.weights import layout as weights
from lazyengine_kernels.attention.paging import PAGE

# Python's time in a layer. On the slow cores beside an H100, a step of 32 layers took 32 ms.
_LAYER_S = 1e-3


@dataclass(frozen=True)
class FallbackPlan(Plan):
    spec: FallbackSpec  # type: ignore[assignment]

    @property
    def chunk(self) -> int:
        """The sampler sees one token of each sequence."""
        return self.slots

    @property
    def token_bytes(self) -> int:
        return self.spec.cache_values * self.dtype.itemsize

    def tokens_within(self, room: int) -> int:
        """How many tokens may run at once in so many bytes. The rest is for padding and activations."""
        return max(0, room) // (SLACK * self.token_bytes * PAGE) * PAGE

    def limits(self) -> BatchLimits:
        spec, cost = self.spec, self.cost()
        # Logits for every token, or a scan written in plain torch, take many times a layer's memory.
        lean = spec.keeps_logits and not spec.recurrent
        step_tokens = 1024 if self.gpu is None else 32768 if lean else 4096
        return BatchLimits(
            spec.batching, self.max_length, step_tokens, int(cost.steps(1, 0, 0) / cost.prefill(0, 1))
        )

    def cost(self) -> cost_model.CostModel:
        spec, hardware = self.spec, cost_model.CPU if self.gpu is None else cost_model.GPU
        return cost_model.CostModel(
            hardware=hardware._replace(step_s=hardware.step_s + spec.depth * _LAYER_S),
            weight_bytes=(spec.parameters + spec.vision_parameters) * self.dtype.itemsize,
            token_flops=2 * spec.parameters,
            cache_bytes=3 * self.token_bytes,  # each step copies the cache, and then reads it
            pair_flops=4 * spec.depth * spec.width,
        )

    @property
    def running(self) -> int:
        """How many sequences may run at once."""
        return 1 if self.spec.batching is Batching.NONE else self.slots


@dataclass(frozen=True)
class FallbackModel(Model):
    """``hollow`` is the modules without their weights."""

    plan: FallbackPlan
    hollow: Any = field(kw_only=True, repr=False)


def prepare(plan: FallbackPlan, dummy: bool) -> FallbackModel:
    """Load the weights, or random ones, while the sampling kernels compile."""
    folder, _ = place_on_host(plan.cost().weight_bytes, 0)

    def load() -> tuple[Any, weights.HostWeights]:
        with translating_errors(plan.spec.source):
            module = load_modules(plan.spec, plan.dtype, dummy)
        layout = weights.WeightLayout(list_weights(module, dummy))
        return module, weights.load(layout, {}, plan.gpu is not None, folder)

    # Neither runs in the caller's thread, where `spaces` sends every torch op through Python.
    with ThreadPoolExecutor(2) as threads:
        binaries, loaded = threads.submit(precompile, plan, find_variants), threads.submit(load)
    hollow, host = loaded.result()
    return FallbackModel(plan, host, None, binaries.result(), hollow=hollow)
