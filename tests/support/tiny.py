"""Small random models, saved by transformers, and transformers as the oracle for them."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from lazyengine import SamplingParams

LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
TOLERANCE = 2e-4
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPE = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 300,
    "max_position_embeddings": 2048,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
_EYES = {"hidden_size": 16, "intermediate_size": 16}
_QWEN_EYES = {"vision_config": _EYES | {"depth": 1, "num_heads": 2, "num_position_embeddings": 4}}
# What the multimodal checkpoints hold beside their text model.
TOWERS = {
    "gemma3": {"vision_config": _EYES | {"num_hidden_layers": 1, "num_attention_heads": 2}},
    "gemma4": {"vision_config": _EYES | {"num_hidden_layers": 1, "position_embedding_size": 4}},
    "gemma4_unified": {"vision_config": {"mm_embed_dim": 16, "output_proj_dims": 16}},
    "qwen3_5": _QWEN_EYES,
    "qwen3_5_moe": _QWEN_EYES,
}


def exact(family):
    """How transformers must run a family to be an oracle: through SDPA, some versions drop Gemma 2's cap."""
    return {"attn_implementation": "eager"} if family == "gemma2" else {}


def randomise(model):
    """Norms, biases and scalars too, since their defaults hide mistakes."""
    settings = model.config.get_text_config()
    for name, weight in [*model.named_parameters(), *model.named_buffers()]:
        if name.endswith("A_log"):  # from heads that forget at once to heads that remember a whole prompt
            weight.data.copy_(torch.linspace(-6, 1, len(weight)))
        elif name.endswith("k_norm.weight") and settings.model_type.startswith("gemma4"):
            weight.data.normal_(1, 0.3).mul_(
                len(weight) ** -0.5
            )  # as trained: nothing else scales the scores
        elif name.endswith("layer_scalar"):
            weight.data.uniform_(0.5, 1.5)
        elif weight.ndim > 1 and weight.requires_grad:
            weight.data.normal_(0, 1.5 * weight.shape[-1] ** -0.5)
        elif weight.requires_grad:
            weight.data.normal_(0 if name.endswith("bias") else float(weight.data.flatten()[0] != 0), 0.3)


def save_tiny(folder, family="llama", *, tokenizer=False, shard="1GB", seed=0, **settings):
    """Save a model in fp32 and return it. With ``tokenizer`` it gets SmolLM2's, and can chat."""
    torch.manual_seed(seed)
    words = {"vocab_size": 49152, "eos_token_id": 2, "tie_word_embeddings": True} if tokenizer else {}
    settings = copy.deepcopy(SHAPE | words | settings)
    if family in TOWERS:
        tied = settings.get("tie_word_embeddings", family.startswith("gemma"))
        config = AutoConfig.for_model(
            family, text_config=settings, tie_word_embeddings=tied, **TOWERS[family]
        )
        model = AutoModelForImageTextToText.from_config(config).eval()
    else:
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(family, **settings), **exact(family)
        ).eval()
    randomise(model)
    if folder is not None:
        model.save_pretrained(folder, max_shard_size=shard)
    if tokenizer:
        AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(folder)
    return model


def random_tokens(count, seed=0, vocabulary=300):
    return torch.randint(vocabulary, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


@torch.inference_mode()
def oracle_logprobs(model, tokens):
    """Row i is the distribution of token i + 1. A long text goes in parts: fp32 attention is quadratic."""
    rows, cache, whole = [], None, len(tokens) <= 8192  # longrope would treat a first part as a short text
    for part in torch.tensor([tokens], device=model.device).split(8192 if whole else 4096, dim=1):
        output = model(part) if whole else model(part, past_key_values=cache, use_cache=True)
        rows.append(output.logits[0].float().log_softmax(-1).cpu())
        cache = getattr(output, "past_key_values", None)
    return torch.cat(rows)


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
