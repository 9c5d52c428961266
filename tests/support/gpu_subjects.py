"""The models that the GPU tests judge, and the run that takes one through every path of the engine."""

from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoConfig

from lazyengine import LLM, SamplingParams
from lazyengine_kernels.attention.paging import PAGE
from tests.support.accuracy import DEVICE, Judge, answer_of
from tests.support.published_shapes import shorten
from tests.support.rounding import round_weights
from tests.support.tiny import random_tokens, save_tiny

VOCABULARY = 8003


class Subject(NamedTuple):
    folder: Path
    tokens: list[int]
    judge: Judge


def build_subject(name, folder, **changes):
    settings = shorten(name, VOCABULARY) | changes
    family = settings.pop("model_type")
    defaults = AutoConfig.for_model(family)
    settings = {"intermediate_size": getattr(defaults, "intermediate_size", 1)} | settings
    if experts := settings.get("num_experts", getattr(defaults, "num_experts", None)):
        settings["num_experts"] = experts // 4  # so that all the cases fit one GPU at once
    with torch.device(DEVICE):
        model = save_tiny(None, family, **settings)
    for part, weight in model.named_parameters():
        # With unrelated experts, the worst error would only say whose rounding happened to swap two of them.
        # These differ so little that one swap is like a rounding, while wrong routes still break the bound.
        if ".experts." in part:
            weight.data[1:].mul_(0.07).add_(weight.data[0])
            weight.data[0].add_(torch.randn_like(weight[0]), alpha=0.07 * float(weight.data[0].std()))
    model.bfloat16().save_pretrained(folder)
    del model
    return Subject(folder, random_tokens(10_000, vocabulary=VOCABULARY), Judge(folder))


def afresh(subject):
    """Other tests share the subject, so its judge must keep its weights."""
    return Subject(subject.folder, subject.tokens, Judge(subject.folder))


def rounded(subject, preset):
    single, half = subject.judge.models
    half.load_state_dict(round_weights(single, preset).state_dict())
    return subject


def generate(llm, prompts, lengths, **settings):
    settings = {"ignore_eos": True, "logprobs": 10, "seed": 1, "top_p": 0.9} | settings
    params = [SamplingParams(max_tokens=length, **settings) for length in lengths]
    return llm.generate([{"prompt_token_ids": tokens} for tokens in prompts], params, use_tqdm=False)


def check_every_path(subject, **options):
    llm, tokens = LLM(subject.folder, skip_tokenizer_init=True, lease="inline", **options), subject.tokens
    sizes, failures = llm._client.leases.model.sizes, []

    def check(label, outputs):
        """Which paths fail, and which do not, points to the kernel."""
        try:
            subject.judge.check(label, map(answer_of, outputs))
        except AssertionError as failure:
            failures.append(str(failure).splitlines()[0])

    with llm.lease():
        check("prefill", generate(llm, [tokens[:4500]], [1], prompt_logprobs=3))
        (first,) = generate(llm, [tokens[4500:5000]], [150])
        check("graph decode", [first])
        # As these finish, the batch shrinks through every size of graph.
        prompts = [tokens[5000 + 7 * i : 5001 + 7 * i + i * 37 % 190] for i in range(140)]
        outputs = generate(llm, prompts, [2 + i // 4 for i in range(140)], top_k=50, repetition_penalty=1.1)
        check("mixed batch", outputs[::7] + outputs[-3:])
        assert sizes.config.capability is None or llm._client.leases.worker()._device.launcher.compiled == 0
    history = answer_of(first)[0]
    (second,) = generate(llm, [history + tokens[:40]], [60])
    check("restored blocks", [second])
    llm.close()
    assert not failures, "\n".join(failures)
    unsaved = (len(history) - 1) % PAGE if sizes.spec.groups[-1].recurrent else 0
    assert second.leases[0].cold and second.num_cached_tokens == len(history) - 1 - unsaved
