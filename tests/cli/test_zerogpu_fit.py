"""A model too big for ZeroGPU's GPU is refused before its weights are fetched, and the doctor agrees."""

import json
import re
from bisect import bisect_left
from dataclasses import replace

import pytest

from lazyengine import LLM, OutOfMemory
from lazyengine import llm as llm_module
from lazyengine.backends.fallback.backend import FallbackBackend
from lazyengine.backends.native.backend import NativeBackend
from lazyengine.cli import doctor
from lazyengine.cli.model_needs import find_source, fit_on_zerogpu
from lazyengine.frontend import model_setup
from tests.support.fake_hub import FakeHub
from tests.support.published_shapes import shorten, with_tower
from tests.support.tiny import LLAMA_8B

LLAMA_70B = LLAMA_8B | {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
MORE = {"gpu_memory_utilization": 0.95}
CONFIGS = {
    "8b": LLAMA_8B,
    "36b": LLAMA_70B | {"num_hidden_layers": 40},
    "70b": LLAMA_70B | {"num_hidden_layers": 80},
    "120b": LLAMA_70B | {"num_hidden_layers": 140},
    "sees": with_tower("qwen3.5", shorten("qwen3.5-9b", 248_320)),
    "drafts": shorten("qwen3.5-9b", 248_320) | {"mtp_num_hidden_layers": 1},
    "fallback": LLAMA_70B | {"num_hidden_layers": 40, "model_type": "olmo2"},
}


class Loading(Exception):
    """The model was accepted."""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    for name, config in CONFIGS.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
        (tmp_path / name / "model.safetensors").write_text("")
    monkeypatch.setenv("LAZYENGINE_DEVICE", "cpu")
    return FakeHub(tmp_path, monkeypatch)


@pytest.fixture
def loaded():
    """The configs with which models were about to load."""
    return []


@pytest.fixture
def refusal(hub, loaded, monkeypatch):
    """What `LLM` says on ZeroGPU, or None if it goes on to load the model."""

    def load(backend, config, *arguments):
        loaded.append(config)
        raise Loading

    def build(name, **arguments):
        with pytest.raises((Loading, OutOfMemory)) as raised:
            LLM(f"me/{name}", skip_tokenizer_init=True, **arguments)
        assert hub.weights == []
        return str(raised.value) or None

    monkeypatch.setattr(model_setup, "on_zerogpu", lambda: True)
    monkeypatch.setattr(NativeBackend, "load", load)
    monkeypatch.setattr(FallbackBackend, "load", load)
    return build


@pytest.mark.parametrize(
    ("name", "given", "remedies"),
    [
        ("36b", {}, [*({"quantization": name} for name in ("fp8", "int4", "nvfp4")), {"size": "xlarge"}]),
        ("70b", {"quantization": "fp8"}, [{"quantization": "nvfp4"}, {"size": "xlarge"}]),
        ("120b", {}, [{"quantization": name, "size": "xlarge"} for name in ("int4", "nvfp4")]),
        ("120b", {"size": "xlarge"}, [{"quantization": "int4"}, {"quantization": "nvfp4"}]),
        ("fallback", {}, [{"size": "xlarge"}]),
        ("8b", {"gpu_memory_utilization": 0.05}, [MORE]),
    ],
)
def test_the_refusal_names_arguments_that_are_then_accepted(refusal, name, given, remedies):
    message = refusal(name, **given)
    assert message.startswith(f"me/{name} does not fit ZeroGPU's {given.get('size', 'large')} GPU.")
    named = re.findall(r"(?:with|or) (\w+=[^(]*) \(", message)
    assert named == [", ".join(f"{k}={json.dumps(v)}" for k, v in each.items()) for each in remedies]
    assert [refusal(name, **given | each) for each in remedies] == [None] * len(remedies)


def test_it_judges_the_dtype_of_zerogpu_and_leaves_other_cards_alone(refusal, monkeypatch):
    assert refusal("36b", size="xlarge") is None  # this CPU would take fp32
    assert "does not fit" in refusal("36b", size="xlarge", dtype="float32")
    monkeypatch.setattr(llm_module, "expected_capability", lambda: 120)
    assert "does not fit" in refusal("36b")
    monkeypatch.setattr(llm_module, "expected_capability", lambda: 90)
    assert refusal("36b") is None


def test_a_model_that_has_room_only_for_text_gets_a_warning(refusal, caplog):
    def refused(share, **arguments):
        return refusal("sees", gpu_memory_utilization=share / 100, **arguments) is not None

    least = bisect_left(range(100), True, 1, key=lambda share: not refused(share, language_model_only=True))
    assert "does not fit" not in caplog.text
    assert refused(least - 1) and not refused(least)
    assert "Calls without images do fit. It fits with" in caplog.text


def test_a_draft_head_without_room_is_left_out_unless_it_was_asked_for(refusal, loaded, caplog):
    def build(share, **arguments):
        return refusal("drafts", gpu_memory_utilization=share / 100, **arguments)

    least = bisect_left(range(100), True, 1, key=lambda share: not build(share, speculative_config=None))
    assert build(least + 10) is None and loaded[-1].speculation.has_head and not caplog.text
    assert build(least) is None and loaded[-1].speculation is None
    assert (
        "room for only 0 tokens of context on ZeroGPU's large GPU. It goes on without drafts" in caplog.text
    )
    assert "speculative_config" not in build(least - 1)
    assert "speculative_config=None (" in build(least, speculative_config={"method": "mtp"})


def test_the_doctor_answers_the_same_from_any_machine(refusal):
    def rows(*arguments):
        return {line[:14].strip(): line[14:] for line in doctor.report(*arguments).splitlines()}

    large = rows("me/70b", None, "large")
    assert large["Model"].endswith("131.5 GiB in bfloat16")
    assert f"{large['Fits']} {large['Remedy']}" == f"no: {refusal('70b')}"
    assert rows("me/70b", "fp8", "xlarge")["Fits"].startswith("yes, on ZeroGPU's xlarge GPU, with ")


def test_the_doctor_counts_the_default_draft_head(refusal):
    fit = fit_on_zerogpu(find_source("me/drafts"), None, "large")
    plain = replace(fit.config, speculation=None)
    assert fit.backend.footprint(fit.config).weight_bytes > fit.backend.footprint(plain).weight_bytes


def test_an_app_with_an_xlarge_function_of_its_own_is_judged_by_that(refusal, monkeypatch, tmp_path):
    (app := tmp_path / "app.py").write_text("@spaces.GPU(duration=60, size='xlarge')\ndef chat(): ...\n")
    monkeypatch.setattr("__main__.__file__", str(app), raising=False)
    assert refusal("36b") is None
    assert "ZeroGPU's xlarge GPU" in refusal("120b")
