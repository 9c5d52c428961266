"""lazyengine on transformers' modules, through the real `spaces`. One JSON line a figure.

python benchmarks/fallback.py 8b|1b

The figures compare with those of the same names from transformers_peer.py.
"""

import sys

from benchmarks.compare.ours import Bench, phases
from benchmarks.support.workloads import (
    GREEDY,
    SAMPLED,
    SHORT,
    await_turn,
    emit,
    emit_median,
    prompt,
    steady_rate,
)

bench = Bench(sys.argv[1], model_impl="transformers")
await_turn()
calls = [bench.cold_call(prompt(SHORT), 1) for _ in range(3)]
emit_median("cold_first_s", [call.first_s for call in calls], phases=phases(calls))
(call,) = bench.warm_calls(1, 1, SHORT, 32, **SAMPLED)
emit("warm_first_512_s", call.first_s)
emit("rate", steady_rate(call.arrivals))
emit("rate_32", steady_rate(bench.call([prompt(SHORT) for _ in range(32)], [24] * 32, **GREEDY).arrivals))
