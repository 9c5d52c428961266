"""Times candidate tiles on this GPU, for the tables in the kernels' files. Prints microseconds a launch.

python -m benchmarks.kernels.tune [matvec] [matmul] [prefill] [decode]

Each candidate runs in a CUDA graph over more weights or pages than the L2 cache holds.
"""

import itertools
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from types import ModuleType

import torch

from benchmarks.support.turns import await_turn
from lazyengine.host.gpu import expected_capability
from lazyengine_kernels.attention import decode as decode_attention
from lazyengine_kernels.attention import prefill as prefill_attention
from lazyengine_kernels.attention.paging import PAGE, UNIT, LayerCache, Pages, SequenceBatch
from lazyengine_kernels.linear import matmul, matvec
from lazyengine_kernels.pointwise.rms_norm import Norm
from lazyengine_kernels.runtime.compiler import Binary, compile_variant
from lazyengine_kernels.runtime.cuda_launcher import CudaLauncher
from lazyengine_kernels.runtime.driver import Driver
from lazyengine_kernels.runtime.launcher import Recorder, Target, Variant

TARGET = Target(expected_capability() or 90)
LAUNCHES = 16
MATRICES = {
    "8b qkv": (6144, 4096),
    "8b out": (4096, 4096),
    "8b gate_up": (28672, 4096),
    "8b down": (4096, 14336),
    "1b qkv": (3072, 2048),
    "1b out": (2048, 2048),
    "1b gate_up": (16384, 2048),
    "1b down": (2048, 8192),
}
HEADS = {"8b head": (128256, 4096), "1b head": (128256, 2048)}
# n, k, warps, stages
FEW_ROWS = [
    (32, 256, 4, 4),
    (32, 128, 2, 6),
    (64, 128, 4, 4),
    (64, 128, 4, 6),
    (64, 256, 4, 3),
    (128, 128, 4, 4),
    (128, 64, 4, 5),
]
# m, n, k, warps, stages
SQUARE = [
    (64, 64, 128, 4, 5),
    (64, 128, 64, 4, 4),
    (64, 128, 128, 4, 4),
    (128, 64, 64, 8, 8),
    (128, 64, 128, 8, 4),
    (128, 128, 64, 8, 3),
]
SQUARE += [(128, 128, 64, 8, 6), (128, 128, 64, 4, 3), (128, 256, 64, 8, 4), (256, 128, 64, 8, 4)]
PERSISTENT = [(128, 64, 128, 8, 4), (64, 128, 128, 4, 4), (128, 128, 64, 8, 5), (128, 128, 128, 8, 3)]
PERSISTENT += [(128, 256, 64, 8, 3), (128, 256, 64, 8, 4), (256, 128, 64, 8, 3), (128, 64, 128, 4, 4)]
# Prefill attention's queries, warps and registers. A head of 256 leaves room for its sums in only two.
NARROW_HEADS = [(64, 4, 255), (128, 4, 255), (128, 8, 255), (128, 8, 128)]
WIDE_HEADS = [(64, 4, 255), (128, 8, 255)]


@dataclass
class Case:
    label: str
    op: ModuleType
    tiles: list
    work: Callable  # (launcher, device, number of the launch)


@cache
def noise(device: str) -> torch.Tensor:
    return torch.empty(1 << 31, dtype=torch.bfloat16, device=device).normal_(0, 0.05)


@cache
def activations(device: str, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=device).normal_()


