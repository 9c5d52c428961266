"""Searches for the tiles that make a whole decode step fastest, one op at a time. Prints microseconds a step.

python -m benchmarks.kernels.tune_step 8b|1b SEQUENCESxTOKENS ...

With PDL kernels overlap, so a tile that wins alone in tune.py can lose among its neighbours.
"""

import itertools
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks.kernels.kernel_profile import build
from benchmarks.kernels.tune import HEADS, MATRICES, TARGET, attention, compile_on_every_core, run_linear
from benchmarks.support.turns import await_turn
from benchmarks.support.workloads import SHAPES
from lazyengine.backends.base import open_device
from lazyengine.backends.native.inputs import NativeInputs
from lazyengine.engine.engine import Engine
from lazyengine.engine.step_inputs import SamplingFeatures, StepShape
from lazyengine_kernels.attention import decode as decode_attention
from lazyengine_kernels.attention.paging import PAGE
from lazyengine_kernels.linear import matmul, matvec
from lazyengine_kernels.runtime.launcher import Recorder

MATVEC = [(2, 1024, 4), (2, 2048, 4), (2, 4096, 4), (4, 512, 4), (4, 1024, 4), (4, 4096, 8), (8, 512, 4)]
FEW_ROWS = [
    (32, 128, 2, 4),
    (32, 128, 2, 6),
    (32, 256, 4, 4),
    (64, 128, 4, 4),
    (64, 256, 4, 3),
    (128, 128, 4, 3),
]
SQUARE = [
    (64, 64, 128, 4, 4),
    (64, 128, 128, 4, 4),
    (128, 64, 128, 8, 4),
    (128, 128, 64, 8, 3),
    (128, 128, 64, 8, 6),
]
SQUARE += [(256, 32, 64, 8, 6), (256, 64, 64, 8, 5), (256, 128, 64, 8, 4), (128, 64, 64, 8, 8)]
ATTENTION = [
    (64, 4, 5, 1),
    (64, 4, 3, 1),
    (64, 2, 5, 1),
    (64, 4, 3, 2),
    (64, 2, 3, 2),
    (32, 2, 5, 2),
    (32, 2, 3, 4),
]
NAMES = ("qkv", "out", "gate_up", "down", "head")


@dataclass
class Knob:
    """One op's tile in a step, and the others that it could have."""

    name: str
    tile: tuple
    others: list[tuple]
    work: Callable


def knobs(shape: str, rows: int) -> dict[tuple, Knob]:
    """By the sizes that each op passes to its ``choose_tile``."""
    size = SHAPES[shape]["hidden_size"] // 32
    tiles = [decode_attention.DecodeTile(*tile) for tile in ATTENTION]
    work = partial(attention, decode_attention, size, rows, 64, 1)
    found = {(size,): Knob("attention", decode_attention.choose_tile(TARGET, size, rows), tiles, work)}
    for name in NAMES:
        outputs, inputs = sizes = (MATRICES | HEADS)[f"{shape} {name}"]
        if rows == 1:
            tile = matvec.choose_tile(*sizes, name not in ("out", "down"))
            tiles = [matvec.MatvecTile(*each) for each in MATVEC if each[1] <= inputs]
        else:
            tile = matmul.choose_tile(TARGET, rows, *sizes)
            few = [(tile.m, *rest) for rest in FEW_ROWS]
            shapes = few if rows <= 64 else [s for s in SQUARE if s[0] <= rows]
            splits = (0,) if outputs > 12288 else (1, 2, 4) if rows <= 64 else (1,)
            tiles = [matmul.MatmulTile(*each, split) for each in shapes for split in splits]
        found[sizes] = Knob(name, tile, tiles, partial(run_linear, f"{shape} {name}", rows))
    return found


def install(knobs: dict[tuple, Knob]) -> None:
    decode_attention.choose_tile = lambda target, size, rows: knobs[size,].tile
    matvec.choose_tile = lambda outputs, inputs, normed: knobs[outputs, inputs].tile
    matmul.choose_tile = lambda target, rows, outputs, inputs: knobs[outputs, inputs].tile


def record(knobs: dict[tuple, Knob], recorder: Recorder) -> None:
    for knob in knobs.values():
        first = knob.tile
        for tile in (first, *knob.others):
            knob.tile = tile
            knob.work(recorder, "meta", 0)
        knob.tile = first


def stage(engine: Engine, rows: int, length: int) -> None:
    """Put a greedy decode step on the device, over pages of random keys and values."""
    (pages,) = engine.pool.pages
    step = engine.runner.device_step
    blocks = -(-length // PAGE)
    slab = torch.empty(
        rows * blocks, *pages.base_page.shape, dtype=pages.base_page.dtype, device=engine.device.name
    )
    addresses = pages.add(slab.normal_())
    numbers = range(rows)
    fields = {
        "slots": numbers,
        "positions": [length - 1] * rows,
        "slot_offsets": [(length - 1) % PAGE] * rows,
        "slot_pages": addresses[blocks - 1 :: blocks],
        "lengths": [length] * rows,
        "starts": range(rows + 1),
        "tables": range(0, rows * blocks, blocks),
        "addresses": addresses,
    }
    step.token_buffer.zero_()  # it holds the inputs too
    inputs = NativeInputs.view(step.inputs, step.counts(StepShape.decode(rows, SamplingFeatures())))
    for name, values in fields.items():
        getattr(inputs, name)[: len(values)] = torch.tensor(values)


def microseconds(engine: Engine, rows: int) -> float:
    replay = engine.device.capture(
        partial(engine.runner.device_step.run, StepShape.decode(rows, SamplingFeatures()))
    )
    events = [torch.cuda.Event(enable_timing=True) for _ in range(4 if rows > 64 else 8)]
    for event in events:
        replay()
        event.record()
    events[-1].synchronize()
    return round(1000 * statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events)), 1)


def descend(measure: Callable[[], float], knobs: dict[tuple, Knob]) -> None:
    for knob in knobs.values():
        results = []
        for tile in dict.fromkeys([knob.tile, *knob.others]):
            knob.tile = tile
            try:
                results.append((measure(), tile))
            except (RuntimeError, AssertionError) as error:  # it needs more shared memory or scratch
                print(knob.name, tile, repr(error), file=sys.stderr)
        knob.tile = min(results)[1]
        print(f"{knob.name}:", *(f"{us} {tuple(tile)}" for us, tile in sorted(results)), sep="  ", flush=True)


if __name__ == "__main__":
    shape = sys.argv[1]
    steps = [tuple(map(int, step.split("x"))) for step in sys.argv[2:]]
    llm = build(shape)
    recorder = Recorder(TARGET)
    model = llm._client.leases.model
    searches = [knobs(shape, rows) for rows, _ in steps]
    for search in searches:
        install(search)
        record(search, recorder)
    model.binaries.update(compile_on_every_core(recorder))
    await_turn()
    engine = model.start_engine(open_device(model))
    engine.upload.join()
    for (rows, length), search in zip(steps, searches, strict=True):
        print(f"\n{shape}, {rows} sequences of {length} tokens")
        install(search)
        stage(engine, rows, length)
        descend(partial(microseconds, engine, rows), search)
