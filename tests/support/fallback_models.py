"""Tiny random models of each kind that no family describes, and transformers' `generate` as their oracle."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from lazyengine import SamplingParams
from tests.support.tiny import SHAPE, random_tokens

GPT2 = {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 64}
T5 = {"d_model": 32, "d_ff": 48, "d_kv": 8, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
BART = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
MAMBA = {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}
# Its layers pool each 4 or 8 tokens into one entry, so padding must not shift the groups.
DEEPSEEK_V4 = {
    **dict.fromkeys(("head_dim", "q_lora_rank", "o_lora_rank", "moe_intermediate_size"), 16),
    **dict.fromkeys(("index_n_heads", "index_head_dim"), 16),
    **dict.fromkeys(("num_hidden_layers", "o_groups", "num_experts_per_tok"), 2),
    **dict.fromkeys(("num_attention_heads", "n_routed_experts", "sliding_window"), 4),
    "hidden_size": 32,
    "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"],
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
}
MODELS = {
    "gpt2": GPT2,
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 2},  # it takes no positions
    "gpt_oss": SHAPE | {"head_dim": 8, "sliding_window": 6, "num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v4": DEEPSEEK_V4,
    "mamba": MAMBA,
    "rwkv": {"hidden_size": 32, "num_hidden_layers": 3, "rescale_every": 1},
    "jamba": SHAPE | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2, "mamba_d_state": 4},
    "t5": T5,
    "bart": BART | {"forced_eos_token_id": None},
    "fsmt": BART
    | {"src_vocab_size": 300, "tgt_vocab_size": 300, "forced_eos_token_id": None, "num_beams": 1},
}
PROMPTS = [[3 + token for token in random_tokens(n, seed, 290)] for seed, n in enumerate((17, 5, 5, 11, 1))]


WINDOWED = SHAPE | {"head_dim": 8, "sliding_window": 6}
SSM = {"mamba_d_state": 4, "mamba_n_heads": 4, "mamba_chunk_size": 8}
# Further kinds, for the tests of graphs.
GRAPHED = {
    "olmo2": SHAPE,
    "cohere2": WINDOWED | {"layer_types": ["sliding_attention", "full_attention"]},
    "starcoder2": WINDOWED,
    "lfm2": SHAPE | {"layer_types": ["conv", "full_attention"]},
    "bamba": SHAPE | SSM | {"attn_layer_indices": [1]},
    "falcon_h1": SHAPE | SSM | {"mamba_d_ssm": 32, "mamba_d_head": 8},
    "gpt_neo": {"hidden_size": 32, "num_layers": 2, "num_heads": 2, "attention_types": [[["local"], 2]]},
}


def save(folder, family, generation=None, **settings):
    sizes = {} if family == "fsmt" else {"vocab_size": 300}
    config = AutoConfig.for_model(family, **sizes | (MODELS | GRAPHED)[family] | settings)
    auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    torch.manual_seed(0)
    model = auto.from_config(config)
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.data.normal_(0, 1.5 * weight.shape[1] ** -0.5)
        else:
            weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    start = {"decoder_start_token_id": 2} if config.is_encoder_decoder else {}
    (folder / "generation_config.json").write_text(json.dumps(start | (generation or {})))
    return auto.from_pretrained(folder)


@torch.inference_mode()
def greedy(model, prompt, count):
    """The tokens, and the log-probability of each."""
    ids = torch.tensor([prompt])
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options)
    tokens = output.sequences[0, -count:].tolist()
    return tokens, [row[0].log_softmax(-1)[t].item() for row, t in zip(output.logits, tokens, strict=True)]


def ask(llm, prompts, lengths, **settings):
    params = [SamplingParams(max_tokens=n, ignore_eos=True, **{"temperature": 0} | settings) for n in lengths]
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)


def check(model, outputs):
    for output in outputs:
        answer = output.outputs[0]
        tokens, logprobs = greedy(model, output.prompt_token_ids, len(answer.token_ids))
        assert answer.token_ids == tokens
        ours = [row[token].logprob for row, token in zip(answer.logprobs, tokens, strict=True)]
        assert ours == pytest.approx(logprobs, abs=2e-4)
