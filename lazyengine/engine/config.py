"""The settings of an engine, whatever its backend. They are settled before any weight is read."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from lazyengine.core.adapters import LoraLimits
from lazyengine.core.speculation import Speculation
from lazyengine_kernels.fp8.matmul import MIN_FP8_CAPABILITY
from lazyengine_kernels.runtime.features import FEATURES
from lazyengine_kernels.runtime.launcher import Target
from lazyengine_kernels.speculation.common import MAX_ROWS

# What can be switched off: the driver's optional features, and one of the kernels'.
OPTIONAL_FEATURES = (*FEATURES, "fp8_activations")
# Of a share, this much is left for what the engine cannot count: the allocator's rounding, and graphs.
_UNCOUNTED_BYTES = 128 << 20


@dataclass(frozen=True)
class EngineConfig:
    """``LLM``'s arguments, checked.

    Attributes:
        max_length: ``max_model_len``.
        capability: That of the GPU to expect, as 90 for sm_90, or None to run on the CPU.
        target: What kernels are compiled for, or None to run the torch references.
        slots: ``max_num_seqs``. A running sequence has a slot in the device's per-sequence tables.
        disabled: Those of ``OPTIONAL_FEATURES`` that ``LAZYENGINE_DISABLE`` and ``enforce_eager`` switch off.
        reuse_blocks: ``enable_prefix_caching``.
        memory_share: ``gpu_memory_utilization``.
        cache_bytes: ``kv_cache_memory_bytes``.
        lora: None unless requests may choose adapters.
    """

    dtype: torch.dtype
    max_length: int
    capability: int | None
    target: Target | None
    slots: int = 256
    disabled: frozenset[str] = frozenset()
    reuse_blocks: bool = True
    memory_share: float = 0.9
    cache_bytes: int | None = None
    speculation: Speculation | None = None
    lora: LoraLimits | None = None

    @property
    def graphs(self) -> bool:
        return "graphs" not in self.disabled

    @property
    def fp8_activations(self) -> bool:
        """Whether a large step may round the inputs of FP8 weights to FP8. Only the kernels gain by it."""
        if self.target is None or "fp8_activations" in self.disabled:
            return False
        return self.target.capability >= MIN_FP8_CAPABILITY

    @property
    def max_draft_rows(self) -> int:
        """The most rows of a step with drafts."""
        if self.speculation is None:
            return 0
        return min(MAX_ROWS, self.slots * (1 + self.speculation.drafts))

    @property
    def max_samples(self) -> int:
        """The most tokens that one step samples."""
        return max(self.slots, self.max_draft_rows)

    def memory_limit(self, total: int) -> int:
        """The bytes that the engine may allocate on a device that has ``total``."""
        if self.cache_bytes is not None:
            return total
        share = int(self.memory_share * total)
        return share - min(_UNCOUNTED_BYTES, share // 16)
