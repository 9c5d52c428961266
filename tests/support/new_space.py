"""Runs `new-space`, and makes the folders that authors bring to it."""

import importlib.metadata

import pytest
from typer.testing import CliRunner

from lazyengine.cli.main import cli

NEEDS_INSTALLING = pytest.mark.skipif(
    not any(importlib.metadata.distributions(name="lazyengine")), reason="needs lazyengine installed"
)


def new_space(*arguments):
    return CliRunner().invoke(cli, ["new-space", *map(str, arguments)])


URL = "https://example.com/lazyengine.whl"


def own_app(folder, requirements="", card=None, encoding="utf-8"):
    (folder / "app.py").write_text("")
    (folder / "requirements.txt").write_bytes(requirements.encode(encoding))
    if card is not None:
        (folder / "README.md").write_bytes(f"---\r\n{card}\r\n---\r\nMine\r\n".encode("utf-8-sig"))
    return folder


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
