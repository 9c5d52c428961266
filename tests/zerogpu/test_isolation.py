"""What tests/isolation shows of the other kinds of lease."""

import errno
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import spaces

from lazyengine import LazyEngineError, LeaseLost, LeaseRefused
from lazyengine.core.scheduler import Scheduler
from lazyengine.lease.zerogpu import listener
from lazyengine.worker import inbox
from lazyengine.worker.loop import Loop
from tests.support.leases import ask, said, seeded, shared
from tests.support.tiny import random_tokens
from tests.support.waiting import eventually

PROMPT = random_tokens(20)


@pytest.mark.parametrize("max_leases", [1, 10])
def test_a_reader_who_falls_behind_holds_no_lease(engine, leases, each_step, monkeypatch, max_leases):
    llm, params = engine(max_leases=max_leases), seeded(300)
    expected = said(ask(llm, PROMPT, params))
    monkeypatch.setattr(inbox, "MAX_UNREAD", 20)
    each_step(lambda _: time.sleep(0.02 * slow))
    slow = True
    stream = llm.stream(PROMPT, params)
    next(stream)
    assert eventually(lambda: leases()[1].outcome) == "done" and len(leases()) == 2
    slow = False
    monkeypatch.setattr(inbox, "MAX_UNREAD", 1000)
    if max_leases == 1:
        with pytest.raises(LeaseLost, match="its reader fell behind") as lost:
            list(stream)
        assert 20 < len(lost.value.outputs[0].outputs[0].token_ids) < 300
    else:
        assert said(list(stream)[-1].output) == expected and len(leases()) == 3


def test_extreme_values_are_answered(engine):
    output = ask(engine(), PROMPT, seeded(3, 10**5000, max_time=1e308, min_tokens=3))
    assert len(output.outputs[0].token_ids) == 3


def test_a_full_disk_is_no_refusal(engine, leases, monkeypatch):
    def full(**_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(listener, "_INLINE_JOB_BYTES", 0)
    monkeypatch.setattr(listener.tempfile, "mkstemp", full)
    with pytest.raises(LazyEngineError, match="temporary folder is full") as raised:
        ask(engine(), PROMPT, seeded(2))
    assert not isinstance(raised.value, LeaseRefused) and not leases()


def test_an_interrupt_just_after_asking_cancels_the_lease(engine, leases, each_step, monkeypatch):
    def start_and_interrupt(thread):
        start(thread)
        if thread.name == "lazyengine-lease":
            raise KeyboardInterrupt

    llm, start, steps = engine(), threading.Thread.start, shared()
    each_step(lambda _: (steps.fill(steps[0] + 1), time.sleep(0.01)))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threading.Thread, "start", start_and_interrupt)
        ask(llm, PROMPT, seeded(1900))
    assert eventually(lambda: leases() and leases()[0].outcome) == "done"
    assert steps[0] < 1900


def test_threads_in_an_authors_function_keep_their_failures_apart(engine, monkeypatch):
    llm, commit, step = engine(), Scheduler.commit, Loop.step
    expected = said(ask(llm, PROMPT, seeded(20)))
    gathered = []

    def choke(self, step, outcome):
        if any(span.sequence.request.prompt == (7,) for span in step.spans):
            raise ValueError("secret")
        commit(self, step, outcome)

    def together(self):
        if gathered or len(self.jobs) == 2:
            gathered.append(True)
            step(self)

    @spaces.GPU
    def both():
        with ThreadPoolExecutor(2) as threads:
            culprit, bystander = (threads.submit(ask, llm, p, seeded(20, max_time=60)) for p in ([7], PROMPT))
        return str(culprit.exception()), said(bystander.result())

    monkeypatch.setattr(Scheduler, "commit", choke)
    monkeypatch.setattr(Loop, "step", together)
    assert both() == ("The worker failed with ValueError: secret", expected)
