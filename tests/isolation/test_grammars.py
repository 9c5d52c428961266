"""A grammar's cost and faults stay its own. Budgets are lowered for speed, and waits are forced by gates."""

import asyncio
import multiprocessing
import os
import re
import resource
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from fastapi.testclient import TestClient

from lazyengine import InvalidRequest, LazyEngineError, SamplingParams, limits
from lazyengine.host import sandbox
from lazyengine.serve.api.app import build_api
from lazyengine.text import grammar_trials, guide_thread
from lazyengine.text.guide import AnswerGuide
from lazyengine.worker import job_guides
from tests.support.grammars import AMBIGUOUS, ENDLESS_TO_COMPILE, WIDE
from tests.support.leases import ask, said, seeded, shared
from tests.support.tiny import SMOLLM, random_tokens
from tests.support.waiting import eventually, is_running

PROMPT = random_tokens(20)
LETTERS = {"regex": "[a-z]{12}"}


@pytest.fixture
def build(build):
    return lambda *kinds, **settings: build(*kinds, skip_tokenizer_init=False, tokenizer=SMOLLM, **settings)


def guided(shape, max_tokens=400, **settings):
    return SamplingParams(max_tokens=max_tokens, seed=1, structured_outputs=shape, **settings)


def unending(shape):
    """The model does not choose to end it."""
    return guided(shape, logit_bias={2: -100})


def ending(output):
    return output.outputs[0].finish_reason, output.outputs[0].stop_reason


def before_each_token(monkeypatch, function):
    """Has ``function`` called with the count of tokens, wherever a guide takes one."""
    count, advance = shared(), AnswerGuide.advance

    def counted(self, token):
        count[0] += 1
        function(count[0])
        advance(self, token)

    monkeypatch.setattr(AnswerGuide, "advance", counted)
    return count


@pytest.fixture
def sandbox_pid(monkeypatch):
    """That of the latest sandbox with a whole budget, in any process."""
    pid, settle_in = shared(), sandbox._settle_in

    def noted(pipe, niceness):
        settle_in(pipe, niceness)
        if niceness:
            pid[0] = os.getpid()

    monkeypatch.setattr(sandbox, "_settle_in", noted)
    return pid


@pytest.mark.parametrize(("seconds", "memory"), [(0.2, 2**32), (1000, 2**24)])
def test_a_grammar_over_either_budget_for_compiling_is_refused(build, monkeypatch, seconds, memory):
    monkeypatch.setattr(limits, "MAX_COMPILE_SECONDS", seconds)
    monkeypatch.setattr(limits, "MAX_COMPILE_BYTES", memory)
    with TestClient(build_api([build("inline")])) as client:
        body = {"prompt": PROMPT, "max_tokens": 2}
        reply = client.post("/v1/completions", json=body | {"structured_outputs": ENDLESS_TO_COMPILE})
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, "structured_outputs")
        assert "regex cannot be used (compiling it takes over" in reply.json()["error"]["message"]
        assert client.post("/v1/completions", json=body | {"structured_outputs": LETTERS}).is_success


def test_a_grammar_that_takes_400_mib_to_compile_is_followed(build):
    output = ask(
        build("inline"), PROMPT, guided({"grammar": "start: /" + r"\w" * 62_000 + "/"}, max_tokens=2)
    )
    assert ending(output) == ("length", None)


@pytest.mark.parametrize(("room", "error"), [(64, "ulimit -v"), (640, "compiling it takes over")])
def test_compiling_under_a_cap_on_address_space_spares_the_process(build, monkeypatch, room, error):
    monkeypatch.setattr(limits, "MAX_COMPILE_SECONDS", 1)
    llm = build("inline")

    def capped():
        cap = psutil.Process().memory_info().vms + (room << 20)
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        part = {"lark_grammar": f"start: /{ENDLESS_TO_COMPILE['regex']}/"}
        with pytest.raises(LazyEngineError, match=error):
            llm._client._inputs.vocabulary.grammar("structured_outputs", [part])

    process = multiprocessing.get_context("fork").Process(target=capped)
    process.start()
    process.join()
    assert process.exitcode == 0


