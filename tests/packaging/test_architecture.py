"""The walk through the code in docs/architecture.md names only things that exist."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
WALK = PAGE[PAGE.index("**Once, in the main process**") : PAGE.index("## Layout")]


def test_its_files_exist():
    paths = re.findall(r"`(kernels:)?([\w/]+\.py|[\w/]+/)`", WALK)
    homes = {"": ROOT / "lazyengine", "kernels:": ROOT / "kernels" / "lazyengine_kernels"}
    assert len(paths) > 30
    assert [path for package, path in paths if not (homes[package] / path).exists()] == []


def test_its_classes_and_methods_exist():
    files = [file for package in ("lazyengine", "kernels") for file in (ROOT / package).rglob("*.py")]
    source = "\n" + "\n".join(file.read_text(encoding="utf-8") for file in files)
    bodies = {body.partition("(")[0].partition(":")[0]: body for body in source.split("\nclass ")}
    names = re.findall(r"`([A-Z]\w+)(?:\.(\w+))?`", WALK)
    assert len(names) > 30
    assert [kind for kind, _ in names if kind not in bodies] == []
    assert [(kind, method) for kind, method in names if method and f"def {method}(" not in bodies[kind]] == []
