"""The 8B's matmuls beside cuBLAS's, which shows how much a better kernel could gain. Prints microseconds.

python -m benchmarks.kernels.beside_cublas

cuBLAS has less to do: it writes 16 bits, and fuses no activation or residual add.
"""

from functools import partial
from types import SimpleNamespace

import torch

from benchmarks.kernels.tune import (
    MATRICES,
    TARGET,
    Case,
    activations,
    compile_and_start,
    microseconds,
    run_linear,
    weight_of,
)
from lazyengine_kernels.linear import matmul
from lazyengine_kernels.runtime.launcher import Recorder

ROWS = (128, 192, 256, 4096)
NAMES = [name for name in MATRICES if name.startswith("8b")]


def run_cublas(name: str, rows: int, gpu: object, device: str, number: int) -> None:
    weight = weight_of(name, device, number)
    torch.mm(activations(device, torch.bfloat16, rows, weight.shape[1]), weight.T)


def capture_torch(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


if __name__ == "__main__":
    recorder = Recorder(TARGET)
    for rows in ROWS:
        for name in NAMES:
            run_linear(name, rows, recorder, "meta", 0)
    sides = {run_linear: compile_and_start(recorder), run_cublas: SimpleNamespace(capture=capture_torch)}
    for rows in ROWS:
        for name in NAMES:
            ours, theirs = (
                microseconds(gpu, Case(name, matmul, [], partial(run, name, rows)))
                for run, gpu in sides.items()
            )
            print(f"{name} x{rows}: {ours:.1f}, cuBLAS {theirs:.1f}", flush=True)
