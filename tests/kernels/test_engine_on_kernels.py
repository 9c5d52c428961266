"""The whole GPU path but for the driver: kernels, padded decode steps and steps in flight, interpreted."""

import os

import pytest
import torch

from lazyengine import LLM, SamplingParams
from lazyengine.device.base import Device
from lazyengine.device.precompile import find_variants
from lazyengine_kernels.launcher import Interpreter, Variant
from tiny import oracle_logprobs, random_tokens, save_tiny

pytestmark = pytest.mark.skipif("TRITON_INTERPRET" not in os.environ, reason="the GPU tests cover this")


def test_kernels_match_transformers_and_all_were_foreseen(tmp_path, monkeypatch):
    sliding = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
    model = save_tiny(
        tmp_path,
        "qwen3",
        head_dim=16,
        attention_bias=True,
        num_attention_heads=2,
        num_key_value_heads=1,
        **sliding,
    )
    launched, launch = set(), Interpreter.__call__

    def note(self, kernel, grid, *arguments, **constants):
        launched.add(Variant.of(kernel, arguments, constants))
        launch(self, kernel, grid, *arguments, **constants)

    monkeypatch.setattr(Interpreter, "__call__", note)
    monkeypatch.setattr(Device, "depth", 2)
    prompts = [{"prompt_token_ids": random_tokens(count, seed=count)} for count in (62, 1, 9)]
    params = [
        SamplingParams(max_tokens=5, seed=1, top_p=0.8, logprobs=2),
        SamplingParams(max_tokens=3, seed=2, top_k=9, repetition_penalty=3, logprobs=0),
        SamplingParams(max_tokens=2, temperature=0, logprobs=1, prompt_logprobs=1),
    ]
    expected = LLM(tmp_path, skip_tokenizer_init=True).generate(prompts, params)
    monkeypatch.setenv("LAZYENGINE_KERNELS", "interpret")
    llm = LLM(tmp_path, skip_tokenizer_init=True)
    for output, reference in zip(llm.generate(prompts, params), expected, strict=True):
        answer = output.outputs[0]
        assert answer.token_ids == reference.outputs[0].token_ids
        exact = oracle_logprobs(model, output.prompt_token_ids + answer.token_ids)
        rows = [
            *enumerate(output.prompt_logprobs or []),
            *enumerate(answer.logprobs, len(output.prompt_token_ids)),
        ]
        errors = [s.logprob - exact[at - 1, token] for at, row in rows if row for token, s in row.items()]
        assert torch.stack(errors).abs().max() < 1e-4
    plan = llm._leases.model.plan
    assert launched and launched <= find_variants(plan, plan.target)
