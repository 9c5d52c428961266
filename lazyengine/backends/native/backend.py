"""Loads a model for our own decoder, and puts its engine together in a worker."""

from __future__ import annotations

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lazyengine.backends.base import Backend, Footprint, ModelTraits, PreparedModel
from lazyengine.backends.loading import place_on_host, precompile
from lazyengine.backends.native.dry_run import find_variants, workspace_bytes
from lazyengine.backends.native.kv_pool import KvPool
from lazyengine.backends.native.runner import NativeRunner
from lazyengine.backends.native.sizes import NativeSizes
from lazyengine.backends.native.tensors import find_tensors, outline
from lazyengine.core.kv_cache import KvCache
from lazyengine.core.scheduler import Scheduler
from lazyengine.core.speculation import Drafter
from lazyengine.device.base import Device, Upload
from lazyengine.engine.config import EngineConfig
from lazyengine.engine.engine import Engine
from lazyengine.engine.kv_offload import KvOffloader
from lazyengine.errors import InvalidRequest
from lazyengine.host.kv_store import BlockStore, StoreClient
from lazyengine.models.hf_config import describe
from lazyengine.models.quantization import PRESETS, as_stored, assuming, by_preset, quantization_name
from lazyengine.models.weight_map import HEAD
from lazyengine.weights.checkpoint import ModelSource
from lazyengine.weights.layout import WeightLayout, load_weights
from lazyengine.weights.lora import Adapter
from lazyengine.weights.merge_plan import plan_merge
from lazyengine.weights.quant.config import recognise
from lazyengine_kernels.attention.paging import PAGE

_NO_IMAGES = 'the native decoder reads only text. If the model sees images, pass model_impl="transformers".'
_NO_DRAFTS = "has recurrent layers, whose state cannot forget a wrong draft"


@dataclass(frozen=True, kw_only=True)
class NativeModel(PreparedModel):
    sizes: NativeSizes

    def _build_engine(self, device: Device, upload: Upload) -> Engine:
        config = self.config
        pool = KvPool(self.sizes, device)
        store = None if self.store is None else StoreClient(self.store)
        offloader = None if store is None else KvOffloader(device, pool.pages, store)
        cache = KvCache(pool.groups, PAGE, store, config.reuse_blocks, self.sizes.spec.longrope_threshold)
        drafter = None
        if config.speculation is not None:
            drafter = Drafter(config.speculation, self.cost, config.max_draft_rows)
        scheduler = Scheduler(cache, config.slots, self.sizes.max_step_tokens, drafter)
        runner = NativeRunner(self.sizes, self.weights.layout, device, upload, pool.pages, cache)
        pool.set_budget(reserved=runner.sampler.deferred_bytes)
        return Engine(device, upload, scheduler, runner, pool, offloader, self.cost)


class NativeBackend(Backend):
    name = "native"

    def __init__(self, source: ModelSource, hf_config: dict[str, Any], adapter: Adapter | None) -> None:
        """Raises ``UnsupportedModel`` for a model that no family describes."""
        self.source = source
        self._adapter = adapter
        self._base = spec = describe(source.name, hf_config)
        self._format = recognise(source.name, hf_config)
        self._preset: str | None = None
        if adapter is not None:
            if self._format is not None:
                raise InvalidRequest(
                    f"The adapter {adapter.source} cannot be merged into weights that are already quantised. "
                    'Pass the original model in 16 bits, with this adapter and quantization="fp8" or "int4".'
                )
            spec = replace(spec, vocabulary=plan_merge(adapter, outline(spec)).vocabulary or spec.vocabulary)
        self._spec = spec if self._format is None else assuming(spec, self._format.scheme)
        why_no_drafts = _NO_DRAFTS if spec.groups[-1].recurrent else None
        self.traits = ModelTraits(spec.vocabulary, spec.max_positions, _NO_IMAGES, why_no_drafts)

    def quantize(self, quantization: object) -> None:
        """Apply our preset of that name, or check that the checkpoint already is what it says."""
        wanted = quantization_name(quantization)
        name = self.source.name
        if (held := self._format) is not None:
            if wanted not in (held.method, "fp8" if held.scheme.bits == 8 else "int4"):
                raise InvalidRequest(
                    f"quantization is {wanted!r}, but {name} is already quantised, to {held.scheme.bits} "
                    f"bits ({held.method}). Leave it out, or pass the unquantised model.",
                    field="quantization",
                )
        elif wanted in PRESETS:
            self._preset = wanted
            self._spec = by_preset(self._spec, wanted)
        else:
            raise InvalidRequest(
                f"quantization is {wanted!r}, but {name} is not quantised. Pass a checkpoint in that format, "
                'or "fp8" or "int4" to quantise this one as it loads.',
                field="quantization",
            )

    def footprint(self, config: EngineConfig) -> Footprint:
        sizes = NativeSizes(self._spec, config)
        return Footprint(
            weight_bytes=WeightLayout(sizes.weights).size,
            longest_sequence=lambda room: sizes.longest_sequence(room - workspace_bytes(sizes)),
            saves_blocks=True,
            can_quantize=not self._spec.packings,
        )

    def load(self, config: EngineConfig, dummy: bool, store_bytes: int | None) -> NativeModel:
        spec = self._spec
        tensors = None if dummy else find_tensors(self.source, self._base, self._format, self._adapter)
        if tensors is not None and spec.tied and HEAD in tensors:
            spec = replace(spec, tied=False)
            if self._preset is not None:
                spec = by_preset(spec, self._preset)
        if tensors is not None and self._format is not None:
            spec = as_stored(spec, tensors)
        sizes = NativeSizes(spec, config)
        layout = WeightLayout(sizes.weights)
        folder, store_bytes = place_on_host(layout.size, store_bytes)
        # Neither runs in the caller's thread, where `spaces` sends every torch op through Python.
        with ThreadPoolExecutor(2) as threads:
            binaries = threads.submit(precompile, config, partial(find_variants, sizes))
            weights = threads.submit(load_weights, layout, tensors, config.capability is not None, folder)
        adapter_hash = self._adapter and self._adapter.digest()
        identity = (self.source, config.dtype, sorted(spec.packings.items()), adapter_hash)
        return NativeModel(
            config=config,
            cost=sizes.cost(),
            weights=weights.result(),
            binaries=binaries.result(),
            store=_block_store(sizes, store_bytes),
            model_hash=hashlib.sha256(ascii(identity).encode()).digest(),
            sizes=sizes,
        )


def _block_store(sizes: NativeSizes, size: int) -> BlockStore | None:
    """None unless it has room for a block of each cache group, rounded up to a page of host memory."""
    if not sizes.config.reuse_blocks or size < sum(block + 4096 for block in sizes.page_bytes):
        return None
    return BlockStore(size, sizes.page_bytes, PAGE, sizes.store_shares)
