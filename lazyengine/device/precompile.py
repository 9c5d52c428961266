"""Compiles, in the main process, every kernel that a lease could launch.

The list is not kept by hand: the real program runs on tensors without memory, and its launches are noted.
"""

from __future__ import annotations

import torch
from torch import Tensor
from tqdm.auto import tqdm

from lazyengine.device.model import Plan
from lazyengine.device.program import Program
from lazyengine.device.words import Features, Shape
from lazyengine_kernels.compiler import Binary, compile_all
from lazyengine_kernels.launcher import Recorder, Target, Variant
from lazyengine_kernels.ops import Ops
from lazyengine_kernels.paging import PAGE, Pages


def find_variants(plan: Plan, target: Target) -> set[Variant]:
    def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    recorder = Recorder(target)
    ops = Ops(recorder)
    weights = {w.name: allocate(w.shape, w.dtype) for w in plan.spec.weights(plan.dtype, plan.max_length)}
    pages = [Pages(allocate(group.page_shape(PAGE), plan.dtype)) for group in plan.spec.groups]
    program = Program(plan, weights, pages, ops, allocate)
    ops.copy(program.inbox, program.results, 1)
    program.run(Shape.decode(1, Features(top_k=True, top_p=True, history=True, logprobs=True, masks=True)))
    for power in range(plan.chunk.bit_length() + 1):
        tokens = min(1 << power, plan.chunk)
        draws = min(tokens, plan.slots)
        program.run(Shape(tokens, draws, 1, tokens, draws, Features()))
        program.score(draws)
    return recorder.variants


def precompile(plan: Plan) -> dict[Variant, Binary]:
    if plan.gpu is None or plan.target is None:
        return {}
    variants = find_variants(plan, plan.target)
    compiled = compile_all(variants, plan.target)
    return dict(tqdm(compiled, total=len(variants), desc="Compiling kernels", unit="kernel", delay=2))
