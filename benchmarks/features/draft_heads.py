"""Published shapes with their draft heads and random weights, and synthetic drafts.

python -m benchmarks.features.draft_heads [9b|27b|27b-nvfp4|35b|gemma]

A random head is never right. So each of a step's three drafts is accepted by a hash of its position, with the
chance that gives 2 or 3 tokens a step. That times the engine, and says nothing of how good a real head is.
"""

import json
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import lazyengine
from benchmarks.features.images import with_images, write_model
from benchmarks.support.bench import Bench, Call, phases
from benchmarks.support.targets import Targets
from benchmarks.support.turns import await_turn, exit_if_failed, start, take_turns
from benchmarks.support.workloads import SAMPLED, SHORT, prompt, steady_rate
from tests.support.published_shapes import FULL, PUBLISHED, SLIDING

ANSWER = 512
HARD_ANSWER = 1000
# Gemma 4 12B's assistant, as far as it differs from the model.
ASSISTANT = {"hidden_size": 1024, "intermediate_size": 8192, "num_hidden_layers": 4}
ASSISTANT["layer_types"] = [SLIDING] * 3 + [FULL]


def synthetic(tokens_a_step: float) -> dict:
    return {
        "num_speculative_tokens": 3,
        "rejection_sample_method": "synthetic",
        "synthetic_acceptance_length": tokens_a_step,
    }


def write_qwen(shape: str, folder: str) -> None:
    write_model(shape, folder)
    config = json.loads((file := Path(folder, "config.json")).read_text())
    config["text_config"]["mtp_num_hidden_layers"] = 1
    file.write_text(json.dumps(config))


def qwen(model: str) -> Bench:
    write = partial(write_qwen, model.partition(":")[0])
    return Bench(model, "drafts", write, speculative_config={"method": "mtp"} | synthetic(3))


def accept(bench: Bench, tokens_a_step: float) -> None:
    """Change the acceptance for later workers, without loading the model again."""
    from lazyengine.frontend.speculative_args import read_config

    chance = read_config({"method": "mtp"} | synthetic(tokens_a_step), is_dummy=True).synthetic_chance
    vars(bench.llm._client.config.speculation)["synthetic_chance"] = chance
    bench.cold_call(prompt(8), 1)


def share_weights(plain: "lazyengine.LLM", drafting: "lazyengine.LLM") -> None:
    """Two arenas can upload at speeds that differ by more than a head costs, so both engines get one."""
    own, other = (llm._client.leases.model.weights.arena for llm in (plain, drafting))
    own.release()
    own.bytes, own.address = other.bytes[: len(own)], other.address


def tokens_a_step(calls: list[Call]) -> float:
    return round(statistics.mean(call.outputs[0].leases[0].tokens_per_step for call in calls), 2)


def rate(bench: Bench, figure: str, sequences: int = 1) -> float:
    calls = bench.warm_calls(3, sequences, SHORT, ANSWER // (1 + (sequences > 1)), **SAMPLED)
    rates = [steady_rate(call.arrivals) for call in calls]
    return bench.figures.emit_median(figure, rates, tokens_a_step=tokens_a_step(calls))


def measure_rates(bench: Bench, targets: Targets, least: float) -> None:
    accept(bench, 2)
    rate(bench, "rate_2")
    accept(bench, 3)
    targets.check(f"{bench.figures.subject} rate_3", rate(bench, "rate_3"), least=least)


def measure_a_head_that_is_never_right(bench: Bench, plain: "lazyengine.LLM", targets: Targets) -> None:
    accept(bench, 1)
    engines = {"plain": plain, "never": bench.llm}
    cold, rates = {name: [] for name in engines}, {}
    for _ in range(7):
        for name, bench.llm in engines.items():
            cold[name].append(bench.cold_call(prompt(SHORT), 8))
    firsts = {
        name: bench.figures.emit_median(
            f"cold_first_{name}_s", [c.first_s for c in calls], phases=phases(calls)
        )
        for name, calls in cold.items()
    }
    for name, bench.llm in engines.items():
        bench.cold_call(prompt(8), 1)
        rates[name] = rate(bench, f"rate_{name}")
    targets.check("the speed lost to a wrong head", 1 - rates["never"] / rates["plain"], most=0.03)
    targets.check("the first token's delay by it", firsts["never"] / firsts["plain"] - 1, most=0.05)


def measure_9b(targets: Targets) -> None:
    bench = qwen("qwen3.5-9b")
    with tempfile.TemporaryDirectory() as folder:
        write_qwen("qwen3.5-9b", folder)
        plain = lazyengine.LLM(folder, load_format="dummy", speculative_config=None)
    share_weights(plain, bench.llm)
    await_turn()
    measure_rates(bench, targets, least=370)
    targets.check("16 sequences", rate(bench, "rate_3_of_16", sequences=16), least=3900)
    measure_a_head_that_is_never_right(bench, plain, targets)


def measure_27b(targets: Targets) -> None:
    bench = qwen("qwen3.5-27b:int4")
    await_turn()
    measure_rates(bench, targets, least=260)
    measure_the_hard_answer(bench, targets, most=5.4)


def measure_27b_in_nvfp4(targets: Targets) -> None:
    bench = qwen("qwen3.5-27b:nvfp4")
    await_turn()
    measure_the_hard_answer(bench, targets, most=4.8)


def measure_the_hard_answer(bench: Bench, targets: Targets, most: float) -> None:
    calls = [bench.cold_call(with_images(), HARD_ANSWER) for _ in range(3)]
    notes = {"phases": phases(calls), "tokens_a_step": tokens_a_step(calls)}
    held = bench.figures.emit_median("hard_answer_s", [call.held_s for call in calls], **notes)
    targets.check("the hard answer", held, most=most)


def measure_35b(targets: Targets) -> None:
    bench = qwen("qwen3.5-35b-a3b:int4")
    await_turn()
    measure_rates(bench, targets, least=650)


def measure_gemma(targets: Targets) -> None:
    text = PUBLISHED["gemma-4-12b"]
    config = {"model_type": "gemma4_unified_assistant", "backbone_hidden_size": text["hidden_size"]}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config | {"text_config": text | ASSISTANT}))
        bench = Bench("gemma-4-12b", "drafts", speculative_config={"model": folder} | synthetic(3))
    await_turn()
    measure_rates(bench, targets, least=250)


MODELS = {
    "9b": measure_9b,
    "27b": measure_27b,
    "27b-nvfp4": measure_27b_in_nvfp4,
    "35b": measure_35b,
    "gemma": measure_gemma,
}

if __name__ == "__main__":
    if len(sys.argv) == 2:
        MODELS[sys.argv[1]](targets := Targets())
        targets.exit_if_missed()
    else:
        names = sys.argv[1:] or MODELS
        take_turns(processes := [start("benchmarks.features.draft_heads", name) for name in names])
        exit_if_failed(processes)
