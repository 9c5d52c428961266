import pytest

from lazyengine import LLM
from tests.support.tiny import save_tiny


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    save_tiny(path := tmp_path_factory.mktemp("tiny"))
    return path


@pytest.fixture
def build(folder, monkeypatch):
    monkeypatch.setenv("LAZYENGINE_DEVICE", "cpu")
    built = []

    def build(**settings):
        built.append(LLM(folder, **{"skip_tokenizer_init": True, "kv_offloading_size": 0.01} | settings))
        return built[-1]

    yield build
    for llm in built:
        llm.close()
