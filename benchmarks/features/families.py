"""Published shapes with random weights, against what the hardware allows. It fails if one misses a target.

python -m benchmarks.features.families [--profile] [--quantization fp8|int4|nvfp4] NAME ...

The names are those in tests/support/published_shapes.py. Several models load together, which takes all their
weights of host memory, and are measured one at a time.
"""

import argparse
import sys
import time

from benchmarks.support.bench import Bench, phases
from benchmarks.support.card import read_rate
from benchmarks.support.targets import Targets
from benchmarks.support.turns import await_turn, exit_if_failed, start, take_turns
from benchmarks.support.workloads import ANSWER, GREEDY, LONG, SAMPLED, SHORT, prompt, steady_rate
from tests.support.published_shapes import PUBLISHED

# The target for a cold first token: this long, plus the weights at this many bytes a second.
TARGET_ATTACH_S = 0.5
TARGET_UPLOAD_RATE = 28e9
# On an H100, by the subject and the prompt's length.
TARGET_WARM_FIRST_S = {("lazyengine qwen3.5-9b", LONG): 0.235}


def measure(bench: Bench, targets: Targets) -> None:
    from lazyengine.models.weight_map import count_bytes

    figures = bench.figures
    model = bench.llm._client.leases.model
    held, used = count_bytes(model.sizes.spec, model.config.dtype)
    calls = [bench.cold_call(prompt(SHORT), 2) for _ in range(3)]
    first_s = figures.emit_median("cold_first_s", [call.first_s for call in calls], phases=phases(calls))
    target_s = TARGET_ATTACH_S + held / TARGET_UPLOAD_RATE
    targets.check(f"{figures.subject} cold_first_s", first_s, most=target_s)
    time.sleep(3)  # a large worker that has died keeps its GPU memory for seconds
    rates = [steady_rate(call.arrivals) for call in bench.warm_calls(2, 1, SHORT, ANSWER // 2, **SAMPLED)]
    figures.emit_median("rate", rates)
    if (read := read_rate(figures.card)) is not None:
        limit = read / used
        figures.emit("rate_over_limit", min(rates) / limit, limit=round(limit, 1))
    for length in (SHORT, LONG):
        figure = f"warm_first_{length}_s"
        calls = bench.warm_calls(3, 1, length, 1, **GREEDY)
        first_s = figures.emit_median(figure, [call.first_s for call in calls])
        if most := TARGET_WARM_FIRST_S.get((figures.subject, length)):
            targets.check(f"{figures.subject} {figure}", first_s, most=most)
    call = bench.call([prompt(64) for _ in range(32)], [48] * 32, **SAMPLED)
    figures.emit("rate_32", steady_rate(call.arrivals), gpu_bytes=call.outputs[0].leases[0].gpu_bytes)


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


def measure_each(names: list[str], flags: list[str]) -> None:
    processes = [start("benchmarks.features.families", *flags, name) for name in names]
    take_turns(processes)
    exit_if_failed(processes)


def measure_one(name: str, quantization: str | None, with_profile: bool) -> None:
    began = time.perf_counter()
    bench = Bench(f"{name}:{quantization}" if quantization else name)
    loaded = time.perf_counter()
    await_turn()
    bench.figures.emit("random_load_s", loaded - began)
    targets = Targets()
    measure(bench, targets)
    if with_profile:
        profile(bench)
    targets.exit_if_missed()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=PUBLISHED)
    parser.add_argument("--profile", action="store_true", help="also show where a step's time goes")
    parser.add_argument("--quantization", choices=["fp8", "int4", "nvfp4"])
    options = parser.parse_args()
    if len(options.names) > 1:
        measure_each(options.names, [word for word in sys.argv[1:] if word not in PUBLISHED])
    else:
        measure_one(options.names[0], options.quantization, options.profile)
