"""Like tune.py, for the experts of Qwen3.5 35B-A3B. Prints microseconds for a matmul, or for all of the op.

python -m benchmarks.kernels.tune_experts
"""

import itertools
from collections.abc import Iterator
from functools import cache, partial

import torch

from benchmarks.kernels.tune import Case, activations, compare_tiles, noise
from lazyengine_kernels.linear.matmul import Linear, MatmulTile
from lazyengine_kernels.moe import matmul, matmul_few_tokens
from lazyengine_kernels.moe.route import Routes
from lazyengine_kernels.packing.layout import PackedLayout
from lazyengine_kernels.quant.matmul_few_rows import FewRowsTile
from lazyengine_kernels.runtime.launcher import Launcher

EXPERTS, TOP_K, HIDDEN, SIZE = 257, 9, 2048, 512  # with the shared expert
FEW = [(16, 1, 2, 128), (16, 2, 1, 96), (16, 2, 2, 128), (16, 4, 1, 96), (16, 4, 2, 128)]
FEW += [(32, 1, 1, 128), (32, 1, 2, 255), (32, 2, 1, 128), (32, 2, 2, 255), (32, 4, 1, 128)]
# By the tokens: rows, outputs, inputs, warps and stages.
LISTED = {
    32: [(16, 64, 128, 4, 4), (16, 64, 256, 4, 3), (16, 32, 256, 2, 3), (16, 128, 128, 4, 3)],
    512: [(16, 64, 256, 4, 3), (32, 64, 128, 4, 3), (32, 128, 128, 4, 3), (64, 128, 64, 4, 3)],
    4096: [(128, 128, 64, 8, 4), (64, 128, 64, 4, 3), (128, 64, 128, 4, 3), (128, 128, 128, 8, 3)],
}


@cache
def experts(device: str, bits: int) -> matmul.Experts:
    def linear(outputs: int, inputs: int, activation: int) -> Linear:
        packing = None if bits == 16 else PackedLayout(bits, inputs, 32 if bits == 4 else inputs)
        memory, width = (
            (noise(device).view(torch.uint8), packing.row_bytes) if packing else (noise(device), inputs)
        )
        weight = memory[: EXPERTS * outputs * width].view(EXPERTS, outputs, width)
        return Linear(weight, None, activation, packing)

    return matmul.Experts(linear(2 * SIZE, HIDDEN, 1), linear(HIDDEN, SIZE, 0))


@cache
def routes(device: str, tokens: int, number: int) -> Routes:
    logits = torch.rand(tokens, EXPERTS, device=device)
    logits[:, -1] = 1
    weights, chosen = logits.topk(TOP_K)
    return Routes(chosen.int(), weights)


@cache
def scratch(device: str, tokens: int) -> matmul.MoeScratch:
    lists = torch.empty(tokens, 2 * EXPERTS, dtype=torch.int32, device=device)
    pairs = (activations(device, torch.bfloat16, tokens, TOP_K * width) for width in (SIZE, HIDDEN))
    return matmul.MoeScratch(lists, *pairs)


def run_one(name: str, bits: int, tokens: int, gpu: Launcher, device: str, number: int) -> None:
    _, middle, results = scratch(device, tokens)
    out, x = (results, middle) if name == "down" else (middle, results)
    linear = getattr(experts(device, bits), name)
    matmul_few_tokens.launch(gpu, out, x, linear, routes(device, tokens, number).experts)


def run_all(bits: int, tokens: int, gpu: Launcher, device: str, number: int) -> None:
    out, x = (activations(device, dtype, tokens, HIDDEN) for dtype in (torch.float32, torch.bfloat16))
    matmul.launch(gpu, out, x, experts(device, bits), routes(device, tokens, number), scratch(device, tokens))


def cases() -> Iterator[Case]:
    few = list(itertools.starmap(FewRowsTile, FEW))
    for bits, tokens, name in itertools.product((4, 8), (4, 16), matmul.Experts._fields):
        yield Case(
            f"{name} in {bits} bits x{tokens}", matmul_few_tokens, few, partial(run_one, name, bits, tokens)
        )
    for bits, tokens in itertools.product((4, 8, 16), LISTED):
        tiles = list(itertools.starmap(MatmulTile, LISTED[tokens]))
        yield Case(f"{bits} bits x{tokens}", matmul, tiles, partial(run_all, bits, tokens))


if __name__ == "__main__":
    compare_tiles(list(cases()))
