"""Decides which batches decode in a CUDA graph, and keeps each of those a step ahead of the host."""

from __future__ import annotations

import logging
import weakref
from typing import Any

from torch import Tensor

from lazyengine.backends.fallback.graph_batch import GraphBatch
from lazyengine.backends.fallback.sizes import FallbackSizes
from lazyengine.backends.fallback.spec import has_longrope
from lazyengine.backends.fallback.static_cache import CannotCapture
from lazyengine.core.padded_scheduler import PaddedBatch
from lazyengine.device.base import Device, is_out_of_memory
from lazyengine.host.counters import SharedCounters
from lazyengine.internals.transformers import takes_static_cache
from lazyengine_kernels.runtime.driver import CudaError

logger = logging.getLogger("lazyengine")
# A capture takes the time of a few steps without a graph.
_MIN_STEPS = 6


class DecodeGraphs:
    """A step's forward pass needs nothing of the host, so it is queued as soon as the last has sampled.

    The host plans the step and computes its masks meanwhile. If the batch has ended, one pass is wasted.
    """

    def __init__(
        self, sizes: FallbackSizes, module: Any, device: Device, latest_tokens: Tensor, shared: SharedCounters
    ) -> None:
        self._spec = sizes.spec
        self._max_length = sizes.config.max_length
        self._module = module
        self._device = device
        self._latest_tokens = latest_tokens
        self._shared = shared
        self._wanted = sizes.config.graphs and device.captures_torch
        self._too_large: weakref.WeakSet[PaddedBatch] = weakref.WeakSet()

    def run_ahead(self, batch: PaddedBatch) -> None:
        """Call it once the batch's sampling is queued. A batch whose graph cannot go on is left stale."""
        rows = [row for row in batch.rows if row is not None]
        longest = max(row.request.stops.max_length - row.num_tokens for row in rows)
        steps = min(longest, self._max_length - batch.width) - 1
        try:
            if not isinstance(batch.state, GraphBatch):
                self._take_over(batch, steps)
            if isinstance(batch.state, GraphBatch):
                batch.is_stale = True
                if steps and batch.state.may_advance(steps):
                    batch.state.advance(steps)
                    batch.is_stale = False
        except Exception as error:  # a model's code can raise anything
            self._give_up(error)

    def _take_over(self, batch: PaddedBatch, steps: int) -> None:
        """Not before a step without a graph: the first token must not wait for a capture."""
        if not self._wanted or self._shared.stays_eager or steps < _MIN_STEPS:
            return
        if batch.state.decoded is None or batch in self._too_large:
            return
        if self._spec.replays or not (self._spec.recurrent or takes_static_cache(self._module)):
            raise CannotCapture("its code is not written for a static cache")
        if has_longrope(self._spec.config):
            raise CannotCapture("its longrope may recompute the cache in the middle of an answer")
        slots = [None if row is None else row.slot for row in batch.rows]
        any_slot = next(slot for slot in slots if slot is not None)
        sources = [any_slot if slot is None else slot for slot in slots]
        graph = GraphBatch(batch.state, self._device, self._latest_tokens, sources, self._max_length)
        if graph.may_advance(steps):
            batch.state = graph
        else:
            self._too_large.add(batch)

    def _give_up(self, error: Exception) -> None:
        if isinstance(error, CudaError) and error.is_fault:
            raise error
        self._wanted = False
        is_short = error.is_out_of_memory if isinstance(error, CudaError) else is_out_of_memory(error)
        if is_short or self._shared.stays_eager:  # a later lease may have the memory
            return
        self._shared.stays_eager = True
        cause = str(error).strip().partition("\n")[0][:200]
        logger.warning(
            "%s decodes without a CUDA graph, and so more slowly, since %s.",
            self._spec.source.name,
            cause if isinstance(error, CannotCapture) else f"capturing it failed ({cause})",
        )
