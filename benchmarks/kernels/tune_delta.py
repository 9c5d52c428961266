"""Like tune.py, for DeltaNet's prefill in the shapes of Qwen3.5. Prints microseconds a layer.

python -m benchmarks.kernels.tune_delta
"""

import itertools
from functools import cache, partial

import torch

from benchmarks.kernels.tune import Case, activations, compare_tiles
from lazyengine_kernels.attention.paging import Pages, SequenceBatch
from lazyengine_kernels.deltanet import prefill
from lazyengine_kernels.deltanet.common import DeltaShape, Recurrence
from lazyengine_kernels.runtime.launcher import Launcher

SHAPES = {"9b": DeltaShape(16, 32, 128, 128, 4), "27b": DeltaShape(16, 48, 128, 128, 4)}
CHUNKS = [(16, 2), (32, 2), (32, 4), (64, 4), (64, 8)]  # tokens, warps
SCANS = [(16, 1, 3), (16, 4, 3), (32, 2, 3), (32, 4, 3), (64, 4, 3), (64, 4, 4)]  # values, warps, stages


@cache
def one_prompt(device: str, tokens: int) -> tuple[SequenceBatch, torch.Tensor]:
    fields = (torch.tensor(values, device=device) for values in ([tokens], [0, tokens], [0], [0]))
    return SequenceBatch(*fields, decodes=0, longest=tokens), torch.tensor([0], device=device)


def run_layer(shape: DeltaShape, tokens: int, gpu: Launcher, device: str, number: int) -> None:
    floats = partial(activations, device, torch.float32)
    layer = Recurrence(shape, Pages(floats(1, shape.floats)), 0, floats(1), floats(2 * shape.value_heads))
    terms = activations(device, torch.bfloat16, tokens, prefill.terms_width(shape))
    inputs = floats(tokens, shape.channels), floats(tokens, shape.projected)
    prefill.launch(gpu, floats(tokens, shape.values), terms, *inputs, layer, *one_prompt(device, tokens))


if __name__ == "__main__":
    tiles = [prefill.DeltaTile(*chunk, *scan) for chunk, scan in itertools.product(CHUNKS, SCANS)]
    compare_tiles(
        [
            Case(f"{name} x{tokens}", prefill, tiles, partial(run_layer, SHAPES[name], tokens))
            for name, tokens in itertools.product(SHAPES, (512, 4096))
        ]
    )