def test_compiling_holds_up_no_other_grammar_and_ends_when_its_caller_leaves(build, monkeypatch, sandbox_pid):
    monkeypatch.setattr(limits, "MAX_COMPILE_SECONDS", 1000)
    monkeypatch.setattr(limits, "MAX_COMPILE_BYTES", 2**32)
    llm = build("process")

    async def main():
        reader = asyncio.ensure_future(anext(llm.astream(PROMPT, guided(ENDLESS_TO_COMPILE))))
        await asyncio.sleep(0)
        compiling = psutil.Process(int(eventually(lambda: sandbox_pid[0])))
        assert re.fullmatch(LETTERS["regex"], ask(llm, PROMPT, guided(LETTERS)).outputs[0].text)
        assert is_running(compiling)
        reader.cancel()
        await asyncio.wait([reader])
        return compiling

    kills, kill = [], os.kill
    monkeypatch.setattr(os, "kill", lambda pid, number: (number and kills.append(pid), kill(pid, number)))
    compiling = asyncio.run(main())
    eventually(lambda: not is_running(compiling))
    assert compiling.pid in kills


def test_an_ambiguous_grammar_ends_its_own_answer(build, lease, backend, monkeypatch, gather):
    monkeypatch.setattr(limits, "MAX_MASK_SECONDS", 0.02)
    llm = build(lease, backend)
    expected = said(ask(llm, PROMPT, seeded(100)))
    gather(2)
    with ThreadPoolExecutor(1) as threads:
        costly = threads.submit(ask, llm, PROMPT, unending(AMBIGUOUS))
        assert said(ask(llm, PROMPT, seeded(100))) == expected
    assert ending(costly.result()) == ("length", "grammar")
    assert re.fullmatch("[a-z ]+", costly.result().outputs[0].text)


def test_a_wide_schema_is_compiled_while_others_are_answered(build, monkeypatch):
    gate, compile = shared(2), guide_thread._Guides._compile

    def gated(self, grammar):
        gate[0] = os.getpid()
        eventually(lambda: gate[1])
        return compile(self, grammar)

    monkeypatch.setattr(guide_thread._Guides, "_compile", gated)
    llm = build("process")
    expected = said(ask(llm, PROMPT, seeded(8)))
    with ThreadPoolExecutor(1) as threads:
        wide = threads.submit(ask, llm, PROMPT, guided(WIDE, max_tokens=1))
        eventually(lambda: gate[0])
        assert psutil.Process(int(gate[0])).ppid() != os.getpid(), "it is the worker itself"
        assert said(ask(llm, PROMPT, seeded(8))) == expected
        gate[1] = 1
    assert wide.result().outputs[0].text == "{"


@pytest.mark.parametrize("slots", [1, 8])
def test_a_late_mask_changes_no_answer_and_holds_up_no_other(build, lease, backend, slots, monkeypatch):
    gate = shared()
    count = before_each_token(monkeypatch, lambda count: count == 103 and eventually(lambda: gate[0]))
    llm = build(lease, backend, max_num_seqs=slots)
    expected = said(ask(llm, PROMPT, seeded(8))), said(ask(llm, PROMPT, guided(LETTERS)))
    count[0] = 100
    with ThreadPoolExecutor(1) as threads:
        late = threads.submit(ask, llm, PROMPT, guided(LETTERS))
        eventually(lambda: count[0] == 103)
        bystander = ask(llm, PROMPT, seeded(8))
        assert not late.done()
        gate[0] = 1
    assert (said(bystander), said(late.result())) == expected


def test_late_masks_do_not_each_cost_a_prefill(build, backend, monkeypatch, gather, each_launch):
    steps, prefills = shared(), shared()

    def count(step):
        steps[0] += 1
        prefills[0] += len(step.admitted)

    def wait_two_steps(_):
        until = steps[0] + 2
        eventually(lambda: steps[0] >= until)

    each_launch(count)
    before_each_token(monkeypatch, wait_two_steps)
    llm = build("inline", backend)
    gather(2)
    bystander = llm.stream(PROMPT, seeded(None))
    with ThreadPoolExecutor(1) as threads:
        first = threads.submit(next, bystander)
        assert ending(ask(llm, PROMPT, guided(LETTERS))) == ("stop", None)
        assert first.result()
    bystander.close()
    assert prefills[0] <= 5, "both, the late one on its return, and both to drop the row that it left"


