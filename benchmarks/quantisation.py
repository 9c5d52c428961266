"""Quantised models through the real `spaces`, beside their targets on an H100. One JSON line a figure.

python benchmarks/quantisation.py 8b fp8|int4              the figures of ours.py that have a target
python benchmarks/quantisation.py gemma-3-27b fp8|int4     a long prompt in what ZeroGPU's default slice holds
"""

import json
import subprocess
import sys

from ours import Bench, cold, mixed, warm
from workloads import ANSWER, SAMPLED, await_turn, emit, prompt, steady_rate

TARGETS = {
    "fp8": {"rate": 290, "cold_first_s": 0.75, "cold_gpu_s": 1.65},
    "int4": {"rate": 350, "cold_first_s": 0.65, "cold_gpu_s": 1.4},
}
BESIDE_BF16 = {"warm_first_8192_s": "at most 1.3 times bf16's", "rate_32": "at least bf16's"}
CAP_BYTES, PROMPT = 47 << 30, 32768


def under_a_cap(shape: str, quantization: str) -> None:
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    total = int(subprocess.check_output(query, text=True).split()[0]) << 20
    bench = Bench(shape, quantization=quantization, gpu_memory_utilization=CAP_BYTES / total)
    await_turn()
    call = bench.cold_call(prompt(PROMPT), ANSWER)
    used = max(lease.gpu_bytes for lease in call.outputs[0].leases)
    emit("gpu_gib", used / 2**30, cap=CAP_BYTES >> 30, leases=len(call.outputs[0].leases))
    emit(f"cold_first_{PROMPT}_s", call.first_s)
    emit(f"rate_after_{PROMPT}", steady_rate(call.arrivals))
    emit("rate", steady_rate(bench.warm_calls(1, 1, 512, ANSWER // 2, **SAMPLED)[0].arrivals))
    assert used <= CAP_BYTES


def beside_targets(shape: str, quantization: str) -> None:
    bench = Bench(shape, quantization=quantization)
    await_turn()
    print(json.dumps({"targets": TARGETS[quantization] | BESIDE_BF16}), flush=True)
    for group in (cold, warm, mixed):
        group(bench)


if __name__ == "__main__":
    (beside_targets if sys.argv[1] == "8b" else under_a_cap)(*sys.argv[1:])
