"""Renewals and kills for each kind of state that a family can have."""

import os
import signal

import pytest

from lazyengine import LLM
from lazyengine.device.base import Device
from tests.support.leases import ask, said, seeded, shared
from tests.support.tiny import random_tokens, save_tiny
from tests.support.tiny_families import FAMILIES

PROMPT, ANSWER = random_tokens(90), 50


@pytest.mark.parametrize("name", [*FAMILIES, "int4"])
def test_an_answer_outlives_a_renewal_and_a_kill(name, tmp_path, monkeypatch, each_step, skip_time, leases):
    family, settings = FAMILIES.get(name, ("llama", {"hidden_size": 64, "intermediate_size": 96}))
    save_tiny(tmp_path, family, **settings)
    options = {} if name in FAMILIES else {"quantization": name}
    llm = LLM(tmp_path, skip_tokenizer_init=True, kv_offloading_size=0.01, max_leases=5, **options)
    monkeypatch.setattr(Device, "depth", 2)
    expected = ask(llm, PROMPT, seeded(ANSWER, logprobs=0))
    steps, computed = shared(2).reshape(2, 1)

    def disturb(tokens):
        steps[0] += 1
        computed[0] += tokens
        if steps[0] == 25:
            skip_time(1000)
        if steps[0] == 45:
            os.kill(os.getpid(), signal.SIGKILL)

    each_step(disturb)
    output = ask(llm, PROMPT, seeded(ANSWER, logprobs=0), salt="disturbed")
    assert said(output) == said(expected)
    assert output.outputs[0].cumulative_logprob == pytest.approx(
        expected.outputs[0].cumulative_logprob, abs=1e-3
    )
    assert [lease.outcome for lease in leases()] == ["done", "done", "failed", "done"]
    # Had nothing been restored, each of the three leases would have computed the whole prompt.
    assert computed[0] < 3 * len(PROMPT) + ANSWER
    llm.close()
