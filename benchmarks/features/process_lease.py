"""Warm first tokens with `lease="process"`, where no `spaces` stands between the caller and the worker.

python -m benchmarks.features.process_lease [8b|1b|tiny]
"""

import sys
import tempfile

from benchmarks.support.bench import first_token_s
from benchmarks.support.records import Figures
from benchmarks.support.targets import Targets
from benchmarks.support.turns import await_turn
from benchmarks.support.workloads import LONG, SHORT, write_config
from lazyengine import LLM

TARGETS_S = {SHORT: 0.019, LONG: 0.225}  # for the 8B on an H100


if __name__ == "__main__":
    shape = sys.argv[1] if sys.argv[1:] else "8b"
    figures = Figures(f"lazyengine {shape}")
    with tempfile.TemporaryDirectory() as folder:
        llm = LLM(write_config(folder, shape), load_format="dummy", skip_tokenizer_init=True, lease="process")
    await_turn()
    targets = Targets()
    for length, most in TARGETS_S.items():
        first_token_s(llm, length)
        times = [first_token_s(llm, length) for _ in range(5)]
        figure = f"process_first_{length}_s"
        targets.check(figure, figures.emit_median(figure, times), most=most)
    llm.close()
    targets.exit_if_missed()
