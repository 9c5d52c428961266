"""Writes records as Markdown tables. A row or column with no record is left out."""

from benchmarks.report.tables import Row, Table
from benchmarks.support.records import median_value, select


def render(table: Table, records: list[dict]) -> str:
    found = {
        (row, heading): select(records, subject, row.figure)
        for row in table.rows
        for heading, subject in table.columns.items()
    }
    headings = [heading for heading in table.columns if any(found[row, heading] for row in table.rows)]
    rows = [row for row in table.rows if any(found[row, heading] for heading in headings)]
    body = [[row.label, *(_cell(row, found[row, heading]) for heading in headings)] for row in rows]
    return _grid([table.title, *headings], body)


def render_setups(records: list[dict]) -> str:
    """The machines and the software that the records come from."""
    setups: dict[tuple[str, str], set[str]] = {}
    for record in records:
        machine = ", ".join(filter(None, [record["card"], record["host"]]))
        versions = setups.setdefault((record["code"].capitalize() + _mark(record), machine), set())
        versions.update(f"{package} {version}" for package, version in record["software"].items())
    body = [[*setup, ", ".join(sorted(versions))] for setup, versions in sorted(setups.items())]
    return _grid(["lazyengine", "Machine", "Software, where recorded"], body)


def _cell(row: Row, records: list[dict]) -> str:
    """The median over processes, and their range if they differ."""
    if not records:
        return ""
    values = [record["value"] for record in records]
    low, high = row.show(min(values)), row.show(max(values))
    text = row.show(median_value(records))
    if low != high:
        text += f" ({low} to {high})"
    return text + _mark(records[0])


def _mark(record: dict) -> str:
    """A dagger for what was measured for a release, and not on the code as it is since."""
    return "†" if record.get("code", "").startswith("release") else ""


def _grid(header: list[str], body: list[list[str]]) -> str:
    first, *others = [f"| {' | '.join(cells)} |" for cells in [header, *body]]
    return "\n".join([first, "|---" * len(header) + "|", *others])
