"""A chat over model ids, whose engines are built after `launch()` and beside other visitors' leases."""

import contextlib

import psutil
import pytest
import spaces
import torch

from lazyengine import SamplingParams, chat_interface
from lazyengine.frontend.preview import ModelPreview
from lazyengine.serve.chat.history import without_reasoning
from lazyengine.weights.checkpoint import ModelSource
from tests.support.leases import aside
from tests.support.parrot import ANSWER
from tests.support.simulator import sim
from tests.support.small_host import SmallHost
from tests.support.tiny import save_tiny
from tests.support.waiting import eventually
from tests.zerogpu.visits import serving, visit


@pytest.fixture
def host(monkeypatch):
    with contextlib.closing(SmallHost(monkeypatch)) as host:
        yield host


@pytest.fixture
def demo(host, models):
    return chat_interface([models / "parrot", models / "twin"], additional_inputs=None)


def test_a_build_costs_no_lease_and_holds_up_nobody(host, demo, leases):
    with serving(demo) as url, visit(url, "ann") as ann, visit(url, "bob") as bob:
        assert ann.predict("Hi", api_name="/chat") == ANSWER
        host.gate.clear()
        waiting = bob.submit("Hi", model="twin", api_name="/chat")
        eventually(lambda: "twin" in host.builds)
        assert ann.predict("Hi", api_name="/chat") == ANSWER
        assert [lease.visitor for lease in leases()] == ["ann", "ann"]
        host.gate.set()
        assert waiting.result(60) == ANSWER
    assert [lease.visitor for lease in leases()] == ["ann", "ann", "bob"]


def test_a_closed_engines_idle_worker_ends_and_the_engine_can_come_back(host, demo, models):
    host.capacity = int(2.5 * ModelPreview.of(ModelSource(str(models / "twin"))).weight_bytes)
    sim.configure(cold=False)
    others = set(psutil.Process().children())
    for name in ("parrot", "twin", "parrot"):
        *_, shown = demo.fn("Hi", [], name)
        assert (without_reasoning(shown), host.loaded) == (ANSWER, [name])
        eventually(lambda: len(set(psutil.Process().children()) - others) == 1)


def test_a_worker_that_is_forked_while_a_build_makes_modules_has_the_usual_dtype(host, tmp_path, monkeypatch):
    model = aside(lambda: save_tiny(tmp_path, "gpt2", tokenizer=True))
    model.config.dtype = torch.bfloat16
    model.config.save_pretrained(tmp_path)
    demo = chat_interface(tmp_path, additional_inputs=None, sampling_params=SamplingParams(max_tokens=1))
    dtype_in_worker = spaces.GPU(lambda: str(torch.get_default_dtype()))
    make_embedding, seen = torch.nn.Embedding.__init__, []

    def make_beside_a_call(*arguments, **keywords):
        if not seen and torch.get_default_dtype() == torch.bfloat16:
            seen.append(aside(dtype_in_worker))
        make_embedding(*arguments, **keywords)

    monkeypatch.setattr(torch.nn.Embedding, "__init__", make_beside_a_call)
    list(demo.fn("Hi", []))
    assert seen == ["torch.float32"]
