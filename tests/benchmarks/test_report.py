"""The pages show the results, and a new run replaces just the figures that it measured."""

import json
import shutil

import pytest

from benchmarks.report.__main__ import PAGES, RESULTS, ROOT, TIMELINE, update
from benchmarks.report.regressions import regressions
from benchmarks.report.tables import CARD, TABLES
from benchmarks.support.records import read_records, select

FILES = (*PAGES, TIMELINE, RESULTS)


@pytest.fixture
def root(tmp_path):
    """A copy of the results and of what is made from them."""
    for name in FILES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    return tmp_path


def contents(root):
    return {name: (root / name).read_text(encoding="utf-8") for name in FILES}


def write_run(path, *values, subject="lazyengine 8b", figure="cold_first_s", card=CARD, code="checkout"):
    """One record for each value, as from so many processes."""
    record = {"subject": subject, "figure": figure, "card": card, "code": code}
    record |= {"host": "7 cores", "software": {"torch": "9.9"}}
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(record | {"value": value}) + "\n" for value in values))
    return path


def test_the_pages_are_what_the_script_makes_of_the_results(root):
    update(root, [])
    assert contents(root) == contents(ROOT), "run python -m benchmarks.report"


def test_each_table_stands_once_and_has_rows():
    pages = "".join(contents(ROOT)[page] for page in PAGES)
    assert {name: pages.count(f"<!-- table: {name} -->") for name in TABLES} == dict.fromkeys(TABLES, 1)
    assert "|---|\n<!-- end -->" not in pages


def test_new_records_replace_those_of_their_figure_and_no_others(root):
    before = read_records([root / RESULTS])
    first = write_run(root / "first.jsonl", 7.0)
    write_run(root / "more" / "second.jsonl", 5.0, 9.5)
    update(root, [first, root / "more", first])

    after = read_records([root / RESULTS])
    new = select(after, "lazyengine 8b", "cold_first_s")
    old = select(before, "lazyengine 8b", "cold_first_s")
    assert sorted(record["value"] for record in new) == [5.0, 7.0, 9.5]
    assert [record for record in after if record not in new] == [each for each in before if each not in old]

    pages = contents(root)
    cell = "| Cold first token, s | 7.00 (5.00 to 9.50) |"
    assert pages["README.md"].count(cell) == 1
    assert pages["docs/performance.md"].count(cell) == 3  # beside the peers, a slow host and the presets
    assert f"| Checkout | {CARD}, 7 cores | torch 9.9 |" in pages["docs/performance.md"]


def test_a_figure_of_a_release_is_marked(root):
    update(root, [write_run(root / "run.jsonl", 7.0, code="release 3.0")])
    assert "| Cold first token, s | 7.00† |" in contents(root)["README.md"]


def test_a_cpu_run_leaves_the_gpus_figure_alone(root):
    update(root, [write_run(root / "run.jsonl", 7.0, card=None)])
    assert contents(root)["README.md"] == contents(ROOT)["README.md"]


def test_another_card_and_an_empty_folder_are_refused_and_change_nothing(root):
    with pytest.raises(SystemExit, match="records from the NVIDIA T4"):
        update(root, [write_run(root / "run.jsonl", 7.0, card="NVIDIA T4")])
    with pytest.raises(SystemExit, match="no records"):
        update(root, [root / "docs"])
    assert contents(root) == contents(ROOT)


@pytest.mark.parametrize(
    ("figure", "value", "card", "count"),
    [
        ("rate", 96.9, CARD, 1),
        ("rate", 97.1, CARD, 0),
        ("rate", 150.0, CARD, 0),
        ("cold_first_s", 103.1, CARD, 1),
        ("cold_first_s", 50.0, CARD, 0),
        ("cold_first_s", 200.0, None, 0),
    ],
)
def test_a_regression_is_over_3_percent_the_wrong_way_on_one_card(tmp_path, figure, value, card, count):
    before = read_records([write_run(tmp_path / "before.jsonl", 100.0, figure=figure)])
    now = read_records([write_run(tmp_path / "now.jsonl", value, figure=figure, card=card)])
    assert list(regressions(before, now)) == [f"lazyengine 8b {figure}: 100 became {value:g}"] * count
