import os
from pathlib import Path

import pytest
import torch

from tests.support.accuracy import Judge, prose_tokens, save_slice
from tests.support.gpu_subjects import Subject
from tests.support.tiny import random_tokens, save_tiny

FULL_WIDTH = {
    "vocab_size": 32003,
    "max_position_embeddings": 16384,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
MODELS = {
    "llama-8b": (
        "llama",
        4096,
        14336,
        {"rope_parameters": LLAMA_3 | {"original_max_position_embeddings": 8192}},
    ),
    "llama-1b": ("llama", 2048, 8192, {"tie_word_embeddings": True}),
    "mistral": ("mistral", 4096, 14336, {"sliding_window": 300}),
    "qwen2": (
        *("qwen2", 3584, 18944),
        {"num_attention_heads": 28, "num_key_value_heads": 4, "use_sliding_window": True}
        | {"sliding_window": 200, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", 2560, 9728, {"head_dim": 128}),
}


@pytest.fixture
def weights_only(monkeypatch):
    """For an oracle that rounds only the weights. test_fp8_activations.py has one that rounds both."""
    monkeypatch.setenv("LAZYENGINE_DISABLE", "fp8_activations")


@pytest.fixture(scope="session")
def subject(request, tmp_path_factory):
    """Two random layers of a real model's width, or "smollm2" for a slice of the real one."""
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "smollm2":
        if "LAZYENGINE_TEST_SLICE" in os.environ:
            folder = Path(os.environ["LAZYENGINE_TEST_SLICE"])
        else:
            save_slice(folder)
        return Subject(folder, prose_tokens(), Judge(folder))
    family, hidden, inner, settings = MODELS[request.param]
    with torch.device("cuda"):
        model = save_tiny(None, family, hidden_size=hidden, intermediate_size=inner, **FULL_WIDTH | settings)
    model.bfloat16().save_pretrained(folder)
    return Subject(folder, random_tokens(10_000, vocabulary=32003), Judge(folder))
