"""Each family in bf16 at a published model's width, with one layer of each kind."""

import pytest
import torch
from transformers import AutoConfig

from tests.gpu.conftest import Subject
from tests.gpu.test_accuracy import check_every_path
from tests.support.accuracy import DEVICE, Judge
from tests.support.published_shapes import PUBLISHED, shorten
from tests.support.tiny import random_tokens, save_tiny

pytestmark = pytest.mark.gpu
VOCABULARY = 8003


def build(name, folder, **changes):
    settings = shorten(name, VOCABULARY) | changes
    family = settings.pop("model_type")
    defaults = AutoConfig.for_model(family)
    settings = {"intermediate_size": getattr(defaults, "intermediate_size", 1)} | settings
    if experts := settings.get("num_experts", getattr(defaults, "num_experts", None)):
        settings["num_experts"] = experts // 4  # so that all the cases fit one GPU at once
    with torch.device(DEVICE):
        model = save_tiny(None, family, **settings)
    for part, weight in model.named_parameters():
        # With unrelated experts, the worst error would only say whose rounding happened to swap two of them.
        # These differ so little that one swap is like a rounding, while wrong routes still break the bound.
        if ".experts." in part:
            weight.data[1:].mul_(0.07).add_(weight.data[0])
            weight.data[0].add_(torch.randn_like(weight[0]), alpha=0.07 * float(weight.data[0].std()))
    model.bfloat16().save_pretrained(folder)
    del model
    return Subject(folder, random_tokens(10_000, vocabulary=VOCABULARY), Judge(folder))


@pytest.mark.parametrize("name", [*PUBLISHED][::-1])
def test_bf16_is_as_accurate_as_transformers(name, tmp_path):
    check_every_path(build(name, tmp_path))


@pytest.mark.parametrize("name", ["qwen3.5-35b-a3b", "gemma-4-26b-a4b"])
def test_with_the_tiles_of_sm_120(name, tmp_path, monkeypatch):
    monkeypatch.setenv("LAZYENGINE_KERNELS", "portable")
    check_every_path(build(name, tmp_path))
