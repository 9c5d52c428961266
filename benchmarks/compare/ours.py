"""lazyengine's side of the comparison, in one process.

python -m benchmarks.compare.ours 8b|1b|tiny[:PRESET] GROUP ...     the groups are the functions in GROUPS
"""

import itertools
import os
import sys
import time

import lazyengine
from benchmarks.support.bench import Bench, phases
from benchmarks.support.turns import await_turn
from benchmarks.support.workloads import (
    ANSWER,
    GREEDY,
    LONG,
    SAMPLED,
    SHORT,
    mixed_requests,
    prompt,
    steady_rate,
)


def cold(bench: Bench) -> None:
    calls = [bench.cold_call(prompt(SHORT), ANSWER) for _ in range(5)]
    bench.figures.emit_median("cold_first_s", [call.first_s for call in calls])
    bench.figures.emit("first_call_first_s", calls[0].first_s)
    bench.figures.emit_median("cold_gpu_s", [call.held_s for call in calls], phases=phases(calls))
    bench.figures.emit_median("cold_rate", [steady_rate(call.arrivals) for call in calls])
    bench.figures.emit("requested_s", calls[-1].outputs[0].leases[0].requested_s)


def history(bench: Bench) -> None:
    """A turn of 512 new tokens, with and without 8,192 earlier ones that a dead worker saw."""
    past = prompt(LONG)
    bench.cold_call(past, 1)
    pairs = [(bench.cold_call(prompt(SHORT), 1), bench.cold_call(past + prompt(SHORT), 1)) for _ in range(7)]
    assert all(second.outputs[0].num_cached_tokens == LONG for _, second in pairs)
    later = [second for _, second in pairs]
    bench.figures.emit_median("history_first_s", [call.first_s for call in later], phases=phases(later))
    bench.figures.emit_median("history_extra_s", [second.first_s - first.first_s for first, second in pairs])


def warm(bench: Bench) -> None:
    for figure, length in (("warm_first_512_s", SHORT), ("warm_first_8192_s", LONG)):
        calls = bench.warm_calls(5, 1, length, 1, **GREEDY)
        bench.figures.emit_median(figure, [call.first_s for call in calls], phases=phases(calls))
    extras = {"repetition_penalty": 1.1, "presence_penalty": 0.1, "frequency_penalty": 0.1, "logprobs": 5}
    for figure, sequences, length, sampling in (
        ("rate", 1, SHORT, SAMPLED),
        ("rate_after_8192", 1, LONG, SAMPLED),
        ("rate_penalised", 1, SHORT, SAMPLED | extras),
        ("rate_32", 32, SHORT, GREEDY),
    ):
        calls = bench.warm_calls(2, sequences, length, ANSWER, **sampling)
        bench.figures.emit_median(figure, [steady_rate(call.arrivals) for call in calls])


def mixed(bench: Bench, count: int = 256) -> None:
    bench.warm_calls(0, 1, SHORT, 1, **GREEDY)
    prompts, lengths = map(list, zip(*mixed_requests(count), strict=True))
    call = bench.call(prompts, lengths, temperature=0.6)
    bench.figures.emit(f"rate_mixed_{count}", sum(lengths) / call.total_s, phases=phases([call]))
    bench.figures.emit("mixed_gpu_bytes", call.outputs[0].leases[-1].gpu_bytes)


def scale(bench: Bench) -> None:
    for length in (16384, 65536):
        call = bench.warm_calls(1, 1, length, 16, **GREEDY)[0]
        bench.figures.emit(
            f"warm_first_{length}_s", call.first_s, gpu_bytes=call.outputs[0].leases[0].gpu_bytes
        )
    for count in (256, 2560):
        call = bench.call([prompt(128) for _ in range(count)], [64] * count, **SAMPLED)
        bench.figures.emit(f"requests_{count}_s", call.total_s, gpu_bytes=call.outputs[0].leases[0].gpu_bytes)


def few_cores(bench: Bench) -> None:
    """Meant for LAZYENGINE_HUGE_PAGES=0. Workers inherit this thread's cores."""
    cores = sorted(os.sched_getaffinity(0))
    for count in (8, 4):
        os.sched_setaffinity(0, cores[:count])
        calls = [bench.cold_call(prompt(SHORT), ANSWER) for _ in range(3)]
        bench.figures.emit_median(f"cold_first_{count}_cores_s", [call.first_s for call in calls])
        bench.figures.emit_median(f"cold_gpu_{count}_cores_s", [call.held_s for call in calls])
    os.sched_setaffinity(0, cores)


def cancel(bench: Bench) -> None:
    """From closing a stream in the middle of an answer to the end of its lease."""
    delays = []
    for _ in range(3):
        params = lazyengine.SamplingParams(max_tokens=4000, ignore_eos=True)
        stream = bench.llm.stream({"prompt_token_ids": prompt(SHORT)}, params)
        for _ in itertools.islice((chunk for chunk in stream if chunk.token_ids), 5):
            pass
        start = time.perf_counter()
        stream.close()
        while bench.simulator.leases()[-1].held_s is None:
            time.sleep(0.002)
        delays.append(time.perf_counter() - start)
        time.sleep(0.1)
    bench.figures.emit_median("cancel_s", delays)


GROUPS = {group.__name__: group for group in (cold, history, warm, cancel, mixed, scale, few_cores)}

if __name__ == "__main__":
    groups = [GROUPS[name] for name in sys.argv[2:]]
    bench = Bench(sys.argv[1])
    await_turn()
    for group in groups:
        group(bench)
