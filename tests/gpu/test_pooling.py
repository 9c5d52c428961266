"""Pooling on a GPU: natively in bf16 within the accuracy bound, and an encoder in its own fp32."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModel

from lazyengine import LLM
from tests.support.accuracy import DEVICE, Judge
from tests.support.tiny import random_tokens, randomise
from tests.support.tiny_pooling import FALSE_TOKEN, TRUE_TOKEN, save_reranker

pytestmark = pytest.mark.gpu


def embed(folder, prompts, **options):
    llm = LLM(folder, skip_tokenizer_init=True, lease="inline", runner="pooling", **options)
    vectors = torch.tensor([output.outputs.embedding for output in llm.embed(prompts, use_tqdm=False)])
    llm.close()
    return llm, vectors


@torch.inference_mode()
def hidden_states(model, tokens):
    return model(torch.tensor([tokens], device=DEVICE)).last_hidden_state[0].float().cpu()


@pytest.mark.parametrize("subject", ["qwen3"], indirect=True)
def test_a_decoder(subject):
    prompts = [subject.tokens[7 * i : 1 + 7 * i + i * 37 % 290] for i in range(40)] + [subject.tokens[:4500]]
    llm, ours = embed(subject.folder, prompts, max_num_seqs=16)
    single, half = (
        torch.stack([hidden_states(each.model, p)[-1] for p in prompts]) for each in subject.judge.models
    )
    assert llm.model_impl == "native"
    assert (ours - single).norm() <= 1.5 * (half - single).norm()
    assert (ours - single).abs().max() <= 1.5 * (half - single).abs().max()


@torch.inference_mode()
def relevance(model, tokens):
    logits = model(torch.tensor([tokens], device=DEVICE)).logits[0, -1].float().cpu()
    return torch.sigmoid(logits[TRUE_TOKEN] - logits[FALSE_TOKEN])


def test_a_reranker(tmp_path):
    save_reranker(tmp_path, hidden_size=1024, intermediate_size=3072, head_dim=128)
    llm = LLM(tmp_path, lease="inline", dtype="bfloat16")
    texts = [f"Bridge {number} crosses the river. " * (1 + number % 9) for number in range(60)]
    outputs = llm.score("Which bridge is the oldest?", texts, use_tqdm=False)
    llm.close()
    ours = torch.tensor([output.outputs.score for output in outputs])
    single, half = (
        torch.stack([relevance(model, output.prompt_token_ids) for output in outputs])
        for model in Judge(tmp_path).models
    )
    assert llm.model_impl == "native"
    assert (ours - single).norm() <= 1.5 * (half - single).norm() < single.std() * len(texts) ** 0.5


def test_an_encoder(tmp_path):
    sizes = {"hidden_size": 384, "num_hidden_layers": 2, "intermediate_size": 1536, "vocab_size": 300}
    randomise(model := AutoModel.from_config(AutoConfig.for_model("bert", **sizes)).eval())
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "float32"
    prompts = [random_tokens(count, seed=count) for count in (1, 512, 17, 300)]
    expected = torch.stack([hidden_states(model.to(DEVICE), tokens).mean(0) for tokens in prompts])
    torch.testing.assert_close(embed(tmp_path, prompts)[1], expected, rtol=0, atol=1e-4)
