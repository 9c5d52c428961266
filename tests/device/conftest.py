import pytest

from lazyengine.device.context import CudaContext
from tests.support.fake_driver import FakeCuda


@pytest.fixture
def cuda(monkeypatch):
    cuda = FakeCuda()
    cuda.install(monkeypatch)
    yield cuda
    assert cuda.misuses == []


@pytest.fixture
def context(cuda):
    return CudaContext(0)


@pytest.fixture
def stream(context):
    """The stream that kernels run on."""
    return context.stream()
