"""Streams that are closed or dropped, and errors in the worker."""

import contextlib
import gc
import os
import random
import statistics
import time

import pytest
import spaces

from lazyengine import LLM, LazyEngineError, OutOfMemory, SamplingParams
from lazyengine.worker.running_job import RunningJob
from tests.support.leases import ask, said, seeded, shared
from tests.support.simulator import sim
from tests.support.tiny import SMOLLM, random_tokens
from tests.support.waiting import eventually

PROMPT = random_tokens(200)


@pytest.fixture
def stall(each_step, monkeypatch):
    """Holds the second step until its job has been cancelled and `gate` is set. Returns (steps, gate)."""
    steps, gate, jobs, begin = shared(), shared(), [], RunningJob.begin
    monkeypatch.setattr(RunningJob, "begin", lambda self, *rest: (jobs.append(self), begin(self, *rest)))

    def hold(_):
        steps[0] += 1
        if steps[0] == 2:
            eventually(lambda: gate[0] and jobs[0].cancelled)

    each_step(hold)
    return steps, gate


@pytest.mark.parametrize("how", ["closed", "dropped", "collected"])
def test_a_cancel_returns_at_once_stops_within_a_step_and_keeps_the_blocks(engine, stall, leases, how):
    llm, (steps, gate) = engine(), stall
    stream = llm.stream({"prompt_token_ids": PROMPT}, seeded(1000))
    first = next(stream).token_ids
    eventually(lambda: steps[0] == 2)
    if how == "closed":
        stream.close()
    elif how == "collected":
        (cycle := [stream]).append(cycle)
        del cycle
    del stream
    if how == "collected":
        gc.collect()
    assert leases()[0].outcome is None
    gate[0] = 1
    assert eventually(lambda: leases()[0].outcome) == "done"
    assert steps[0] == 2
    assert ask(llm, [*PROMPT, *first, 7], seeded(1)).num_cached_tokens == len(PROMPT) + 1


@pytest.mark.endurance
def test_a_real_model_cancelled_at_random_moments_ends_each_lease_cleanly(leases):
    """It prints how soon, which `pytest -s` shows."""
    params, pauses = SamplingParams(max_tokens=1000, ignore_eos=True), random.Random(0)
    returned, released = [], []
    with contextlib.closing(LLM(SMOLLM)) as llm:
        for _ in range(30):
            stream = llm.stream("Once upon a time", params)
            next(stream)
            time.sleep(pauses.uniform(0.05, 0.2))
            start = time.perf_counter()
            stream.close()
            returned.append(time.perf_counter() - start)
            assert eventually(lambda: leases()[-1].outcome, pause=0.002) == "done"
            released.append(time.perf_counter() - start)
    for what, times in (("close() returned", returned), ("the lease was released", released)):
        median, most = 1e3 * statistics.median(times), 1e3 * max(times)
        print(f"\n{what} after {median:.1f} ms (median), {most:.1f} at most")


def test_a_call_right_after_a_cancel_takes_over_its_worker_and_its_quota(engine, leases, monkeypatch):
    monkeypatch.setattr("lazyengine.lease.zerogpu.lease._HANDOVER_S", 60)
    llm = engine()
    expected = ask(llm, PROMPT, seeded(30))
    sim.configure(cold=False, quota=159)  # too little for two leases at once
    for tokens in (1000, 1, 1000, 2, 3):  # the short ones are over before they are cancelled
        with sim.visitor("ann"):
            stream = llm.stream({"prompt_token_ids": PROMPT}, seeded(tokens))
            next(stream)
            stream.close()
            output = ask(llm, PROMPT, seeded(30))
        assert said(output) == said(expected)
        assert [report.cold for report in output.leases] == [False]
    assert len({lease.pid for lease in leases()[1:]}) == 1


def test_a_stream_that_is_never_read_asks_for_nothing_and_holds_nothing(engine, leases):
    llm = engine()
    stream = llm.stream({"prompt_token_ids": PROMPT}, seeded(5))
    llm.close()
    assert not llm._client.leases.model.counters.closed
    del stream
    eventually(lambda: llm._client.leases.model.counters.closed)
    assert not leases()


def test_a_fork_that_collects_its_copy_of_a_stream_cancels_nothing(engine, each_step, leases):
    llm, gate, steps = engine(), shared(), iter(range(1000))
    each_step(lambda _: next(steps) == 1 and eventually(lambda: gate[0]))
    stream = llm.stream({"prompt_token_ids": PROMPT}, seeded(300))
    next(stream)
    spaces.GPU(lambda: stream.close())()
    gate[0] = 1
    assert len(list(stream)[-1].output.leases) == 1


def test_a_stream_closed_in_an_authors_function_is_saved_before_that_returns(engine):
    llm = engine()

    @spaces.GPU
    def first_token():
        stream = llm.stream({"prompt_token_ids": PROMPT}, seeded(1000))
        next(stream)
        stream.close()
        return llm._client.leases.worker()._loop.jobs == []

    assert first_token()
    assert ask(llm, [*PROMPT, 7], seeded(1)).num_cached_tokens >= len(PROMPT)


class Unpicklable(Exception):
    def __reduce__(self):
        raise TypeError("no")


@pytest.mark.parametrize("error", [KeyError("a long story " * 2000), Unpicklable("odd")], ids=["long", "odd"])
def test_an_error_arrives_with_its_type_and_message_and_the_next_call_works(engine, each_step, leases, error):
    llm, broken = engine(), shared()
    expected = ask(llm, PROMPT, seeded(5))
    sim.configure(cold=False)

    def fail(_):
        if broken[0]:
            raise error

    each_step(fail)
    broken[0] = 1
    with pytest.raises(LazyEngineError) as caught:
        ask(llm, PROMPT, seeded(5))
    assert f"{type(error).__name__}: {error}" in str(caught.value)
    assert isinstance(caught.value.__cause__, KeyError) == isinstance(error, KeyError)
    broken[0] = 0
    assert said(ask(llm, PROMPT, seeded(5))) == said(expected)
    assert eventually(lambda: leases()[1].outcome) == "failed"
    assert [lease.cold for lease in leases()] == [True] * 3


def test_a_job_that_cannot_be_read_is_reported_by_name(engine, monkeypatch):
    monkeypatch.setattr(RunningJob, "__init__", lambda *_: os.stat("no such job"))
    with pytest.raises(LazyEngineError, match=r"FileNotFoundError.*no such job"):
        ask(engine(), PROMPT, seeded(5))


def test_an_error_of_ours_keeps_its_class_and_its_worker(engine, leases, monkeypatch):
    monkeypatch.setattr("lazyengine.lease.zerogpu.lease._HANDOVER_S", 60)
    sim.configure(cold=False)
    llm = engine(kv_cache_memory_bytes=60_000)
    with pytest.raises(OutOfMemory, match="raise kv_cache_memory_bytes"):
        ask(llm, PROMPT, seeded(5))
    assert ask(llm, PROMPT[:20], seeded(5)).finished
    assert [(lease.cold, lease.outcome) for lease in leases()] == [(True, "done"), (False, "done")]
