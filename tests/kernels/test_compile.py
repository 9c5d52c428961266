import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import lazyengine_kernels

SHARED_BYTES = {"80": 166_912, "89": 101_376, "90": 232_448, "120": 101_376}


@pytest.mark.parametrize(("capability", "limit"), SHARED_BYTES.items())
def test_every_kernel_compiles_and_fits(capability, limit):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    root = Path(__file__).parents[2]
    environment["PYTHONPATH"] = os.pathsep.join([str(root), str(root / "kernels")])
    command = [sys.executable, Path(__file__).with_name("compile_for.py"), capability]
    report = json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)

    source = "".join(path.read_text() for path in Path(lazyengine_kernels.__file__).parent.rglob("*.py"))
    launched = set(re.findall(r"launcher\(\s*(_\w+),", source))
    hopper_only = set() if capability == "90" else {"_persistent_matmul", "_persistent_fp8_matmul"}
    from_sm_89 = {"_fp8_quantize", "_fp8_matmul"} if capability == "80" else set()
    assert {name for name, _, _ in report[capability]} == launched - hopper_only - from_sm_89
    assert all(size > 0 and shared <= limit for _, shared, size in report[capability]), report[capability]
