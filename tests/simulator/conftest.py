import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def eventually():
    """Waits for a condition that another process brings about, and returns its value."""

    def wait(condition):
        deadline = time.monotonic() + 60
        while not (value := condition()):
            assert time.monotonic() < deadline, "the condition never came true"
            time.sleep(0.01)
        return value

    return wait


@pytest.fixture(scope="session")
def running():
    def check(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return check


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
