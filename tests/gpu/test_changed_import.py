import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.letters import save_letters
from tests.support.tiny import oracle_logprobs

pytestmark = pytest.mark.gpu
WIDTH = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}


def assert_greedy(oracle, tokenizer, prompt, answer):
    """In fp32, each token trails the likeliest by no more than bf16's rounding could make up."""
    tokens = tokenizer.encode(prompt) + answer
    single, rounded = (oracle_logprobs(model, tokens[:-1])[-len(answer) :] for model in oracle)
    behind = single.max(-1).values - single[range(len(answer)), answer]
    # Two log-probabilities are compared, and each may be 1.5 times as far off as transformers' own.
    assert behind.max() <= 2 * 1.5 * (rounded - single).abs().max()


def test_a_space_with_inputs_on_the_gpu(tmp_path):
    model, tokenizer = save_letters(tmp_path, **WIDTH)
    oracle = model, type(model).from_pretrained(tmp_path, dtype=torch.bfloat16)
    script, file = Path(__file__).with_name("changed_import_cases.py"), tmp_path / "results"
    subprocess.run([sys.executable, script, tmp_path, file], check=True)
    results = pickle.loads(file.read_bytes())

    assert (results["packed"], results["cuda started"]) == (0, False)
    assert results["leases"] == [(True, "done")] * 3
    first, second = results["workers"]
    assert first["unseeded"] != second["unseeded"]
    assert first["seeded"] == second["seeded"]
    for streamed in map(tokenizer.encode, first["streamed"]):
        assert len(streamed) == 25
        assert_greedy(oracle, tokenizer, "the quick brown fox", streamed)
    for batch in (first["cuda"], first["model.device"], results["own lease"]):
        assert [len(row) for row in batch] == [19 + 40] * 2
        for prompt, row in zip(["the quick brown fox", "jumps"], batch, strict=True):
            assert_greedy(oracle, tokenizer, prompt, row[19:])
