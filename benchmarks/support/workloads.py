"""The model shapes and workloads that every engine is measured on."""

import json
import random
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
OLMO_2_1B = {
    "architectures": ["Olmo2ForCausalLM"],
    "model_type": "olmo2",
    "num_key_value_heads": 16,
    "num_attention_heads": 16,
    "vocab_size": 100352,
    "tie_word_embeddings": False,
}
SHAPES["olmo-2-1b"] = SHAPES["1b"] | OLMO_2_1B
VOCABULARY = 128256
SHORT, LONG, ANSWER = 512, 8192, 256
SAMPLED = {"temperature": 0.7, "top_p": 0.9}
GREEDY = {"temperature": 0.0}

_random = random.Random(1)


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


def prompt(length: int, vocabulary: int = VOCABULARY) -> list[int]:
    """Never the same twice, so that no cache can serve it."""
    return [_random.randrange(3, vocabulary) for _ in range(length)]


def mixed_requests(count: int = 256) -> list[tuple[list[int], int]]:
    """Prompts and answer lengths of 100 to 1,024 tokens, chosen as in nano-vllm's benchmark."""
    randint = random.Random(0).randint
    prompts = [[randint(0, 10000) for _ in range(randint(100, 1024))] for _ in range(count)]
    return [(tokens, randint(100, 1024)) for tokens in prompts]


def steady_rate(arrivals: list[list[tuple[float, int]]]) -> float:
    """Tokens a second while every sequence decodes, from each one's (time, tokens) as they arrived."""
    start, stop = max(each[0][0] for each in arrivals), min(each[-1][0] for each in arrivals)
    return sum(count for each in arrivals for at, count in each if start < at <= stop) / (stop - start)
