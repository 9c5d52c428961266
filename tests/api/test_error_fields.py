"""An `InvalidRequest` says which argument it is about, so that nobody has to read that from its text."""

import pickle

import pytest

from lazyengine import LLM, InvalidRequest, SamplingParams
from tests.support.tiny import save_tiny

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_tiny(path := tmp_path_factory.mktemp("tiny"), tokenizer=True)
    return path


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder, max_model_len=64)


def field_of(call, *arguments, **keywords):
    with pytest.raises(InvalidRequest) as caught:
        call(*arguments, **keywords)
    assert pickle.loads(pickle.dumps(caught.value)).field == caught.value.field
    return caught.value.field


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("top_p", 0),
        ("stop", ["temperature", ""]),
        ("stop_token_ids", ["a"]),
        ("stop_token_ids", [10**6]),
        ("logit_bias", {"a": 1}),
        ("logit_bias", {1: "a"}),
        ("structured_outputs", {"json": "{"}),
        ("structured_outputs", {"json_object": "yes"}),
        ("structured_outputs", {"regex": "("}),
        ("bad_words", [""]),
        ("temprature", 1),
    ],
)
def test_a_sampling_setting(llm, name, value):
    assert field_of(lambda: llm.generate("Hi", SamplingParams(**{name: value}))) == name


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("messages", [{"content": "tools"}]),
        ("tools", [{"name": "two words"}]),
        ("tool_choice", "required"),
        ("chat_template_kwargs", {"messages": []}),
        ("mm_processor_kwargs", {"size": 1}),
        ("cache_salt", 1),
        ("lora_request", "poet"),
    ],
)
def test_an_argument_of_a_chat(llm, name, value):
    assert field_of(llm.chat, **{"messages": HI, name: value}) == name


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("dtype", "int3"),
        ("max_model_len", 10**9),
        ("quantization", "q4"),
        ("speculative_config", {}),
        ("gpus", 2),
    ],
)
def test_an_argument_of_the_engine(folder, name, value):
    assert field_of(LLM, folder, **{name: value}) == name


def test_a_prompt_that_is_too_long_is_blamed_and_not_the_remedies(llm):
    assert field_of(llm.generate, "word " * 100) == "prompt"
