"""It reads the whole card's free memory, so nothing else may use the card meanwhile."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.accuracy import Judge, answer_of
from tests.support.tiny import save_tiny

pytestmark = pytest.mark.gpu
ROOT = Path(__file__).parents[2]
# 128 KiB of cache for each token, so that little work fills a card.
FAT_CACHE = {"num_hidden_layers": 8, "num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128}
FAT_CACHE |= {
    "hidden_size": 256,
    "intermediate_size": 256,
    "vocab_size": 1000,
    "max_position_embeddings": 16384,
}


def run(tmp_path, where, *families):
    folders = [tmp_path / family for family in families]
    for folder in folders:
        save_tiny(None, folder.name, **FAT_CACHE).bfloat16().save_pretrained(folder)
    file = tmp_path / "results"
    subprocess.run(
        [sys.executable, "-m", "tests.gpu.sharing_cases", where, file, *folders], cwd=ROOT, check=True
    )
    return pickle.loads(file.read_bytes()), [Judge(folder) for folder in folders]


def test_engines_share_a_card(tmp_path):
    results, (judge,) = run(tmp_path, "machine", "llama")
    for label, outputs in results.items():
        judge.check(label, map(answer_of, outputs))


def test_two_models_in_one_space(tmp_path):
    results, judges = run(tmp_path, "space", "llama", "qwen3")
    for (label, outputs), judge in zip(results.items(), judges, strict=True):
        judge.check(label, map(answer_of, outputs))
