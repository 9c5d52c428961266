import os
import shutil

import pytest

os.environ["GRADIO_ANALYTICS_ENABLED"] = "0"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Test processes and forked workers outnumber the cores, and OpenMP's idle threads spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")

from lazyengine.host.gpu import expected_capability

pytest.register_assert_rewrite("tests.support.gpu_subjects", "tests.support.tiny_adapters")

# Looking for a GPU imports torch and may import Gradio, which would be too early for `simulate()`.
HAS_GPU = os.environ.get("LAZYENGINE_DEVICE") != "cpu" and expected_capability() is not None
if not HAS_GPU:
    # Triton reads this on import. Tests that compile do so in a process without it.
    os.environ["TRITON_INTERPRET"] = "1"


# These start first, so that no worker of pytest-xdist is left with one of them at the end.
LONGEST = {
    "kernels/test_compile.py",
    "lease/test_spaces.py",
    "serve/test_ray.py",
    "cli/test_new_space.py",
    "zerogpu/test_workers.py",
    "zerogpu/test_images.py",
    "zerogpu/test_kills.py",
}


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not any(map(item.path.match, LONGEST)))
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skipif(True, reason="needs a CUDA GPU"))


@pytest.fixture(autouse=True)
def seeded_torch():
    """What a test draws must not depend on the tests that its process ran before."""
    import torch

    torch.default_generator.manual_seed(0)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A folder that holds the models `parrot` and `twin`."""
    from tests.support.parrot import save_parrot  # it imports Triton, which must find its variable set

    folder = tmp_path_factory.mktemp("models")
    shutil.copytree(save_parrot(folder / "parrot"), folder / "twin")
    return folder


@pytest.fixture
def saves_at_once(monkeypatch):
    """No step runs ahead of the thread that saves blocks to the host."""
    from lazyengine.engine.kv_offload import KvOffloader

    offer = KvOffloader.save

    def save(offloader, saves):
        offer(offloader, saves)
        offloader.stop()

    monkeypatch.setattr(KvOffloader, "save", save)
