"""Quantised models in bf16, held to the same bound against transformers with the same values."""

import pytest
import torch

from lazyengine import LLM
from tests.support.accuracy import Judge, answer_of
from tests.support.gpu_subjects import afresh, build_subject, check_every_path, generate, rounded
from tests.support.quantized_checkpoints import VOCABULARY, oracle
from tests.support.quantized_qwen import save_like_qwen
from tests.support.tiny import random_tokens

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("weights_only")]


def check(subject, preset):
    check_every_path(rounded(subject, preset), quantization=preset)


@pytest.mark.parametrize("preset", ["fp8", "int4", "nvfp4"])
@pytest.mark.parametrize("subject", ["llama-8b", "smollm2"], indirect=True)
def test_dense_models(subject, preset):
    check(afresh(subject), preset)


@pytest.mark.parametrize(
    ("name", "preset"),
    [("qwen3.5-35b-a3b", "int4"), ("qwen3.5-35b-a3b", "nvfp4"), ("gemma-4-26b-a4b", "fp8")],
)
def test_experts(name, preset, tmp_path):
    check(build_subject(name, tmp_path), preset)


@pytest.mark.parametrize("preset", ["int4", "nvfp4"])
@pytest.mark.parametrize("subject", ["qwen3"], indirect=True)
def test_with_the_tiles_of_sm_120_and_fp8_from_bytes(subject, preset, monkeypatch):
    monkeypatch.setenv("LAZYENGINE_KERNELS", "portable")
    check(afresh(subject), preset)


@pytest.mark.parametrize(
    ("variant", "kernels"),
    [("gptq-act-order", ""), ("fp8-block", ""), ("modelopt-mixed-experts", ""), ("awq", "torch")],
)
def test_a_makers_checkpoint(variant, kernels, tmp_path, monkeypatch):
    monkeypatch.setenv("LAZYENGINE_KERNELS", kernels)
    folder, model = oracle(variant)
    model.save_pretrained(tmp_path)
    llm = LLM(folder, skip_tokenizer_init=True, lease="inline", dtype=torch.bfloat16)
    prompts = [random_tokens(count, seed=count, vocabulary=VOCABULARY) for count in (30, 5, 17)]
    Judge(tmp_path).check(variant, map(answer_of, generate(llm, prompts, [8, 30, 12])))
    llm.close()


def test_parts_that_are_held_apart(tmp_path):
    llm = LLM(save_like_qwen(tmp_path, 256), skip_tokenizer_init=True, lease="inline")
    prompts = [random_tokens(count, seed=count) for count in (300, 5, 17)]
    Judge(tmp_path / "plain").check("apart", map(answer_of, generate(llm, prompts, [20, 80, 40])))
    llm.close()
