"""Finding this machine's GPU without starting CUDA."""

import os
import subprocess
from dataclasses import dataclass


@dataclass(frozen=True)
class SimulatedCard:
    uuid: str
    name: str
    capability: tuple[int, int]


# What the main process is told when there is no real card: today's ZeroGPU hardware.
ABSENT = SimulatedCard("", "NVIDIA RTX PRO 6000 Blackwell Server Edition", (12, 0))


def find_card() -> SimulatedCard | None:
    """The first card that CUDA_VISIBLE_DEVICES allows."""
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    if not wanted or os.environ.get("LAZYENGINE_DEVICE") == "cpu":
        return None
    query = ["nvidia-smi", "--query-gpu=uuid,name,compute_cap", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None
    for index, line in enumerate(listing.strip().splitlines()):
        uuid, name, capability = (field.strip() for field in line.split(","))
        major, minor = map(int, capability.split("."))
        if wanted.startswith("MIG-"):  # slices are not listed, and share their card's capability
            return SimulatedCard(wanted, name, (major, minor))
        if wanted == str(index) or uuid.startswith(wanted):
            return SimulatedCard(uuid, name, (major, minor))
    return None
