"""Decode steps of transformers' modules in CUDA graphs."""

import itertools
from functools import partial

import pytest
import torch

from lazyengine import LLM
from lazyengine.device.torch_graphs import _Graph
from tests.support.accuracy import Judge, answer_of
from tests.support.fallback_models import PROMPTS, ask, check, save
from tests.support.tiny import random_tokens

pytestmark = pytest.mark.gpu
WIDE = {"hidden_size": 512, "intermediate_size": 1024, "vocab_size": 5003, "num_attention_heads": 8}
WINDOWED = WIDE | {"head_dim": 64, "sliding_window": 100}
IN_BF16 = {
    "olmo2": WIDE,
    "gpt2": {"n_embd": 512, "n_head": 8, "n_positions": 1024, "vocab_size": 5003},
    "cohere2": WINDOWED,
    "starcoder2": WINDOWED,
    "lfm2": WIDE,
    "bamba": WIDE | {"mamba_chunk_size": 64},
    "falcon_h1": WIDE | {"mamba_chunk_size": 64},
}


@pytest.fixture
def replays(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    graphs, replay = [], _Graph.__call__
    monkeypatch.setattr(_Graph, "__call__", lambda self: graphs.append(self._executable) or replay(self))
    return graphs


def engine(folder, dtype="float32", **options):
    return LLM(folder, skip_tokenizer_init=True, dtype=dtype, lease="inline", **options)


@torch.inference_mode()
def stepwise(outputs, model, tokens):
    """Log-probabilities from transformers' own decode steps, which round a recurrent state at each token."""
    (start,) = [len(each.prompt_token_ids) for each in outputs if answer_of(each)[0] == tokens]
    ids = torch.tensor([tokens], device=model.device)
    cache, rows = None, []
    for first, stop in itertools.pairwise([0, *range(start, len(tokens))]):
        places = torch.arange(first, stop, device=model.device)[None]
        step = model(ids[:, first:stop], position_ids=places, past_key_values=cache, use_cache=True)
        cache = step.past_key_values
        rows.append(step.logits[0].float().log_softmax(-1))
    return torch.cat(rows).cpu()


@pytest.mark.parametrize("family", IN_BF16)
def test_graph_and_eager_steps_are_within_the_bound_in_bf16(family, tmp_path, replays):
    """The longest answer outgrows its first cache."""
    save(tmp_path, family, **IN_BF16[family]).bfloat16().save_pretrained(tmp_path)
    judge = Judge(tmp_path)
    prompts = [random_tokens(length, seed, 5003) for seed, length in enumerate((180, 180, 120))]
    for eager, lengths in ((True, [60, 40, 50]), (False, [340, 40, 150])):
        llm = engine(tmp_path, "bfloat16", enforce_eager=eager)
        before = torch.cuda.memory_allocated()
        with llm.lease():
            outputs = ask(llm, prompts, lengths, temperature=1, seed=1, logprobs=10)
            assert llm._client.leases.worker()._device.launcher.compiled == 0
        llm.close()
        assert torch.cuda.memory_allocated() <= before
        assert not replays if eager else len(replays) >= 338
        judge.check(f"{family}, eager={eager}", map(answer_of, outputs), partial(stepwise, outputs))


@pytest.mark.parametrize("family", [*IN_BF16, "bloom", "gpt_oss", "jamba", "mamba", "t5", "bart"])
def test_fp32_matches_transformers_on_the_cpu(family, tmp_path, replays):
    model = save(tmp_path, family)
    llm = engine(tmp_path)
    with llm.lease():
        check(model, ask(llm, PROMPTS[:1], [24], logprobs=0))
        assert len(replays) == 22
        check(model, ask(llm, PROMPTS, [16, 14, 2, 9, 12], logprobs=0))


def test_a_capture_that_fails_harms_neither_the_answer_nor_torch(tmp_path, replays, caplog):
    model = save(tmp_path, "olmo2", rope_parameters={"rope_type": "dynamic", "factor": 2.0})
    llm = engine(tmp_path)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    with llm.lease():
        check(model, ask(llm, PROMPTS[:2], [24, 20], logprobs=0))
    llm.close()
    assert not replays and sum("capturing it failed" in message for message in caplog.messages) == 1
    assert torch.cuda.memory_reserved() <= before
    assert torch.rand(100, device="cuda").std() > 0.1
