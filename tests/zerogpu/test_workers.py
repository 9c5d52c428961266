"""Many workers on one engine, and an engine's end."""

import contextlib
import ctypes
import gc
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest
import spaces
from spaces.zero import client

from lazyengine import LLM, InvalidRequest, LeaseRefused
from lazyengine.host.kv_store import READY
from tests.support.forks import refusing_fork
from tests.support.leases import ENDURANCE, PENALISED, ask, said, seeded, shared
from tests.support.simulator import sim
from tests.support.tiny import random_tokens
from tests.support.waiting import eventually

PROMPT = random_tokens(200)


def workers():
    return {child.pid for child in psutil.Process().children()} - {sim._scheduler.pid}


@contextlib.contextmanager
def held_slot():
    grant = client.schedule(task_id=0)
    yield
    client.release(grant.allowToken)


def arenas(llm):
    model = llm._client.leases.model
    return [model.weights.arena, model.store.arena]


def is_given_back(arenas):
    """Memory that has been given back reads as zeros, in every process that maps it."""
    return not any(arena.bytes.any() for arena in arenas)


def test_eight_callers_on_a_tiny_store_get_the_answers_they_would_get_alone(engine, leases):
    def converse(llm, caller):
        tokens, outputs = random_tokens(130, caller % 2) + random_tokens(70, caller), []
        for turn in range(4):
            outputs.append(ask(llm, tokens, seeded(30, caller, **PENALISED)))
            tokens += outputs[-1].outputs[0].token_ids + random_tokens(20, turn)
        return outputs

    sim.configure(cold=False)
    alone = engine(enable_prefix_caching=False)
    expected = [converse(alone, caller) for caller in range(8)]
    llm = engine(kv_offloading_size=(gib := 0.0003))
    store, earlier = llm._client.leases.model.store, len(leases())
    ask(llm, PROMPT, seeded(1))
    first_blocks = {row["hash"].tobytes() for row in store.rows[0] if row["state"] == READY}
    with ThreadPoolExecutor(8) as callers:
        for slots in (2, 8, 3, 8):  # the workers of the slots that go are killed, and the others stay
            sim.configure(slots=slots)
            answers = list(callers.map(partial(converse, llm), range(8)))
            assert [list(map(said, o)) for o in answers] == [list(map(said, o)) for o in expected]
            assert any(output.num_cached_tokens for outputs in answers for output in outputs)
    assert {lease.cold for lease in leases()[earlier + 8 :]} == {True, False}
    assert store.slots < 16
    assert len(store.arena) <= gib * 2**30
    assert first_blocks - {row["hash"].tobytes() for row in store.rows[0]}


def test_a_long_idle_worker_sees_what_others_saved_and_evicted(engine, leases):
    llm, other = engine(kv_offloading_size=0.0002, kv_cache_memory_bytes=200_000), random_tokens(500, 1)
    sim.configure(cold=False)

    @spaces.GPU
    def author(tokens=None):
        return ask(llm, tokens, seeded(5)) if tokens else [thread.name for thread in threading.enumerate()]

    with held_slot():  # so that the author's worker idles in a slot that ours does not take
        expected = author(PROMPT)
    idle = leases()[-1].pid
    eventually(lambda: "lazyengine-worker" not in author())  # the engine's thread ends when idle
    fresh = ask(llm, other, seeded(5))  # it fills the store
    again = author(other)
    assert (said(again), again.num_cached_tokens) == (said(fresh), len(other) - 1)
    evicted = author(PROMPT)
    assert (said(evicted), evicted.num_cached_tokens) == (said(expected), 0)
    assert leases()[-1].pid == idle


def usage(process):
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # glibc keeps free pages, in an arena for each of several threads
    return {
        "threads": process.num_threads(),
        "files": process.num_fds(),
        "MiB": round(process.memory_info().rss / 2**20, 1),
    }


def settled_usage(process, most):
    """Threads and pipes of a lease that is over take a moment to go."""

    def measure():
        now = usage(process)
        return now["threads"] <= most["threads"] and now["files"] <= most["files"] and now

    return eventually(measure)


