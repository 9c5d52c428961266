"""lazyengine on transformers' modules, through the real `spaces`. It fails if it misses an H100 target.

python -m benchmarks.features.fallback 8b|olmo-2-1b|tiny

The figures compare with those of the same names from compare/transformers_peer.py.
"""

import sys

from benchmarks.support.bench import Bench, phases
from benchmarks.support.targets import Targets
from benchmarks.support.turns import await_turn
from benchmarks.support.workloads import ANSWER, GREEDY, SAMPLED, SHORT, config, prompt, steady_rate

LEAST_RATES = {"olmo-2-1b": 300, "8b": 100}


def measure(bench: Bench, vocabulary: int) -> float:
    """The rate for one sequence counts the steps before the graph, and its capture."""
    figures = bench.figures

    def prompts(count: int) -> list[list[int]]:
        return [prompt(SHORT, vocabulary) for _ in range(count)]

    calls = [bench.cold_call(tokens, ANSWER) for tokens in prompts(3)]
    figures.emit_median("cold_first_s", [call.first_s for call in calls], phases=phases(calls))
    figures.emit_median("cold_gpu_s", [call.held_s for call in calls])
    bench.simulator.configure(cold=False)
    bench.call(prompts(1), [16], **SAMPLED)
    calls = [bench.call([tokens], [ANSWER], **SAMPLED) for tokens in prompts(3)]
    figures.emit_median("warm_first_512_s", [call.first_s for call in calls])
    rate = figures.emit_median("rate", [steady_rate(call.arrivals) for call in calls])
    for count, length in ((8, 128), (32, 24)):
        figures.emit(
            f"rate_{count}", steady_rate(bench.call(prompts(count), [length] * count, **GREEDY).arrivals)
        )
    bench.llm._client.leases.model.counters.stays_eager = True
    figures.emit("rate_eager", steady_rate(bench.call(prompts(1), [32], **SAMPLED).arrivals))
    return rate


if __name__ == "__main__":
    shape = sys.argv[1]
    bench = Bench(shape, label="fallback", model_impl="transformers")
    await_turn()
    targets = Targets()
    targets.check("rate", measure(bench, config(shape)["vocab_size"]), least=LEAST_RATES.get(shape, 0))
    targets.exit_if_missed()
