"""quantization="fp8", "int4" and "nvfp4", against transformers holding the same values."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model

from lazyengine import LLM, InvalidRequest, SamplingParams
from lazyengine.models.hf_config import describe
from lazyengine.models.quantization import by_preset
from lazyengine.models.weight_map import count_bytes, count_parameters
from tests.support.rounding import round_weights
from tests.support.tiny import LLAMA_8B, SMOLLM, answer, random_tokens, save_tiny
from tests.support.tiny_families import FAMILIES

WIDE = {"hidden_size": 64, "intermediate_size": 96}
EXPERTS = {"moe_intermediate_size": 32}
CASES = {
    "llama": ("llama", WIDE | {"attention_bias": True, "mlp_bias": True}),
    "tied": ("qwen2", WIDE | {"tie_word_embeddings": True}),
    "ragged": ("llama", {"hidden_size": 64, "intermediate_size": 80}),  # down stays as it is
    "phi3": ("phi3", WIDE),
    "gemma4": ("gemma4", FAMILIES["gemma4"][1] | WIDE),
    "gemma4-experts": ("gemma4_text", FAMILIES["gemma4-experts"][1] | WIDE | EXPERTS),
    "qwen3.5-moe": (
        "qwen3_5_moe",
        FAMILIES["qwen3.5-moe"][1] | WIDE | EXPERTS | {"shared_expert_intermediate_size": 32},
    ),
}
PROMPTS = [random_tokens(300), random_tokens(3, seed=1)]


def load(folder, **arguments):
    return LLM(folder, skip_tokenizer_init=True, **arguments)


@pytest.mark.parametrize("recipe", ["fp8", "int4", "nvfp4"])
@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_layer(name, recipe, tmp_path, monkeypatch):
    monkeypatch.setattr("lazyengine.weights.layout._PIECE_BYTES", 10_000)
    model = round_weights(save_tiny(tmp_path, CASES[name][0], **CASES[name][1]), recipe)
    llm = load(tmp_path, quantization=recipe)
    answer(llm, model, PROMPTS, 3, prompt_logprobs=1)
    answer(llm, model, PROMPTS[1:], 2)


def test_an_adapter_is_merged_first(tmp_path):
    lora = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    adapted = get_peft_model(save_tiny(tmp_path / "base", **WIDE), lora)
    # In sixty-fourths every sum is exact, so that no weight rounds another way here than there.
    for weight in adapted.parameters():
        weight.data.mul_(64).round_().div_(64)
    adapted.save_pretrained(tmp_path / "adapter")
    base = {n.replace(".base_layer", ""): w for n, w in adapted.get_base_model().state_dict().items()}
    state = {name: weight for name, weight in base.items() if "lora_" not in name}
    adapted.get_base_model().save_pretrained(tmp_path / "base", state_dict=state)
    llm = load(tmp_path / "base", adapter=tmp_path / "adapter", quantization="int4")
    answer(llm, round_weights(adapted.merge_and_unload(), "int4"), PROMPTS[1:], 4)


def test_the_real_model_still_answers():
    llm = LLM(SMOLLM, quantization=" INT4 ")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    (output,) = llm.chat(question, SamplingParams(max_tokens=7, temperature=0), use_tqdm=False)
    assert "Paris" in output.outputs[0].text
    assert llm._client.leases.model.weights.layout.size < 110e6  # of 269 MB in 16 bits


@pytest.mark.parametrize(("recipe", "bits"), [("fp8", 8.05), ("int4", 5.71), ("nvfp4", 5.01)])
def test_the_bits_that_the_manual_states(recipe, bits):
    spec = by_preset(describe("8b", LLAMA_8B), recipe)
    assert 8 * count_bytes(spec, torch.bfloat16).total / count_parameters(spec).total == pytest.approx(
        bits, abs=0.005
    )


@pytest.mark.parametrize("recipe", ["fp8", "int4", "nvfp4"])
def test_dummy_weights(recipe, tmp_path):
    save_tiny(tmp_path, **WIDE)
    llm = load(tmp_path, quantization=recipe, load_format="dummy")
    (output,) = llm.generate([1, 2, 3], SamplingParams(max_tokens=3, logprobs=0), use_tqdm=False)
    assert -30 < output.outputs[0].cumulative_logprob < 0


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        ("awq", "is not quantised. Pass a checkpoint in that format"),
        ("bitsandbytes", '\'bitsandbytes\'. Pass "fp8", "int4" or "nvfp4"'),
        (8, 'quantization is 8. Pass "fp8", "int4" or "nvfp4"'),
    ],
)
def test_another_name_is_refused_before_weights_are_read(quantization, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    with pytest.raises(InvalidRequest, match=message):
        load(tmp_path, quantization=quantization)


def test_a_model_with_nothing_to_quantize_says_so(tmp_path):
    save_tiny(tmp_path)
    with pytest.raises(InvalidRequest, match="multiple of 32"):
        load(tmp_path, quantization="int4")
