"""Guided answers across leases, and astream as a visitor."""

import asyncio
import contextlib
import json
import os
import signal
import threading

import jsonschema
import pytest

from lazyengine import LLM, InvalidRequest, LeaseRefused, SamplingParams, limits
from lazyengine.text import guide_thread
from lazyengine.text.guide import AnswerGuide
from lazyengine.worker import loop
from tests.support.grammars import AMBIGUOUS, ENDLESS_TO_COMPILE
from tests.support.leases import shared
from tests.support.parrot import ANSWER, REASONING, save_parrot
from tests.support.simulator import sim
from tests.support.waiting import eventually

HI = [{"role": "user", "content": "Hi"}]
FOREVER = [{"role": "user", "content": "Go on forever."}]
SCHEMA = {
    "properties": {"id": {"type": "string", "pattern": "^[a-zé🙂]{8}$"}},
    "type": "object",
    "required": ["id"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    folder = save_parrot(tmp_path_factory.mktemp("parrot"))
    with contextlib.closing(LLM(folder, max_leases=20, kv_offloading_size=0.01)) as llm:
        yield llm


def said(output):
    calls = [call["function"] for call in output.outputs[0].tool_calls]
    return output.outputs[0].token_ids, output.outputs[0].reasoning, output.outputs[0].text, calls


@pytest.mark.parametrize("bans", [{}, {"no_repeat_ngram_size": 1, "bad_words": ["é", "🙂"]}])
def test_a_schema_and_a_budget_survive_workers_killed_in_every_stage(llm, each_step, monkeypatch, bans):
    params = SamplingParams(seed=1, thinking_token_budget=3, structured_outputs={"json": SCHEMA}, **bans)
    expected, steps = llm.chat(HI, params)[0], shared()
    monkeypatch.setattr(loop, "FLUSH_S", 0)

    def kill(_):  # in the reasoning, in the marker that the budget forces, and in the JSON
        steps[0] += 1
        if steps[0] in (3, 8, 22):
            eventually(lambda: heard[0] >= steps[0] - 1 - (3, 8, 22).index(steps[0]))
            os.kill(os.getpid(), signal.SIGKILL)

    heard = shared()
    each_step(kill)
    for chunk in llm.stream(HI, params):
        heard[0] += len(chunk.token_ids)
    assert len(chunk.output.leases) == 4
    assert said(chunk.output) == said(expected)
    assert expected.outputs[0].reasoning == "Let me see"
    jsonschema.validate(json.loads(expected.outputs[0].text), SCHEMA)


@pytest.mark.parametrize(
    ("n", "in_process_s", "is_spared"), [(1, 1000, True), (1, 0, False), (2, 1000, False)]
)
def test_only_a_lone_cheap_answer_is_spared_the_guide_thread(llm, monkeypatch, n, in_process_s, is_spared):
    def advance(guide, token):
        in_device_thread[0] += threading.current_thread().name == "lazyengine-worker"
        original(guide, token)

    in_device_thread, original = shared(), AnswerGuide.advance
    monkeypatch.setattr(AnswerGuide, "advance", advance)
    monkeypatch.setattr(guide_thread, "_IN_PROCESS_S", in_process_s)
    params = SamplingParams(n=n, max_tokens=12, seed=1, structured_outputs={"regex": "[0-9]{200}"})
    (output,) = llm.generate("Hi", params)
    assert all(answer.text.isdigit() for answer in output.outputs)
    assert (in_device_thread[0] > 5) == is_spared


@pytest.mark.parametrize("in_process_s", [0, 1000])
def test_a_forced_call_survives_renewals(llm, each_step, skip_time, monkeypatch, in_process_s):
    options = {
        "tools": [{"name": "look", "parameters": SCHEMA}],
        "tool_choice": {"function": {"name": "look"}},
    }
    expected = llm.chat(HI, SamplingParams(seed=1), **options)[0]
    monkeypatch.setattr(guide_thread, "_IN_PROCESS_S", in_process_s)
    each_step(lambda _: skip_time(4))
    output = llm.chat(HI, SamplingParams(seed=1), **options)[0]
    assert len(output.leases) >= 3
    assert said(output) == said(expected)
    assert output.outputs[0].reasoning == REASONING
    jsonschema.validate(json.loads(output.outputs[0].tool_calls[0]["function"]["arguments"]), SCHEMA)


def test_a_grammar_that_is_too_costly_to_compile_costs_no_lease(llm, leases, monkeypatch):
    monkeypatch.setattr(limits, "MAX_COMPILE_SECONDS", 0.2)
    with pytest.raises(InvalidRequest, match="compiling it takes over"):
        llm.chat(HI, SamplingParams(structured_outputs=ENDLESS_TO_COMPILE))
    assert not leases()


def test_a_grammar_that_is_too_costly_to_follow_ends_in_its_first_lease(engine, monkeypatch):
    monkeypatch.setattr(limits, "MAX_MASK_SECONDS", 0.02)
    params = SamplingParams(max_tokens=400, logit_bias={2: -100}, structured_outputs=AMBIGUOUS)
    (output,) = engine(text=True).generate([[1, 2]], params)
    assert (output.outputs[0].stop_reason, len(output.leases)) == ("grammar", 1)


async def read(stream):
    return "".join([chunk.text async for chunk in stream])


def test_astream_bills_the_visitor_who_called_it(llm, leases):
    async def ask(name):
        with sim.visitor(name):
            stream = llm.astream(HI)
        return await read(stream)

    async def main():
        return await asyncio.gather(ask("ann"), ask("bob"))

    assert asyncio.run(main()) == [ANSWER] * 2
    assert sorted(lease.visitor for lease in leases()) == ["ann", "bob"]
    sim.configure(quota=1)
    with pytest.raises(LeaseRefused):
        asyncio.run(ask("eve"))


def test_a_cancelled_astream_frees_the_gpu(llm, leases):
    async def main():
        stream = llm.astream(FOREVER)
        await anext(stream)
        reader = asyncio.create_task(read(stream))
        await asyncio.sleep(0)
        reader.cancel()
        with pytest.raises(asyncio.CancelledError):
            await reader

    withdrawn, withdraw = shared(), loop.Loop._withdraw

    def note(self, job):
        withdrawn[0] = job.cancelled
        withdraw(self, job)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(loop.Loop, "_withdraw", note)
        asyncio.run(main())
    assert eventually(lambda: leases()[0].outcome) == "done"
    assert (withdrawn[0], len(leases())) == (1, 1)
