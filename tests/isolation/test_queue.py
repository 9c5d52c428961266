"""One caller's work holds up nobody else's. Waits are counted in steps, or forced by gates."""

import multiprocessing
import pickle
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from lazyengine import OutOfMemory, SamplingParams
from lazyengine.core.request import Request, StopCriteria, Update
from lazyengine.core.sequence import Sequence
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
    assert sequences[7].tokens == [*prompt, 7]
    assert peak < 20 * sys.getsizeof(prompt)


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
