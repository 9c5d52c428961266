"""A record is one figure as one process measured it, with the machine and the software.

Its ``subject`` is what was measured, as in "lazyengine 8b:fp8" or "vLLM 1b". Its ``card`` is None on a CPU.
"""

import contextlib
import datetime
import importlib.metadata
import json
import os
import platform
import re
import statistics
from collections.abc import Iterable
from pathlib import Path

from benchmarks.support.card import card_name

PACKAGES = ("torch", "triton", "transformers", "spaces", "vllm")


class Figures:
    """Emits one subject's records. Build it before timing anything: it runs nvidia-smi."""

    def __init__(self, subject: str) -> None:
        # Figures from another card's code, or from a slow host, must not replace the usual records.
        self.subject = ", ".join(filter(None, [subject, os.environ.get("BENCHMARK_VARIANT")]))
        self.card = card_name()
        self._setup = {
            "card": self.card,
            "host": _host(name_processor=self.card is None),
            "code": f"checkout of {datetime.date.today()}",
            "software": _versions(),
        }
        self._file = None
        if destination := os.environ.get("BENCHMARK_RECORDS"):
            path = Path(destination)
            self._file = path if path.suffix == ".jsonl" else path / "records.jsonl"
            self._file.parent.mkdir(parents=True, exist_ok=True)

    def emit(self, figure: str, value: float, **notes: object) -> None:
        record = {"subject": self.subject, "figure": figure, "value": round(value, 4), **notes}
        print(json.dumps(record), flush=True)
        if self._file is not None:
            with self._file.open("a", encoding="utf-8") as file:
                file.write(json.dumps(record | self._setup) + "\n")

    def emit_median(self, figure: str, values: list[float], **notes: object) -> float:
        """``values`` are those of several calls in this process."""
        median = statistics.median(values)
        self.emit(figure, median, runs=[round(value, 4) for value in values], **notes)
        return median


def read_records(paths: Iterable[Path]) -> list[dict]:
    """From files, and from the .jsonl files in folders. A file that is named twice counts once."""
    files = set()
    for path in paths:
        files.update(path.resolve().glob("*.jsonl") if path.is_dir() else [path.resolve()])
    lines = [line for file in sorted(files) for line in file.read_text(encoding="utf-8").splitlines()]
    return [json.loads(line) for line in lines]


def select(records: Iterable[dict], subject: str, figure: str) -> list[dict]:
    """One record for each process that measured this figure."""
    return [record for record in records if (record["subject"], record["figure"]) == (subject, figure)]


def median_value(records: Iterable[dict]) -> float:
    return statistics.median(record["value"] for record in records)


def _host(name_processor: bool) -> str:
    if platform.system() != "Linux":
        return f"{os.cpu_count()} cores of {platform.processor()}"
    cores = f"{len(os.sched_getaffinity(0))} cores"
    processor = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M)
    return f"{cores} of {processor[1]}" if name_processor and processor else cores


def _versions() -> dict[str, str]:
    versions = {}
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions
