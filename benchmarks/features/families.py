"""Published shapes with random weights, against what the GPU's memory and bus allow. One JSON line a figure.

python benchmarks/families.py [--profile] NAME ...     the names are those in published.py

Several models load together, which takes all their weights of host memory, and are measured one at a time.
"""

import argparse
import subprocess
import sys
import time

from benchmarks.compare.ours import Bench, phases
from benchmarks.compare.run import READ_RATES, start, take_turns
from benchmarks.support.workloads import (
    ANSWER,
    GREEDY,
    LONG,
    SAMPLED,
    SHORT,
    await_turn,
    emit,
    emit_median,
    prompt,
    steady_rate,
)
from tests.support.published_shapes import PUBLISHED

# A cold first token may take this long, plus the weights at this rate.
ATTACH_S, UPLOAD_RATE = 0.5, 28e9


def read_rate() -> float:
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    try:
        card = subprocess.check_output(query, text=True)
    except OSError:
        card = ""
    return next((rate for name, rate in READ_RATES.items() if name in card), float("nan"))


def measure(bench: Bench) -> None:
    from lazyengine.models.weight_map import count_bytes

    model = bench.llm._client.leases.model
    held, used = count_bytes(model.sizes.spec, model.config.dtype)
    calls = [bench.cold_call(prompt(SHORT), 2) for _ in range(3)]
    target = round(ATTACH_S + held / UPLOAD_RATE, 3)
    emit_median("cold_first_s", [call.first_s for call in calls], target=target, phases=phases(calls))
    rates = [steady_rate(call.arrivals) for call in bench.warm_calls(2, 1, SHORT, ANSWER // 2, **SAMPLED)]
    limit = read_rate() / used
    emit_median("rate", rates, limit=round(limit, 1), share=round(min(rates) / limit, 3))
    for length in (SHORT, LONG):
        emit(f"warm_first_{length}_s", bench.call([prompt(length)], [1], **GREEDY).first_s)
    call = bench.call([prompt(64) for _ in range(32)], [48] * 32, **SAMPLED)
    emit("rate_32", steady_rate(call.arrivals), gpu_bytes=call.outputs[0].leases[0].gpu_bytes)


def profile(bench: Bench) -> None:
    import spaces

    from benchmarks.kernels.kernel_profile import show

    @spaces.GPU(duration=60)
    def in_a_lease() -> None:
        show(bench.llm, "decode, one sequence", [prompt(SHORT)], 16)
        show(bench.llm, "prefill of 4,096", [prompt(4096)], 1)
        sys.stdout.flush()

    bench.simulator.configure(cold=True)
    time.sleep(0.5)  # the last worker's memory takes a moment to go
    in_a_lease()


def measure_each(names: list[str], flags: list[str]) -> int:
    processes = [start("families.py", *flags, name) for name in names]
    for index, line in take_turns(processes):
        print(names[index], line, end="", flush=True)
    return sum(process.wait() != 0 for process in processes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=PUBLISHED)
    parser.add_argument("--profile", action="store_true", help="also show where a step's time goes")
    parser.add_argument("--quantization", choices=["fp8", "int4"])
    options = parser.parse_args()
    if len(options.names) > 1:
        sys.exit(measure_each(options.names, [word for word in sys.argv[1:] if word not in PUBLISHED]))
    began = time.perf_counter()
    bench = Bench(options.names[0], quantization=options.quantization)
    loaded = time.perf_counter()
    await_turn()
    emit("load_s", loaded - began)
    measure(bench)
    if options.profile:
        profile(bench)
