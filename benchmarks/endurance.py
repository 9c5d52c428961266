"""The long runs of the lease tests, and how soon a cancel frees the GPU. It needs the dev extra.

python benchmarks/endurance.py [kills] [flatness] [cancel] [--kills 500] [--leases 1000] [--model ID]
"""

from __future__ import annotations

import argparse
import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
PARTS = ("kills", "flatness", "cancel")


def run_scenarios(file: str, keyword: str, **knobs: str) -> bool:
    path = os.pathsep.join(map(str, (ROOT, ROOT / "kernels", ROOT / "tests")))
    options = [
        "-qs",
        "--noconftest",
        "-p",
        "tests.leases.rig",
        "-p",
        "no:warnings",
        "--timeout=0",
        "-k",
        keyword,
    ]
    command = [sys.executable, "-m", "pytest", *options, f"tests/leases/scenarios/{file}"]
    return subprocess.run(command, cwd=ROOT, env={**os.environ, "PYTHONPATH": path, **knobs}).returncode == 0


def measure_cancel(model: str, runs: int = 30) -> None:
    import lazyengine.testing

    sim = lazyengine.testing.simulate(cold=True)
    llm = lazyengine.LLM(model)
    params = lazyengine.SamplingParams(max_tokens=1000, ignore_eos=True)
    pauses, returned, freed = random.Random(0), [], []
    for _ in range(runs):
        stream = llm.stream("Once upon a time", params)
        next(stream)
        time.sleep(pauses.uniform(0.05, 0.2))
        start = time.perf_counter()
        stream.close()
        returned.append(time.perf_counter() - start)
        while (outcome := sim.leases()[-1].outcome) is None:
            time.sleep(0.002)
        freed.append(time.perf_counter() - start)
        assert outcome == "done", outcome
    print(f"{runs} cancels of {model} on the {sim.device}")
    for what, times in (("close() returned", returned), ("the lease was released", freed)):
        print(
            f"  {what} after {1e3 * statistics.median(times):.1f} ms (median), {1e3 * max(times):.1f} at most"
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="part", help=f"of {', '.join(PARTS)}; all by default")
    parser.add_argument("--kills", default="500", help="at least 51, so that every kind of moment has a turn")
    parser.add_argument("--leases", default="1000", help="on fresh workers, and as many on a reused one")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for the cancels")
    arguments = parser.parse_args()
    parts, passed = arguments.parts or PARTS, True
    if unknown := set(parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    if "kills" in parts:
        passed &= run_scenarios("kills.py", "survive", LAZYENGINE_TEST_KILLS=arguments.kills)
    if "flatness" in parts:
        passed &= run_scenarios("workers.py", "stay_flat", LAZYENGINE_TEST_LEASES=arguments.leases)
    if "cancel" in parts:
        measure_cancel(arguments.model)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
