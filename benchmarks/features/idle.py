"""Ten engines with `lease="process"`, one of them an 8B: the GPU memory that they hold when idle, and the
8B's first token from there.

python -m benchmarks.features.idle
"""

import tempfile
import time

from benchmarks.support.records import Figures
from benchmarks.support.turns import await_turn
from benchmarks.support.workloads import SAMPLED, SHORT, prompt, write_config
from lazyengine import LLM, SamplingParams
from lazyengine.host.gpu import probe_card


def build(shape: str) -> LLM:
    with tempfile.TemporaryDirectory() as folder:
        return LLM(
            write_config(folder, shape), load_format="dummy", skip_tokenizer_init=True, idle_timeout=0.1
        )


def first_token_s(llm: LLM) -> float:
    start = time.perf_counter()
    (output,) = llm.generate(prompt(SHORT), SamplingParams(max_tokens=1, **SAMPLED))
    assert output.leases[0].cold
    return time.perf_counter() - start


if __name__ == "__main__":
    figures = Figures("lazyengine 8b")
    engines = [build(shape) for shape in ["8b", *["tiny"] * 9]]
    await_turn()
    free = probe_card(measure_free=True).free_bytes
    for llm in engines:
        first_token_s(llm)
    time.sleep(1)
    figures.emit("idle_gpu_bytes", free - probe_card(measure_free=True).free_bytes)
    times = []
    for _ in range(3):
        times.append(first_token_s(engines[0]))
        time.sleep(1)
    figures.emit_median("first_after_idle_s", times)
