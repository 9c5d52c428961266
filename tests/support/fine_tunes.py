"""Adapters as PEFT saves them, and a comparison of an engine with the model that it should equal."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model

from lazyengine import LLM, SamplingParams
from tests.support.tiny import oracle_logprobs, random_tokens, save_tiny

# With the tokens whose rows the tests train.
PROMPT = [*random_tokens(30, vocabulary=280), 1, 2, 3, 257]


def load(model, **arguments):
    return LLM(model, skip_tokenizer_init=True, **arguments)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def adapt(base, folder, save=None, **lora):
    """Saves a random adapter, and returns PEFT's model."""
    config = LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | lora)
    adapted = get_peft_model(base, config)
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(folder, **save or {})
    return adapted.eval()


def train(folder, family="llama", model=None, vocabulary=None, **lora):
    """Saves a model in `base` and an adapter in `adapter`, and returns PEFT's model of the two."""
    base = save_tiny(folder / "base", family, **model or {})
    base.name_or_path = str(folder / "base")
    if vocabulary is not None:
        base.resize_token_embeddings(vocabulary, mean_resizing=False)
    return adapt(base, folder / "adapter", **lora)


def assert_same(llm, oracle):
    """On a prompt that ends with the vocabulary's last tokens."""
    size = oracle.get_input_embeddings().weight.shape[0]
    prompt = [*PROMPT, size - 2, size - 1, 0]
    (output,) = llm.generate(prompt, SamplingParams(max_tokens=1, prompt_logprobs=0))
    ours = [row[token].logprob for row, token in zip(output.prompt_logprobs[1:], prompt[1:], strict=True)]
    theirs = oracle_logprobs(oracle, prompt)[range(len(ours)), prompt[1:]]
    assert ours == pytest.approx(theirs.tolist(), abs=1e-3)


def host_weights(llm):
    weights = llm._client.leases.model.weights
    return weights.layout.views(torch.from_numpy(weights.arena.bytes))


def assert_same_weights(llm, other):
    torch.testing.assert_close(host_weights(llm), host_weights(other), rtol=0, atol=0)
