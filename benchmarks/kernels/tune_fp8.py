"""Times the 8B's matmuls with FP8 activations beside 16-bit ones. Prints microseconds a launch.

python -m benchmarks.kernels.tune_fp8 [ROWS ...]

A time with FP8 activations includes rounding them. The tile in use comes first. An error is that of
the worst row against the reference. Each candidate runs over more weights than the L2 cache holds.
"""

import itertools
import sys
from collections.abc import Iterator
from functools import cache, partial

import torch
from torch import Tensor

from benchmarks.kernels.tune import (
    LAUNCHES,
    MATRICES,
    TARGET,
    Case,
    activations,
    compile_and_start,
    each_tile,
    microseconds,
)
from lazyengine_kernels.fp8 import matmul as fp8_matmul
from lazyengine_kernels.fp8 import quantize as fp8_quantize
from lazyengine_kernels.fp8.quantize import Fp8Rows
from lazyengine_kernels.linear import matmul
from lazyengine_kernels.linear.matmul import Linear, MatmulTile
from lazyengine_kernels.packing.layout import PackedLayout
from lazyengine_kernels.quant import matmul as quant_matmul
from lazyengine_kernels.quant import unpack
from lazyengine_kernels.runtime.cuda_launcher import CudaLauncher
from lazyengine_kernels.runtime.launcher import Launcher, Recorder

NAMES = [name for name in MATRICES if name.startswith("8b")]
# Rows share candidates where they can, since a variant does not depend on the rows.
_SMALL = [MatmulTile(64, 64, 256, 4, 6, 1), MatmulTile(64, 64, 128, 4, 6, 2)]
_MIDDLE = [MatmulTile(64, 128, 256, 4, 4, 1), MatmulTile(128, 128, 128, 8, 6, 1)]
_NARROW = MatmulTile(128, 64, 256, 8, 4, persistent=True)
_SQUARE = MatmulTile(128, 128, 128, 8, 5, persistent=True)
_BROAD = MatmulTile(128, 256, 128, 8, 3, persistent=True)
CANDIDATES = {
    64: [*_SMALL, _MIDDLE[0]],
    128: [*_SMALL, *_MIDDLE, _NARROW, _SQUARE],
    256: [*_SMALL, *_MIDDLE, _NARROW, _SQUARE, _BROAD],
    512: [*_MIDDLE, _NARROW, _SQUARE, _BROAD],
    4096: [_SQUARE, _BROAD],
}
GROUP = 128  # of checkpoints that are scaled by block


def packing_of(name: str, grouped: bool) -> PackedLayout:
    inputs = MATRICES[name][1]
    return PackedLayout(8, inputs, GROUP if grouped else inputs)


@cache
def weights(device: str, name: str, grouped: bool) -> Tensor:
    """Copies of a matrix, together at least 200 MB."""
    outputs, packing = MATRICES[name][0], packing_of(name, grouped)
    copies = min(LAUNCHES, 1 + 200_000_000 // (outputs * packing.row_bytes))
    rows = torch.empty(outputs, packing.row_bytes, dtype=torch.uint8, device=device)
    if device != "meta":
        codes = torch.randn(outputs, packing.inputs, device=device).mul_(100).clamp_(-448, 448)
        scales = torch.rand(outputs, packing.groups, device=device).add_(0.5).mul_(1e-4)
        packing.pack(rows, codes.to(torch.float8_e4m3fn), scales, None)
    return rows.repeat(copies, 1, 1)


@cache
def room(device: str, dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device=device)


def operands(name: str, rows: int, grouped: bool, device: str, number: int) -> tuple[Tensor, Tensor, Linear]:
    outputs, inputs = MATRICES[name]
    copies = weights(device, name, grouped)
    linear = Linear(copies[number % len(copies)], None, int("gate" in name), packing_of(name, grouped))
    if linear.activation:
        out = room(device, torch.bfloat16, rows, outputs // 2)
    else:
        out = room(device, torch.float32, rows, outputs)
    return out, activations(device, torch.bfloat16, rows, inputs), linear


def accumulates(name: str) -> bool:
    return name.endswith(("out", "down"))


def run_16_bits(name: str, rows: int, grouped: bool, gpu: Launcher, device: str, number: int) -> None:
    out, x, linear = operands(name, rows, grouped, device, number)
    if rows <= quant_matmul.MAX_FUSED_DEQUANT_ROWS:
        quant_matmul.launch(gpu, out, x, linear, accumulates(name))
        return
    weight = room(device, torch.bfloat16, *MATRICES[name])
    unpack.launch(gpu, weight, linear.weight, linear.packing)
    matmul.launch(gpu, out, x, linear._replace(weight=weight, packing=None), accumulates(name))


def run_fp8(name: str, rows: int, grouped: bool, gpu: Launcher, device: str, number: int) -> None:
    out, x, linear = operands(name, rows, grouped, device, number)
    rounded = Fp8Rows(room(device, torch.uint8, *x.shape), room(device, torch.float32, rows, 1))
    fp8_quantize.launch(gpu, rounded, x)
    fp8_matmul.launch(gpu, out, rounded, linear, accumulates(name))


def expected_result(name: str, rows: int, grouped: bool) -> Tensor:
    _, x, linear = operands(name, rows, grouped, "cuda", 0)
    rounded = Fp8Rows(torch.empty_like(x, dtype=torch.uint8), torch.empty(rows, 1, device="cuda"))
    fp8_quantize.reference(rounded, x)
    expected = torch.empty(rows, len(linear.weight) // (2 if linear.activation else 1), device="cuda")
    fp8_matmul.reference(expected, rounded, linear)
    return expected


def cases(counts: list[int]) -> Iterator[tuple[tuple[str, int, bool], Case, Case]]:
    """Each problem, with 16-bit activations and with FP8 ones."""
    for grouped, rows, name in itertools.product((False, True), counts, NAMES):
        problem = name, rows, grouped
        tiles = [fp8_matmul.choose_tile(TARGET, rows, MATRICES[name][0], packing_of(name, grouped))]
        if TARGET.hopper_tiles and not grouped:
            tiles += [tile for tile in CANDIDATES.get(rows, ()) if tile not in tiles]
        label = f"{name} x{rows}" + (f" in groups of {GROUP}" if grouped else "")
        before = Case(label, quant_matmul, [], partial(run_16_bits, *problem))
        yield problem, before, Case(label, fp8_matmul, tiles, partial(run_fp8, *problem))


def report(gpu: CudaLauncher, problem: tuple[str, int, bool], before: Case, after: Case) -> None:
    out = operands(*problem, "cuda", 0)[0]
    expected = expected_result(*problem)
    print(f"{after.label}: 16-bit activations {microseconds(gpu, before):.1f}")
    for tile in each_tile(after):
        out.zero_()
        after.work(gpu, "cuda", 0)
        error = ((out - expected).norm(dim=1) / expected.norm(dim=1)).max()
        print(f"  {microseconds(gpu, after):7.1f}  error {error:.1e}  {tuple(tile)}", flush=True)


if __name__ == "__main__":
    CASES = list(cases([int(rows) for rows in sys.argv[1:]] or list(CANDIDATES)))
    recorder = Recorder(TARGET)
    for _, before, after in CASES:
        before.work(recorder, "meta", 0)
        for _ in each_tile(after):
            after.work(recorder, "meta", 0)
    gpu = compile_and_start(recorder)
    for case in CASES:
        report(gpu, *case)
