"""Small random models, saved by transformers, and transformers as the oracle for them."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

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


def save_tiny(folder, family="llama", *, tokenizer=False, shard="1GB", seed=0, **settings):
    """Save a model in fp32 and return it. With ``tokenizer`` it gets SmolLM2's, and can chat.

    Norms and biases are random too, since their defaults hide mistakes.
    """
    torch.manual_seed(seed)
    words = {"vocab_size": 49152, "eos_token_id": 2, "tie_word_embeddings": True} if tokenizer else {}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SHAPE | words | settings)).eval()
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            weight.data.normal_(0, 1.5 * weight.shape[1] ** -0.5)
        else:
            weight.data.normal_(0 if name.endswith("bias") else 1, 0.3)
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
    rows, cache = [], None
    for part in torch.tensor([tokens], device=model.device).split(4096, dim=1):
        output = model(part) if len(tokens) <= 4096 else model(part, past_key_values=cache, use_cache=True)
        rows.append(output.logits[0].float().log_softmax(-1).cpu())
        cache = getattr(output, "past_key_values", None)
    return torch.cat(rows)
