"""A step fails while several callers share it."""

import os
import signal
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lazyengine import LazyEngineError, LeaseLost, OutOfMemory
from lazyengine.backends.fallback.batch import ModuleBatch
from lazyengine.device.base import Device
from lazyengine.lease import manager
from lazyengine.worker.watchdog import Watchdog
from tests.support.leases import PENALISED, ask, said, seeded, shared
from tests.support.tiny import random_tokens

PROMPTS = [random_tokens(20 + 30 * seed, seed) for seed in range(3)]
PARAMS = seeded(30, **PENALISED)
POISON = (299,) * 40


def poisoned(step, after=0):
    return any(
        s.sequence.request.prompt[:40] == POISON and len(s.sequence.answer) >= after for s in step.spans
    )


@pytest.fixture
def beside_bystanders(gather):
    """Sends prompts beside PROMPTS, whose answers must be the undisturbed ones, and returns their errors."""

    def run(llm, *culprits):
        expected = [said(ask(llm, prompt, PARAMS)) for prompt in PROMPTS]
        gather(len(culprits) + len(PROMPTS))
        with ThreadPoolExecutor(8) as threads:
            failing = [threads.submit(ask, llm, list(prompt), PARAMS) for prompt in culprits]
            assert [
                said(output) for output in threads.map(lambda p: ask(llm, p, PARAMS), PROMPTS)
            ] == expected
        return [future.exception() for future in failing]

    return run


@pytest.mark.parametrize("after", [0, 9], ids=["prefill", "decode"])
def test_each_culprit_gets_its_own_error(build, lease, backend, each_launch, beside_bystanders, after):
    def choke(step):
        if poisoned(step, after):
            last = next(
                s.sequence.request.prompt[-1] for s in step.spans if s.sequence.request.prompt[0] == 299
            )
            raise ValueError(f"secret {last}")

    each_launch(choke)
    errors = beside_bystanders(build(lease, backend), (*POISON, 1), (*POISON, 2))
    assert [str(error) for error in errors] == [
        f"The worker failed with ValueError: secret {n}" for n in (1, 2)
    ]
    assert "secret 2" not in "".join(traceback.format_exception(errors[0]))


def test_it_is_found_with_two_steps_in_flight(build, lease, each_launch, beside_bystanders, monkeypatch):
    monkeypatch.setattr(Device, "depth", 2)
    each_launch(lambda step: poisoned(step, 5) and 1 / 0)
    (error,) = beside_bystanders(build(lease), POISON)
    assert "ZeroDivisionError" in str(error)


def test_a_request_that_kills_the_worker_uses_up_only_its_own_leases(
    build, backend, each_launch, beside_bystanders, caplog
):
    each_launch(lambda step: poisoned(step, 3) and os.kill(os.getpid(), signal.SIGKILL))
    (error,) = beside_bystanders(build("process", backend), POISON)
    assert isinstance(error, LeaseLost) and "its process got SIGKILL" in str(error)
    assert "each run alone" in caplog.text


def test_a_request_that_stalls_the_worker_alone_is_told(build, each_launch, beside_bystanders, monkeypatch):
    stuck, stalled = shared(), Watchdog.stalled

    def hang(step):
        stuck[0] = os.getpid() if poisoned(step) else 0
        while stuck[0]:
            time.sleep(0.01)

    monkeypatch.setenv("LAZYENGINE_STALL_TIMEOUT", "0.2")
    llm = build("process")
    processes = llm._client.leases.processes()
    # The timeout counts only in the worker that hangs, so that a busy machine cannot trip it.
    monkeypatch.setattr(Watchdog, "stalled", lambda self: stuck[0] == processes.current.pid and stalled(self))
    each_launch(hang)
    (error,) = beside_bystanders(llm, POISON)
    assert isinstance(error, LazyEngineError) and "no progress" in str(error)


def test_one_request_runs_out_of_memory_on_transformers_modules(build, lease, beside_bystanders, monkeypatch):
    prefill = ModuleBatch.prefill

    def limited(self, sequences, every_token):
        if max(sequence.num_tokens for sequence in sequences) > 200:
            raise torch.OutOfMemoryError
        return prefill(self, sequences, every_token)

    monkeypatch.setattr(ModuleBatch, "prefill", limited)
    (error,) = beside_bystanders(build(lease, "transformers"), random_tokens(201))
    assert isinstance(error, OutOfMemory) and "1 sequences of up to 201 tokens" in str(error)


def test_calls_that_only_fail_together_all_finish(build, lease, backend, each_launch, beside_bystanders):
    failures = shared()

    def choke_on_company(step):
        if len({span.sequence.job for span in step.spans}) > 1:
            failures[0] += 1
            raise torch.OutOfMemoryError

    each_launch(choke_on_company)
    beside_bystanders(build(lease, backend))
    assert failures[0] > 0


def test_a_call_that_never_gets_its_turn_gives_up(build, monkeypatch):
    def interrupted(self, job):
        yield manager.Interrupted(fatal=True)

    monkeypatch.setattr(manager.LeaseManager, "_messages_here", interrupted)
    with pytest.raises(LeaseLost, match="kept failing before this call's turn"):
        ask(build("inline"), PROMPTS[0], PARAMS)


def test_the_longest_max_time_harms_nobody(build, lease, backend, gather):
    llm = build(lease, backend)
    expected = said(ask(llm, PROMPTS[0], seeded(20)))
    gather(4)
    with ThreadPoolExecutor(4) as threads:
        outputs = threads.map(
            lambda s: ask(llm, PROMPTS[0], seeded(20, max_time=s)), [1e308, None, None, None]
        )
        assert [(said(output), len(output.leases)) for output in outputs] == [(expected, 1)] * 4
