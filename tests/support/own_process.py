"""A pytest plugin for the folders whose tests need a pytest process of their own.

They call `simulate()`, which has to come before `spaces` or Gradio is imported and changes the process for
good. pyproject.toml loads this ahead of every conftest.py, since most of those import Gradio.
"""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

TESTS = Path(__file__).resolve().parents[1]
FOLDERS = (TESTS / "zerogpu", TESTS / "simulator_in_process")  # the Makefile has a command for each


def pytest_load_initial_conftests(early_config):
    arguments = early_config.known_args_namespace.file_or_dir or ["."]
    paths = [(early_config.invocation_params.dir / name.partition("::")[0]).resolve() for name in arguments]
    for folder in FOLDERS:
        inside = [path.is_relative_to(folder) for path in paths if path.exists()]
        if not any(inside):
            continue
        if not all(inside):
            raise pytest.UsageError(
                f"tests/{folder.name} cannot run with other tests, because simulate() changes its process "
                f"for good. Run `pytest tests/{folder.name}` by itself, or `make test` for everything."
            )
        os.environ["LAZYENGINE_DEVICE"] = "cpu"


def pytest_ignore_collect(collection_path):
    """pytest does not ask about a path that the command names."""
    return True if collection_path.resolve() in FOLDERS else None


def use_private_tmpdir(config):
    """Give this process and its children a temporary folder that nothing else writes to, and return it."""
    folder = tempfile.mkdtemp(prefix="pytest-private-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    tempfile.tempdir = os.environ["TMPDIR"] = folder
    return Path(folder)


def leftovers(pattern):
    return list(Path(tempfile.gettempdir()).glob(pattern))
