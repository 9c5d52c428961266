"""Why cold starts differ: between a process's calls, after another worker, and between processes.

python -m benchmarks.features.cold_start 8b|1b|qwen3-30b-a3b

Run it in several processes, and compare their speeds of page-locking and of copying.
"""

import sys
import time
from collections.abc import Callable

from benchmarks.support.bench import Bench, phases
from benchmarks.support.turns import await_turn
from benchmarks.support.workloads import SAMPLED, SHORT, prompt

PAUSES_S = (0.1, 0.5, 3)
PIECE = 1 << 30


def attach_s(bench: Bench, pause_s: float) -> float:
    time.sleep(pause_s)
    return phases([bench.call([prompt(SHORT)], [2], **SAMPLED)])["attach"]


def measure_attaching(bench: Bench) -> None:
    """Each call but the first follows the death of the worker before it, by one of the pauses."""
    bench.simulator.configure(cold=True)
    bench.figures.emit("first_attach_s", attach_s(bench, max(PAUSES_S)))
    for pause_s in PAUSES_S:
        bench.figures.emit_median(f"attach_after_{pause_s}_s", [attach_s(bench, pause_s) for _ in range(2)])


def piece_rate(action: Callable[..., object], *arguments: int) -> float:
    start = time.perf_counter()
    action(*arguments)
    return PIECE / (time.perf_counter() - start) / 1e9


def measure_upload(bench: Bench) -> None:
    """The upload's two halves, one at a time, in GB/s for each piece of the weights."""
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

    time.sleep(1)
    for name, rates in in_a_lease().items():
        bench.figures.emit_median(f"{name}_gb_per_s", rates)


if __name__ == "__main__":
    bench = Bench(sys.argv[1])
    await_turn()
    measure_attaching(bench)
    measure_upload(bench)
