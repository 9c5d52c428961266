"""What speculative decoding by prompt lookup gains on a real model, and what it costs on a GPU.

python -m benchmarks.features.speculation acceptance [MODEL]     on the CPU; SmolLM2-360M-Instruct by default
python -m benchmarks.features.speculation 8b|1b|tiny[:fp8|:int4] ...

The second fails if a cost is over the 8B's target. Several models load together, and are measured in turn.
"""

import itertools
import math
import mmap
import os
import statistics
import sys
import time

import numpy as np

import lazyengine
from benchmarks.support.bench import Bench, Call
from benchmarks.support.records import Figures
from benchmarks.support.targets import Targets
from benchmarks.support.turns import await_turn, exit_if_failed, start, take_turns
from benchmarks.support.workloads import ANSWER, LONG, SHORT, prompt, steady_rate

NGRAM = {"method": "ngram"}
DRAFTS = 4
CODE = '''def summarise(orders, tax_rate):
    """Return the number of paid orders, their total and the largest one."""
    total = 0
    count = 0
    largest = None
    for order in orders:
        if order["status"] != "paid":
            continue
        amount = order["price"] * order["quantity"]
        if order.get("coupon"):
            amount -= order["coupon"]["value"]
        total += amount * (1 + tax_rate)
        count += 1
        if largest is None or amount > largest:
            largest = amount
    return {"count": count, "total": round(total, 2), "largest": largest}
'''
LETTER = (
    "Dear Sir or Madam, thank you for you're letter of last week. We have recieved the samples, and our "
    "workshop has began to test them. The blue fabric is stronger then we expected, but the green one fades "
    "after three washes. Could you tell us weather a different dye is available? We would like to order four "
    "hundred metres before the end of March, and we can collect it from you're warehouse ourselfs. Please "
    "send the invoice to our new adress, which you will find at the bottom of this page."
)
TASKS = {
    "editing": [
        f"Rename the variable total to revenue in this function. Give the whole function.\n\n{CODE}",
        f"Correct the spelling in this letter, and change nothing else. Give the whole letter.\n\n{LETTER}",
    ],
    "chat": ["How can I get better at chess?", "Tell me a story about a lighthouse keeper."],
}
# So hot that the seed alone decides the answer, which a prompt can then foretell, rightly or wrongly. The
# kernels are those of any answer with top-p.
FORETOLD = {"temperature": 1e9, "top_p": 1 - 1e-7}
# The targets: a step that verifies drafts, in plain steps; and the tokens/s lost with nothing to accept.
MAX_STEPS = 1.25
MAX_LOSS = 0.03
COPIED = 480  # tokens of the answer that a short prompt foretells
REPEATS = 3
REPLAYS = 4


