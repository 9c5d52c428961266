"""Workers that die."""

import os
import signal
import threading
from collections import Counter

import psutil
import pytest
from spaces.utils import SimpleQueue

from lazyengine import LeaseLost
from lazyengine.core.blocks import Block
from lazyengine.device.base import Device
from lazyengine.host import kv_store
from lazyengine.lease.zerogpu import listener
from lazyengine_kernels.attention.paging import PAGE
from tests.support.leases import ENDURANCE, PENALISED, ask, late_stop_string, said, seeded, shared
from tests.support.saboteur import MOMENTS, Saboteur
from tests.support.simulator import sim
from tests.support.tiny import random_tokens
from tests.support.waiting import eventually

# The kills that the two tests of survival share. A third of them must give every moment its turn.
KILLS = [3 * len(MOMENTS), pytest.param(500, marks=ENDURANCE)]


def streamed(llm, prompts, params, salt):
    """The outputs of a stream, checked against its chunks."""
    tokens, text, outputs = [[] for _ in prompts], [""] * len(prompts), {}
    for chunk in llm.stream([{"prompt_token_ids": p} for p in prompts], params, cache_salt=salt):
        assert chunk.index not in outputs
        tokens[chunk.index] += chunk.token_ids
        text[chunk.index] += chunk.text
        if chunk.output is not None:
            outputs[chunk.index] = chunk.output
    outputs = [outputs[index] for index in range(len(prompts))]
    assert [said(output)[0][:2] for output in outputs] == list(zip(tokens, text, strict=True))
    return outputs


def logprobs(outputs):
    rows = [row for o in outputs for row in (o.prompt_logprobs or [None])[1:] + (o.outputs[0].logprobs or [])]
    # Which of two nearly equal tokens ranks higher may differ, but not the values.
    return [value for row in rows for value in sorted(entry.logprob for entry in row.values())[-3:]]


def survive(llm, prompts, params, kills, monkeypatch, leases):
    sim.configure(slots=1)  # a slot that leaked would hold up the next lease until it timed out
    expected = streamed(llm, prompts, params, "undisturbed")
    saboteur, calls = Saboteur(monkeypatch, seed=kills), 0
    saboteur.arm(kills, expected[0].leases[0].held_s)
    while saboteur.has_more():
        calls += 1
        outputs = streamed(llm, prompts, params, str(calls))
        assert list(map(said, outputs)) == list(map(said, expected))
        assert logprobs(outputs) == pytest.approx(logprobs(expected), abs=1e-4)
    outcomes = Counter(lease.outcome for lease in leases())
    assert set(outcomes) <= {"done", "failed", "killed"}
    assert outcomes["failed"] + outcomes["killed"] == kills
    assert set(saboteur.kills) == set(MOMENTS)
    check_nothing_leaked(llm, monkeypatch)
    print(f"\n{kills} kills in {calls} calls, all equal to the undisturbed one: {dict(saboteur.kills)}")
    return expected


def check_nothing_leaked(llm, monkeypatch):
    eventually(lambda: len(psutil.Process().children()) == 1)  # the scheduler
    eventually(
        lambda: not [t for t in threading.enumerate() if t.name.startswith(("lazyengine", "ThreadPool"))]
    )
    monkeypatch.setattr(kv_store, "GRACE_NS", 0)
    client = kv_store.StoreClient(store := llm._client.leases.model.store)
    newest = Block(0, bytes(32), bytes(32), (0,) * PAGE, 2**62)
    assert {client.claim(newest) for _ in range(store.slots)} == set(range(store.slots))
    client.close()


@pytest.mark.parametrize("kills", KILLS)
def test_answers_with_penalties_and_stop_strings_survive_kills(engine, monkeypatch, leases, kills):
    monkeypatch.setattr(Device, "depth", 2)  # steps in flight, as on a GPU
    llm = engine(text=True, max_leases=1000, kv_offloading_size=0.0004)
    prompts = [random_tokens(length, seed=length) for length in (300, 70)]
    stop = late_stop_string(ask(llm, prompts[0], seeded(90, **PENALISED)).outputs[0].text)
    bans = {"allowed_token_ids": range(30), "no_repeat_ngram_size": 2, "bad_words": [[1, 2]]}
    params = [
        seeded(90, stop=stop, **PENALISED),
        seeded(70, prompt_logprobs=3, logprobs=3, min_tokens=5, **bans),
    ]
    stopped, whole = survive(llm, prompts, params, kills - kills // 3, monkeypatch, leases)
    assert stopped.outputs[0].stop_reason == stop
    assert len(whole.prompt_logprobs) == len(whole.outputs[0].logprobs) == 70


@pytest.mark.parametrize("kills", KILLS)
def test_a_batch_of_256_with_logprobs_survives_kills(engine, monkeypatch, leases, kills):
    llm = engine(max_leases=1000, kv_offloading_size=0.002)
    prompts = [random_tokens(3 + seed % 5, seed) for seed in range(256)]
    params = [seeded(4, seed, logprobs=20, **PENALISED) for seed in range(256)]
    largest, put = shared(), SimpleQueue.put

    def measured(self, item):
        if isinstance(frame := getattr(item, "value", None), bytes):
            largest[0] = max(largest[0], len(frame))
        put(self, item)

    monkeypatch.setattr(SimpleQueue, "put", measured)
    survive(llm, prompts, params, kills // 3, monkeypatch, leases)
    assert 3000 < largest[0] < 3900


def test_a_call_whose_workers_all_die_says_so(engine, each_step, leases):
    each_step(lambda _: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(LeaseLost, match=r"max_leases=3.*worker was lost \(GPU task aborted\)") as caught:
        ask(engine(), [1, 2, 3], seeded(5))
    assert [report.phases for report in caught.value.outputs[0].leases] == [{}] * 3
    assert len(leases()) == 3


def test_a_fork_that_fails_gives_its_lease_back(engine, monkeypatch, leases):
    llm, fork = engine(), os.fork

    def fail_once():
        monkeypatch.setattr(os, "fork", fork)
        raise OSError("Cannot allocate memory")

    monkeypatch.setattr(os, "fork", fail_once)
    assert ask(llm, [1, 2, 3], seeded(5)).finished
    assert [lease.outcome for lease in leases()] == ["failed", "done"]


def test_a_worker_that_freezes_and_is_not_killed_is_given_up(engine, each_step, monkeypatch, leases):
    monkeypatch.setattr(listener, "_SILENCE_S", 0.5 - 80)
    steps = iter(range(5))
    each_step(lambda _: next(steps) and threading.Event().wait())
    with pytest.raises(LeaseLost, match="fell silent"):
        for _ in engine(max_leases=1).stream([1, 2, 3], seeded(5)):
            os.kill(leases()[0].pid, signal.SIGSTOP)
    sim.kill()