def weight_of(name: str, device: str, number: int) -> torch.Tensor:
    outputs, inputs = (MATRICES | HEADS)[name]
    start = number % (len(noise(device)) // (outputs * inputs)) * outputs * inputs
    return noise(device)[start : start + outputs * inputs].view(outputs, inputs)


def run_linear(name: str, rows: int, gpu, device: str, number: int) -> None:
    weight = weight_of(name, device, number)
    outputs, inputs = weight.shape
    linear = matmul.Linear(weight, None, "gate" in name)
    accumulate = name.endswith(("out", "down"))
    normed = rows == 1 and not accumulate
    dtype = torch.bfloat16 if linear.activation else torch.float32
    out = activations(device, dtype, rows + 1, outputs // 2 if linear.activation else outputs)[:rows]
    x = activations(device, torch.float32 if normed else torch.bfloat16, rows, inputs)
    if rows == 1:
        matvec.launch(gpu, out, x, linear, Norm(noise(device)[:inputs], 1e-5) if normed else None, accumulate)
    else:
        matmul.launch(gpu, out, x, linear, accumulate)


@cache
def sequences(device: str, size: int, count: int, length: int, new: int) -> SequenceBatch:
    pages = -(-length // PAGE)
    addresses = torch.arange(count * pages) * (4 * 2 * 8 * PAGE * size // UNIT)
    fields = (
        torch.full((count,), length),
        torch.arange(count + 1) * new,
        torch.arange(count) * pages,
        addresses,
    )
    decodes = count if new == 1 else 0
    return SequenceBatch(*(field.to(device) for field in fields), decodes=decodes, longest=new)


def attention(
    op: ModuleType, size: int, count: int, length: int, new: int, gpu, device: str, number: int
) -> None:
    layer = LayerCache(
        Pages(noise(device)[: 4 * 2 * 8 * PAGE * size].view(4, 2, 8, PAGE, size)), number % 4, 0
    )
    out = activations(device, torch.bfloat16, count * new, 32 * size)
    qkv = activations(device, torch.float32, count * new, 48 * size)
    op.launch(gpu, out, qkv, layer, sequences(device, size, count, length, new))


def cases(kinds: list[str]) -> Iterator[Case]:
    if "matvec" in kinds:
        sizes = itertools.product((2, 4, 8), (512, 1024, 2048, 4096), (4, 8))
        tiles = [
            matvec.MatvecTile(n, k, warps)
            for n, k, warps in sizes
            if 512 <= n * k // warps <= 2048 and k >= 128 * warps
        ]
        for name, (_, inputs) in (MATRICES | HEADS).items():
            yield Case(
                f"{name} x1", matvec, [t for t in tiles if t.k <= inputs], partial(run_linear, name, 1)
            )
    for rows in (16, 32, 64, 128, 256, 512, 4096) if "matmul" in kinds else ():
        shapes = [(rows, *rest) for rest in FEW_ROWS] if rows <= 64 else [s for s in SQUARE if s[0] <= rows]
        for name in MATRICES:
            splits = (0,) if "gate" in name or rows > 512 else (0, 1, 2)
            tiles = [
                matmul.MatmulTile(*s, n) for s in shapes for n in splits if not n or s[0] * s[1] <= 128 * 128
            ]
            tiles += [matmul.MatmulTile(*s, persistent=True) for s in PERSISTENT if rows >= 128]
            yield Case(f"{name} x{rows}", matmul, tiles, partial(run_linear, name, rows))
    for size in (64, 128, 256):
        if "prefill" in kinds:
            keys, shapes = ((32, 64), WIDE_HEADS) if size > 128 else ((64,), NARROW_HEADS)
            tiles = [
                prefill_attention.PrefillTile(m, n, warps, stages, registers)
                for m, warps, registers in shapes
                for n, stages in itertools.product(keys, (2, 3, 5, 7))
            ]
            for length, new in ((512, 512), (8192, 4096)):
                work = partial(attention, prefill_attention, size, 1, length, new)
                yield Case(f"prefill {new} of {length}, head {size}", prefill_attention, tiles, work)
        if "decode" in kinds and size <= 128:
            tiles = list(
                itertools.starmap(
                    decode_attention.DecodeTile, itertools.product((32, 64), (2, 4), (2, 3, 5), (1, 2, 4))
                )
            )
            for count, length in ((1, 640), (1, 8320), (32, 640), (200, 900)):
                work = partial(attention, decode_attention, size, count, length, 1)
                yield Case(f"decode {count} of {length}, head {size}", decode_attention, tiles, work)


_compiling: list[Variant] = []  # which the pool's processes inherit, since kernels do not pickle


def _compile_one(index: int) -> Binary:
    return compile_variant(_compiling[index], TARGET)


def compile_on_every_core(recorder: Recorder) -> dict[Variant, Binary]:
    _compiling[:] = recorder.variants
    with multiprocessing.get_context("fork").Pool() as pool:
        return dict(zip(_compiling, pool.map(_compile_one, range(len(_compiling)), 1), strict=True))


def microseconds(gpu: CudaLauncher, case: Case) -> float:
    for number in range(LAUNCHES):  # inputs are made on first use, which a capture does not allow
        case.work(gpu, "cuda", number)
    replay = gpu.capture(lambda: [case.work(gpu, "cuda", number) for number in range(LAUNCHES)])
    times = []
    for _ in range(4):
        start = torch.cuda.Event(enable_timing=True)
        stop = torch.cuda.Event(enable_timing=True)
        replay()
        start.record()
        replay()
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop) * 1000 / LAUNCHES)
        if times[0] > 300:
            break
    return min(times)


def each_tile(case: Case) -> Iterator[tuple]:
    for tile in case.tiles:
        case.op.choose_tile = lambda *arguments, tile=tile: tile
        yield tile


def compile_and_start(recorder: Recorder) -> CudaLauncher:
    binaries = compile_on_every_core(recorder)
    await_turn()
    torch.zeros(1, device="cuda")
    return CudaLauncher(
        Driver(), 0, TARGET, torch.cuda.get_device_properties().multi_processor_count, binaries
    )


def compare_tiles(cases: list[Case]) -> None:
    recorder = Recorder(TARGET)
    for case in cases:
        for _ in each_tile(case):
            case.work(recorder, "meta", 0)
    gpu = compile_and_start(recorder)
    for case in cases:
        results = []
        for tile in each_tile(case):
            try:
                results.append((round(microseconds(gpu, case), 1), tuple(tile)))
            except (RuntimeError, AssertionError) as error:  # it needs more shared memory or scratch
                print(case.label, tile, repr(error), file=sys.stderr)
        print(f"{case.label}:", *(f"{time} {tile}" for time, tile in sorted(results)), sep="  ", flush=True)


if __name__ == "__main__":
    compare_tiles(list(cases(sys.argv[1:] or ["matvec", "matmul", "prefill", "decode"])))
