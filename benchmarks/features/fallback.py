"""lazyengine on transformers' modules, through the real `spaces`.

python -m benchmarks.features.fallback 8b|1b|tiny

The figures compare with those of the same names from compare/transformers_peer.py.
"""

import sys

from benchmarks.support.bench import Bench, phases
from benchmarks.support.turns import await_turn
from benchmarks.support.workloads import GREEDY, SAMPLED, SHORT, prompt, steady_rate

bench = Bench(sys.argv[1], label="fallback", model_impl="transformers")
await_turn()
calls = [bench.cold_call(prompt(SHORT), 1) for _ in range(3)]
bench.figures.emit_median("cold_first_s", [call.first_s for call in calls], phases=phases(calls))
(call,) = bench.warm_calls(1, 1, SHORT, 32, **SAMPLED)
bench.figures.emit("warm_first_512_s", call.first_s)
bench.figures.emit("rate", steady_rate(call.arrivals))
call = bench.call([prompt(SHORT) for _ in range(32)], [24] * 32, **GREEDY)
bench.figures.emit("rate_32", steady_rate(call.arrivals))
