"""lazyengine on transformers' modules, through the real `spaces`. It fails if it misses an H100 target.

python -m benchmarks.features.fallback 8b|olmo-2-1b|tiny

The figures compare with those of the same names from compare/transformers_peer.py.
"""

import math
import sys

from benchmarks.support.bench import Bench, phases
from benchmarks.support.targets import Targets
from benchmarks.support.turns import await_turn
from benchmarks.support.workloads import ANSWER, GREEDY, SAMPLED, SHORT, config, prompt, steady_rate

LEAST_RATES = {"olmo-2-1b": 300, "8b": 100}
MOST_COLD_FIRST_S = {"olmo-2-1b": 0.93, "8b": 1.03}  # those of release 0.1.0, which had no graph


def measure(bench: Bench, shape: str, targets: Targets) -> None:
    """The rate for one sequence counts the steps before the graph, and its capture."""
    figures = bench.figures
    vocabulary = config(shape)["vocab_size"]

    def prompts(count: int) -> list[list[int]]:
        return [prompt(SHORT, vocabulary) for _ in range(count)]

    calls = [bench.cold_call(tokens, ANSWER) for tokens in prompts(3)]
    first_s = figures.emit_median("cold_first_s", [call.first_s for call in calls], phases=phases(calls))
    targets.check("cold_first_s", first_s, most=MOST_COLD_FIRST_S.get(shape, math.inf))
    figures.emit_median("cold_gpu_s", [call.held_s for call in calls])
    bench.simulator.configure(cold=False)
    bench.call(prompts(1), [16], **SAMPLED)
    calls = [bench.call([tokens], [ANSWER], **SAMPLED) for tokens in prompts(3)]
    figures.emit_median("warm_first_512_s", [call.first_s for call in calls])
    rate = figures.emit_median("rate", [steady_rate(call.arrivals) for call in calls])
    targets.check("rate", rate, least=LEAST_RATES.get(shape, 0))
    for count, length in ((8, 128), (32, 24)):
        figures.emit(
            f"rate_{count}", steady_rate(bench.call(prompts(count), [length] * count, **GREEDY).arrivals)
        )
    bench.llm._client.leases.model.counters.stays_eager = True
    figures.emit("rate_eager", steady_rate(bench.call(prompts(1), [32], **SAMPLED).arrivals))


if __name__ == "__main__":
    shape = sys.argv[1]
    bench = Bench(shape, label="fallback", model_impl="transformers")
    await_turn()
    targets = Targets()
    measure(bench, shape, targets)
    targets.exit_if_missed()