@pytest.mark.parametrize("cold", [True, False])
@pytest.mark.parametrize("count", [40, pytest.param(1000, marks=ENDURANCE)])
def test_memory_threads_and_files_stay_flat(engine, leases, cold, count):
    llm, main = engine(kv_offloading_size=0.0005, kv_cache_memory_bytes=500_000), psutil.Process()
    sim.configure(cold=cold, slots=1)

    def call(number):
        with sim.visitor(f"visitor {number}"):
            stream = llm.stream({"prompt_token_ids": random_tokens(150, number)}, seeded(6, logprobs=2))
        next(stream) if number % 4 == 1 else list(stream)
        stream.close()

    for number in range(12):
        call(number)
    watched = [main] if cold else [main, psutil.Process(leases()[-1].pid)]
    before = [usage(process) for process in watched]
    for number in range(12, 12 + count):
        call(number)
    sim.configure(quota=0)
    for number in range(count // 4):
        with pytest.raises(LeaseRefused):
            call(number)
    for name, process, then in zip(("main process", "worker"), watched, before, strict=False):
        now = settled_usage(process, then)
        print(f"\n{count} {'cold' if cold else 'warm'} leases, {name}: {then} before, {now} after")
        assert now["MiB"] < then["MiB"] + 8


def test_building_an_engine_in_a_worker_is_an_error(folder):
    with pytest.raises(InvalidRequest, match="Build it at import"):
        spaces.GPU(lambda: LLM(folder))()


def test_close_lets_a_stream_finish_and_returns_the_memory_while_workers_idle(engine, leases):
    llm, bystander = engine(), engine()
    sim.configure(cold=False)
    expected, memory = ask(llm, PROMPT, seeded(50)), arenas(llm)
    stream = llm.stream({"prompt_token_ids": PROMPT}, seeded(50))
    with held_slot():
        ask(bystander, PROMPT, seeded(1))  # its worker maps the other engine's memory, and stays
    llm.close()
    with pytest.raises(InvalidRequest, match="closed"):
        ask(llm, PROMPT, seeded(1))
    assert not is_given_back(memory)
    assert said(list(stream)[-1].output) == said(expected)
    eventually(lambda: is_given_back(memory))
    eventually(lambda: leases()[-1].pid not in workers())
    output = ask(bystander, PROMPT, seeded(50))
    assert (said(output), output.leases[0].cold) == (said(expected), False)


def test_an_idle_worker_keeps_no_memory_of_a_closed_engine(engine):
    llm = engine()
    sim.configure(cold=False)
    memory = arenas(llm)

    @spaces.GPU
    def author(answer):
        return ask(llm, PROMPT, seeded(5)) if answer else (os.getpid(), is_given_back(memory))

    author(True)
    pid, _ = author(False)
    llm.close()
    eventually(lambda: is_given_back(memory))
    assert author(False) == (pid, True)
    with pytest.raises(InvalidRequest, match="closed in the main process"):
        author(True)


@pytest.mark.parametrize("authors, ours", [(None, 2), ("16", 16)])
def test_only_our_own_workers_get_fewer_cuda_connections(authors, ours, engine, each_step, monkeypatch):
    name, seen = "CUDA_DEVICE_MAX_CONNECTIONS", shared()
    monkeypatch.setenv(name, authors) if authors else monkeypatch.delenv(name, raising=False)
    each_step(lambda _: seen.fill(int(os.environ[name])))
    ask(engine(), PROMPT, seeded(1))
    assert seen[0] == ours
    assert spaces.GPU(lambda: os.environ.get(name))() == os.environ.get(name) == authors


def test_close_lets_a_stream_in_an_authors_function_finish(engine, each_step):
    llm, gate, steps = engine(), shared(), iter(range(50))
    expected, memory = ask(llm, PROMPT, seeded(50), "other"), arenas(llm)
    each_step(lambda _: next(steps) == 1 and eventually(lambda: gate[0]))

    @spaces.GPU
    def author():
        yield from llm.stream({"prompt_token_ids": PROMPT}, seeded(50))

    stream = author()
    next(stream)
    llm.close()
    assert not is_given_back(memory)
    gate[0] = 1
    assert said(list(stream)[-1].output) == said(expected)
    eventually(lambda: is_given_back(memory))


def test_a_worker_cannot_close_the_engine(engine):
    llm = engine()
    sim.configure(cold=False)

    @spaces.GPU
    def author():
        output = ask(llm, PROMPT, seeded(5))
        llm.close()
        return output

    first, second = author(), author()
    assert said(first) == said(second) == said(ask(llm, PROMPT, seeded(5)))
    assert second.leases[0].cold


@pytest.mark.parametrize("thread", ["a handler's", "lazyengine-worker"])
def test_dropping_an_engine_returns_its_memory_its_worker_and_its_files(folder, leases, thread):
    main = psutil.Process()
    eventually(lambda: not workers())
    sim.configure(cold=False)
    before, engines = usage(main), [LLM(folder, skip_tokenizer_init=True)]
    stream = engines[0].stream({"prompt_token_ids": PROMPT}, seeded(5))
    ask(engines[0], PROMPT, seeded(5))
    memory, inner = arenas(engines[0]), weakref.ref(engines[0]._client.leases)
    threading.Thread(target=engines.clear, name=thread).start()
    eventually(lambda: not engines)
    assert list(stream)[-1].output.finished
    eventually(lambda: is_given_back(memory) and not workers())
    eventually(lambda: gc.collect() >= 0 and inner() is None)
    assert settled_usage(
        main, before | {"threads": before["threads"] + 1}
    )  # tqdm's, if this is its first bar


def test_a_fork_that_meets_another_costs_the_call_no_lease(engine, leases, monkeypatch):
    llm = engine(max_leases=1)
    expected = said(ask(llm, [1, 2], seeded(5)))
    monkeypatch.setattr(os, "fork", refusing_fork(2))
    assert said(ask(llm, [1, 2], seeded(5))) == expected
    eventually(lambda: all(lease.outcome for lease in leases()))
    assert len(leases()) == 4
