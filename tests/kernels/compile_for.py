"""Compiles every kernel that a model needs for each capability given, and prints their shared memory."""

import json
import os
import sys

import torch

from benchmarks.published import PUBLISHED, shorten
from lazyengine.device.model import Plan
from lazyengine.device.precompile import find_variants
from lazyengine.models.families import describe
from lazyengine_kernels.compiler import compile_variant
from lazyengine_kernels.launcher import Target

# Qwen3-8B's widths, with every option that a kernel has: head norms, biases and a sliding layer.
CONFIG = {
    "model_type": "qwen3",
    "hidden_size": 4096,
    "intermediate_size": 12800,
    "vocab_size": 151936,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "attention_bias": True,
    "use_sliding_window": True,
    "sliding_window": 512,
    "max_window_layers": 1,
}
OTHERS = ("gemma-4-12b", "qwen3.5-35b-a3b")


def distinct(variants):
    """One product for each tile, with an fp32 result if there is one: that needs most shared memory."""
    chosen = {}
    for variant in sorted(
        variants, key=lambda v: (v.types[0] == torch.float32, str(v.constants), str(v.types))
    ):
        constants = dict(variant.constants)
        tile = tuple(constants.get(name) for name in ("M", "N", "K", "num_stages", "SPLIT"))
        chosen[(variant.kernel, tile) if "ALIGN" in constants else variant] = variant
    return chosen.values()


def variants_of(config, target):
    return find_variants(
        Plan(describe("a model", config), torch.bfloat16, 8192, target.capability, target), target
    )


def tile_size(variant):
    constants = dict(variant.constants)
    m, n, k, size, stages = (constants.get(name, 1) for name in ("M", "N", "K", "SIZE", "num_stages"))
    return (m + n) * k * size * stages, str(variant.constants), str(variant.types)


def choose(target):
    """Each kernel with its largest tile. For sm_120, which has least shared memory, every tile.

    With LAZYENGINE_TEST_FAMILIES, every variant of every published shape, which takes minutes.
    """
    if "LAZYENGINE_TEST_FAMILIES" in os.environ:
        return set().union(*(variants_of(config, target) for config in [CONFIG, *PUBLISHED.values()]))
    chosen = list(distinct(variants_of(CONFIG, target)))
    known = {variant.kernel for variant in chosen}
    for variant in set().union(*(variants_of(shorten(name, 1000), target) for name in OTHERS)):
        if variant.kernel not in known or (
            target.capability == 120 and dict(variant.constants).get("SIZE") == 512
        ):
            chosen.append(variant)
    if target.capability == 120:
        return chosen
    return {variant.kernel: variant for variant in sorted(chosen, key=tile_size)}.values()


report = {}
for target in map(Target, map(int, sys.argv[1:])):
    binaries = [compile_variant(variant, target) for variant in choose(target)]
    report[target.capability] = [(binary.name, binary.shared_bytes, len(binary.cubin)) for binary in binaries]
assert not torch.cuda.is_initialized()
print(json.dumps(report))
