"""Runs the PTX that ZeroGPU's sm_120 would get, on an H100. Importing it changes the process and its forks.

pytest -p tests.support.foreign_ptx tests/gpu tests/kernels
python -m tests.support.foreign_ptx benchmarks.compare.ours 8b warm

Triton generates that card's code, with its tiles, products and pipelining, and only the assembling is for
sm_90. An instruction that Hopper lacks fails there by name. It shows values, and not that card's speed.
"""

import os
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from lazyengine_kernels.runtime.cuda_launcher import CudaLauncher
from lazyengine_kernels.runtime.launcher import Target

CAPABILITY = 120
MULTIPROCESSORS = 94  # of ZeroGPU's default slice
# Only the newest assembler reads the version of PTX that sm_120 gets.
_PTXAS = max(Path(triton.__file__).parent.glob("backends/nvidia/bin/ptxas*"))
_PAIRED_FLOATS = re.compile(r"\b((?:add|sub|mul|fma)(?:\.\w+)*?)\.f32x2\s+([^;]+);")


def _in_two_halves(match):
    """Blackwell's arithmetic on a pair of floats, as two instructions that round the same."""
    result, *operands = (word.strip() for word in match[2].split(","))
    lines = [".reg .b64 both", ".reg .f32 lo<3>, hi<3>"]
    for place, operand in enumerate(operands):
        lines += [f"mov.b64 both, {operand}", f"mov.b64 {{lo{place}, hi{place}}}, both"]
    for half in ("lo", "hi"):
        lines.append(
            f"{match[1]}.f32 {half}0, " + ", ".join(f"{half}{place}" for place in range(len(operands)))
        )
    lines.append(f"mov.b64 {result}, {{lo0, hi0}}")
    return "{ " + "; ".join(lines) + "; }"


def assemble_for_hopper(ptx):
    ptx, targets = re.subn(r"\.target sm_\w+", ".target sm_90a", ptx)
    assert targets == 1 and "wgmma" not in ptx
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(_PAIRED_FLOATS.sub(_in_two_halves, ptx))
        subprocess.run([_PTXAS, "--gpu-name=sm_90a", source, "-o", binary], check=True)
        return binary.read_bytes()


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
