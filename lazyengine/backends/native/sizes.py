"""How much memory and time a native model takes under an engine's settings. It needs no weights."""

from __future__ import annotations

import itertools
import math
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from lazyengine.backends.native.lora.layout import lay_out_adapter
from lazyengine.backends.native.vision.base import Tower
from lazyengine.core import cost_model
from lazyengine.core.kv_cache import pages_needed
from lazyengine.core.recurrent_state import STATE_PAGES
from lazyengine.device.base import Allocate
from lazyengine.engine.config import EngineConfig
from lazyengine.models.decoder import fp8_matrices
from lazyengine.models.draft.spec import DraftHeadSpec
from lazyengine.models.draft.weight_map import count_draft_bytes, in_upload_order, list_head_weights
from lazyengine.models.lora_sites import adaptable_weights, number_sites
from lazyengine.models.spec import ModelSpec
from lazyengine.models.weight_map import count_bytes, count_parameters, list_weights
from lazyengine.weights.layout import WeightSpec
from lazyengine_kernels.attention.paging import PAGE, Pages
from lazyengine_kernels.linear.matmul import LoraSite
from lazyengine_kernels.runtime.language import power_of_two

# Plain torch ops dequantise weights at every step. That costs as much as reading so many bytes of each.
_DEQUANT_BYTES = 16
# Room for the recurrent states of this many sequences is kept, even where one long one could use it.
_MIN_STATES = 4


class TokenPlaces(NamedTuple):
    """The parts of the device's token buffer. Each slot table has a spare slot for the rows that pad."""

    latest: slice  # each slot's latest sampled token
    kept: slice  # how many rows counted, for each entry of a step that verified drafts
    drafts: slice  # each slot's drafts from a head
    inputs: slice


