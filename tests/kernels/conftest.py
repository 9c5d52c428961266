"""Each kernel runs against its reference: in Triton's interpreter, or on the GPU where there is one."""

from dataclasses import dataclass

import pytest
import torch

from lazyengine.host.gpu import expected_capability
from lazyengine_kernels.ops import Ops
from lazyengine_kernels.runtime.launcher import Interpreter, Launcher, Target

pytest.importorskip("triton")
CAPABILITY = expected_capability()


@dataclass
class Bench:
    launcher: Launcher
    device: str
    dtype: torch.dtype
    reference = Ops(None)

    def __post_init__(self):
        self.kernels = Ops(self.launcher)

    def randn(self, *shape, dtype=None):
        return torch.randn(shape).to(self.device, dtype or self.dtype)

    def poisoned(self, *shape, dtype=None):
        return torch.full(shape, torch.nan, dtype=dtype or self.dtype, device=self.device)

    def tensor(self, values, dtype=torch.int64):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def assert_close(self, actual, expected, dtype=None, what=""):
        """Within a few roundings of the type under test, relative to each row's size."""
        error = (actual.double() - expected.double()).norm(dim=-1) / expected.double().norm(dim=-1)
        bound = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}[dtype or self.dtype]
        assert error.max() < bound, f"{what} errors by row: {error}"


def _cases():
    if CAPABILITY is None:  # the interpreter's bf16 matmuls are wrong
        return [
            pytest.param((torch.float32, False), id="fp32"),
            pytest.param((torch.float16, True), id="fp16"),
        ]
    return [
        pytest.param((torch.bfloat16, False), id="bf16", marks=pytest.mark.gpu),
        pytest.param((torch.float16, True), id="fp16", marks=pytest.mark.gpu),
    ]


@pytest.fixture(scope="session", params=_cases())
def session_bench(request):
    dtype, portable = request.param
    if CAPABILITY is None:
        return Bench(Interpreter(Target(90, portable)), "cpu", dtype)

    from lazyengine_kernels.runtime.cuda_launcher import CudaLauncher
    from lazyengine_kernels.runtime.driver import Driver

    torch.zeros(1, device="cuda")
    multiprocessors = torch.cuda.get_device_properties().multi_processor_count
    return Bench(CudaLauncher(Driver(), 0, Target(CAPABILITY, portable), multiprocessors, {}), "cuda", dtype)


@pytest.fixture
def bench(session_bench):
    torch.manual_seed(0)
    return session_bench