@pytest.mark.parametrize("in_process_s", [0, 1000])
def test_a_grammars_error_goes_to_its_own_caller(build, lease, monkeypatch, gather, in_process_s):
    def fail(count):
        if count == 3:
            raise ValueError("a secret")

    monkeypatch.setattr(guide_thread, "_IN_PROCESS_S", in_process_s)
    before_each_token(monkeypatch, fail)
    llm = build(lease)
    expected = said(ask(llm, PROMPT, seeded(50)))
    gather(2)
    with ThreadPoolExecutor(1) as threads:
        bystander = threads.submit(ask, llm, PROMPT, seeded(50))
        with pytest.raises(LazyEngineError, match="a secret"):
            ask(llm, PROMPT, guided(LETTERS))
    assert said(bystander.result()) == expected


def test_closing_a_stream_stops_the_mask_that_it_waits_for(build, lease, monkeypatch, sandbox_pid):
    monkeypatch.setattr(guide_thread, "_IN_PROCESS_S", 0)
    count = before_each_token(monkeypatch, lambda _: eventually(lambda: False, seconds=600))
    stream = build(lease).stream(PROMPT, guided(LETTERS))
    next(stream)
    eventually(lambda: count[0])
    following = psutil.Process(int(sandbox_pid[0]))
    stream.close()
    assert eventually(lambda: not is_running(following))


def test_a_grammar_that_outgrows_its_memory_ends(build, monkeypatch):
    monkeypatch.setattr(guide_thread, "_IN_PROCESS_S", 0)
    held = []
    before_each_token(monkeypatch, lambda _: held.append(bytes(limits.MAX_GUIDE_BYTES * 2 // 5)))
    output = ask(build("inline"), PROMPT, guided(LETTERS))
    assert (len(output.outputs[0].token_ids), ending(output)) == (3, ("length", "grammar"))


def test_the_other_grammars_of_a_batch_outlast_one_that_is_over_budget(build, monkeypatch):
    monkeypatch.setattr(limits, "MAX_MASK_SECONDS", 0.02)
    llm = build("inline")
    long = guided({"regex": "([a-z][0-9]){150}"})
    costly, other = llm.generate([PROMPT] * 2, [unending(AMBIGUOUS), long], use_tqdm=False)
    assert ending(costly) == ("length", "grammar")
    assert said(other) == said(ask(llm, PROMPT, long))


def test_answers_are_the_same_in_a_sandbox_and_a_few_at_a_time(build, backend, monkeypatch, sandbox_pid):
    monkeypatch.setattr(grammar_trials, "_QUICK_S", 1000)
    monkeypatch.setattr(guide_thread, "_BEHIND_S", 1000)
    llm = build("inline", backend)
    shapes = [LETTERS, {"choice": ["yes", "no"]}, {"grammar": 'start: D "+" D\nD: /[0-9]{1,3}/'}, None]
    params = [guided(shape, max_tokens=12, n=3) for shape in shapes]
    expected = [said(output) for output in llm.generate([PROMPT] * 4, params, use_tqdm=False)]
    assert [answer[2] for answer in expected[0]] == ["stop"] * 3, "complete with the last token allowed"
    assert not sandbox_pid[0], "an ordinary grammar costs the worker no fork"
    monkeypatch.setattr(guide_thread, "_IN_PROCESS_S", 0)
    monkeypatch.setattr(job_guides, "_AHEAD", 2)
    assert [said(output) for output in llm.generate([PROMPT] * 4, params, use_tqdm=False)] == expected
    assert sandbox_pid[0]


def test_a_few_terminals_that_stand_for_many_are_refused_or_kept_out_of_the_worker(build, sandbox_pid):
    def doubled(times):
        rules = "".join(f"T{i}: T{i + 1} T{i + 1}\n" for i in range(times))
        return guided({"grammar": f'start: "x" T0\n{rules}T{times}: /a?/'}, max_tokens=2)

    llm = build("inline")
    assert ask(llm, PROMPT, doubled(9)).outputs[0].text.startswith("x")
    assert sandbox_pid[0]
    with pytest.MonkeyPatch.context() as patch, pytest.raises(InvalidRequest, match="compiling it takes"):
        patch.setattr(limits, "MAX_COMPILE_SECONDS", 0.02)  # long before llguidance gives up by itself
        ask(llm, PROMPT, doubled(20))