@dataclass(frozen=True)
class NativeSizes:
    """Each list has an entry for each of the model's cache groups."""

    spec: ModelSpec
    config: EngineConfig
    tower: Tower | None = None
    head: DraftHeadSpec | None = None
    pools: bool = False
    generates: bool = True

    @property
    def weights(self) -> list[WeightSpec]:
        weights = list_weights(self.spec, self.config.dtype, self.config.max_length)
        if self.head is None:
            return weights
        return in_upload_order(weights, list_head_weights(self.head, self.spec, self.config.dtype), self.head)

    @property
    def max_entries(self) -> int:
        """The most sequences of a step that verifies drafts, padded to a power of two, and then one more."""
        rows = self.config.max_draft_rows
        return power_of_two(rows // 2) + 1 if rows else 0

    @cached_property
    def token_places(self) -> TokenPlaces:
        slots = self.config.slots + 1
        drafts = 0 if self.config.speculation is None else slots * self.config.speculation.drafts
        stops = [0, *itertools.accumulate((slots, self.max_entries, drafts)), None]
        return TokenPlaces(*itertools.starmap(slice, itertools.pairwise(stops)))

    def draft_place(self, slot: int) -> int:
        """Where a slot's drafts start in the token buffer."""
        assert self.config.speculation is not None
        return int(self.token_places.drafts.start) + slot * self.config.speculation.drafts

    @property
    def max_step_tokens(self) -> int:
        """The most tokens in a step: enough to keep the device busy, few enough to stop promptly."""
        has_kernels = self.config.capability is not None and self.config.target is not None
        return max(self.config.slots + self.longest_whole_run, 4096 if has_kernels else 256)

    @property
    def longest_whole_run(self) -> int:
        """The most tokens of an image that attend to one another, and so must be in one step."""
        if self.tower is None or not any(mixer.sees_whole_images for mixer in self.spec.attentions):
            return 0
        return self.tower.longest_run

    def tower_bytes(self) -> int:
        """What the tower takes of a device, once an image has come."""
        dtype = self.config.dtype
        return 0 if self.tower is None else self.tower.weight_bytes(dtype) + self.tower.workspace_bytes(dtype)

    @cached_property
    def fp8_inputs(self) -> frozenset[str]:
        """The matrices whose inputs a large step rounds to FP8."""
        return fp8_matrices(self.spec) if self.config.fp8_activations else frozenset()

    @cached_property
    def lora_sites(self) -> dict[str, LoraSite]:
        return {} if self.config.lora is None else number_sites(self.spec, self.config.lora.max_rank)

    @property
    def all_lora_sites(self) -> int:
        """As ``StepShape.adapted_sites``."""
        return (1 << len(self.lora_sites)) - 1

    def adapter_bytes(self) -> int:
        """The most that live adapters take of a device. Asking before any fork also finds ``lora_sites``."""
        if self.config.lora is None:
            return 0
        weights = adaptable_weights(self.spec)
        ranks = [self.lora_sites[weight.name].max_rank for weight in weights]
        largest = lay_out_adapter(weights, ranks, self.config.dtype)
        return self.config.lora.max_adapters * largest.arena_size

    @property
    def page_bytes(self) -> list[int]:
        dtype = self.config.dtype
        return [math.prod(g.page_shape) * g.page_dtype(dtype).itemsize for g in self.spec.groups]

    @property
    def store_shares(self) -> list[float]:
        """The proportion of each group's slots in the host store.

        Full attention needs all of a prefix's blocks, and the other kinds only its last few. So it gets a
        third of the bytes at least, however small its blocks are beside theirs.
        """
        is_full = [not (group.window or group.recurrent) for group in self.spec.groups]
        full = sum(size for size, counts in zip(self.page_bytes, is_full, strict=True) if counts)
        return [max(1, (sum(self.page_bytes) - full) / (2 * full)) if counts else 1 for counts in is_full]

    def base_pages(self, allocate: Allocate) -> list[Pages]:
        """The cache's memory as it starts, with page 0 alone."""
        return [Pages(allocate(g.page_shape, g.page_dtype(self.config.dtype))) for g in self.spec.groups]

    def pages_for(self, tokens: int) -> list[int]:
        """The pages that one sequence of that length needs."""
        states = STATE_PAGES * min(self.config.slots, _MIN_STATES)
        return [
            states if group.recurrent else pages_needed(tokens, group.window, self.max_step_tokens, PAGE)
            for group in self.spec.groups
        ]

    def bytes_of(self, pages: list[int]) -> int:
        return sum(count * size for count, size in zip(pages, self.page_bytes, strict=True))

    def longest_sequence(self, size: int) -> int:
        """How many tokens of one sequence fit in a KV pool of ``size`` bytes."""
        lengths = range(1, self.config.max_length + 1)
        return bisect_right(lengths, size, key=lambda tokens: self.bytes_of(self.pages_for(tokens)))

    def cost(self) -> cost_model.CostModel:
        """Ask before any fork: listing a large MoE's weights would cost each lease 15 ms."""
        spec = self.spec
        held, read = count_bytes(spec, self.config.dtype)
        idle = held - read
        active_parameters = count_parameters(spec).active
        if spec.packings and self.config.target is None:
            read = _DEQUANT_BYTES * active_parameters
        # Drafting takes about as long with quantised weights, whose steps are shorter.
        overhead = cost_model.GPU.draft_overhead * max(1, 2 * active_parameters / read)
        gpu = cost_model.GPU._replace(draft_overhead=overhead)
        return cost_model.CostModel(
            hardware=cost_model.CPU if self.config.capability is None else gpu,
            weight_bytes=read,
            token_flops=2 * (active_parameters - spec.vocabulary * spec.hidden),
            cache_bytes=self.bytes_of([0 if group.recurrent else 1 for group in spec.groups]) // PAGE,
            pair_flops=sum(4 * mixer.heads * mixer.head_size for mixer in spec.attentions),
            idle_bytes=idle,
            routed_share=max((moe.top_k / moe.experts for moe in spec.moes), default=0.0),
            draft_bytes=0 if self.head is None else count_draft_bytes(self.head, spec, self.config.dtype),
        )
