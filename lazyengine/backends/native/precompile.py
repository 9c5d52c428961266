"""Compiles, in the main process, every kernel that a lease could launch.

The list is not kept by hand: the real program runs on tensors without memory, and its launches are noted.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from tqdm.auto import tqdm

from lazyengine.backends.native.inputs import SamplingFeatures, StepShape
from lazyengine.backends.native.sizes import Plan
from lazyengine.backends.native.step import Program
from lazyengine.models.decoder import Allocate
from lazyengine_kernels.attention.paging import PAGE, Pages
from lazyengine_kernels.ops import Ops
from lazyengine_kernels.runtime.compiler import Binary, compile_all
from lazyengine_kernels.runtime.launcher import Recorder, Target, Variant


def _hollow(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _hollow_program(plan: Plan, ops: Ops, allocate: Allocate = _hollow) -> Program:
    weights = {w.name: _hollow(w.shape, w.dtype) for w in plan.weights}
    pages = [
        Pages(allocate(group.page_shape(PAGE), group.page_dtype(plan.dtype))) for group in plan.spec.groups
    ]
    return Program(plan, weights, pages, ops, allocate)


def workspace_bytes(plan: Plan) -> int:
    """What an engine takes of a device besides its weights and its KV pool."""
    tensors: list[Tensor] = []

    def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensors.append(_hollow(shape, dtype))
        return tensors[-1]

    return _hollow_program(plan, Ops(None), allocate).deferred_bytes + sum(t.nbytes for t in tensors)


def find_variants(plan: Plan, target: Target) -> set[Variant]:
    recorder = Recorder(target)
    ops = Ops(recorder)
    program = _hollow_program(plan, ops)
    ops.copy(program.inbox, program.results, 1)
    program.run(
        StepShape.decode(1, SamplingFeatures(top_k=True, top_p=True, history=True, logprobs=True, masks=True))
    )
    if plan.speculation is not None:
        program.run(
            StepShape.decode(
                1 + plan.speculation.drafts, SamplingFeatures(history=True, drafts=True), alone=True
            )
        )
    for power in range(plan.chunk.bit_length() + 1):
        tokens = min(1 << power, plan.chunk)
        samples = min(tokens, plan.samples)
        program.run(StepShape(tokens, samples, 1, tokens, samples, SamplingFeatures()))
        program.score(samples)
    return recorder.variants


def precompile(
    plan: Plan, find: Callable[[Plan, Target], set[Variant]] = find_variants
) -> dict[Variant, Binary]:
    if plan.gpu is None or plan.target is None:
        return {}
    variants = find(plan, plan.target)
    compiled = compile_all(variants, plan.target)
    return dict(tqdm(compiled, total=len(variants), desc="Compiling kernels", unit="kernel", delay=2))
