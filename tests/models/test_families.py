"""Every family, tiny and random, against transformers in fp32."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from lazyengine import LLM, InvalidRequest, SamplingParams
from lazyengine.engine.engine import Engine
from lazyengine.models.mlp import GatedMlp
from tests.support.tiny import SHAPE, answer, random_tokens, save_tiny
from tests.support.tiny_families import FAMILIES, GEMMA4_SMALL, QWEN3_5

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TRAINED = {"original_max_position_embeddings": 128}
MIXED = {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1, "num_hidden_layers": 3}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **settings}}


MODELS = {
    "llama": ("llama", {"rms_norm_eps": 0.01}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "llama-tied": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 1}),
    "llama-3-rope": ("llama", rope("llama3", **LLAMA3, **TRAINED)),
    "llama-yarn": ("llama", rope("yarn", factor=16.0, **TRAINED)),
    "llama-linear": ("llama", rope("linear", factor=4.0)),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 8}),
    "mistral-sliding": ("mistral", {"sliding_window": 50}),
    "qwen2": ("qwen2", {}),
    "qwen2-mixed": ("qwen2", MIXED),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3-mixed-biases": ("qwen3", {"head_dim": 16, "attention_bias": True, **MIXED}),
    **FAMILIES,
}


@pytest.fixture(autouse=True)
def cpu(monkeypatch):
    monkeypatch.setenv("LAZYENGINE_DEVICE", "cpu")


def rewrite(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: config[k] for k in config.keys() - drop} | changes))


@pytest.mark.parametrize("name", MODELS)
def test_log_probabilities_match_transformers(name, tmp_path):
    family, settings = MODELS[name]
    model = save_tiny(tmp_path, family, **settings)
    llm = LLM(tmp_path, skip_tokenizer_init=True)
    recurrent = "linear_attention" in settings.get("layer_types", ())
    with llm.lease():
        # Three chunks of prefill; then decoding that starts inside any window and ends past it.
        (first,) = answer(llm, model, [random_tokens(600)], 10, prompt_logprobs=5)
        answer(llm, model, [random_tokens(40, seed=1)], 100)
        # The short ones decode while the long ones prefill, and the last shares a prefix.
        batch = [random_tokens(length, seed=length) for length in (1, 63, 64, 65, 500, 257)]
        mixed = answer(llm, model, [*batch, first.prompt_token_ids[:200] + batch[1]], 6)
        # A recurrent state is saved only at some points, and none lies in what these two share.
        assert mixed[-1].num_cached_tokens >= (0 if recurrent else 192)
    history = first.prompt_token_ids + first.outputs[0].token_ids
    (restored,) = answer(llm, model, [history + random_tokens(30, seed=2)], 6)
    assert restored.leases[0].cold
    assert restored.num_cached_tokens == (576 if recurrent else len(history) - 1)


@pytest.mark.parametrize(
    ("family", "settings", "spared"),
    [
        ("llama", {}, 1),
        ("gemma4_text", GEMMA4_SMALL, 3),  # the last two layers read the cache of earlier ones
        ("qwen3_5_text", QWEN3_5, 1),  # whose last layer is recurrent
    ],
)
def test_a_chunk_that_samples_nothing_stops_at_the_last_cache(
    family, settings, spared, tmp_path, monkeypatch
):
    model = save_tiny(tmp_path, family, **settings)
    rows = []
    expand = GatedMlp.expand
    monkeypatch.setattr(GatedMlp, "expand", lambda self, x: rows.append(len(x)) or expand(self, x))
    answer(LLM(tmp_path, skip_tokenizer_init=True, lease="inline"), model, [random_tokens(290)], 1)
    last_chunk = rows.count(rows[-1])
    assert last_chunk == model.config.num_hidden_layers
    assert rows.count(rows[0]) == last_chunk - spared


def test_the_speed_that_a_short_pass_teaches_is_that_of_all_layers(tmp_path, monkeypatch):
    save_tiny(tmp_path, "gemma4_text", **GEMMA4_SMALL)
    monkeypatch.setattr(Engine, "_lap", lambda self, phase: 1.0)
    llm = LLM(tmp_path, skip_tokenizer_init=True, lease="inline")
    with llm.lease():
        llm.generate([{"prompt_token_ids": random_tokens(290)}], SamplingParams(max_tokens=1))
        seconds = llm._client.leases.worker().engine.timings["prefill"].real
    # The first of its two steps ran three layers of five, and the other two are wider.
    assert 1 + 5 / 3 < seconds < 1 + 7 / 3


@pytest.mark.parametrize(
    ("family", "scaling"),
    [
        ("llama", None),
        ("llama", {"rope_type": "llama3", **LLAMA3, **TRAINED}),
        ("llama", {"type": "linear", "factor": 2.0}),
        ("qwen2", {"type": "yarn", "factor": 16.0, **TRAINED}),
    ],
)
def test_an_old_style_config_means_the_same(family, scaling, tmp_path):
    save_tiny(tmp_path, family)
    old = {"rope_theta": 777.0, "rope_scaling": scaling, "torch_dtype": "bfloat16"}
    rewrite(tmp_path, {"rope_parameters", "dtype", "layer_types", "head_dim"}, **old)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert model.config.rope_parameters["rope_theta"] == 777
    answer(LLM(tmp_path, skip_tokenizer_init=True), model, [random_tokens(300)], 3, prompt_logprobs=1)


def test_fused_experts_and_a_drafting_head_load(tmp_path):
    """Qwen3.5's checkpoints are published so, and transformers saves each expert apart."""
    model = save_tiny(tmp_path, FAMILIES["qwen3.5-moe"][0], **FAMILIES["qwen3.5-moe"][1])
    tensors = model.state_dict() | {"mtp.layers.0.input_layernorm.weight": torch.ones(48)}
    assert tensors["model.language_model.layers.0.mlp.experts.gate_up_proj"].shape == (5, 48, 48)
    save_file(tensors, tmp_path / "model.safetensors")
    answer(LLM(tmp_path, skip_tokenizer_init=True), model, [random_tokens(20)], 2)
    tensors["model.language_model.layers.0.mlp.experts.down_proj"] = torch.ones(5, 24, 48)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(InvalidRequest, match=r"experts.down_proj has the shape \(5, 24, 48\)"):
        LLM(tmp_path, skip_tokenizer_init=True)


