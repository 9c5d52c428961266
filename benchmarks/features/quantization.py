"""Quantised models through the real `spaces`. It fails if a figure misses its H100 target.

python -m benchmarks.features.quantization 8b     compare/ours.py in bf16 and each preset, one after another
python -m benchmarks.features.quantization gemma-3-27b PRESET     a long prompt in ZeroGPU's default slice
python -m benchmarks.features.quantization bytes     what a token reads in nvfp4, which needs no GPU
"""

import sys

import torch

from benchmarks.support.bench import Bench
from benchmarks.support.card import card_bytes
from benchmarks.support.records import Figures, median_value, select
from benchmarks.support.targets import Targets
from benchmarks.support.turns import await_turn, exit_if_failed, start, take_turns
from benchmarks.support.workloads import ANSWER, SAMPLED, SHORT, config, prompt, steady_rate
from lazyengine.models.hf_config import describe
from lazyengine.models.quantization import by_preset
from lazyengine.models.weight_map import count_bytes

# Tokens/s, seconds to a cold first token, and cold GPU-seconds.
TARGETS = {"fp8": (290, 0.75, 1.65), "int4": (350, 0.65, 1.15), "nvfp4": (430, 0.65, 1.4)}
FP8_ACTIVATIONS = {"rate_mixed_256": {"least": 10_000}, "warm_first_8192_s": {"most": 0.185}}
NVFP4_GB_FOR_A_TOKEN = {"8b": 4.6, "qwen3.5-27b": 16}
CAP_GIB = 47
PROMPT = 32768


def bytes_for_a_token(targets: Targets) -> None:
    for shape, most in NVFP4_GB_FOR_A_TOKEN.items():
        gb = count_bytes(by_preset(describe(shape, config(shape)), "nvfp4"), torch.bfloat16).active / 1e9
        Figures(f"lazyengine {shape}:nvfp4").emit("gb_for_a_token", gb)
        targets.check(f"{shape}:nvfp4 gb_for_a_token", gb, most=most)


def under_a_cap(targets: Targets, shape: str, quantization: str) -> None:
    share = (CAP_GIB << 30) / card_bytes()
    bench = Bench(f"{shape}:{quantization}", label="capped", gpu_memory_utilization=share)
    await_turn()
    call = bench.cold_call(prompt(PROMPT), ANSWER)
    leases = call.outputs[0].leases
    used_gib = max(lease.gpu_bytes for lease in leases) / 2**30
    bench.figures.emit("gpu_gib", used_gib, leases=len(leases))
    targets.check("gpu_gib", used_gib, most=CAP_GIB)
    bench.figures.emit(f"cold_first_{PROMPT}_s", call.first_s)
    bench.figures.emit(f"rate_after_{PROMPT}", steady_rate(call.arrivals))
    (call,) = bench.warm_calls(1, 1, SHORT, ANSWER // 2, **SAMPLED)
    bench.figures.emit("rate", steady_rate(call.arrivals))


def beside_bf16(targets: Targets, shape: str) -> None:
    models = [shape, *(f"{shape}:{quantization}" for quantization in TARGETS)]
    processes = [start("benchmarks.compare.ours", model, "cold", "warm", "mixed") for model in models]
    records = take_turns(processes)
    exit_if_failed(processes)

    def value(model: str, figure: str) -> float:
        return median_value(select(records, f"lazyengine {model}", figure))

    for quantization, (rate, first_s, gpu_s) in TARGETS.items():
        model = f"{shape}:{quantization}"
        for figure, bound in {
            "rate": {"least": rate},
            "cold_first_s": {"most": first_s},
            "cold_gpu_s": {"most": gpu_s},
            "warm_first_8192_s": {"most": 1.3 * value(shape, "warm_first_8192_s")},
            "rate_32": {"least": value(shape, "rate_32")},
        }.items():
            targets.check(f"{model} {figure}", value(model, figure), **bound)
    for figure, bound in FP8_ACTIVATIONS.items():
        targets.check(f"{shape}:fp8 {figure}", value(f"{shape}:fp8", figure), **bound)


if __name__ == "__main__":
    targets = Targets()
    if sys.argv[1:] == ["bytes"]:
        bytes_for_a_token(targets)
    else:
        (beside_bf16 if len(sys.argv) == 2 else under_a_cap)(targets, *sys.argv[1:])
    targets.exit_if_missed()
