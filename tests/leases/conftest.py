import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture
def python(tmp_path):
    """Runs Python to its end, checks that it succeeded and left no file behind, and returns its output."""
    (scratch := tmp_path / "tmp").mkdir()
    root = HERE.parents[1]
    path = os.pathsep.join(map(str, (root, root / "kernels", root / "tests")))
    env = {**os.environ, "PYTHONPATH": path, "TMPDIR": str(scratch), "LAZYENGINE_DEVICE": "cpu"}

    def run(*arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run([sys.executable, *map(str, arguments)], env=env, timeout=580, **pipes)
        assert done.returncode == 0, done.stdout
        assert not [*scratch.glob("zerogpu-*"), *scratch.glob("lazyengine-job-*")]
        return done.stdout

    return run


@pytest.fixture
def scenarios(python):
    """Runs files of scenarios/ in a pytest of their own, because `simulate()` changes a process for good."""

    def run(*names):
        files = [HERE / "scenarios" / f"{name}.py" for name in names]
        python(
            "-m", "pytest", "-q", "--noconftest", "-p", "tests.leases.rig", "-p", "no:cacheprovider", *files
        )

    return run
