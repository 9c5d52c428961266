"""Writes a folder that can be uploaded as a ZeroGPU Space."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import json
import os
import re
import shlex
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub.utils import validate_repo_id
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from lazyengine.cli.pins import SpacePins, as_yaml, project_at_url

_PACKAGES = ("lazyengine", "lazyengine_kernels")
_RECORD = "lazyengine-*.dist-info"
_COPY = (*_PACKAGES, _RECORD)
# The Hub installs these itself, and a requirement on one can clash with its choice.
_PREINSTALLED = ("gradio", "huggingface-hub", "spaces")
# The versions that ZeroGPU runs.
_TORCH = "torch>=2.8,<2.12"
# ZeroGPU's other Python, 3.10, gets an older transformers.
_PYTHON = "3.12"
_URL = re.compile(r"([\w.\[\],-]+ @ )?(git\+)?https://[!-~]+")
_OFFERS = {"embed": "Embeddings, at /v1/embeddings.", "score": "A reranker, at /v1/rerank."}

_APP = """\
\"\"\"{offer} The variable MODEL_ID chooses another model.\"\"\"

import os

from lazyengine import LLM, launch

llm = LLM(os.getenv("MODEL_ID") or {model}{keywords})

if __name__ == "__main__":
    launch(llm)
"""

_README = """\
---
title: {title}
emoji: 💬
{platform}
app_file: app.py
{models}---

{text}
"""


@dataclass
class _Needs:
    """What a Space's models add to it. ``keywords`` are further arguments of ``LLM``, after a comma."""

    keywords: str = ""
    offer: str = "A chat, OpenAI's API and an MCP tool."
    torchvision: bool = False
    notes: list[str] = field(default_factory=list)


def write_space(folder: Path, model: str | None, requirement: str | None, update: bool) -> list[str]:
    """Add what ``folder`` lacks, keep what it has, and return notes for its author.

    With ``update``, its copy of the engine is replaced. A mistake raises ValueError before any writing.
    """
    _check(folder, model, requirement)
    _check_copy(folder, update)
    try:
        engine = importlib.metadata.distribution("lazyengine")
    except importlib.metadata.PackageNotFoundError:
        raise ValueError("lazyengine is not installed. Run 'pip install .' in its checkout.") from None
    pins = SpacePins(folder, _PYTHON)
    if conflicts := pins.conflicts(engine):
        listed = "".join(f"\n  {conflict}" for conflict in conflicts)
        raise ValueError(f"These pins in {folder} rule the engine out. Change or remove them:{listed}")
    needs = _judge_models(model, pins)

    folder.mkdir(parents=True, exist_ok=True)
    # A JSON string is also a string in Python and in YAML.
    if model is not None:
        app = _APP.format(model=json.dumps(model), keywords=needs.keywords, offer=needs.offer)
        (folder / "app.py").write_text(app, encoding="utf-8")
    added = _add_front_matter(folder, pins, model)
    _replace_copy(folder, None if requirement else engine)
    needed = [requirement] if requirement else _dependencies(engine)
    _add_requirements(folder, pins, [*needed, "torchvision"] if needs.torchvision else needed, requirement)
    return [*needs.notes, *added, *pins.doubts(engine)]


def upload_commands(folder: Path, update: bool) -> list[str]:
    space = f"YOUR_NAME/{_space_name(folder)}"
    path = os.path.join(os.curdir, folder)  # so that it cannot be taken for an option
    create = [
        "hf",
        "repos",
        "create",
        space,
        "--type",
        "space",
        "--space-sdk",
        "gradio",
        "--flavor",
        "zero-a10g",
    ]
    upload = ["hf", "upload", space, path, ".", "--repo-type", "space", "--exclude", "*.pyc"]
    if not update:
        return [shlex.join(create), shlex.join(upload)]
    # The Hub would keep those files of the old copy that the new one lacks.
    return [shlex.join([*upload, *(word for name in _COPY for word in ("--delete", f"{name}/*"))])]


