"""Times lazyengine's calls through the real `spaces`, as the caller receives the tokens."""

import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass

import lazyengine
from benchmarks.support.records import Figures
from benchmarks.support.workloads import GREEDY, SAMPLED, prompt, write_config
from lazyengine.testing import simulate


@dataclass
class Call:
    first_s: float
    total_s: float
    arrivals: list  # for each sequence, the (seconds, tokens) of its chunks
    outputs: list
    held_s: float


class Bench:
    """An engine with random weights, under the simulator.

    ``model`` is a shape and perhaps a quantisation, as in "8b" or "8b:fp8". With ``label`` before it, it is
    the subject of the records. ``write`` fills the model's folder, unless it needs only the shape's
    config. ``options`` go to ``LLM``, and its calls have ``adapter`` as their ``lora_request``.
    """

    def __init__(
        self,
        model: str,
        label: str = "lazyengine",
        write: Callable[[str], object] | None = None,
        **options: object,
    ) -> None:
        shape, _, quantization = model.partition(":")
        self.figures = Figures(f"{label} {model}")
        self.simulator = simulate()
        self.adapter: str | None = None
        with tempfile.TemporaryDirectory() as folder:
            write_config(folder, shape, 131072)
            if write is not None:
                write(folder)
            self.llm = lazyengine.LLM(
                folder,
                load_format="dummy",
                skip_tokenizer_init=write is None,
                quantization=quantization or None,
                **options,
            )

    def call(self, prompts: list[list[int] | dict], lengths: list[int], **sampling: object) -> Call:
        params = [lazyengine.SamplingParams(max_tokens=n, ignore_eos=True, **sampling) for n in lengths]
        arrivals = [[] for _ in prompts]
        outputs = []
        start = time.perf_counter()
        for chunk in self.llm.stream(prompts, params, lora_request=self.adapter):
            if chunk.token_ids:
                arrivals[chunk.index].append((time.perf_counter() - start, len(chunk.token_ids)))
            if chunk.output:
                outputs.append(chunk.output)
        total = time.perf_counter() - start
        assert [sum(count for _, count in each) for each in arrivals] == lengths
        held = sum(lease.held_s for lease in self.simulator.leases()[-len(outputs[0].leases) :])
        return Call(arrivals[0][0][0], total, arrivals, outputs, held)

    def cold_call(self, tokens: list[int] | dict, length: int) -> Call:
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


def first_token_s(llm: "lazyengine.LLM", length: int) -> float:
    params = lazyengine.SamplingParams(max_tokens=1, **GREEDY)
    tokens = prompt(length)
    start = time.perf_counter()
    arrivals = [time.perf_counter() for chunk in llm.stream([tokens], params) if chunk.token_ids]
    return arrivals[0] - start


def phases(calls: list[Call]) -> dict[str, float]:
    reports = [call.outputs[0].leases[0].phases for call in calls]
    return {name: round(statistics.median(report[name] for report in reports), 4) for name in reports[0]}
