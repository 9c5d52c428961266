"""This machine's GPU, and the speeds that its bus and memory allow."""

import os
import subprocess

from benchmarks.support.workloads import ANSWER, LONG

# Bytes a second: reading the card's memory, and copying to it from page-locked host memory.
READ_RATES = {"H100": 3.16e12, "H200": 4.38e12}
UPLOAD_RATE = 50e9
EMPTY_LEASE_S = 0.27  # with two CUDA connections
# Bytes in bf16: all weights, those read for each token, and a token's keys and values.
SIZES = {"8b": (16.06e9, 15.01e9, 131072), "1b": (2.47e9, 2.47e9, 32768)}


def _query(field: str) -> str:
    """Asks nvidia-smi, since a process that starts CUDA can no longer fork workers."""
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    return subprocess.check_output(command, text=True).splitlines()[0].strip()


def card_name() -> str | None:
    """None if the engine will run on the CPU."""
    if os.environ.get("LAZYENGINE_DEVICE") == "cpu":
        return None
    try:
        return _query("name")
    except (OSError, subprocess.CalledProcessError):
        return None


def card_bytes() -> int:
    return int(_query("memory.total")) << 20


def used_bytes() -> int:
    """Of all processes."""
    return int(_query("memory.used")) << 20


def read_rate(card: str | None) -> float | None:
    return next((rate for name, rate in READ_RATES.items() if name in (card or "")), None)


def hardware_limits(shape: str, card: str | None) -> dict[str, float]:
    """The best value that each figure could have. Empty for an unknown card or shape."""
    read = read_rate(card)
    if read is None or shape not in SIZES:
        return {}
    weights, step, token = SIZES[shape]
    first_s = EMPTY_LEASE_S + weights / UPLOAD_RATE
    return {
        "cold_first_s": first_s,
        "cold_gpu_s": first_s + ANSWER * step / read,
        "rate": read / step,
        "rate_after_8192": read / (step + LONG * token),
    }
