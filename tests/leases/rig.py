"""A pytest plugin that puts its process under the simulator, and the fixtures that the scenarios share.

    PYTHONPATH=tests pytest --noconftest -p leases.rig tests/leases/scenarios/renewal.py

A worker is a fork, so what a test patches before a call is patched in the worker too.
"""

import mmap
import os
import time

import pytest

from lazyengine import testing

os.environ["LAZYENGINE_DEVICE"] = "cpu"
os.environ.setdefault("OMP_NUM_THREADS", "1")
sim = testing.simulate()

import numpy as np  # noqa: E402

from lazyengine import LLM, SamplingParams  # noqa: E402
from lazyengine.core import cost_model  # noqa: E402
from lazyengine.core.scheduler import Scheduler  # noqa: E402
from tests.support.tiny import SMOLLM, save_tiny  # noqa: E402
from tests.support.waiting import eventually  # noqa: E402

PENALISED = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.3, "top_p": 0.9}


def shared(count=1):
    """Numbers that the main process and every later fork see alike."""
    return np.frombuffer(mmap.mmap(-1, 8 * count), np.int64)


def seeded(max_tokens, seed=1, **settings):
    return SamplingParams(max_tokens=max_tokens, seed=seed, ignore_eos=True, **settings)


def ask(llm, tokens, params, salt=None):
    return llm.generate({"prompt_token_ids": tokens, "cache_salt": salt}, params)[0]


def said(output):
    return [(a.token_ids, a.text, a.finish_reason, a.stop_reason) for a in output.outputs]


def late_stop_string(text):
    """Three letters that first occur in the last third of `text`."""
    pieces = ((at, text[at : at + 3]) for at in range(2 * len(text) // 3, len(text) - 2))
    return next(p for at, p in pieces if p.isascii() and p.isprintable() and text.index(p) == at)


@pytest.fixture(autouse=True)
def leases():
    """The leases of this test alone, which starts with no limits and gets a fresh worker for every call."""
    sim.configure(cold=True, slots=None, quota=None, token_lifetime=None, kill_after=None)
    earlier = len(sim.leases())
    yield lambda: sim.leases()[earlier:]
    eventually(lambda: all(lease.outcome for lease in sim.leases()))


@pytest.fixture(autouse=True)
def long_leases(request, monkeypatch):
    """Every lease is as long as allowed, so that a slow machine meets no deadline by accident."""
    if "real_durations" not in request.fixturenames:
        monkeypatch.setattr(cost_model, "_SLACK_S", 80)


@pytest.fixture
def real_durations():
    """Switches `long_leases` off."""


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    save_tiny(path := tmp_path_factory.mktemp("tiny"))
    return path


@pytest.fixture(scope="session")
def chat_folder(tmp_path_factory):
    save_tiny(path := tmp_path_factory.mktemp("tiny-chat"), tokenizer=True)
    return path


@pytest.fixture
def engine(folder):
    """Builds engines on a tiny model. With `text` its tokens are SmolLM2's first, mostly single bytes."""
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
def skip_time(monkeypatch):
    """A function that puts the calling process's clock forward. The scheduler's stays right."""
    real, skipped = time.monotonic, [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: real() + skipped[0])

    def skip(seconds):
        skipped[0] += seconds

    return skip
