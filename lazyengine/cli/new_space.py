"""Writes a folder that can be uploaded as a ZeroGPU Space."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import json
import os
import re
import shlex
import shutil
from pathlib import Path

from huggingface_hub.utils import validate_repo_id

_PACKAGES = ("lazyengine", "lazyengine_kernels")
# The Hub installs these itself, and a requirement on one can clash with its choice.
_PREINSTALLED = ("gradio", "huggingface-hub", "spaces")
# The versions that ZeroGPU runs.
_TORCH = "torch>=2.8,<2.12"
_URL = re.compile(r"([\w.\[\],-]+ @ )?(git\+)?https://[!-~]+")

_APP = """\
\"\"\"A chat, OpenAI's API and an MCP tool. The variable MODEL_ID chooses another model.\"\"\"

import os

from lazyengine import LLM, launch

llm = LLM(os.getenv("MODEL_ID") or {model})

if __name__ == "__main__":
    launch(llm)
"""

_README = """\
---
title: {title}
emoji: 💬
sdk: gradio
sdk_version: {gradio}
app_file: app.py
{models}---

A ZeroGPU Space that runs on lazyengine.
"""


def write_space(folder: Path, model: str | None, requirement: str | None) -> None:
    """Add what ``folder`` lacks, and keep what it has. A mistake raises ValueError before any writing."""
    _check(folder, model, requirement)
    try:
        engine = importlib.metadata.distribution("lazyengine")
    except importlib.metadata.PackageNotFoundError:
        raise ValueError("lazyengine is not installed. Run 'pip install .' in its checkout.") from None
    folder.mkdir(parents=True, exist_ok=True)
    # A JSON string is also a string in Python and in YAML.
    if model is not None:
        (folder / "app.py").write_text(_APP.format(model=json.dumps(model)), encoding="utf-8")
    if not (folder / "README.md").exists():
        readme = _README.format(
            title=json.dumps(_space_name(folder) if model is None else model.rpartition("/")[2]),
            gradio=json.dumps(importlib.metadata.version("gradio")),
            models="" if model is None else f"models:\n- {json.dumps(model)}\n",
        )
        (folder / "README.md").write_text(readme, encoding="utf-8")
    if requirement is None:
        _copy_engine(engine, folder)
    _add_requirements(folder / "requirements.txt", [requirement] if requirement else _dependencies(engine))


def upload_commands(folder: Path) -> list[str]:
    space = f"YOUR_NAME/{_space_name(folder)}"
    path = os.path.join(os.curdir, folder)  # so that it cannot be taken for an option
    commands = [
        ["hf", "repos", "create", space, "--type", "space", "--space-sdk", "gradio", "--flavor", "zero-a10g"],
        ["hf", "upload", space, path, ".", "--repo-type", "space", "--exclude", "*.pyc"],
    ]
    return [shlex.join(command) for command in commands]


def _check(folder: Path, model: str | None, requirement: str | None) -> None:
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file. Name a folder.")
    if (folder / "app.py").exists() and model is not None:
        raise ValueError(f"{folder} has an app.py. Leave out --model to keep it, or name a new folder.")
    if not (folder / "app.py").exists() and model is None:
        raise ValueError("Name the model with --model, such as Qwen/Qwen3-4B-Instruct-2507.")
    if model is not None:
        try:
            validate_repo_id(model)
        except ValueError:
            raise ValueError(
                f"--model {model!r} is no Hub id. A Space cannot see your folders: upload the model first."
            ) from None
    if requirement is not None and not _URL.fullmatch(requirement):
        raise ValueError(f"--requirement {requirement!r} is no https:// or git+https:// URL.")
    if old := [path.name for name in (*_PACKAGES, "lazyengine-*.dist-info") for path in folder.glob(name)]:
        raise ValueError(f"{folder} holds a copy of the engine. To replace it, delete {', '.join(old)}.")
    if any(folder.resolve().is_relative_to(_home(package)) for package in _PACKAGES):
        raise ValueError(f"{folder} is inside the engine's own package. Name another folder.")


def _space_name(folder: Path) -> str:
    return "-".join(re.findall(r"[A-Za-z0-9_]+", folder.resolve().name))[:64].strip("-") or "space"


def _home(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).resolve().parent


def _copy_engine(engine: importlib.metadata.Distribution, folder: Path) -> None:
    for package in _PACKAGES:
        shutil.copytree(_home(package), folder / package, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    # With this the copy knows its version, as an installed one does.
    record = folder / f"lazyengine-{engine.version}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(engine.read_text("METADATA") or "", encoding="utf-8")
    for file in engine.files or ():
        if file.parts[1:2] == ("licenses",):
            (record / file.name).write_bytes(file.read_binary())


def _dependencies(engine: importlib.metadata.Distribution) -> list[str]:
    lines = [line for line in engine.requires or () if "extra ==" not in line]
    return [line for line in lines if _project(line) not in (*_PREINSTALLED, "torch")]


def _add_requirements(file: Path, needed: list[str]) -> None:
    lines = file.read_text(encoding="utf-8").splitlines() if file.exists() else []
    named = {_project(line) for line in lines}
    lines += [line for line in (_TORCH, *needed) if _project(line) not in named]
    file.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def _project(requirement: str) -> str:
    """The name that a requirement starts with, or all of it if it is a bare URL."""
    name = re.match(r"[\w.-]+(?![\w.+:-])", requirement)
    return re.sub(r"[-_.]+", "-", name[0]).lower() if name else requirement
