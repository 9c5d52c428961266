"""The engine under the real `spaces` and the simulator, in a pytest process of its own.

A worker is a fork, so what a test patches before a call is patched in the worker too.

This file is imported before the simulator starts, so whatever loads Gradio is imported inside a fixture.
"""

import importlib
import os
import signal
import ssl
import sys
import time

import pytest

from lazyengine.core import cost_model
from lazyengine.core.scheduler import Scheduler
from tests.support.own_process import leftovers, use_private_tmpdir
from tests.support.waiting import eventually


def pytest_collection(session):
    """This runs before the tests are imported, and not in pytest-xdist's controller."""
    assert "gradio" not in sys.modules
    use_private_tmpdir(session.config)
    importlib.import_module("tests.support.simulator")


@pytest.fixture(scope="session")
def simulator():
    from tests.support.simulator import sim

    yield sim
    sim.close()
    assert not leftovers("zerogpu-*") + leftovers("lazyengine-job-*")


@pytest.fixture(scope="session", autouse=True)
def one_tls_context():
    """`spaces` and Gradio's client build one for each request, though all of ours are plain HTTP.

    A worker that is forked meanwhile may inherit OpenSSL's lock, which costs a lease that no test expects.
    """
    context = ssl.create_default_context()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("httpx._transports.default.create_ssl_context", lambda **settings: context)
        yield


@pytest.fixture(autouse=True)
def leases(simulator):
    """The leases of this test alone, which starts with no limits and gets a fresh worker for every call."""
    simulator.configure(
        cold=True, slots=None, quota=None, token_lifetime=None, kill_after=None, max_duration=None
    )
    earlier = len(simulator.leases())
    yield lambda: simulator.leases()[earlier:]
    eventually(lambda: all(lease.outcome for lease in simulator.leases()))


@pytest.fixture(autouse=True)
def long_leases(request, monkeypatch):
    """Every lease is as long as allowed, so that a slow machine meets no deadline by accident."""
    if "real_durations" not in request.fixturenames:
        monkeypatch.setattr(cost_model, "_SLACK_S", 80)


@pytest.fixture
def real_durations():
    """Switches `long_leases` off."""


@pytest.fixture
def long_pause(monkeypatch):
    """A held lease is not given back for being idle, however slow the machine is."""
    monkeypatch.setattr("lazyengine.lease.zerogpu.held.PAUSE_S", 60)
    monkeypatch.setattr("lazyengine.lease.zerogpu.lease._HANDOVER_S", 60)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    from tests.support.tiny import save_tiny

    save_tiny(path := tmp_path_factory.mktemp("tiny"))
    return path


@pytest.fixture(scope="session")
def chat_folder(tmp_path_factory):
    from tests.support.tiny import save_tiny

    save_tiny(path := tmp_path_factory.mktemp("tiny-chat"), tokenizer=True)
    return path


@pytest.fixture
def engine(folder):
    """Builds engines on a tiny model. With `text` its tokens are SmolLM2's first, mostly single bytes."""
    from lazyengine import LLM
    from tests.support.tiny import SMOLLM

    built = []

    def build(text=False, **settings):
        words = {"tokenizer": SMOLLM} if text else {"skip_tokenizer_init": True}
        built.append(LLM(folder, **{"kv_offloading_size": 0.01, **words, **settings}))
        return built[-1]

    yield build
    for llm in built:
        llm.close()


@pytest.fixture
def each_step(monkeypatch):
    """Has a function called in the worker, with each step's number of tokens, before that is committed."""

    def install(function):
        commit = Scheduler.commit

        def watched(self, step, outcome):
            function(sum(span.stop - span.start for span in step.spans))
            commit(self, step, outcome)

        monkeypatch.setattr(Scheduler, "commit", watched)

    return install


@pytest.fixture
def skip_time(monkeypatch, saves_at_once):
    """A function that puts the calling process's clock forward. The scheduler's stays right.

    Blocks are saved at once, since the saver's thread gets none of the time that is skipped.
    """
    real, skipped = time.monotonic, [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: real() + skipped[0])

    def skip(seconds):
        skipped[0] += seconds

    return skip


@pytest.fixture
def kill_at(each_step):
    """Has the worker die in the step of that number, counted over all workers, once `ready()` is true.

    A worker's steps do not wait for its messages to leave, so the caller may have heard of none by then.
    """
    from tests.support.leases import shared

    def install(number, ready=lambda: True):
        steps = shared()

        def count(tokens):
            steps[0] += 1
            if steps[0] == number:
                eventually(ready)
                os.kill(os.getpid(), signal.SIGKILL)

        each_step(count)

    return install
