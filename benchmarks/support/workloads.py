"""The model shapes and workloads that every engine is measured on."""

import json
import math
import os
import random
import statistics
import sys
from pathlib import Path

from tests.support.published_shapes import PUBLISHED

# Llama 3.1 8B and Llama 3.2 1B.
SHAPES = {
    "8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "1b": {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "tie_word_embeddings": True,
    },
    "tiny": {
        "hidden_size": 512,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "tie_word_embeddings": True,
    },
}
VOCABULARY = 128256
SHORT, LONG, ANSWER = 512, 8192, 256
SAMPLED = {"temperature": 0.7, "top_p": 0.9}
GREEDY = {"temperature": 0.0}

_random = random.Random(1)
_missed: list[str] = []


def config(shape: str, positions: int = 16384) -> dict:
    if shape in PUBLISHED:
        return PUBLISHED[shape]
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": positions,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "tie_word_embeddings": False,
    } | SHAPES[shape]


def write_config(folder: str, shape: str, positions: int = 16384) -> str:
    Path(folder, "config.json").write_text(json.dumps(config(shape, positions)))
    return folder


def prompt(length: int) -> list[int]:
    """Never the same twice, so that no cache can serve it."""
    return [_random.randrange(3, VOCABULARY) for _ in range(length)]


def mixed_requests(count: int = 256) -> list[tuple[list[int], int]]:
    """Prompts and answer lengths of 100 to 1,024 tokens, drawn as in nano-vllm's benchmark."""
    draw = random.Random(0)
    prompts = [[draw.randint(0, 10000) for _ in range(draw.randint(100, 1024))] for _ in range(count)]
    return [(tokens, draw.randint(100, 1024)) for tokens in prompts]


def steady_rate(arrivals: list[list[tuple[float, int]]]) -> float:
    """Tokens a second while every sequence decodes, from each one's (time, tokens) as they arrived."""
    start, stop = max(each[0][0] for each in arrivals), min(each[-1][0] for each in arrivals)
    return sum(count for each in arrivals for at, count in each if start < at <= stop) / (stop - start)


def emit(figure: str, value: float, **notes: object) -> None:
    print(json.dumps({"figure": figure, "value": round(value, 4), **notes}), flush=True)


def emit_median(figure: str, values: list[float], **notes: object) -> None:
    emit(figure, statistics.median(values), runs=[round(value, 4) for value in values], **notes)


def hold(
    figure: str, value: float, least: float = -math.inf, most: float = math.inf, **notes: object
) -> None:
    """Emit a figure that has a target. ``finish`` fails if any was missed."""
    met = bool(least <= value <= most)
    emit(figure, value, target=round(least if math.isfinite(least) else most, 4), met=met, **notes)
    if not met:
        _missed.append(figure)


def finish() -> None:
    sys.exit(f"Missed: {', '.join(_missed)}" if _missed else 0)


def await_turn() -> None:
    """Under run.py engines start together and are measured one at a time: a line on stdin says go."""
    if os.environ.get("BENCHMARK_TAKES_TURNS"):
        print("ready", flush=True)
        input()
