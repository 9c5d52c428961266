"""The first token of a later call in a held lease, against that of a warm call with a lease of its own.

python -m benchmarks.features.held_lease [8b|1b|tiny]
"""

import sys

from benchmarks.support.bench import Bench, first_token_s
from benchmarks.support.targets import Targets
from benchmarks.support.turns import await_turn
from benchmarks.support.workloads import GREEDY, SHORT

REPEATS = 9
MOST_EXTRA_S = 0.015


def second_call_s(bench: Bench) -> float:
    earlier = len(bench.simulator.leases())
    with bench.llm.lease():
        first_token_s(bench.llm, SHORT)
        seconds = first_token_s(bench.llm, SHORT)
    assert len(bench.simulator.leases()) == earlier + 1
    return seconds


if __name__ == "__main__":
    bench = Bench(sys.argv[1] if sys.argv[1:] else "8b")
    await_turn()
    bench.warm_calls(1, 1, SHORT, 1, **GREEDY)
    earlier = len(bench.simulator.leases())
    pairs = [(first_token_s(bench.llm, SHORT), second_call_s(bench)) for _ in range(REPEATS)]
    assert not any(lease.cold for lease in bench.simulator.leases()[earlier:])
    warm_s = bench.figures.emit_median("own_lease_first_s", [warm for warm, _ in pairs])
    held_s = bench.figures.emit_median("held_lease_first_s", [held for _, held in pairs])
    targets = Targets()
    targets.check("A held lease's extra time to a first token", held_s - warm_s, most=MOST_EXTRA_S)
    targets.exit_if_missed()
