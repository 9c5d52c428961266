"""Compiles every kernel that a model needs for each capability given, and prints their shared memory."""

import json
import os
import re
import struct
import sys
from dataclasses import replace
from functools import partial

import torch
import triton

from lazyengine.backends.native.dry_run import find_variants
from lazyengine.backends.native.sizes import NativeSizes
from lazyengine.backends.native.vision.loading import describe_tower
from lazyengine.core.adapters import LoraLimits
from lazyengine.core.speculation import Speculation
from lazyengine.engine.config import EngineConfig
from lazyengine.models.draft.spec import describe_assistant, describe_mtp
from lazyengine.models.hf_config import describe
from lazyengine.models.quantization import PRESETS, assuming, by_preset
from lazyengine.models.vision.families import VISION_FAMILIES
from lazyengine.weights.quant.qweight import QuantScheme
from lazyengine_kernels.runtime.compiler import HIDDEN_ARGUMENTS, compile_variant
from lazyengine_kernels.runtime.launcher import Target
from tests.support.draft_heads import assistant_config
from tests.support.ptx_for_hopper import assemble_for_hopper
from tests.support.published_shapes import PUBLISHED, TOWERS, shorten, with_tower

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
    """One matmul for each tile, with an fp32 result if there is one: that needs most shared memory."""
    chosen = {}
    for variant in sorted(
        variants, key=lambda v: (v.types[0] == torch.float32, str(v.constants), str(v.types))
    ):
        constants = dict(variant.constants)
        tile = tuple(constants.get(name) for name in ("M", "N", "K", "num_stages", "SPLIT"))
        chosen[(variant.kernel, tile) if "ALIGN" in constants else variant] = variant
    return chosen.values()


def variants_of(config, target, quantize=lambda spec: spec, **settings):
    spec = quantize(describe("a model", config))
    return find_variants(
        NativeSizes(spec, EngineConfig(torch.bfloat16, 8192, target.capability, target, **settings)), target
    )


def tower_variants(name, target):
    config = with_tower(name, shorten(TOWERS[name].text, 1000), depth=2)
    tower = describe_tower(VISION_FAMILIES[config["model_type"]], config)
    settings = EngineConfig(torch.bfloat16, 8192, target.capability, target)
    sizes = NativeSizes(describe(name, config), settings, tower)
    return find_variants(sizes, target) - find_variants(replace(sizes, tower=None), target)


def of_towers(target):
    """Each new kernel, and the largest tile of each activation without a gate.

    For sm_120, attention too: both ways, with each size of head.
    """
    chosen = {}
    found = set().union(*(tower_variants(name, target) for name in ("qwen3.5", "gemma-4-e2b", "gemma-3")))
    for variant in sorted(found, key=tile_size):
        name, constants = variant.kernel.__name__, dict(variant.constants)
        if name in ("_layer_norm", "_embedding_bag", "_average_pool", "_clamp"):
            chosen[name] = variant
        elif target.capability == 120 and (name == "_prefill_attention" or constants.get("AXES", 1) > 1):
            chosen[name, constants["SIZE"]] = variant
        elif target.capability in (90, 120) and constants.get("GATED") is False:
            chosen[constants["ACTIVATION"]] = variant
    return list(chosen.values())


def of_heads(target, known):
    """The kernels that only draft heads and recurrent layers with drafts launch, and a head's attention."""
    speculation = Speculation(3, has_head=True)
    settings = EngineConfig(torch.bfloat16, 8192, target.capability, target, speculation=speculation)
    qwen, gemma = (shorten(name, 2048) for name in ("qwen3.5-27b", "gemma-4-e2b"))
    qwen_spec, gemma_spec = replace(describe("qwen", qwen), has_mtp=True), describe("gemma", gemma)
    assistant = assistant_config(gemma, centroids=16, hidden_size=256)
    assistant = describe_assistant("assistant", assistant, "gemma", "gemma4", gemma_spec)
    found = find_variants(NativeSizes(qwen_spec, settings, head=describe_mtp(qwen_spec)), target)
    found |= find_variants(NativeSizes(gemma_spec, settings, head=assistant), target)
    new = (v for v in found if v.kernel not in known or dict(v.constants).get("SKIPS_FIRST"))
    return list({variant.kernel: variant for variant in sorted(new, key=tile_size)}.values())


def of_adapters(target):
    """Each of LoRA's kernels, with its widest block."""
    found = variants_of(CONFIG, target, lora=LoraLimits(64, 8))
    own = (variant for variant in found if variant.kernel.__name__.startswith("_lora"))
    return list({variant.kernel: variant for variant in sorted(own, key=tile_size)}.values())


def act_order(spec):
    return replace(by_preset(spec, "int4"), orders={"0.out": torch.arange(spec.hidden)})