def _judge_models(model: str | None, pins: SpacePins) -> _Needs:
    """A new app's model is fitted to the GPU. An author's app has its own arguments, which we cannot see."""
    listed = pins.card.get("models") or []
    names = [model] if model else listed if isinstance(listed, list) else [listed]
    needs = _Needs()
    if not names:
        return needs
    # These import torch, which takes seconds.
    from lazyengine.cli.model_needs import find_source, fit_on_zerogpu, needs_torchvision
    from lazyengine.errors import InvalidRequest

    for name in names:
        try:
            source = find_source(str(name))
            needs.torchvision |= needs_torchvision(source)
            fit = fit_on_zerogpu(source, None, "large") if model else None
        except InvalidRequest as error:
            needs.notes.append(f"{name} was not checked for its size or its need of torchvision. {error}")
            continue
        if fit is not None and not fit.backend.traits.generates:
            needs.offer = _OFFERS[fit.backend.traits.task]
        if fit is None or fit.tokens():
            continue
        if not (remedies := fit.remedies()):
            raise ValueError(f"{fit.shortfall()} {fit.advice()}")
        needs.keywords = f", {remedies[0].keywords}"
        needs.notes.append(f"{fit.shortfall()} {fit.advice()} app.py passes {remedies[0].keywords}.")
    return needs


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
    if any(folder.resolve().is_relative_to(_home(package)) for package in _PACKAGES):
        raise ValueError(f"{folder} is inside the engine's own package. Name another folder.")


def _check_copy(folder: Path, update: bool) -> None:
    if not (old := _copy_in(folder)):
        return
    if any(_home(package).parent == folder.resolve() for package in _PACKAGES):
        raise ValueError(f"This command runs on the engine in {folder}. Run it from another folder.")
    if not any(folder.glob(_RECORD)):
        raise ValueError(f"{old[0]} is no copy that new-space made. Move it away.")
    if not update:
        raise ValueError(f"{folder} holds a copy of the engine. To replace it, add --update.")


def _copy_in(folder: Path) -> list[Path]:
    return [path for name in _COPY for path in folder.glob(name)]


def _space_name(folder: Path) -> str:
    return "-".join(re.findall(r"[A-Za-z0-9_]+", folder.resolve().name))[:64].strip("-") or "space"


def _home(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).resolve().parent


def _replace_copy(folder: Path, engine: importlib.metadata.Distribution | None) -> None:
    """The old copy stays until the new one is whole. Without an ``engine`` there is no new one."""
    with tempfile.TemporaryDirectory(dir=folder) as staging:
        new = Path(staging)
        if engine is not None:
            _copy_engine(engine, new)
        for path in _copy_in(folder):
            path.rename(new / f"old-{path.name}")
        for path in _copy_in(new):
            path.rename(folder / path.name)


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
    left_out = (*_PREINSTALLED, "torch")
    return [line for line in lines if canonicalize_name(Requirement(line).name) not in left_out]


def _add_front_matter(folder: Path, pins: SpacePins, model: str | None) -> list[str]:
    """It returns a note, if the author's own gains keys."""
    gradio = importlib.metadata.version("gradio")
    platform = {"sdk": "gradio", "sdk_version": gradio, "python_version": pins.python}
    missing = {key: value for key, value in platform.items() if key not in pins.card}
    if not pins.card:
        readme = _README.format(
            title=json.dumps(_space_name(folder) if model is None else model.rpartition("/")[2]),
            platform="\n".join(as_yaml(missing)),
            models="" if model is None else f"models:\n- {json.dumps(model)}\n",
            text="\n".join(pins.readme) or "A ZeroGPU Space that runs on lazyengine.",
        )
        (folder / "README.md").write_text(readme, encoding="utf-8")
    elif missing:
        listed = ", ".join(as_yaml(missing))
        if (lines := pins.readme_with(missing)) is None:
            return [f"Add {listed} to the front matter of README.md."]
        (folder / "README.md").write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        return [f"The front matter of README.md has gained {listed}."]
    return []


def _add_requirements(folder: Path, pins: SpacePins, needed: list[str], engine_url: str | None) -> None:
    """pip meets every line on a project, so a loose one of the author's can stay beside ours.

    It cannot meet two URLs, so ``engine_url`` takes the place of an earlier one.
    """
    engines = {"lazyengine", project_at_url(engine_url)} - {None} if engine_url else set()
    entries = re.split(r"(?<!\\)\n", "\n".join(pins.lines)) if pins.lines else []  # a backslash continues one
    kept = [
        entry
        for entry in entries
        if entry.strip() == engine_url or project_at_url(entry.replace("\\\n", "")) not in engines
    ]
    torch = [] if pins.names("torch") else [_TORCH]  # ZeroGPU may have come to run a newer one
    lines = [*kept, *torch, *filter(pins.lacks, needed)]
    (folder / "requirements.txt").write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
