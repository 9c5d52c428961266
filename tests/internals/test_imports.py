"""What is imported and checked in a fresh process. `spaces` decides on import whether it is on ZeroGPU."""

import importlib.metadata
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SPACES_LACKS = f"with spaces {importlib.metadata.version('spaces')}, which lacks "

ON_ZEROGPU = """
import importlib, json, sys
import lazyengine.testing

lazyengine.testing.simulate()
import gradio
from spaces.zero import api, client, wrappers

def without(owner, name):
    value, outcomes = getattr(owner, name), []
    delattr(owner, name)
    for start in (lambda: importlib.reload(lazyengine), lambda: lazyengine.LLM(sys.argv[1]).close()):
        try:
            start()
            outcomes.append("started")
        except lazyengine.LazyEngineError as error:
            outcomes.append(str(error))
    setattr(owner, name, value)
    return outcomes

names = [(wrappers, "forked"), (client, "get_duration_seconds"), (api, "sse_stream")]
names.append((gradio.queueing.Queue, "log_message"))
print(json.dumps({name: without(owner, name) for owner, name in names}))
"""

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="the simulator needs Linux")


def python(code, *arguments, first_on_path=()):
    paths = os.pathsep.join(map(str, (*first_on_path, ROOT, ROOT / "kernels")))
    env = os.environ | {"LAZYENGINE_DEVICE": "cpu", "PYTHONPATH": paths}
    return subprocess.run([sys.executable, "-c", code, *arguments], env=env, capture_output=True, text=True)


@linux_only
def test_zerogpu_checks_the_engines_names_and_not_the_simulators(models):
    run = python(ON_ZEROGPU, models / "parrot")
    assert run.returncode == 0, run.stderr
    outcomes = json.loads(run.stdout.splitlines()[-1])
    for module, name in (("wrappers", "forked"), ("client", "get_duration_seconds")):
        at_import, at_build = outcomes[name]
        assert f"{SPACES_LACKS}spaces.zero.{module}:{name}." in at_import
        assert at_build == at_import
    assert outcomes["sse_stream"] == ["started", "started"]
    at_import, at_build = outcomes["log_message"]
    assert at_import == "started"
    assert "which lacks gradio.queueing:Queue.log_message." in at_build


@linux_only
def test_simulate_refuses_a_spaces_whose_names_have_changed(tmp_path):
    shutil.copytree(Path(importlib.util.find_spec("spaces").origin).parent, tmp_path / "spaces")
    wrappers = tmp_path / "spaces" / "zero" / "wrappers.py"
    wrappers.write_text(re.sub(r"(?<![.\w])(forked|release)\b", r"new_\1", wrappers.read_text()))
    run = python("import lazyengine.testing as t; t.simulate()", first_on_path=[tmp_path])
    assert f"{SPACES_LACKS}spaces.zero.wrappers:forked, release in spaces.zero.wrappers." in run.stderr


@pytest.mark.parametrize(
    "code",
    [
        "import lazyengine, lazyengine.testing, lazyengine.cli.main",
        pytest.param(
            "from lazyengine.serve.ray_app import build; build({'models': [{'model': 'a'}]})",
            marks=pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the extra `ray`"),
        ),
    ],
    ids=["package", "ray"],
)
def test_it_imports_neither_spaces_nor_gradio_nor_torch(code):
    run = python(f"{code}; import sys; print(sorted({{'spaces', 'gradio', 'torch'}} & set(sys.modules)))")
    assert run.stdout == "[]\n", run.stderr
