"""Decoding 4 and 16 sequences, which are the sizes of step in which drafts are verified.

python -m benchmarks.features.small_batches qwen3.5-35b-a3b:int4
python -m tests.support.foreign_ptx benchmarks.features.small_batches 8b|8b:int4
"""

import sys

from benchmarks.support.bench import Bench
from benchmarks.support.targets import Targets
from benchmarks.support.turns import await_turn
from benchmarks.support.workloads import GREEDY, steady_rate

PROMPT, ANSWER = 64, 192
# Tokens/s on an H100, by the subject and the number of sequences.
TARGETS = {
    ("lazyengine qwen3.5-35b-a3b:int4", 4): 1350,
    ("lazyengine 8b, sm_120's PTX", 4): 680,
    ("lazyengine 8b:int4, sm_120's PTX", 16): 3600,
}

if __name__ == "__main__":
    bench = Bench(sys.argv[1])
    await_turn()
    targets = Targets()
    for sequences in (4, 16):
        calls = bench.warm_calls(2, sequences, PROMPT, ANSWER, **GREEDY)
        rate = bench.figures.emit_median(f"rate_{sequences}", [steady_rate(call.arrivals) for call in calls])
        if least := TARGETS.get((bench.figures.subject, sequences)):
            targets.check(f"rate_{sequences}", rate, least=least)
    targets.exit_if_missed()