def test_gemma4_as_published_names_global_heads_and_holds_unused_keys(tmp_path):
    model = save_tiny(tmp_path, "gemma4_text", **FAMILIES["gemma4"][1])
    rewrite(tmp_path, {"per_layer_config"}, global_head_dim=32, num_global_key_value_heads=None)
    unused = {
        f"model.layers.4.self_attn.{name}.weight": torch.ones(3) for name in ("k_proj", "v_proj", "k_norm")
    }
    save_file(load_file(tmp_path / "model.safetensors") | unused, tmp_path / "other")
    (tmp_path / "other").replace(tmp_path / "model.safetensors")
    answer(LLM(tmp_path, skip_tokenizer_init=True), model, [random_tokens(20)], 2)


def test_a_nested_end_token_and_a_processors_chat_template_are_read(tmp_path):
    save_tiny(tmp_path, "gemma3", tokenizer=True, **FAMILIES["gemma3"][1] | {"eos_token_id": 7})
    for name in ("generation_config.json", "chat_template.jinja"):
        (tmp_path / name).unlink()
    (tmp_path / "chat_template.json").write_text('{"chat_template": "Q: {{ messages[0].content }}"}')
    params = SamplingParams(max_tokens=3, logit_bias={7: 100})
    (output,) = LLM(tmp_path).chat([{"role": "user", "content": "Why?"}], params)
    assert (output.prompt, output.outputs[0].finish_reason) == ("Q: Why?", "stop")


