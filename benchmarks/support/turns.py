"""Benchmarks that load together, which saves time, and then have the GPU one at a time."""

import json
import os
import subprocess
import sys

_TAKES_TURNS = "BENCHMARK_TAKES_TURNS"


def start(module: str, *arguments: str, **variables: str) -> subprocess.Popen:
    """The module has to call ``await_turn`` once it has loaded."""
    command = [sys.executable, "-m", module, *arguments]
    environment = os.environ | variables | {_TAKES_TURNS: "1"}
    return subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def await_turn() -> None:
    """In a process from ``start``, wait for a line on stdin. In any other, return at once."""
    if os.environ.get(_TAKES_TURNS):
        print("ready", flush=True)
        input()


def take_turns(processes: list[subprocess.Popen]) -> list[dict]:
    """Once all have loaded or failed, let each measure alone. Print their output and return their records."""
    ready = [process for process in processes if "ready\n" in iter(process.stdout.readline, "")]
    await_turn()
    records = []
    for process in ready:
        print(file=process.stdin, flush=True)
        for line in process.stdout:
            print(line, end="", flush=True)
            if line.startswith("{"):
                records.append(json.loads(line))
    return records


def exit_if_failed(processes: list[subprocess.Popen]) -> None:
    if failed := [" ".join(process.args[2:]) for process in processes if process.wait()]:
        sys.exit(f"Failed: {', '.join(failed)}")
