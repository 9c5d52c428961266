"""A Space's own function on `lazyengine.transformers`, against `LLM`. It fails if it misses an H100 target.

python -m benchmarks.features.changed_import [8b|8b:int4|1b|tiny]

The function moves its inputs to "cuda", and reads a streamer while a thread generates with a stop flag. Both
sides run on one engine, since the speed of an upload differs between engines.
"""

import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from unittest import mock

from benchmarks.support.bench import Bench, Call
from benchmarks.support.targets import Targets
from benchmarks.support.turns import await_turn
from benchmarks.support.workloads import ANSWER, SAMPLED, SHORT, VOCABULARY, prompt, steady_rate, write_config

REPEATS = 4
LEAST_SHARE = 0.9
MOST_COST = 1.1
Handler = Callable[[list[int], int], Iterator[str]]


def word_tokenizer() -> object:
    """Each token is a word, so a text's words count its tokens."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = models.WordLevel({f"w{token}": token for token in range(VOCABULARY)}, unk_token="w0")
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words))


def build_space(bench: Bench, shape: str) -> Handler:
    """These imports have to follow the simulator's start."""
    import spaces
    import torch

    from lazyengine.transformers import AutoModelForCausalLM, TextIteratorStreamer

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("lazyengine.transformers._engine.LLM", return_value=bench.llm),
    ):
        model = AutoModelForCausalLM.from_pretrained(write_config(folder, shape), device_map="auto").eval()
    tokenizer = word_tokenizer()

    @spaces.GPU(duration=60)
    def respond(tokens: list[int], length: int) -> Iterator[str]:
        input_ids = torch.tensor([tokens])
        stop = threading.Event()
        streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60)
        arguments = {
            "input_ids": input_ids.to("cuda"),
            "attention_mask": torch.ones_like(input_ids).to("cuda"),
            "streamer": streamer,
            "stopping_criteria": [lambda input_ids, scores: stop.is_set()],
            "max_new_tokens": length,
            "eos_token_id": None,
            "do_sample": True,
            "top_k": None,
            **SAMPLED,
        }
        threading.Thread(target=model.generate, kwargs=arguments).start()
        text = ""
        for piece in streamer:
            text += piece
            yield text

    return respond


def cold_space_call(bench: Bench, respond: Handler, length: int) -> Call:
    bench.simulator.configure(cold=True)
    time.sleep(0.5)  # the last worker's memory takes a moment to go
    arrivals = []
    count = 0
    start = time.perf_counter()
    for text in respond(prompt(SHORT), length):
        if new := len(text.split()) - count:
            arrivals.append((time.perf_counter() - start, new))
            count += new
    total_s = time.perf_counter() - start
    lease = bench.simulator.leases()[-1]
    assert count == length and lease.cold
    return Call(arrivals[0][0], total_s, [arrivals], [], lease.held_s)


def measure(bench: Bench, respond: Handler) -> list[tuple[float, float]]:
    """Each side's tokens/s and cold GPU-seconds. They take turns, so that a drift reaches both alike."""
    sides = {
        "llm": lambda length: bench.cold_call(prompt(SHORT), length),
        "import": lambda length: cold_space_call(bench, respond, length),
    }
    for call in sides.values():  # a process's first call takes longer
        call(2)
    calls: dict[str, list[Call]] = {label: [] for label in sides}
    length = ANSWER if bench.figures.card else ANSWER // 16  # a CPU only shows that it runs
    for _ in range(REPEATS):
        for label, call in sides.items():
            calls[label].append(call(length))
    figures = []
    for label, each in calls.items():
        bench.figures.emit_median(f"{label}_cold_first_s", [call.first_s for call in each])
        rate = bench.figures.emit_median(f"{label}_cold_rate", [steady_rate(call.arrivals) for call in each])
        figures.append(
            (rate, bench.figures.emit_median(f"{label}_cold_gpu_s", [call.held_s for call in each]))
        )
    return figures


if __name__ == "__main__":
    subject = sys.argv[1] if sys.argv[1:] else "8b"
    bench = Bench(subject, label="changed import")
    respond = build_space(bench, subject.partition(":")[0])
    await_turn()
    (llm_rate, llm_gpu_s), (rate, gpu_s) = measure(bench, respond)
    targets = Targets()
    targets.check("The changed import's share of LLM's tokens/s", rate / llm_rate, least=LEAST_SHARE)
    targets.check("Its cold GPU-seconds over LLM's", gpu_s / llm_gpu_s, most=MOST_COST)
    targets.exit_if_missed()
