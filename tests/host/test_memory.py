"""The readers of /proc and of cgroups, on made-up trees."""

import os

import pytest

from lazyengine.host.memory import available_bytes, usable_cores

MACHINE = {"proc/meminfo": "MemTotal:  2000 kB\n\nMemAvailable:   1000 kB\nHugePages_Total: 0\n"}


def v2(folder, limit, usage, stat="anon 5\ninactive_file 30\nactive_file 20\nshmem 400\n"):
    files = {"memory.max": limit, "memory.current": usage, "memory.stat": stat}
    return {f"sys/fs/cgroup/{folder}/{name}": text for name, text in files.items() if text is not None}


def v1(folder, limit, usage):
    stat = "inactive_file 1\ntotal_inactive_file 30\ntotal_active_file 20\n"
    files = {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": usage, "memory.stat": stat}
    return {f"sys/fs/cgroup/memory/{folder}/{name}": text for name, text in files.items()}


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("member", "files", "expected"),
    [
        pytest.param("0::/", {}, 1_024_000, id="no controller"),
        pytest.param("0::/", v2("", "max", 600), 1_024_000, id="no limit"),
        pytest.param("0::/", v2("", 10**9, 600), 1_024_000, id="the machine has less"),
        pytest.param("0::/", v2("", 1000, 600), 450, id="file cache is free, shared memory is not"),
        pytest.param("0::/", v2("", 1000, 600, stat=None), 400, id="no statistics"),
        pytest.param("0::/", v2("", 1000, 2000), 0, id="over the limit"),
        pytest.param("0::/a/b", v2("a", 1000, 900) | v2("a/b", 5000, 10), 150, id="a parent is tighter"),
        pytest.param("0::/a/b", v2("a", "max", 900) | v2("a/b", 500, 100), 450, id="its own is tighter"),
        pytest.param("0::/pods/x:y", v2("", 1000, 600), 450, id="only the top is mounted"),
        pytest.param("5:cpu:/z\n4:blkio,memory:/a\n0::/", v1("a", 1000, 600) | v1("z", 1, 1), 450, id="v1"),
        pytest.param("4:memory:/", v1("", 9223372036854771712, 600), 1_024_000, id="v1 without a limit"),
    ],
)
def test_available_memory(tmp_path, member, files, expected):
    assert available_bytes(write(tmp_path, {**MACHINE, "proc/self/cgroup": member, **files})) == expected


def test_a_system_may_say_little_or_nothing(tmp_path):
    assert available_bytes(tmp_path) is None
    assert available_bytes(write(tmp_path, MACHINE)) == 1_024_000


@pytest.mark.parametrize(("quota", "cores"), [("max 100000", 8), ("250000 100000", 3), ("9000 1000", 8)])
def test_usable_cores(tmp_path, monkeypatch, quota, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8), raising=False)
    assert usable_cores(write(tmp_path, {"sys/fs/cgroup/cpu.max": quota})) == cores
