"""Qwen3.5's shapes with their tower and random weights: a 1024x768 image and 512 tokens.

python -m benchmarks.features.images

Each image is new and is passed as a PIL image, so the times include processing it. The 9B's figures for text
are compared with those of an engine without a tower in the same process, in alternating calls.
"""

import itertools
import statistics
import sys
import tempfile
from functools import partial

import lazyengine
from benchmarks.support.bench import Bench, Call, phases
from benchmarks.support.card import card_bytes, used_bytes
from benchmarks.support.targets import Targets
from benchmarks.support.turns import await_turn, exit_if_failed, start, take_turns
from benchmarks.support.workloads import ANSWER, GREEDY, SAMPLED, SHORT, prompt, steady_rate, write_config
from tests.support.published_shapes import PUBLISHED

SLICE_BYTES = 47 << 30
_seeds = itertools.count()


def write_model(shape: str, folder: str) -> None:
    import transformers

    from tests.support.tiny_towers import published_recipe, save_processor

    recipe = published_recipe("qwen3.5", PUBLISHED[shape])
    parts = {"text_config": recipe.text, "vision_config": recipe.vision}
    transformers.AutoConfig.for_model(recipe.kind, **parts, **recipe.whole).save_pretrained(folder)
    save_processor(folder, recipe)


def with_images(count: int = 1) -> dict:
    from tests.support.tiny_towers import IDS
    from tests.support.tiny_vision import picture

    marker = IDS["<|image_pad|>"]
    images = [picture(next(_seeds), (128, 96)).resize((1024, 768)) for _ in range(count)]
    tokens = [5, marker, 6] * count + [token + (token == marker) for token in prompt(SHORT)]
    return {"prompt_token_ids": tokens, "multi_modal_data": {"image": images}}


def median_first(calls: list[Call]) -> float:
    return statistics.median(call.first_s for call in calls)


def measure_answers(bench: Bench) -> dict[str, float]:
    figures = bench.figures
    cold = [bench.cold_call(with_images(), 2) for _ in range(5)]
    bench.simulator.configure(cold=False)
    bench.call([with_images()], [8], **SAMPLED)
    warm = [bench.call([with_images()], [ANSWER // 2], **SAMPLED) for _ in range(5)]
    return {
        "cold": figures.emit_median("image_cold_first_s", [c.first_s for c in cold], phases=phases(cold)),
        "warm": figures.emit_median("image_warm_first_s", [c.first_s for c in warm], phases=phases(warm)),
        "rate": figures.emit_median("image_rate", [steady_rate(call.arrivals) for call in warm]),
    }


def measure_text(bench: Bench, blind: "lazyengine.LLM", targets: Targets) -> None:
    seeing = bench.llm
    calls = {"blind": [], "text": [], "follow_up": []}
    for _ in range(7):
        first = with_images()
        bench.cold_call(first, 1)
        follow_up = first | {"prompt_token_ids": first["prompt_token_ids"] + [7] * SHORT}
        calls["follow_up"].append(bench.cold_call(follow_up, 1))
        assert calls["follow_up"][-1].outputs[0].num_cached_tokens > 768
        calls["text"].append(bench.cold_call(prompt(SHORT), 1))
        bench.llm = blind
        calls["blind"].append(bench.cold_call(prompt(SHORT), 1))
        bench.llm = seeing
    for name in ("text", "follow_up"):
        extra = [
            call.first_s - other.first_s for call, other in zip(calls[name], calls["blind"], strict=True)
        ]
        figure = f"{name}_cold_extra_s"
        targets.check(figure, bench.figures.emit_median(figure, extra, phases=phases(calls[name])), most=0.05)


def measure_sixteen(bench: Bench, targets: Targets) -> None:
    """The memory is the card's, beyond what the same worker took for text."""
    bench.cold_call(prompt(SHORT), 1)
    bench.simulator.configure(cold=False)
    bench.call([prompt(SHORT)], [1], **GREEDY)
    for_text = used_bytes()
    seconds, memory = {}, {}
    for count in (1, 16):
        seconds[count] = median_first([bench.call([with_images(count)], [1], **GREEDY) for _ in range(3)])
        memory[count] = used_bytes() - for_text
    for figure, values in (("sixteen_images_time", seconds), ("sixteen_images_memory", memory)):
        bench.figures.emit(figure, values[16] / values[1], one=values[1], sixteen=values[16])
        targets.check(figure, values[16] / values[1], most=16)


def measure_9b(targets: Targets) -> None:
    bench = Bench("qwen3.5-9b", write=partial(write_model, "qwen3.5-9b"))
    with tempfile.TemporaryDirectory() as folder:
        blind = lazyengine.LLM(
            write_config(folder, "qwen3.5-9b"), load_format="dummy", skip_tokenizer_init=True
        )
    await_turn()
    figures = measure_answers(bench)
    targets.check("image_cold_first_s", figures["cold"], most=1.15)
    targets.check("image_warm_first_s", figures["warm"], most=0.18)
    targets.check("image_rate", figures["rate"], least=170)
    measure_text(bench, blind, targets)
    measure_sixteen(bench, targets)


def measure_27b(targets: Targets) -> None:
    write = partial(write_model, "qwen3.5-27b")
    bench = Bench("qwen3.5-27b:int4", write=write, gpu_memory_utilization=SLICE_BYTES / card_bytes())
    await_turn()
    measure_answers(bench)
    bench.figures.emit("image_gpu_gib", used_bytes() / 2**30)
    targets.check("image_gpu_gib", used_bytes() / 2**30, most=SLICE_BYTES / 2**30)


MODELS = {"9b": measure_9b, "27b": measure_27b}

if __name__ == "__main__":
    if sys.argv[1:]:
        MODELS[sys.argv[1]](targets := Targets())
        targets.exit_if_missed()
    else:
        take_turns(processes := [start("benchmarks.features.images", name) for name in MODELS])
        exit_if_failed(processes)
