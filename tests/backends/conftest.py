import pytest


@pytest.fixture(scope="module", autouse=True)
def cpu():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("LAZYENGINE_DEVICE", "cpu")
        yield
