"""The package as a user gets it: installed from a wheel or a git URL, away from this checkout."""

import ast
import importlib.metadata
import importlib.util
import json
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch

from tests.support.tiny import save_tiny

ROOT = Path(__file__).parents[2]
PACKAGES = ("lazyengine", "kernels/lazyengine_kernels")
SCRIPT = """
import json, sys
import lazyengine, lazyengine_kernels

llm = lazyengine.LLM(sys.argv[1])
(output,) = llm.generate("Hello there", lazyengine.SamplingParams(temperature=0, max_tokens=4))
homes = [lazyengine.__file__, lazyengine_kernels.__file__]
print(json.dumps([homes, output.prompt_token_ids, output.outputs[0].token_ids]))
"""


def run(*command, cwd):
    # Inside a git hook, git's variables would point every command at this checkout.
    inherited = {k: v for k, v in os.environ.items() if k != "PYTHONPATH" and not k.startswith("GIT_")}
    environment = inherited | {"LAZYENGINE_DEVICE": "cpu"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the files as they are now, committed here or not."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("lazyengine", "kernels"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for file in (ROOT / "pyproject.toml", ROOT / "README.md", ROOT / ".gitignore", *ROOT.glob("LICENSE*")):
        shutil.copy(file, folder)
    git = ("git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for command in (("init",), ("add", "."), ("commit", "-m", "Add everything")):
        run(*git, *command, cwd=folder)
    return folder


@pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("build", "hatchling", "pip"))),
    reason="needs pip and the dev extra",
)
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_answers(route, source, tmp_path):
    home = tmp_path / "environment"
    venv.create(home, symlinks=os.name != "nt")
    paths = sysconfig.get_paths(vars={"base": home, "platbase": home})
    # A folder named in a .pth file lends its packages but not its own .pth files: no editable install.
    Path(paths["purelib"], "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    python, command = (Path(paths["scripts"], name) for name in ("python", "lazyengine"))
    target = f"git+{source.as_uri()}"
    if route == "wheel":  # by way of a source distribution
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source, cwd=tmp_path)
        (target,) = tmp_path.glob("*.whl")
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed", "--no-compile")
    run(python, "-m", "pip", "install", *offline, target, cwd=tmp_path)

    model = save_tiny(tmp_path / "model", tokenizer=True, tie_word_embeddings=False)
    homes, prompt, answer = json.loads(run(python, "-c", SCRIPT, "model", cwd=tmp_path))
    assert [Path(file).parent.parent for file in homes] == [Path(paths["purelib"])] * 2
    assert prompt + answer == model.generate(torch.tensor([prompt]), max_new_tokens=4)[0].tolist()
    assert "simulate" in run(command, "--help", cwd=tmp_path)


def imports(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_every_import_is_a_declared_dependency():
    def canonical(name):
        return re.sub(r"[-_.]+", "-", name).lower()

    listed = re.search(r"^dependencies = \[(.*?)^\]", (ROOT / "pyproject.toml").read_text(), re.M | re.S)
    declared = {canonical(name) for name in re.findall(r'^ *"([\w.-]+)', listed[1], re.M)}
    files = [file for package in PACKAGES for file in (ROOT / package).rglob("*.py")]
    foreign = {name for file in files for name in imports(file)} - sys.stdlib_module_names
    provided = {name.replace("-", "_") for name in declared}  # some are not installed on every system
    for distribution in importlib.metadata.distributions():
        if canonical(distribution.name) in declared:
            provided |= {file.parts[0].removesuffix(".py") for file in distribution.files}
    assert "torch" in foreign
    assert foreign - provided == {"lazyengine", "lazyengine_kernels", "peft", "ray"}
    # Only for a model that transformers itself loaded, in an app that already had PEFT.
    assert {file.name for file in files if "peft" in imports(file)} == {"_peft.py"}
    needing_the_extra = {file.name for file in files if "ray" in imports(file)}
    assert needing_the_extra == {
        "ray.py",
        "ray_app.py",
        "application.py",
        "cluster.py",
        "replica.py",
        "router.py",
    }
