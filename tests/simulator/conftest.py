import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def python(tmp_path):
    """Starts Python with its output piped, and with `tmp_path / "tmp"` for its temporary files."""
    (tmp_path / "tmp").mkdir()
    started = []

    def start(*arguments, **env):
        env = {
            **os.environ,
            "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'kernels'}",
            "TMPDIR": str(tmp_path / "tmp"),
            "LAZYENGINE_DEVICE": "cpu",
            "COLUMNS": "200",
            **env,
        }
        command = [sys.executable, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        started.append(subprocess.Popen(command, env=env, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()
        process.stdout.close()
