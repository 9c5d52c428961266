"""One caller's work holds up nobody else's. Waits are counted in steps, or forced by gates."""

import multiprocessing
import pickle
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from lazyengine import OutOfMemory, SamplingParams, limits
from lazyengine.core.request import Request, StopCriteria, Update
from lazyengine.core.sequence import Sequence
from lazyengine.frontend.input_processor import match_params
from lazyengine.frontend.prompt_reader import Prompt
from lazyengine.host.cancel_scope import Cancelled, CancelScope
from lazyengine.host.counters import SharedCounters
from lazyengine.lease.call import CallProgress
from lazyengine.worker import running_job
from tests.support.leases import ask, said, seeded, shared
from tests.support.tiny import random_tokens
from tests.support.waiting import eventually

PROMPT = random_tokens(20)
ENDLESS = SamplingParams(n=256, max_tokens=None, ignore_eos=True)


@pytest.mark.parametrize("slots", [1, 8])
def test_a_newcomer_is_answered_beside_an_endless_batch(build, lease, backend, slots):
    llm = build(lease, backend, max_num_seqs=slots)
    expected = said(ask(llm, PROMPT, seeded(3)))
    batch = llm._client.open(PROMPT[:5], ENDLESS, None, {})
    next(batch.chunks)
    assert said(ask(llm, PROMPT, seeded(3))) == expected
    assert any(chunk.token_ids for chunk in batch.chunks)
    assert not any(answer.finish_reason for answer in batch.outputs[0].outputs)
    batch.chunks.close()


def test_a_prompt_that_can_never_fit_is_refused_while_others_run(build, lease, gather):
    llm = build(lease, kv_cache_memory_bytes=100_000)
    gather(2)
    with ThreadPoolExecutor(1) as threads:
        first = threads.submit(ask, llm, PROMPT, seeded(2))
        with pytest.raises(OutOfMemory, match="1,000 tokens"):
            ask(llm, random_tokens(1000), seeded(2))
        assert not first.done()
        assert said(ask(llm, PROMPT, seeded(2))) == said(first.result())


def test_a_job_that_is_slow_to_prepare_holds_up_no_other_job_or_cancel(build, lease, monkeypatch):
    gate, guide = shared(2), running_job._guide

    def slow(request, *others):
        if len(request.prompt) == 1:
            gate[0] += 1
            eventually(lambda: gate[1])
        return guide(request, *others)

    monkeypatch.setattr(running_job, "_guide", slow)
    llm = build(lease)
    with ThreadPoolExecutor(1) as threads:
        preparing = threads.submit(ask, llm, [1], seeded(2))
        eventually(lambda: gate[0])
        assert len(ask(llm, PROMPT, seeded(2)).outputs[0].token_ids) == 2
        gate[1] = 1
        assert len(preparing.result().outputs[0].token_ids) == 2


def test_the_answers_to_a_prompt_share_it_also_after_a_renewal():
    prompt = tuple(range(30_000))
    call = CallProgress([Request(number, prompt, StopCriteria(40_000)) for number in range(256)], [])
    call.deliver(tuple(Update(number, [number], [], [], 0, None) for number in range(256)))
    tracemalloc.start()
    sequences = [Sequence(request) for request in pickle.loads(pickle.dumps(call.remaining()))]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    sequences[7].load_tokens()
    assert sequences[7].tokens == [*prompt, 7]
    assert peak < 20 * sys.getsizeof(prompt)


@pytest.mark.parametrize("one_each", [False, True], ids=["one params", "the same for each"])
def test_the_prompts_of_a_call_share_its_settings_also_in_the_worker(build, one_each):
    inputs = build("inline")._client._inputs
    prompts = [Prompt(None, [5] * length) for length in range(1, 201)]

    def held_in_a_worker(**settings):
        params = SamplingParams(**settings)
        matched = match_params([params] * len(prompts) if one_each else params, len(prompts))
        groups = inputs.process(prompts, matched, [None] * len(prompts))
        sent = pickle.dumps([request for group in groups for request in group.requests])
        tracemalloc.start()
        requests = pickle.loads(sent)
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return requests, held

    tokens = list(range(250))
    requests, held = held_in_a_worker(
        logit_bias=dict.fromkeys(tokens, 1),
        stop_token_ids=tokens,
        min_tokens=2,
        stop=[str(number) for number in range(limits.MAX_STOP_STRINGS)],
        allowed_token_ids=[299],
    )
    assert held < 1.5 * held_in_a_worker()[1]
    assert all((249, request.length + 2) in request.sampling.banned_until for request in requests)


def test_a_call_that_is_cancelled_reads_no_more_prompts(build):
    scope = CancelScope()

    def prompts():
        yield Prompt(None, PROMPT)
        scope.cancelled = True
        yield Prompt(None, PROMPT)
        pytest.fail("a third prompt was read")

    with pytest.raises(Cancelled):
        scope.context.run(build("inline")._client._inputs.process, prompts(), [seeded(1)] * 3, [None] * 3)


def test_concurrent_calls_never_share_a_number(monkeypatch):
    counters, drawn = SharedCounters.create(), shared(400)

    class Slowly:
        """Stands in for the field, so that whoever has read it is overtaken before writing."""

        def __get__(self, *_):
            value = int(count[0])
            time.sleep(0.0001)
            return value

        def __set__(self, _, value):
            count[0] = value

    def draw(start):
        drawn[start : start + 100] = [counters.next_request() for _ in range(100)]

    count = shared()
    monkeypatch.setattr(SharedCounters, "requests", Slowly())
    kinds = [multiprocessing.get_context("fork").Process] * 2 + [threading.Thread] * 2
    callers = [kind(target=draw, args=(100 * index,)) for index, kind in enumerate(kinds)]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    assert sorted(drawn) == list(range(1, 401))
