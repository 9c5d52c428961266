"""Records, targets, and benchmarks that start each other."""

import importlib.metadata
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from benchmarks.support.records import Figures, read_records
from benchmarks.support.targets import Targets
from benchmarks.support.turns import exit_if_failed, start, take_turns

ROOT = Path(__file__).parents[2]
BENCHMARK = """
import sys
from benchmarks.support.records import Figures
from benchmarks.support.turns import await_turn

value = float(sys.argv[1])
await_turn()
Figures("toy").emit("rate", value)
"""


@pytest.mark.parametrize("name", ["new/run.jsonl", "new/folder"])
def test_records_are_added_to_the_named_file_or_folder(name, tmp_path, monkeypatch):
    monkeypatch.setenv("BENCHMARK_RECORDS", str(tmp_path / name))
    monkeypatch.setenv("LAZYENGINE_DEVICE", "cpu")
    Figures("toy").emit("rate", 5)
    Figures("toy").emit_median("rate", [1, 9, 2])
    first, second = read_records([tmp_path / name])
    assert (first["subject"], first["figure"], first["value"], first["card"]) == ("toy", "rate", 5, None)
    assert (second["value"], second["runs"]) == (2, [1, 9, 2])
    assert first["software"]["torch"] == importlib.metadata.version("torch")


def test_only_missed_targets_fail():
    targets = Targets()
    targets.check("fast", 200, least=180)
    targets.check("soon", 0.9, most=0.95)
    targets.exit_if_missed()
    targets.check("slow", 170, least=180)
    targets.check("late", 1.0, most=0.95)
    with pytest.raises(SystemExit, match=r"^Missed: slow, late$"):
        targets.exit_if_missed()


def test_processes_measure_in_order_and_one_that_fails_to_load_stops_no_other(tmp_path, monkeypatch):
    (tmp_path / "toy_benchmark.py").write_text(BENCHMARK)
    monkeypatch.chdir(tmp_path)
    variables = {"PYTHONPATH": str(ROOT), "BENCHMARK_RECORDS": "run.jsonl", "LAZYENGINE_DEVICE": "cpu"}
    processes = [start("toy_benchmark", value, **variables) for value in ("3", "broken", "1")]
    assert [record["value"] for record in take_turns(processes)] == [3, 1]
    assert [record["value"] for record in read_records([tmp_path])] == [3, 1]
    with pytest.raises(SystemExit, match=r"^Failed: toy_benchmark broken$"):
        exit_if_failed(processes)


def test_the_benchmarks_that_are_started_or_documented_exist():
    files = [*ROOT.glob("benchmarks/**/*.py"), *ROOT.glob("docs/*.md")]
    text = "".join(file.read_text(encoding="utf-8") for file in files)
    modules = set(re.findall(r'(?:-m |")(benchmarks\.[\w.]*\w)', text))
    assert "benchmarks.compare.ours" in modules
    assert [module for module in modules if find_spec(module) is None] == []
