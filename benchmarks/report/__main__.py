"""Merges benchmarks' records into the results, and fills the pages from the results.

python -m benchmarks.report [FILE.jsonl | FOLDER] ...

New records replace all older ones of the same figure, so name the files of all your processes at once.
"""

import json
import re
import sys
from pathlib import Path

from benchmarks.report.markdown import render, render_setups
from benchmarks.report.tables import CARD, TABLES, limit_records
from benchmarks.report.timeline import draw_timeline
from benchmarks.support.card import SIZES
from benchmarks.support.records import read_records

ROOT = Path(__file__).parents[2]
RESULTS = "benchmarks/results/records.jsonl"
PAGES = ("README.md", "docs/performance.md")
TIMELINE = "docs/cold-lease.svg"
_TABLE = re.compile(r"^<!-- table: (\S+) -->\n.*?^<!-- end -->$", re.M | re.S)


def merge(old: list[dict], new: list[dict]) -> list[dict]:
    def key(record: dict) -> tuple[str, str, str]:
        return record["card"] or "", record["subject"], record["figure"]

    replaced = set(map(key, new))
    return sorted([record for record in old if key(record) not in replaced] + new, key=key)


def fill(page: str, records: list[dict]) -> str:
    """Rewrite what stands between each `<!-- table: NAME -->` and its `<!-- end -->`."""
    limits = [record for shape in SIZES for record in limit_records(shape, CARD)]

    def replace(match: re.Match) -> str:
        name = match[1]
        if name == "setups":
            text = render_setups(records)
        else:
            text = render(TABLES[name], _on(TABLES[name].card, records) + limits)
        return f"<!-- table: {name} -->\n{text}\n<!-- end -->"

    return _TABLE.sub(replace, page)


def update(root: Path, paths: list[Path]) -> None:
    """It writes nothing unless it can write everything."""
    new = read_records(paths)
    if paths and not new:
        sys.exit("There are no records there. A folder's files have to end in .jsonl.")
    if others := {record["card"] for record in new} - {CARD, None}:
        sys.exit(f"The tables show the {CARD} and the CPU, but there are records from the {min(others)}.")
    records = merge(read_records([root / RESULTS]), new)
    files = {page: fill((root / page).read_text(encoding="utf-8"), records) for page in PAGES}
    files[TIMELINE] = draw_timeline(_on(CARD, records), CARD)
    files[RESULTS] = "".join(json.dumps(record) + "\n" for record in records)
    for name, text in files.items():
        (root / name).write_text(text, encoding="utf-8")
    print(f"Merged {len(new)} records. The results hold {len(records)}.")


def _on(card: str | None, records: list[dict]) -> list[dict]:
    return [record for record in records if record["card"] == card]


if __name__ == "__main__":
    update(ROOT, [Path(name) for name in sys.argv[1:]])