def test_yarn_added_to_a_config_extends_its_context(tmp_path):
    save_tiny(tmp_path, "qwen3", head_dim=8)
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
    rewrite(tmp_path, {"rope_parameters"}, rope_scaling=yarn)
    assert LLM(tmp_path, skip_tokenizer_init=True).max_model_len == 8192


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("gpt2", {}, "model_type 'gpt2'. Use a model of llama"),
        (None, {}, "model_type None"),
        (["llama"], {}, "model_type"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_type='dynamic'"),
        ("llama", rope("longrope", short_factor=[1] * 6, long_factor=[2] * 6, factor=2.0), "longrope"),
        ("llama", rope("llama3", factor=8.0), "not valid"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (
            "qwen3",
            {"rope_parameters": {"full_attention": rope("default")["rope_parameters"]}},
            "kind of layer",
        ),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"quantization_config": {"quant_method": "hqq"}}, r"quantised weights \(hqq\)"),
        ("llama", {"quantization": {"bits": 4}}, "quantised weights"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ("qwen2", {"architectures": ["HomeMadeForCausalLM"]}, "HomeMadeForCausalLM"),
        ("llama", {"is_causal": False}, "not causal"),
        ("llama", {"sliding_window": 100}, "sliding_window in a llama"),
        ("llama", {"layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
        ("mistral", {"layer_types": ["linear_attention", "full_attention"]}, "layer_types"),
        ("qwen3", {"layer_types": ["linear_attention", "full_attention"]}, "layer_types"),
        ("qwen2", {"layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 64}}, "dual_chunk_attention_config"),
        ("qwen3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("qwen3", {"head_dim": 1024}, "head size of 1024"),
        ("phi3", {"hidden_act": "relu"}, "hidden_act='relu'"),
        ("smollm3", {"layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma2", {"hidden_activation": "gelu"}, "hidden_activation='gelu'"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        (
            "gemma3_text",
            {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}, "sliding_window_pattern": 2},
            "rope_type='dynamic'",
        ),
        ("gemma3", {"text_config": {"final_logit_softcapping": 30.0}}, "final_logit_softcapping"),
        ("gemma4", {"text_config": {"use_bidirectional_attention": "all"}}, "not causal"),
        ("gemma4", {"text_config": {"quantization_config": {"quant_method": "mxfp4"}}}, "quantised weights"),
        ("gemma4_text", {}, "per-layer embeddings for another vocabulary"),
        ("gemma4_unified_text", {"num_kv_shared_layers": 2}, "another model's cache"),
        ("gemma4_unified_text", {"enable_moe_block": True}, "in a unified model"),
        ("gemma4_unified_text", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "beyond the heads"),
        ("qwen3_5", {"text_config": {"attn_output_gate": False}}, "attn_output_gate"),
        ("qwen3_5", {"text_config": {"output_gate_type": "sigmoid"}}, "output_gate_type"),
        ("qwen3_5", {"text_config": {"linear_key_head_dim": 256}}, "linear_key_head_dim=256"),
        ("qwen3_5", {"text_config": {"linear_num_value_heads": 20}}, "no multiple of linear_num_key_heads"),
        ("qwen3_5_text", {}, "only linear attention"),
        ("qwen3_5_moe", {"text_config": {"shared_expert_intermediate_size": 64}}, "shared expert"),
        ("qwen3_moe", {"num_experts": 4}, "takes 8 of 4 experts"),
        ("qwen2", {"num_key_value_heads": 3}, "no multiple of num_key_value_heads"),
        ("qwen2", {"num_hidden_layers": 0}, "num_hidden_layers is 0"),
        ("mistral", {"sliding_window": -1}, "sliding_window is -1"),
        ("llama", {"vocab_size": "many"}, "not valid"),
    ],
)
def test_what_is_not_implemented_is_refused(family, settings, cause, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family, **SHAPE, **settings}))
    with pytest.raises(InvalidRequest, match=cause):
        LLM(tmp_path, skip_tokenizer_init=True, load_format="dummy", model_impl="native")


@pytest.mark.parametrize(
    "settings",
    [
        {"architectures": ["LLaMAForCausalLM"], "pretraining_tp": 2, "attention_dropout": 0.1},
        {"rope_interleaved": False, "quantization_config": None, "sliding_window": None},
        {"sliding_window": 100, "use_sliding_window": False},
        {"sliding_window": 2048},
    ],
)
def test_options_that_change_nothing_pass(settings, tmp_path):
    model = save_tiny(tmp_path)
    rewrite(tmp_path, **settings)
    answer(LLM(tmp_path, skip_tokenizer_init=True), model, [random_tokens(120)], 1)