def packed(target):
    """The kernels that read quantised weights: of each, the largest tile for FP8, for int4 and for NVFP4."""
    found = variants_of(CONFIG, target, act_order)
    for preset in PRESETS:
        found |= variants_of(shorten(OTHERS[1], 1000), target, partial(by_preset, name=preset))
    chosen = {}
    for variant in sorted(found, key=tile_size):
        packing = dict(variant.constants).get("PACKING")
        if packing or variant.kernel.__name__ == "_act_order_gather":
            chosen[variant.kernel, packing and (packing.planes, packing.nvfp4)] = variant
    return list(chosen.values())


def of_fp8_activations(target):
    """The rounding, and the largest tile for a weight with groups. `packed` has those for other weights."""
    found = variants_of(CONFIG, target, partial(assuming, scheme=QuantScheme(8, 128)))
    own = (variant for variant in found if variant.kernel.__name__.startswith("_fp8"))
    return list({variant.kernel: variant for variant in sorted(own, key=tile_size)}.values())


def tile_size(variant):
    constants = dict(variant.constants)
    m, n, k, size, stages = (constants.get(name, 1) for name in ("M", "N", "K", "SIZE", "num_stages"))
    return (m + n) * k * size * stages, str(variant.constants), str(variant.types)


def choose(target):
    """Each kernel with its largest tile. For sm_120, which has least shared memory, every tile.

    With LAZYENGINE_TEST_FAMILIES, every variant of every published shape, which takes minutes.
    """
    if "LAZYENGINE_TEST_FAMILIES" in os.environ:
        quantizers = [lambda spec: spec, *(partial(by_preset, name=preset) for preset in PRESETS)]
        found = [variants_of(config, target, each) for config in PUBLISHED.values() for each in quantizers]
        found.append(variants_of(CONFIG, target, lora=LoraLimits(64, 8)))
        found += [tower_variants(name, target) for name in TOWERS]
        return variants_of(CONFIG, target, act_order, speculation=Speculation()).union(*found)
    chosen = list(distinct(variants_of(CONFIG, target, speculation=Speculation())))
    known = {variant.kernel for variant in chosen}
    for variant in set().union(*(variants_of(shorten(name, 1000), target) for name in OTHERS)):
        if variant.kernel not in known or (
            target.capability == 120 and dict(variant.constants).get("SIZE") == 512
        ):
            chosen.append(variant)
    chosen += of_heads(target, {variant.kernel for variant in chosen})
    chosen += of_fp8_activations(target)
    if target.capability == 120:
        return chosen + packed(target) + of_towers(target) + of_adapters(target)
    largest = {variant.kernel: variant for variant in sorted(chosen, key=tile_size)}
    return [*largest.values(), *packed(target), *of_towers(target), *of_adapters(target)]


def compile_and_inspect(source, compile=triton.compile, **options):
    """Checks four things that we rely on and Triton does not promise."""
    compiled = compile(source, **options)
    # The launcher passes enough hidden arguments.
    parameters = re.search(r"\.entry \w+\((.*?)\)", compiled.asm["ptx"], re.DOTALL)[1].count(".param ")
    hidden = parameters - sum(kind != "constexpr" for kind in source.signature.values())
    assert 1 <= hidden <= struct.calcsize(HIDDEN_ARGUMENTS) // 8
    # Each value stays with the thread that loaded it, as quant/mma.py needs.
    if compiled.name == "_quant_matmul_few_rows":
        own = {source.fn.arg_names[index]: value for (index,), value in source.constants.items()}
        *before, _ = compiled.asm["ptx"].split("mma.sync")
        products = own["OCTETS"] * own["DEPTH"] * own["N"] // 16
        assert len(before) == products * (8 if own["PACKING"].planes == 4 else 4)
    if compiled.name in ("_quant_matmul_few_rows", "_quant_matvec_mma"):
        assert not re.search(r"shfl|st\.shared|stmatrix", compiled.asm["ptx"].rpartition("mma.sync")[0])
    # The tensor cores multiply FP8 itself, except for sm_120 in early versions of Triton, which widen it.
    may_widen = options["target"].arch == 120 and triton.__version__.startswith(("3.4.", "3.5."))
    if compiled.name.endswith("_fp8_matmul") and not may_widen:
        assert ".f32.e4m3.e4m3" in compiled.asm["ptx"]
    # An H100 can run sm_120's code, for `foreign_ptx`.
    if options["target"].arch == 120:
        assert assemble_for_hopper(compiled.asm["ptx"])
    return compiled


triton.compile, report = compile_and_inspect, {}
for target in map(Target, map(int, sys.argv[1:])):
    binaries = [compile_variant(variant, target) for variant in choose(target)]
    report[target.capability] = [(binary.name, binary.shared_bytes, len(binary.cubin)) for binary in binaries]
assert not torch.cuda.is_initialized()
print(json.dumps(report))
