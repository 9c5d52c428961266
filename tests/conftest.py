import os

import pytest

os.environ["GRADIO_ANALYTICS_ENABLED"] = "0"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Test processes and forked workers outnumber the cores, and OpenMP's idle threads spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")

from lazyengine.lease.detect import expected_gpu

HAS_GPU = expected_gpu() is not None
if not HAS_GPU:
    # Triton reads this on import. Tests that compile do so in a process without it.
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skipif(True, reason="needs a CUDA GPU"))
