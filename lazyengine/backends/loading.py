"""Pays once, on the host, for all that a lease would otherwise spend a visitor's seconds on."""

from __future__ import annotations

import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lazyengine.backends.native.precompile import precompile
from lazyengine.backends.native.sizes import Model, Plan
from lazyengine.errors import OutOfMemory
from lazyengine.host import spill
from lazyengine.host.kv_store import BlockStore
from lazyengine.host.memory import available_bytes
from lazyengine.weights import layout as weights
from lazyengine.weights.checkpoint import TensorOnDisk
from lazyengine_kernels.attention.paging import PAGE

logger = logging.getLogger("lazyengine")
_DEFAULT_STORE_BYTES = 4 << 30
# Kept free beside the weights, for loading and for a worker with its CUDA context.
_WORKER_BYTES = 1 << 30


def prepare(plan: Plan, stored: dict[str, TensorOnDisk] | None, store_bytes: int | None) -> Model:
    """Load the tensors that the spec has selected, or random ones for None, while the kernels compile."""
    layout = weights.WeightLayout(plan.weights)
    folder, store_bytes = place_on_host(layout.size, store_bytes)
    # Neither runs in the caller's thread, where `spaces` sends every torch op through Python.
    with ThreadPoolExecutor(2) as threads:
        binaries = threads.submit(precompile, plan)
        loaded = threads.submit(weights.load, layout, stored, plan.gpu is not None, folder)
    has_store = plan.reuse_blocks and store_bytes >= sum(plan.page_bytes) + 4096 * len(plan.page_bytes)
    store = BlockStore(store_bytes, plan.page_bytes, PAGE, plan.store_shares) if has_store else None
    return Model(plan, loaded.result(), store, binaries.result())


def place_on_host(weight_bytes: int, asked: int | None) -> tuple[Path | None, int]:
    """A folder for the weights unless they fit in memory, and how much of the block store does."""
    free, folder = available_bytes(), None
    if free is None:
        return None, _DEFAULT_STORE_BYTES // 4 if asked is None else asked
    if weight_bytes + min(weight_bytes, _WORKER_BYTES) > free:
        if (folder := spill.find_folder(weight_bytes)) is None:
            raise OutOfMemory(
                f"The weights need {weight_bytes:,} bytes of host memory, and {free:,} are available. "
                "Neither TMPDIR nor HF_HOME is on a disk with that much room. Point TMPDIR at one, close "
                "other engines, use quantization, a 16-bit dtype or a smaller model, or give the container "
                "more memory."
            )
        logger.warning(
            "The weights need %.2f GiB, and the host has %.2f GiB available. They go in a file under %s, "
            "so a cold start will read from the disk.",
            *(weight_bytes / 2**30, free / 2**30, folder),
        )
    room = (free if folder else free - weight_bytes) // 2
    if asked is None:
        return folder, min(_DEFAULT_STORE_BYTES, free // 10, room)
    if asked > room:
        logger.warning(
            "kv_offloading_size is cut to %.2f GiB, half of what the weights leave free.", room / 2**30
        )
    return folder, min(asked, room)
