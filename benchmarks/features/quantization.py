"""Quantised models through the real `spaces`. One JSON line a figure. It fails if one misses its H100 target.

python benchmarks/quantisation.py 8b                       ours.py in bf16, fp8 and int4, one after another
python benchmarks/quantisation.py gemma-3-27b fp8|int4     a long prompt in what ZeroGPU's default slice holds
"""

import json
import subprocess
import sys

from benchmarks.compare.ours import Bench
from benchmarks.compare.run import start, take_turns
from benchmarks.support.workloads import ANSWER, SAMPLED, await_turn, emit, finish, hold, prompt, steady_rate

FORMS = {"bf16": "", "fp8": ":fp8", "int4": ":int4"}
TARGETS = {"fp8": (290, 0.75, 1.65), "int4": (350, 0.65, 1.4)}  # tokens/s, cold first token, cold GPU-seconds
CAP_BYTES, PROMPT = 47 << 30, 32768


def under_a_cap(shape: str, quantization: str) -> None:
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    total = int(subprocess.check_output(query, text=True).split()[0]) << 20
    bench = Bench(shape, quantization=quantization, gpu_memory_utilization=CAP_BYTES / total)
    await_turn()
    call = bench.cold_call(prompt(PROMPT), ANSWER)
    used = max(lease.gpu_bytes for lease in call.outputs[0].leases)
    hold("gpu_gib", used / 2**30, most=CAP_BYTES >> 30, leases=len(call.outputs[0].leases))
    emit(f"cold_first_{PROMPT}_s", call.first_s)
    emit(f"rate_after_{PROMPT}", steady_rate(call.arrivals))
    emit("rate", steady_rate(bench.warm_calls(1, 1, 512, ANSWER // 2, **SAMPLED)[0].arrivals))


def beside_bf16(shape: str) -> None:
    figures = {form: {} for form in FORMS}
    processes = [start("ours.py", shape + suffix, "cold", "warm", "mixed") for suffix in FORMS.values()]
    for index, line in take_turns(processes):
        print(form := list(FORMS)[index], line, end="", flush=True)
        if line.startswith("{"):
            record = json.loads(line)
            figures[form][record["figure"]] = record["value"]
    assert [process.wait() for process in processes] == [0] * len(FORMS)
    for form, (rate, first_s, gpu_s) in TARGETS.items():
        own, plain = figures[form], figures["bf16"]
        hold(f"{form}_rate", own["rate"], least=rate)
        hold(f"{form}_cold_first_s", own["cold_first_s"], most=first_s)
        hold(f"{form}_cold_gpu_s", own["cold_gpu_s"], most=gpu_s)
        hold(f"{form}_warm_first_8192_s", own["warm_first_8192_s"], most=1.3 * plain["warm_first_8192_s"])
        hold(f"{form}_rate_32", own["rate_32"], least=plain["rate_32"])


if __name__ == "__main__":
    (beside_bf16 if sys.argv[1] == "8b" else under_a_cap)(*sys.argv[1:])
    finish()
