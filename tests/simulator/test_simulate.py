"""`simulate()` from outside the process that it changes. For the inside, see tests/simulator_in_process."""

import os

import psutil
import pytest

from lazyengine.testing import simulate
from lazyengine.testing._card import SimulatedCard, find_card
from tests.support.waiting import eventually, is_running

OWNER_OF_THREE_WORKERS = """
import time
import lazyengine.testing
lazyengine.testing.simulate()
import spaces
from spaces.zero import client

@spaces.GPU
def hold():
    yield
    time.sleep(600)

def never_report(token):
    print("ready", flush=True)
    time.sleep(600)

busy, unreported = hold(), hold()
next(busy)
spare = client.schedule(0)  # frees a slot for the last call, which would otherwise evict the idle worker
spaces.GPU(lambda: None)()
client.release(spare.allowToken)
client.allow = never_report
next(unreported)
"""


def test_nothing_outlives_a_killed_owner(python, tmp_path):
    owner = python("-c", OWNER_OF_THREE_WORKERS)
    assert "ready\n" in owner.stdout
    children = psutil.Process(owner.pid).children(recursive=True)
    assert len(children) == 4  # the scheduler, and a busy, an idle and an unreported worker
    owner.kill()
    eventually(lambda: not any(map(is_running, children)))
    assert not list((tmp_path / "tmp").glob("zerogpu-*"))


def test_it_must_come_before_spaces(python):
    output, _ = python("-c", "import spaces, lazyengine.testing as t; t.simulate()").communicate()
    assert "RuntimeError: `spaces` is already imported" in output


@pytest.mark.parametrize(
    "setting", [{"slots": 0}, {"slots": 1.5}, {"quota": -1}, {"quota": "60"}, {"kill_after": float("nan")}]
)
def test_bad_settings_are_refused(setting):
    with pytest.raises(ValueError, match=f"{next(iter(setting))} must be"):
        simulate(**setting)


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, SimulatedCard("GPU-aa11", "First", (9, 0))),
        ({"CUDA_VISIBLE_DEVICES": "1,0"}, SimulatedCard("GPU-bb22", "Second", (12, 0))),
        ({"CUDA_VISIBLE_DEVICES": "GPU-bb"}, SimulatedCard("GPU-bb22", "Second", (12, 0))),
        ({"CUDA_VISIBLE_DEVICES": "MIG-cc33"}, SimulatedCard("MIG-cc33", "First", (9, 0))),
        ({"CUDA_VISIBLE_DEVICES": ""}, None),
        ({"CUDA_VISIBLE_DEVICES": "-1"}, None),
        ({"LAZYENGINE_DEVICE": "cpu"}, None),
        ({"PATH": ""}, None),
    ],
)
def test_finding_the_card(env, expected, tmp_path, monkeypatch):
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho 'GPU-aa11, First, 9.0'\necho 'GPU-bb22, Second, 12.0'\n")
    tool.chmod(0o755)
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path), **env})
    assert find_card() == expected
