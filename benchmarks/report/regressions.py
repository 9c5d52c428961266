"""Lists the tables' rates, times and sizes that are over 3% worse than in other records, and fails if any is.

git show REVISION:benchmarks/results/records.jsonl > /tmp/before.jsonl
python -m benchmarks.report.regressions /tmp/before.jsonl

Hosts differ by more than that, so run both checkouts on one machine before you blame the code.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.report.__main__ import RESULTS, ROOT
from benchmarks.report.tables import TABLES
from benchmarks.support.records import median_value, read_records, select

TOLERANCE = 0.03


def is_worse(figure: str, before: float, now: float) -> bool:
    if "rate" in figure or figure.endswith("_per_s"):
        return now < before * (1 - TOLERANCE)
    return figure.endswith(("_s", "_ms", "_bytes", "_gib")) and now - before > abs(before) * TOLERANCE


def regressions(before: list[dict], now: list[dict]) -> Iterator[str]:
    cells = {
        (table.card, subject, row.figure): None
        for table in TABLES.values()
        for subject in table.columns.values()
        for row in table.rows
    }
    for card, subject, figure in cells:
        old, new = ([r for r in select(each, subject, figure) if r["card"] == card] for each in (before, now))
        if old and new and is_worse(figure, median_value(old), median_value(new)):
            yield f"{subject} {figure}: {median_value(old):g} became {median_value(new):g}"


if __name__ == "__main__":
    found = regressions(read_records([Path(sys.argv[1])]), read_records([ROOT / RESULTS]))
    sys.exit("\n".join(found) or None)
