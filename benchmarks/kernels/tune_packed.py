"""Like tune_step.py, for the kernels that read quantised weights. Prints microseconds a step.

python -m benchmarks.kernels.tune_packed 8b|1b fp8|int4|nvfp4 SEQUENCES ...
"""

import sys
from functools import partial

import torch

from benchmarks.kernels.kernel_profile import build
from benchmarks.kernels.tune import TARGET, compile_on_every_core
from benchmarks.kernels.tune_step import NAMES, Knob, descend, microseconds, record, stage
from benchmarks.support.turns import await_turn
from benchmarks.support.workloads import SHORT
from lazyengine.backends.base import open_device
from lazyengine.models.spec import ModelSpec
from lazyengine.models.weight_map import list_weights
from lazyengine_kernels.linear import matmul
from lazyengine_kernels.quant import matmul as quant_matmul
from lazyengine_kernels.quant import matmul_few_rows
from lazyengine_kernels.quant import matvec as quant_matvec
from lazyengine_kernels.runtime.launcher import Recorder

MATVEC = [(2, 4), (2, 8), (4, 2), (4, 4), (4, 8), (8, 1), (8, 2), (8, 4), (16, 4)]  # rows, warps
# By the rows of a tile: its outputs, inputs, warps and stages.
_FEW = [(32, 256, 2, 3), (32, 256, 2, 5), (64, 256, 2, 3), (64, 256, 4, 3), (64, 256, 4, 5), (128, 256, 8, 3)]
MATMUL = {
    16: [*_FEW, (16, 256, 1, 4), (32, 512, 2, 3), (64, 512, 4, 3)],
    32: [*_FEW, (128, 128, 8, 4)],
    64: [(64, 128, 4, 4), (64, 256, 4, 3), (128, 128, 8, 3), (128, 128, 8, 5)],
    128: [(64, 128, 4, 3), (128, 64, 8, 4), (128, 128, 8, 3), (128, 128, 8, 4)],
}


def run_linear(name: str, linear: matmul.Linear, rows: int, gpu: Recorder, device: str, number: int) -> None:
    empty = partial(torch.empty, device=device, dtype=torch.bfloat16)
    accumulate = name in ("out", "down")
    out = (
        empty(rows, len(linear.weight) // 2) if linear.activation else empty(rows, len(linear.weight)).float()
    )
    (quant_matvec if rows == 1 else quant_matmul).launch(gpu, out, empty(rows, 1), linear, accumulate)


def knobs(spec: ModelSpec, rows: int) -> dict[tuple, Knob]:
    shapes = {weight.name: weight.shape for weight in list_weights(spec, torch.bfloat16, 0)}
    found = {}
    for name in NAMES:
        held = f"0.{name}" if name != "head" else "embedding" if spec.tied else name
        packing = spec.packings[held]
        outputs = shapes[held][0]
        if rows == 1:
            tile = quant_matvec.choose_tile(outputs, packing)
            tiles = [quant_matvec.MatvecTile(n, 256 * warps * packing.planes, warps) for n, warps in MATVEC]
            tiles = [each for each in tiles if each.k <= packing.inputs]
        elif rows <= matmul_few_rows.max_rows(TARGET, packing):
            tile = matmul_few_rows.choose_tile(TARGET, rows, outputs, packing)
            tiles = matmul_few_rows.TILES[matmul_few_rows.count_octets(rows), packing.bits]
        else:
            tile = quant_matmul.choose_tile(TARGET, rows, outputs, packing)
            splits = () if name == "head" else (1, 2) if rows > 32 else (1, 2, 4, 6)
            tiles = [matmul.MatmulTile(tile.m, *each, split) for each in MATMUL[tile.m] for split in splits]
        weight = torch.empty(shapes[held], dtype=torch.uint8, device="meta")
        linear = matmul.Linear(weight, None, int(name == "gate_up"), packing)
        found[outputs, packing] = Knob(name, tile, tiles, partial(run_linear, name, linear, rows))
    return found


def install(knobs: dict[tuple, Knob]) -> None:
    quant_matvec.choose_tile = lambda outputs, packing: knobs[outputs, packing].tile
    for op in (quant_matmul, matmul_few_rows):
        op.choose_tile = lambda target, rows, outputs, packing: knobs[outputs, packing].tile


if __name__ == "__main__":
    shape, quantization, *counts = sys.argv[1:]
    llm = build(shape, quantization=quantization)
    model = llm._client.leases.model
    recorder = Recorder(TARGET)
    searches = {int(rows): knobs(model.sizes.spec, int(rows)) for rows in counts}
    for search in searches.values():
        install(search)
        record(search, recorder)
    model.binaries.update(compile_on_every_core(recorder))
    await_turn()
    engine = model.start_engine(open_device(model))
    engine.upload.join()
    for rows, search in searches.items():
        print(f"\n{shape} in {quantization}, {rows} sequences")
        install(search)
        stage(engine, rows, SHORT)
        descend(partial(microseconds, engine, rows), search)
