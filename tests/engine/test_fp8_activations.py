"""Which steps and models get FP8 activations, on a CPU device that keeps a GPU's rules."""

from dataclasses import replace

import pytest
import torch

from lazyengine import LLM, SamplingParams
from lazyengine.backends.native.sizes import NativeSizes
from lazyengine.engine.config import EngineConfig
from lazyengine.models.hf_config import describe
from lazyengine.models.quantization import assuming, by_preset
from lazyengine.weights.quant.qweight import QuantScheme
from lazyengine_kernels.runtime.launcher import Target
from tests.support.accuracy import answer_of
from tests.support.emulated_gpu import emulate_gpu
from tests.support.fp8_activations import rounding_the_first
from tests.support.published_shapes import shorten
from tests.support.rounding import round_weights
from tests.support.tiny import LLAMA_8B, random_tokens, save_tiny
from tests.support.tiny_adapters import save_adapter

pytest.importorskip("triton")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """One layer, so that a rounding which happens to tip spreads little."""
    folder = tmp_path_factory.mktemp("fp8")
    model = save_tiny(folder / "base", hidden_size=64, intermediate_size=96, num_hidden_layers=1)
    round_weights(model, "fp8")
    return folder, model, save_adapter(model, folder / "adapter", r=4, lora_alpha=16)


def build(saved, monkeypatch, **options):
    emulate_gpu(monkeypatch)
    return LLM(saved[0] / "base", skip_tokenizer_init=True, quantization="fp8", **options)


def ask(llm, lengths, **options):
    prompts = [{"prompt_token_ids": random_tokens(count, seed)} for seed, count in enumerate(lengths)]
    params = SamplingParams(max_tokens=6, seed=0, logprobs=5, prompt_logprobs=5)
    return llm.generate(prompts, params, use_tqdm=False, **options)


def assert_rounded(output, model, count, rather_than):
    """The answer is far nearer to the oracle that rounds ``count`` tokens than to each other one."""
    tokens, reported = answer_of(output)

    def distance(count):
        expected = rounding_the_first(count)(model, tokens)
        errors = [v - expected[at - 1, token] for at, row in reported.items() for token, v in row.items()]
        return torch.stack(errors).norm()

    assert distance(count) < 0.2 * min(map(distance, rather_than))


def test_only_large_steps_are_rounded(saved, monkeypatch):
    llm, model = build(saved, monkeypatch, enable_prefix_caching=False), saved[1]
    assert_rounded(*ask(llm, [32]), model, 0, rather_than=[32])
    assert_rounded(*ask(llm, [33]), model, 33, rather_than=[0, 39])
    assert_rounded(ask(llm, [3] * 33)[-1], model, 9, rather_than=[0, 3])


def test_an_adapter_reads_the_activations_as_they_were(saved, monkeypatch):
    folder, model, adapted = saved
    llm = build(saved, monkeypatch, lora_modules={"poet": folder / "adapter"})
    plain, poet = ask(llm, [20, 20], lora_request=[None, "poet"])
    assert_rounded(plain, model, 20, rather_than=[0])
    assert_rounded(poet, adapted, 20, rather_than=[0])


def test_the_switch_turns_them_off_and_is_in_the_block_hash(saved, monkeypatch):
    on = build(saved, monkeypatch)
    monkeypatch.setenv("LAZYENGINE_DISABLE", "fp8_activations")
    off = LLM(saved[0] / "base", skip_tokenizer_init=True, quantization="fp8")
    assert_rounded(*ask(off, [40]), saved[1], 0, rather_than=[40])
    assert on._client.leases.model.model_hash != off._client.leases.model.model_hash


def roles(spec, capability=90):
    config = EngineConfig(torch.bfloat16, 8192, capability, Target(capability))
    assert not NativeSizes(spec, replace(config, target=None)).fp8_inputs
    return {name.rpartition(".")[2] for name in NativeSizes(spec, config).fp8_inputs}


def test_which_matrices_take_them():
    dense, moe = describe("dense", LLAMA_8B), describe("moe", shorten("qwen3.5-35b-a3b", 1000))
    every = {"qkv", "out", "gate_up", "down"}
    fp8 = by_preset(dense, "fp8")
    assert [roles(fp8, capability) for capability in (86, 89, 120)] == [set(), every, every]
    assert roles(by_preset(moe, "fp8")) == {"qkv", "out"}
    assert roles(assuming(dense, QuantScheme(8, 128))) == every
    assert roles(assuming(dense, QuantScheme(8, 64))) == set()
    assert roles(by_preset(dense, "int4")) == set()
