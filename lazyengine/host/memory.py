"""What the host really offers, which in a container is less than the machine has."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import sys
from pathlib import Path, PurePosixPath

# By cgroup version: the mount's folder, then the limit, the usage and the prefix of its statistics.
_V2 = ("", "memory.max", "memory.current", "")
_V1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


def available_bytes(root: Path = Path("/")) -> int | None:
    """Memory that can be had without swapping or being killed, or None if the system does not say."""
    bounds = []
    with contextlib.suppress(KeyError):
        bounds.append(_table(root / "proc/meminfo")["MemAvailable:"] * 1024)
    for folder, limit, usage, prefix in _cgroups(root):
        with contextlib.suppress(OSError, ValueError):  # no such controller, or a limit of "max"
            stats = _table(folder / "memory.stat")
            cache = stats.get(f"{prefix}inactive_file", 0) + stats.get(f"{prefix}active_file", 0)
            bounds.append(int((folder / limit).read_text()) - int((folder / usage).read_text()) + cache)
    return max(0, min(bounds)) if bounds else None


def usable_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = (root / "sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, -(-int(quota) // int(period)))
    return cores


def _table(path: Path) -> dict[str, int]:
    """Empty if there is no such file: a sandbox may state a limit and keep no statistics."""
    try:
        return {name: int(value) for name, value in re.findall(r"^(\S+)[ \t]+(\d+)", path.read_text(), re.M)}
    except OSError:
        return {}


def _cgroups(root: Path) -> list[tuple[Path, str, str, str]]:
    """This process's memory cgroups and their ancestors. A container may see only the top one."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    found = []
    for _, controllers, name in (line.split(":", 2) for line in lines):
        if not controllers or "memory" in controllers.split(","):
            mount, limit, usage, prefix = _V1 if controllers else _V2
            path = PurePosixPath(name.lstrip("/"))
            found += [
                (root / "sys/fs/cgroup" / mount / p, limit, usage, prefix) for p in (path, *path.parents)
            ]
    return found


def trim_heap() -> None:
    """Have glibc give freed memory back to the system. Other allocators are left alone."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))
