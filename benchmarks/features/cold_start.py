"""Why cold starts differ: between a process's calls, after another worker, and between processes.

python -m benchmarks.features.cold_start 8b|1b|qwen3-30b-a3b [GROUP ...]

The groups are the functions in GROUPS. Run it in several processes, and compare their speeds of page-locking
and of copying. Only the group that comes first sees the process's first lease.
"""

import os
import sys
import time
from collections.abc import Callable
from unittest.mock import patch

from benchmarks.support.bench import Bench, Call, phases
from benchmarks.support.turns import await_turn
from benchmarks.support.workloads import LONG, SAMPLED, SHORT, prompt

PAUSES_S = (0.1, 0.5, 3)
PIECE = 1 << 30


def call_after(bench: Bench, pause_s: float) -> Call:
    time.sleep(pause_s)
    return bench.call([prompt(SHORT)], [2], **SAMPLED)


def emit_phases(bench: Bench, when: str, calls: list[Call]) -> None:
    for phase in ("attach", "upload"):
        bench.figures.emit_median(f"{phase}_{when}_s", [phases([call])[phase] for call in calls])
    bench.figures.emit_median(f"first_{when}_s", [call.first_s for call in calls])


def pauses(bench: Bench) -> None:
    """Each call but the first follows the death of the worker before it, by one of the pauses."""
    bench.simulator.configure(cold=True)
    emit_phases(bench, "in_first_call", [call_after(bench, max(PAUSES_S))])
    for pause_s in PAUSES_S:
        emit_phases(bench, f"after_{pause_s}", [call_after(bench, pause_s) for _ in range(2)])


def piece_rate(action: Callable[..., object], *arguments: int) -> float:
    start = time.perf_counter()
    action(*arguments)
    return PIECE / (time.perf_counter() - start) / 1e9


def pieces(bench: Bench) -> None:
    """The upload's two halves, one at a time, in GB/s for each piece of the weights, in two workers."""
    import spaces
    import torch

    from lazyengine.device.context import CudaContext

    arena = bench.llm._client.leases.model.weights.arena

    @spaces.GPU(duration=60)
    def in_a_lease() -> dict[str, list[float]]:
        memory = torch.empty(PIECE, dtype=torch.uint8, device="cuda")
        context = CudaContext(memory.device.index)
        stream = context.stream()

        def copy(address: int) -> None:
            context.driver.cuMemcpyHtoDAsync_v2(memory.data_ptr(), address, PIECE, stream)
            context.driver.cuStreamSynchronize(stream)

        rates = {"lock": [], "copy": [], "unlock": []}
        for address in range(arena.address, arena.address + len(arena) - PIECE, PIECE):
            rates["lock"].append(piece_rate(context.lock, address, PIECE))
            rates["copy"].append(piece_rate(copy, address))
            rates["unlock"].append(piece_rate(context.unlock, address))
        return rates

    bench.simulator.configure(cold=True)
    for prefix in ("first_", ""):
        time.sleep(1)
        for name, rates in in_a_lease().items():
            bench.figures.emit_median(f"{prefix}{name}_gb_per_s", rates)


def connections(bench: Bench) -> None:
    """Our workers' two CUDA connections beside the driver's eight, for uploads, saves and restores."""
    calls: dict[str, list[Call]] = {}
    for count in "282828":
        past = prompt(LONG)
        with patch.dict(os.environ, CUDA_DEVICE_MAX_CONNECTIONS=count):
            for name, tokens in (
                ("short", prompt(SHORT)),
                ("saving", past),
                ("restoring", past + [7] * SHORT),
            ):
                calls.setdefault(f"{name}_with_{count}_connections_s", []).append(bench.cold_call(tokens, 1))
    for figure, each in calls.items():
        bench.figures.emit_median(figure, [call.held_s for call in each], phases=phases(each))


GROUPS = {group.__name__: group for group in (pauses, pieces, connections)}

if __name__ == "__main__":
    groups = [GROUPS[name] for name in sys.argv[2:] or GROUPS]
    bench = Bench(sys.argv[1])
    await_turn()
    for group in groups:
        group(bench)
