"""Starting, recognising and ending the simulator's processes."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_ARGUMENTS = "_LAZYENGINE_SIMULATOR_ARGUMENTS"

# The child finds whatever its parent finds, also through pytest's `pythonpath`. Its arguments travel in
# the environment, because they hold the scheduler's secret and any user can read a command line.
_BOOTSTRAP = f"""\
import importlib, json, os, sys
path, arguments = json.loads(os.environ.pop({_ARGUMENTS!r}))
sys.path[:] = [entry for entry in sys.path if entry]
sys.path += [entry for entry in path if entry not in sys.path]
importlib.import_module(sys.argv[1]).main(**arguments)
"""


def spawn(
    module: str, arguments: Mapping[str, Any], fds: list[int], env: Mapping[str, str] | None = None
) -> subprocess.Popen[bytes]:
    """Run ``module.main(**arguments)`` in a new session, where a terminal's Ctrl-C does not reach."""
    message = json.dumps([[os.path.abspath(entry) for entry in sys.path], arguments])
    return subprocess.Popen(
        [sys.executable, "-c", _BOOTSTRAP, module],
        env={**os.environ, **(env or {}), _ARGUMENTS: message},
        pass_fds=fds,
        start_new_session=True,
    )


def die_with_scheduler(lifeline: int, *, whole_group: bool = False) -> None:
    """Kill this process when the pipe ``lifeline`` ends. Only the scheduler holds its other end."""

    def watch() -> None:
        os.read(lifeline, 1)
        os.kill(0 if whole_group else os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, name="simulator-lifeline", daemon=True).start()


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


@dataclass(frozen=True)
class WatchedWorker:
    """A process that is not our child. Its start time tells it from a later one with the same pid."""

    pid: int
    started: bytes | None

    @classmethod
    def find(cls, pid: int) -> "WatchedWorker":
        return cls(pid, _start_time(pid))

    def alive(self) -> bool:
        return self.started is not None and _start_time(self.pid) == self.started

    def kill(self) -> None:
        if self.alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


def _start_time(pid: int) -> bytes | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            fields = stat.read().rpartition(b")")[2].split()
    except OSError:
        return None
    return fields[19] if fields and fields[0] not in (b"Z", b"X") else None
