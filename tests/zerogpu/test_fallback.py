"""Models on transformers' modules: two real ones, and what leases do to a tiny one."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import spaces
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from lazyengine import LLM, SamplingParams
from tests.support.leases import PENALISED, ask, said, seeded, shared
from tests.support.tiny import random_tokens
from tests.support.tiny_vision import SMOLVLM, asking, load_processor, oracle_reply

GPT2 = "openai-community/gpt2"
PROMPT = random_tokens(100)


def aside(function):
    with ThreadPoolExecutor(1) as thread:  # in this one, `spaces` sends every op through Python
        return thread.submit(function).result()


@pytest.fixture
def kill_at(each_step):
    """Has the worker die in the step of that number, counted over all workers."""

    def install(number):
        steps = shared()

        def count(tokens):
            steps[0] += 1
            if steps[0] == number:
                os.kill(os.getpid(), signal.SIGKILL)

        each_step(count)

    return install


def test_gpt2_equals_transformers(leases):
    llm = LLM(GPT2)
    outputs = llm.generate(["The capital of France is", "Once"], SamplingParams(temperature=0, max_tokens=10))
    llm.close()

    def expected():
        model = AutoModelForCausalLM.from_pretrained(GPT2)
        prompts = [torch.tensor([output.prompt_token_ids]) for output in outputs]
        return [model.generate(p, do_sample=False, max_new_tokens=10)[0, -10:].tolist() for p in prompts]

    assert llm.model_impl == "transformers"
    assert [output.outputs[0].token_ids for output in outputs] == aside(expected)
    assert [(lease.cold, lease.outcome) for lease in leases()] == [(True, "done")]


def test_smolvlm_with_an_image_equals_transformers(leases):
    image, processor = Image.new("RGB", (300, 200), "white"), load_processor()
    ImageDraw.Draw(image).ellipse((80, 30, 220, 170), "red")
    chat, whole = asking(image, "What colour is the circle?"), {"do_image_splitting": False}
    llm = LLM(SMOLVLM)
    (output,) = llm.chat(chat, SamplingParams(temperature=0, max_tokens=8), mm_processor_kwargs=whole)
    llm.close()

    def expected():
        model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
        return oracle_reply(model, processor, chat, 8, **whole)

    assert (output.prompt_token_ids, output.outputs[0].token_ids) == aside(expected)
    assert "red" in output.outputs[0].text.lower()
    assert [(lease.cold, lease.outcome) for lease in leases()] == [(True, "done")]


def test_a_renewed_or_killed_answer_equals_the_uninterrupted_one(engine, each_step, kill_at, skip_time):
    llm, params = engine(model_impl="transformers", max_leases=10), seeded(60, n=2, **PENALISED)
    expected = said(ask(llm, PROMPT, params))
    assert said(ask(engine(), PROMPT, params)) == expected
    assert said(spaces.GPU(lambda: ask(llm, PROMPT, params))()) == expected
    kill_at(12)
    each_step(lambda tokens: skip_time(2))
    output = ask(llm, PROMPT, params)
    assert said(output) == expected
    killed, *others = output.leases
    assert not killed.phases and len(others) > 1
    assert all(report.held_s < report.requested_s for report in others)


def test_a_slow_prefill_does_not_end_its_lease(engine, each_step, skip_time):
    each_step(lambda tokens: skip_time(50 if tokens > 1 else 0))
    assert len(ask(engine(model_impl="transformers"), PROMPT, seeded(5)).leases) == 1


def test_a_worker_imports_nothing_on_the_visitors_time(engine, each_step):
    llm, count = engine(model_impl="transformers"), shared()
    each_step(
        lambda tokens: count.fill(sum(name.startswith(("torch", "transformers")) for name in sys.modules))
    )
    ask(llm, PROMPT, seeded(2))
    assert count[0] == sum(name.startswith(("torch", "transformers")) for name in sys.modules)
