"""Measures lazyengine and its peers on this GPU, and prints one table.

python benchmarks/run.py [--vllm-path FOLDER] [--json FILE]

vLLM is measured if it can be imported, if need be from FOLDER. All engines start together, which takes
about 100 GB of host memory and 65 GB of the GPU's, and are then measured one at a time.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.support.workloads import await_turn

SHAPES = ("8b", "1b")
ENGINES = ("lazyengine", "transformers", "vLLM")
# Bytes: all weights, those read for each token, and a token's keys and values.
SIZES = {"8b": (16.06e9, 15.01e9, 131072), "1b": (2.47e9, 2.47e9, 32768)}
READ_RATES = {"H100": 3.16e12, "H200": 4.38e12}
EMPTY_LEASE_S, UPLOAD_RATE = 0.31, 50e9


class Row(NamedTuple):
    figure: str
    label: str
    targets: tuple = (None, None)  # for the 8B and the 1B on an H100


ROWS = [
    Row("cold_first_s", "Cold first token, s", (0.95, 0.50)),
    Row("cold_first_8_cores_s", "The same without huge pages, 8 cores", (1.4, None)),
    Row("cold_first_4_cores_s", "The same without huge pages, 4 cores", (2.0, None)),
    Row("cold_gpu_s", "Cold GPU-seconds for the standard answer", (2.4, None)),
    Row("cold_gpu_8_cores_s", "The same without huge pages, 8 cores"),
    Row("history_extra_s", "Extra cold time for 8,192 cached tokens, s", (0.1, 0.05)),
    Row("warm_first_512_s", "Warm first token after 512 tokens, s", (0.03, None)),
    Row("warm_first_8192_s", "Warm first token after 8,192 tokens, s", (0.26, None)),
    Row("rate", "Tokens/s, one sequence", (180, 850)),
    Row("rate_penalised", "The same with penalties and log-probabilities"),
    Row("rate_after_8192", "Tokens/s after 8,192 tokens", (163, None)),
    Row("rate_32", "Tokens/s, 32 sequences", (4200, None)),
    Row("rate_mixed_256", "Output tokens/s, 256 mixed requests", (7700, 24000)),
]


def limits(shape: str, card: str) -> dict[str, float]:
    """What the bus and the memory allow."""
    read = next((rate for name, rate in READ_RATES.items() if name in card), None)
    if read is None:
        return {}
    whole, step, token = SIZES[shape]
    first = EMPTY_LEASE_S + whole / UPLOAD_RATE
    rates = {"rate": read / step, "rate_after_8192": read / (step + 8192 * token)}
    return {"cold_first_s": first, "cold_gpu_s": first + 256 * step / read, **rates}


def start(script: str, *arguments: str, **variables: str) -> subprocess.Popen:
    command = [sys.executable, Path(__file__).with_name(script), *arguments]
    environment = os.environ | variables | {"BENCHMARK_TAKES_TURNS": "1"}
    return subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def take_turns(processes: list[subprocess.Popen]) -> Iterator[tuple[int, str]]:
    """Once all that were started have loaded, lets each measure alone. Yields its index and its lines."""
    ready = [index for index, each in enumerate(processes) if "ready\n" in iter(each.stdout.readline, "")]
    await_turn()
    for index in ready:
        print(file=processes[index].stdin, flush=True)
        for line in processes[index].stdout:
            yield index, line


def measure(vllm_path: str | None) -> dict:
    runs = []  # vLLM goes first, since it holds the GPU's memory until it is done
    if vllm_path or importlib.util.find_spec("vllm"):
        path = os.pathsep.join(filter(None, [vllm_path, os.environ.get("PYTHONPATH")]))
        runs += [("vLLM", shape, start("vllm_peer.py", shape, PYTHONPATH=path)) for shape in SHAPES]
    groups = {"8b": "cold history warm cancel mixed scale", "1b": "cold history warm mixed"}
    runs += [("lazyengine", shape, start("ours.py", shape, *groups[shape].split())) for shape in SHAPES]
    runs += [("lazyengine", s, start("ours.py", s, "few_cores", LAZYENGINE_HUGE_PAGES="0")) for s in SHAPES]
    runs += [("transformers", shape, start("transformers_peer.py", shape)) for shape in SHAPES]
    results = {shape: {engine: {} for engine in ENGINES} for shape in SHAPES}
    for index, line in take_turns([process for _, _, process in runs]):
        engine, shape, _ = runs[index]
        print(engine, shape, line, end="", file=sys.stderr)
        if line.startswith("{"):
            record = json.loads(line)
            results[shape][engine][record["figure"]] = record
    for engine, shape, process in runs:
        if process.wait():
            print(f"{engine} failed on the {shape}; its figures may be missing", file=sys.stderr)
    return results


def show(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def print_table(card: str, results: dict) -> None:
    for number, shape in enumerate(SHAPES):
        print(f"\n| {shape.upper()} on an {card} | {' | '.join(ENGINES)} | Target | Limit | Our share |")
        print("|---" * 7 + "|")
        for figure, label, targets in ROWS:
            values = [results[shape][engine].get(figure, {}).get("value") for engine in ENGINES]
            limit, share = limits(shape, card).get(figure), ""
            if limit and values[0]:
                share = f"{values[0] / limit if figure.startswith('rate') else limit / values[0]:.0%}"
            print("|", " | ".join([label, *map(show, (*values, targets[number], limit)), share]), "|")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm-path")
    parser.add_argument("--json", type=Path, help="also write every run's figures there")
    options = parser.parse_args()
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    card = subprocess.check_output(query, text=True).splitlines()[0]
    results = measure(options.vllm_path)
    if options.json:
        options.json.write_text(json.dumps({"card": card, **results}, indent=1))
    print_table(card, results)
