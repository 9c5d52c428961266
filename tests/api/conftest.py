"""Two tiny models: one of 300 tokens with no tokenizer, and one that can chat."""

import json
import shutil

import pytest

from lazyengine import LLM
from tests.support.tiny import save_tiny


@pytest.fixture(scope="module", autouse=True)
def cpu():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("LAZYENGINE_DEVICE", "cpu")
        yield


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tiny")


@pytest.fixture(scope="session")
def model(folder):
    return save_tiny(folder)


@pytest.fixture
def copy(folder, model, tmp_path):
    """The model's folder, to be changed."""
    return shutil.copytree(folder, tmp_path / "model")


@pytest.fixture
def build(copy):
    def build(generation=None, **arguments):
        if generation is not None:
            (copy / "generation_config.json").write_text(json.dumps(generation))
        return LLM(copy, **{"skip_tokenizer_init": True} | arguments)

    return build


@pytest.fixture
def llm(build):
    return build()


@pytest.fixture(scope="session")
def chat_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("chat")


@pytest.fixture(scope="session")
def chat_model(chat_folder):
    return save_tiny(chat_folder, tokenizer=True, tie_word_embeddings=False)


@pytest.fixture(scope="module")
def chatty(chat_folder, chat_model):
    return LLM(chat_folder)
