"""Runs the PTX that ZeroGPU's sm_120 would get, on an H100. Importing it changes the process and its forks.

pytest -p tests.support.foreign_ptx tests/gpu tests/kernels
python -m tests.support.foreign_ptx benchmarks.compare.ours 8b warm

Triton generates that card's code, with its tiles, products and pipelining, and only the assembling is for
sm_90. It shows values, and not that card's speed.
"""

import os
import runpy
import sys
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from lazyengine_kernels.runtime.cuda_launcher import CudaLauncher
from lazyengine_kernels.runtime.launcher import Target
from tests.support.ptx_for_hopper import assemble_for_hopper

CAPABILITY = 120
MULTIPROCESSORS = 94  # of ZeroGPU's default slice


def _compile(source, target, options, usual=triton.compile):
    compiled = usual(source, target=GPUTarget("cuda", CAPABILITY, 32), options=options)
    return SimpleNamespace(
        metadata=compiled.metadata, asm={"cubin": assemble_for_hopper(compiled.asm["ptx"])}
    )


def _start_launcher(self, driver, stream, target, multiprocessors, *rest, usual=CudaLauncher.__init__):
    usual(self, driver, stream, target, MULTIPROCESSORS, *rest)


os.environ.pop("TRITON_STORE_BINARY_ONLY", None)  # which would drop the PTX
os.environ["BENCHMARK_VARIANT"] = "sm_120's PTX"
triton.compile = _compile
CudaLauncher.__init__ = _start_launcher
Target.shared_bytes = Target(CAPABILITY).shared_bytes
Target.hopper_tiles = False

if __name__ == "__main__":
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
