"""Measures lazyengine and its peers on this GPU. It prints a table for each model, and checks the targets.

python -m benchmarks.compare.run [--models 8b 1b] [--peers ...] [--groups ...] [--processes N]

All engines start together, which by default takes about 100 GB of host memory and 65 GB of the GPU's, and are
then measured one at a time. It fails if a process does, but not for a missed target.
"""

import argparse
import importlib.util
import os
import subprocess

from benchmarks.compare.ours import GROUPS
from benchmarks.report.markdown import render
from benchmarks.report.tables import comparison, limit_records
from benchmarks.support.card import card_name
from benchmarks.support.records import median_value, select
from benchmarks.support.targets import Targets
from benchmarks.support.turns import exit_if_failed, start, take_turns

PEERS = ["transformers", "vllm"]
ONLY_THE_8B = ("cancel", "scale")
IN_EVERY_PROCESS = ("cold", "warm")

# On an H100. A rate has to reach its target, and a time has to stay within it.
TARGETS = {
    "8b": {
        "cold_first_s": 0.85,
        "cold_first_8_cores_s": 1.4,
        "cold_first_4_cores_s": 2.0,
        "cold_gpu_s": 2.4,
        "history_extra_s": 0.1,
        "warm_first_512_s": 0.03,
        "warm_first_8192_s": 0.26,
        "rate": 180,
        "rate_after_8192": 163,
        "rate_32": 4200,
        "rate_mixed_256": 8500,
    },
    "1b": {"cold_first_s": 0.37, "history_extra_s": 0.05, "rate": 850, "rate_mixed_256": 24000},
}


def start_ours(model: str, chosen: list[str], count: int) -> list[subprocess.Popen]:
    module = "benchmarks.compare.ours"
    groups = [name for name in GROUPS if name in chosen and name != "few_cores"]
    if model != "8b":
        groups = [name for name in groups if name not in ONLY_THE_8B]
    repeated = [name for name in groups if name in IN_EVERY_PROCESS]
    processes = [start(module, model, *each) for each in [groups, *[repeated] * (count - 1)] if each]
    if "few_cores" in chosen:
        processes.append(start(module, model, "few_cores", LAZYENGINE_HUGE_PAGES="0"))
    return processes


def start_all(options: argparse.Namespace) -> list[subprocess.Popen]:
    processes = []  # vLLM goes first, since it holds the GPU's memory until it is done
    if "vllm" in options.peers and (options.vllm_path or importlib.util.find_spec("vllm")):
        path = os.pathsep.join(filter(None, [options.vllm_path, os.environ.get("PYTHONPATH")]))
        for model in options.models:
            processes.append(start("benchmarks.compare.vllm_peer", model, PYTHONPATH=path))
    for model in options.models:
        processes += start_ours(model, options.groups, options.processes)
    if "transformers" in options.peers:
        processes += [start("benchmarks.compare.transformers_peer", model) for model in options.models]
    return processes


def summarize(model: str, records: list[dict], card: str | None) -> None:
    print(f"\n{render(comparison(model), records + limit_records(model, card))}\n")
    targets = Targets()
    for figure, target in TARGETS.get(model, {}).items():
        if measured := select(records, f"lazyengine {model}", figure):
            bound = {"least": target} if figure.startswith("rate") else {"most": target}
            targets.check(f"{model} {figure}", median_value(measured), **bound)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", default=["8b", "1b"], help="with no peers, also as in 8b:fp8")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="name none to run none")
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS), help="of ours.py")
    parser.add_argument(
        "--processes", type=int, default=1, help="for each model; the further ones repeat only cold and warm"
    )
    parser.add_argument("--vllm-path", help="a folder to import vLLM from; it is left out if there is none")
    options = parser.parse_args()
    processes = start_all(options)
    records = take_turns(processes)
    for model in options.models:
        summarize(model, records, card_name())
    exit_if_failed(processes)
