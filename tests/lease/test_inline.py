"""An engine's end where its worker is a thread of the caller's process."""

import gc
import threading

import pytest

from lazyengine import LLM, InvalidRequest, SamplingParams
from lazyengine.core.scheduler import Scheduler
from tests.support.tiny import save_tiny
from tests.support.waiting import eventually

PARAMS = SamplingParams(max_tokens=20, seed=1)


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.setenv("LAZYENGINE_DEVICE", "cpu")
    save_tiny(tmp_path)
    return lambda: LLM(tmp_path, skip_tokenizer_init=True, kv_offloading_size=0.001)


@pytest.fixture
def second_step(monkeypatch):
    """Has a function called in the worker's thread, during the second step from now."""

    def install(function):
        commit, waiting = Scheduler.commit, [function, None]

        def interrupted(*arguments):
            if waiting and (due := waiting.pop()):
                due()
            commit(*arguments)

        monkeypatch.setattr(Scheduler, "commit", interrupted)

    return install


def wait_until_freed(model):
    eventually(lambda: model.counters.closed)


def test_close_lets_a_stream_finish(build, second_step):
    llm, gate = build(), threading.Event()
    expected, model = llm.generate([1, 2], PARAMS)[0].outputs, llm._client.leases.model
    second_step(gate.wait)
    stream = llm.stream([1, 2], PARAMS)
    next(stream)
    llm.close()
    with pytest.raises(InvalidRequest, match="closed"):
        llm.generate([1, 2], PARAMS)
    gate.set()
    assert list(stream)[-1].output.outputs == expected
    wait_until_freed(model)


def test_the_last_stream_of_a_closed_engine_is_closed_at_once(build, second_step):
    llm, entered, gate = build(), threading.Event(), threading.Event()
    second_step(lambda: (entered.set(), gate.wait()))
    stream = llm.stream([1, 2], PARAMS)
    next(stream)
    entered.wait()
    llm.close()
    stream.close()
    assert not llm._client.leases.model.counters.closed
    gate.set()
    wait_until_freed(llm._client.leases.model)


def test_the_workers_own_thread_can_collect_a_lease_a_stream_and_the_engine(build, second_step):
    def handler(llm):
        with llm.lease():
            yield from llm.stream([1, 2], PARAMS)

    llm, dropped = build(), threading.Event()
    model, abandoned = llm._client.leases.model, [handler(llm)]
    second_step(lambda: (dropped.wait(), abandoned.clear(), gc.collect()))
    next(abandoned[0])
    del llm
    dropped.set()
    wait_until_freed(model)
