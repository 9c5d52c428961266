"""What a fork inherits from the main process's other threads, and how long it may take to start."""

import contextlib
import gc
import os
import signal
import threading
import time
import weakref

import pytest
from spaces.zero import client
from tqdm.auto import tqdm

from lazyengine import LeaseLost
from lazyengine.lease.zerogpu import fresh_worker
from tests.support.leases import ask, said, seeded, shared
from tests.support.simulator import sim
from tests.support.waiting import eventually

PROMPT = [1, 2, 3]
SHORT_S = 0.2


@pytest.fixture
def freeze_workers(monkeypatch):
    """A function that has the next so many workers stop for good, where `spaces` first needs OpenSSL."""
    fork, freezes = os.fork, []

    def fork_to_freeze():
        doomed = bool(freezes and freezes.pop())
        monkeypatch.setattr(fresh_worker, "REPORT_S", SHORT_S if doomed else 60)
        if not (pid := fork()) and doomed:
            client.api_client = lambda: os.kill(os.getpid(), signal.SIGSTOP)
        return pid

    monkeypatch.setattr(os, "fork", fork_to_freeze)
    return lambda count: freezes.extend([True] * count)


@pytest.mark.parametrize("is_held", [False, True])
def test_a_worker_that_freezes_before_it_has_reported_costs_one_lease(
    engine, leases, freeze_workers, is_held
):
    llm = engine()
    expected = ask(llm, PROMPT, seeded(5), "undisturbed")
    freeze_workers(1)
    with llm.lease() if is_held else contextlib.nullcontext():
        output = ask(llm, PROMPT, seeded(5))
    assert said(output) == said(expected)
    assert output.leases[0].held_s >= SHORT_S
    eventually(lambda: leases()[-1].outcome)
    assert [lease.outcome for lease in leases()] == ["done", "failed", "done"]


def test_the_error_says_that_the_last_worker_froze(engine, leases, freeze_workers):
    llm = engine(max_leases=2)
    freeze_workers(2)
    with pytest.raises(LeaseLost, match=r"max_leases=2.*it froze while starting.*Try again"):
        ask(llm, PROMPT, seeded(5))
    assert [(lease.pid, lease.outcome) for lease in leases()] == [(None, "failed")] * 2


def test_a_frozen_worker_is_killed_though_its_caller_has_left(engine, leases, freeze_workers, monkeypatch):
    def interrupt(inbox, timeout):
        raise KeyboardInterrupt

    llm = engine()
    freeze_workers(1)
    monkeypatch.setattr("lazyengine.worker.inbox.Inbox.get", interrupt)
    with pytest.raises(KeyboardInterrupt):
        ask(llm, PROMPT, seeded(5))
    eventually(lambda: [lease.outcome for lease in leases()] == ["failed"])


def test_a_worker_that_has_reported_may_take_its_time(engine, leases, monkeypatch):
    """`spaces` goes on to start CUDA and to load all of the author's own tensors."""
    llm, loading, looked = engine(), shared(), shared()
    look = fresh_worker.StartWatch._kill_unless_reported

    def look_while_loading(*arguments):
        eventually(lambda: loading[0])
        look(*arguments)
        looked[0] = 1

    def load(callback):
        loading[0] = 1
        eventually(lambda: looked[0])

    monkeypatch.setattr(fresh_worker, "REPORT_S", 0)
    monkeypatch.setattr(fresh_worker.StartWatch, "_kill_unless_reported", look_while_loading)
    monkeypatch.setattr("spaces.zero.torch.move", load)
    assert ask(llm, PROMPT, seeded(5)).finished
    assert len(leases()) == 1


def test_a_reused_worker_does_not_have_to_report_again(engine, leases, each_step, monkeypatch):
    sim.configure(cold=False)
    llm = engine()
    each_step(lambda _: time.sleep(0.02))
    ask(llm, PROMPT, seeded(1))
    monkeypatch.setattr(fresh_worker, "REPORT_S", 0)
    assert ask(llm, PROMPT, seeded(5)).finished
    assert [lease.cold for lease in leases()] == [True, False]


def test_a_worker_that_is_forked_while_the_author_draws_a_bar_starts(engine, leases):
    llm, drawing, answered = engine(max_leases=1), threading.Event(), threading.Event()

    def draw():
        while not answered.is_set():
            with tqdm.get_lock():
                drawing.set()
                answered.wait(0.2)
            answered.wait(0.001)

    threading.Thread(target=draw).start()
    try:
        drawing.wait()
        assert ask(llm, PROMPT, seeded(5)).finished
    finally:
        answered.set()


def test_a_starting_worker_runs_no_finaliser_of_the_main_process(engine, monkeypatch):
    class Cycle:
        def __init__(self):
            self.itself = self

    llm, ran_in, kept = engine(), shared(), [Cycle()]
    weakref.finalize(kept[0], lambda: ran_in.fill(os.getpid()))
    monkeypatch.setattr("spaces.zero.torch.move", lambda callback: (kept.clear(), gc.collect()))
    assert ask(llm, PROMPT, seeded(1)).finished
    assert ran_in[0] == 0