def acceptance(model: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    os.environ["LAZYENGINE_DEVICE"] = "cpu"
    options = {"dtype": "float32", "max_model_len": 2048, "enable_prefix_caching": False}
    cases = [
        (
            task,
            [{"role": "user", "content": text}],
            lazyengine.SamplingParams(temperature=t, seed=0, max_tokens=200),
        )
        for task, texts in TASKS.items()
        for t in (0, 0.7)
        for text in texts
    ]
    llm = lazyengine.LLM(model, **options)
    expected = llm.chat([case[1] for case in cases], [case[2] for case in cases], use_tqdm=False)
    llm.close()
    llm = lazyengine.LLM(model, speculative_config=NGRAM, **options)
    groups = {}
    for (task, messages, params), plain in zip(cases, expected, strict=True):
        (output,) = llm.chat(messages, params)
        tokens, (lease,) = output.outputs[0].token_ids, output.leases
        row = len(tokens), lease.draft_tokens, lease.accepted_tokens, tokens != plain.outputs[0].token_ids
        groups.setdefault((task, params.temperature), []).append(row)
    for (task, temperature), rows in groups.items():
        tokens, drafts, accepted, changed = map(sum, zip(*rows, strict=True))
        figures = Figures(f"ngram {model} {task} {temperature:g}")
        figures.emit("tokens", tokens)
        figures.emit("drafts", drafts)
        figures.emit("accepted", accepted)
        figures.emit("tokens_a_step", tokens / (tokens - accepted))
        figures.emit("answers_changed", changed)


class Probe:
    """One loaded model that speculates or not, as told through memory that its worker shares."""

    def __init__(self, model: str) -> None:
        self.bench = Bench(model, label="ngram", speculative_config=NGRAM)
        self.figures = self.bench.figures
        self.targets = Targets()
        self.bench.simulator.configure(cold=False)
        shared = np.frombuffer(mmap.mmap(-1, 4096), np.float64)
        self._speculating, self._waiting, self._timing, self._step_s = np.split(shared, [1, 2, 3])
        self._patch()

    def _patch(self) -> None:
        from lazyengine.backends.native.runner import NativeRunner
        from lazyengine.core import speculation as drafts
        from lazyengine.core.drafter import Drafter
        from lazyengine.core.scheduler import Scheduler

        model = self.bench.llm._client.leases.model
        drafter = Drafter(model.config.speculation, model.cost, model.config.max_draft_rows)
        add, launch, long_match = Scheduler.add, NativeRunner.launch, drafts.LONG_MATCH

        def switch(own, sequence):
            own.drafter = drafter if self._speculating[0] else None
            drafts.LONG_MATCH = math.inf if self._waiting[0] else long_match
            add(own, sequence)

        def replay(runner, step):
            flight = launch(runner, step)
            if self._timing[0] and len(step.spans) == self._timing[0] and step.is_decode:
                graph, mark = runner._graphs[flight.shape], flight.staging.done
                mark.wait()
                began = time.perf_counter()
                for _ in range(REPLAYS):
                    graph()
                mark.record()
                mark.wait()
                self._step_s[np.count_nonzero(self._step_s)] = (time.perf_counter() - began) / REPLAYS
            return flight

        Scheduler.add, NativeRunner.launch = switch, replay

    def call(
        self, tokens: list[int], length: int, seed: int, speculating: bool = True, waiting: bool = False
    ) -> Call:
        """If ``waiting``, no copy counts as long, so each step with drafts waits for the host."""
        self._speculating[0], self._waiting[0] = speculating, waiting
        return self.bench.call([tokens], [length], seed=seed, **FORETOLD)

    def device_s(self, tokens: list[int], seed: int, rows: int) -> float:
        """The median time of a step of so many rows, when its graph is replayed back to back."""
        self._timing[0], self._step_s[:] = rows, 0
        self.call(tokens, 8 + 8 * rows, seed, speculating=rows > 1, waiting=True)
        self._timing[0] = 0
        return statistics.median(self._step_s[self._step_s > 0])

    def check(self, figure: str, value: float, most: float, **notes: object) -> None:
        self.figures.emit(figure, value, **notes)
        self.targets.check(f"{self.figures.subject} {figure}", value, most=most)

    def foretell(self, context: int, length: int, seed: int) -> list[int]:
        return self.call(prompt(context), length, seed, False).outputs[0].outputs[0].token_ids


def padded(tokens: list[int], length: int, avoiding: list[int]) -> list[int]:
    filler = sorted(set(prompt(2 * length)) - set(avoiding))
    return tokens + filler[: length - len(tokens)]


def plain_step_s(call: Call) -> float:
    return 1 / steady_rate(call.arrivals)


def verifying_step_s(call: Call) -> float:
    """Every draft is right, so tokens count the steps. The first few, before any draft, are left out."""
    (arrivals,), lease = call.arrivals, call.outputs[0].leases[0]
    total = sum(count for _, count in arrivals)
    assert total * DRAFTS / (1 + DRAFTS) - 12 < lease.accepted_tokens <= lease.draft_tokens
    first = next(index for index in range(len(arrivals)) if sum(n for _, n in arrivals[: index + 1]) > 16)
    return (1 + DRAFTS) / steady_rate([arrivals[first:]])


def verification(probe: Probe, context: int, answer: list[int], seed: int, plain: int) -> None:
    copying = padded(answer, context, answer)
    one, five = (probe.device_s(copying, seed, rows) for rows in (1, 1 + DRAFTS))  # this captures both graphs
    probe.check(f"verify_device_{context}", five / one, MAX_STEPS, **in_ms(one, five))
    one = plain_step_s(probe.call(copying, plain, seed, speculating=False))
    probe.figures.emit(f"plain_step_{context}_ms", 1e3 * one)
    calls = [probe.call(copying, len(answer), seed) for _ in range(REPEATS)]
    five = statistics.median(map(verifying_step_s, calls))
    probe.check(f"verify_caller_{context}", five / one, MAX_STEPS, copied=len(answer), **in_ms(one, five))
    five = verifying_step_s(probe.call(copying, len(answer), seed, waiting=True))
    probe.figures.emit(f"verify_waiting_{context}", five / one, **in_ms(one, five))


def in_ms(plain_s: float, verifying_s: float) -> dict[str, float]:
    return {"plain_ms": round(1e3 * plain_s, 3), "verifying_ms": round(1e3 * verifying_s, 3)}


def nothing_to_accept(probe: Probe, answer: list[int], seed: int) -> None:
    """Backwards, the answer matches each of its tokens, and never foretells the next."""
    unrelated, misleading = padded([], SHORT, answer), padded(answer[::-1], SHORT, answer)
    cases = {"off": (unrelated, False), "no_match": (unrelated, True), "wrong_matches": (misleading, True)}
    calls = {name: [] for name in cases}
    for _ in range(REPEATS):
        for name, (tokens, speculating) in cases.items():
            calls[name].append(probe.call(tokens, len(answer), seed, speculating))
            assert calls[name][-1].outputs[0].outputs[0].token_ids == answer
    rates = {name: [steady_rate(call.arrivals) for call in each] for name, each in calls.items()}
    for name, each in rates.items():
        drafts = sum(call.outputs[0].leases[0].draft_tokens for call in calls[name])
        rate = probe.figures.emit_median(f"rate_{name}", each, drafts=drafts)
        if name != "off":
            probe.check(f"loss_{name}", 1 - rate / statistics.median(rates["off"]), MAX_LOSS)


def costs(model: str) -> None:
    probe = Probe(model)
    await_turn()
    for seed in itertools.count(1):
        answer = probe.foretell(SHORT, COPIED, seed)
        if len(set(answer[:ANSWER])) == ANSWER:  # a token that came twice would be a match
            break
    verification(probe, SHORT, answer, seed, plain=ANSWER)
    nothing_to_accept(probe, answer[:ANSWER], seed)
    verification(probe, LONG, probe.foretell(LONG, ANSWER, seed), seed, plain=ANSWER // 2)
    probe.targets.exit_if_missed()


if __name__ == "__main__":
    if sys.argv[1] == "acceptance":
        acceptance(*sys.argv[2:])
    elif len(sys.argv) == 2:
        costs(sys.argv[1])
    else:
        processes = [start("benchmarks.features.speculation", model) for model in sys.argv[1:]]
        take_turns(processes)
        exit_if_failed(processes)
