"""lazyengine through the real `spaces`, timed as the caller receives the tokens. One JSON line a figure.

python benchmarks/ours.py 8b|1b[:fp8|:int4] GROUP ...     the groups are the functions in GROUPS
"""

import itertools
import os
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass

import lazyengine
from benchmarks.support.workloads import (
    ANSWER,
    GREEDY,
    LONG,
    SAMPLED,
    SHORT,
    await_turn,
    emit,
    emit_median,
    mixed_requests,
    prompt,
    steady_rate,
    write_config,
)
from lazyengine.testing import simulate


@dataclass
class Call:
    first_s: float
    total_s: float
    arrivals: list
    outputs: list
    held_s: float


class Bench:
    def __init__(self, shape: str, **options: object) -> None:
        self.simulator = simulate()
        with tempfile.TemporaryDirectory() as folder:
            self.llm = lazyengine.LLM(
                write_config(folder, shape, 131072), load_format="dummy", skip_tokenizer_init=True, **options
            )

    def call(self, prompts: list[list[int]], lengths: list[int], **sampling: object) -> Call:
        params = [lazyengine.SamplingParams(max_tokens=n, ignore_eos=True, **sampling) for n in lengths]
        arrivals, outputs = [[] for _ in prompts], []
        start = time.perf_counter()
        for chunk in self.llm.stream([{"prompt_token_ids": tokens} for tokens in prompts], params):
            if chunk.token_ids:
                arrivals[chunk.index].append((time.perf_counter() - start, len(chunk.token_ids)))
            if chunk.output:
                outputs.append(chunk.output)
        total = time.perf_counter() - start
        assert [sum(count for _, count in each) for each in arrivals] == lengths
        held = sum(lease.held_s for lease in self.simulator.leases()[-len(outputs[0].leases) :])
        return Call(arrivals[0][0][0], total, arrivals, outputs, held)

    def cold_call(self, tokens: list[int], length: int) -> Call:
        self.simulator.configure(cold=True)
        time.sleep(0.5)  # the last worker's memory takes a moment to go
        call = self.call([tokens], [length], **SAMPLED)
        assert call.outputs[0].leases[0].cold
        return call

    def warm_calls(
        self, repeats: int, sequences: int, length: int, answer: int, **sampling: object
    ) -> list[Call]:
        self.simulator.configure(cold=False)
        self.call([prompt(length) for _ in range(sequences)], [min(answer, 8)] * sequences, **sampling)
        batches = [[prompt(length) for _ in range(sequences)] for _ in range(repeats)]
        return [self.call(batch, [answer] * sequences, **sampling) for batch in batches]


def phases(calls: list[Call]) -> dict[str, float]:
    reports = [call.outputs[0].leases[0].phases for call in calls]
    return {name: round(statistics.median(report[name] for report in reports), 4) for name in reports[0]}


def cold(bench: Bench) -> None:
    calls = [bench.cold_call(prompt(SHORT), ANSWER) for _ in range(5)]
    emit_median("cold_first_s", [call.first_s for call in calls])
    emit_median("cold_gpu_s", [call.held_s for call in calls], phases=phases(calls))
    emit_median("cold_rate", [steady_rate(call.arrivals) for call in calls])
    emit("requested_s", calls[-1].outputs[0].leases[0].requested_s)


def history(bench: Bench) -> None:
    """A turn of 512 new tokens, with and without 8,192 earlier ones that a dead worker saw."""
    past = prompt(LONG)
    bench.cold_call(past, 1)
    pairs = [(bench.cold_call(prompt(SHORT), 1), bench.cold_call(past + prompt(SHORT), 1)) for _ in range(3)]
    assert all(second.outputs[0].num_cached_tokens == LONG for _, second in pairs)
    emit_median("history_extra_s", [second.first_s - first.first_s for first, second in pairs])


def warm(bench: Bench) -> None:
    for figure, length in (("warm_first_512_s", SHORT), ("warm_first_8192_s", LONG)):
        calls = bench.warm_calls(5, 1, length, 1, **GREEDY)
        emit_median(figure, [call.first_s for call in calls], phases=phases(calls))
    extras = {"repetition_penalty": 1.1, "presence_penalty": 0.1, "frequency_penalty": 0.1, "logprobs": 5}
    for figure, sequences, length, sampling in (
        ("rate", 1, SHORT, SAMPLED),
        ("rate_after_8192", 1, LONG, SAMPLED),
        ("rate_penalised", 1, SHORT, SAMPLED | extras),
        ("rate_32", 32, SHORT, GREEDY),
    ):
        calls = bench.warm_calls(2, sequences, length, ANSWER, **sampling)
        emit_median(figure, [steady_rate(call.arrivals) for call in calls])


def mixed(bench: Bench, count: int = 256) -> None:
    bench.warm_calls(0, 1, SHORT, 1, **GREEDY)
    prompts, lengths = map(list, zip(*mixed_requests(count), strict=True))
    call = bench.call(prompts, lengths, temperature=0.6)
    report = call.outputs[0].leases[-1]
    emit(
        f"rate_mixed_{count}", sum(lengths) / call.total_s, phases=phases([call]), gpu_bytes=report.gpu_bytes
    )


def scale(bench: Bench) -> None:
    for length in (16384, 65536):
        call = bench.warm_calls(1, 1, length, 16, **GREEDY)[0]
        emit(f"warm_first_{length}_s", call.first_s, gpu_bytes=call.outputs[0].leases[0].gpu_bytes)
    for count in (256, 2560):
        call = bench.call([prompt(128) for _ in range(count)], [64] * count, **SAMPLED)
        emit(f"requests_{count}_s", call.total_s, gpu_bytes=call.outputs[0].leases[0].gpu_bytes)


def few_cores(bench: Bench) -> None:
    """Meant for LAZYENGINE_HUGE_PAGES=0. Workers inherit this thread's cores."""
    cores = sorted(os.sched_getaffinity(0))
    for count in (8, 4):
        os.sched_setaffinity(0, cores[:count])
        calls = [bench.cold_call(prompt(SHORT), ANSWER) for _ in range(3)]
        emit_median(f"cold_first_{count}_cores_s", [call.first_s for call in calls])
        emit_median(f"cold_gpu_{count}_cores_s", [call.held_s for call in calls])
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
    emit_median("cancel_s", delays)


GROUPS = {group.__name__: group for group in (cold, history, warm, mixed, scale, cancel, few_cores)}

if __name__ == "__main__":
    shape, _, quantization = sys.argv[1].partition(":")
    bench = Bench(shape, quantization=quantization or None)
    await_turn()
    for name in sys.argv[2:]:
        GROUPS[name](bench)
