"""Every family, tiny and random, against transformers in fp32."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from lazyengine import LLM, InvalidRequest, SamplingParams
from tiny import SHAPE, oracle_logprobs, random_tokens, save_tiny
from tiny_families import FAMILIES

TOLERANCE = 2e-4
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


def answer(llm, model, prompts, count, **settings):
    """Sample, and hold every log-probability that is reported against the oracle's."""
    params = SamplingParams(max_tokens=count, seed=0, logprobs=5, **settings)
    outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    for prompt, output in zip(prompts, outputs, strict=True):
        completion = output.outputs[0]
        scores = (output.prompt_logprobs or [None])[1:] + completion.logprobs
        assert len(scores) == count + (len(prompt) - 1 if settings else 0)
        tokens = prompt + completion.token_ids[:-1]
        expected = oracle_logprobs(model, tokens)
        # With longrope, what was computed before the sequence grew past this length saw other angles.
        if model.config.get_text_config().rope_parameters.get("rope_type") == "longrope":
            short = model.config.original_max_position_embeddings
            if len(prompt) <= short:
                expected = torch.cat([oracle_logprobs(model, tokens[:short]), expected[short:]])
        expected = expected[-len(scores) :].tolist()
        errors = [
            abs(entry.logprob - row[token])
            for entries, row in zip(scores, expected, strict=True)
            for token, entry in entries.items()
        ]
        assert all(error < TOLERANCE for error in errors), max(errors)
    return outputs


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
        ("llama", {"quantization_config": {"quant_method": "awq"}}, r"quantised weights \(awq\)"),
        ("llama", {"quantization": {"bits": 4}}, "quantised weights"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ("qwen2", {"architectures": ["HomeMadeForCausalLM"]}, "HomeMadeForCausalLM"),
        ("llama", {"is_causal": False}, "not causal"),
        ("llama", {"sliding_window": 100}, "sliding_window in a llama"),
        ("llama", {"layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
        ("mistral", {"layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
        ("qwen3", {"layer_types": ["linear_attention", "full_attention"]}, "layer_types"),
        ("qwen2", {"layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 64}}, "dual_chunk_attention_config"),
        ("qwen3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("qwen3", {"head_dim": 1024}, "head size of 1024"),
        ("qwen2", {"num_key_value_heads": 3}, "no multiple of num_key_value_heads"),
        ("qwen2", {"num_hidden_layers": 0}, "num_hidden_layers is 0"),
        ("mistral", {"sliding_window": -1}, "sliding_window is -1"),
        ("llama", {"vocab_size": "many"}, "not valid"),
    ],
)
def test_what_is_not_implemented_is_refused(family, settings, cause, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family, **SHAPE, **settings}))
    with pytest.raises(InvalidRequest, match=cause):
        LLM(tmp_path, skip_tokenizer_init=True, load_format="dummy")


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
