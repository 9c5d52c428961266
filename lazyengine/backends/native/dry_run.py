"""Runs the real step on meta tensors, to learn which kernels it launches and how much memory it takes.

So no list of kernels is kept by hand, and the main process can compile every one that a lease could need.
"""

from __future__ import annotations

import torch
from torch import Tensor

from lazyengine.backends.native.device_step import DeviceStep
from lazyengine.backends.native.drafts.shapes import verifying_shape
from lazyengine.backends.native.sizes import NativeSizes
from lazyengine.device.base import Allocate, allocate_meta
from lazyengine.engine.step_inputs import SamplingFeatures, StepShape
from lazyengine.models.workspace import ImageRows
from lazyengine_kernels.ops import Ops
from lazyengine_kernels.runtime.launcher import Recorder, Target, Variant


def find_variants(sizes: NativeSizes, target: Target) -> set[Variant]:
    config = sizes.config
    recorder = Recorder(target)
    ops = Ops(recorder)
    step = _meta_step(sizes, ops, allocate_meta)
    ops.copy(step.inputs, step.sampler.results, 1)
    step.run(StepShape.decode(1, SamplingFeatures.all_but_drafts()))
    step.run(StepShape.decode(config.max_samples, SamplingFeatures()))
    if config.speculation is not None:
        _run_drafts(step, sizes)
    # A kernel's variant depends on the number of rows only through the next power of two.
    for power in range(sizes.max_step_tokens.bit_length() + 1):
        tokens = min(1 << power, sizes.max_step_tokens)
        samples = min(tokens, config.max_samples)
        shape = StepShape(tokens, samples, 1, tokens, samples, SamplingFeatures(), pools=sizes.pools)
        for sites in {0, sizes.all_lora_sites}:
            step.run(shape._replace(adapted_sites=sites))
        if sizes.generates:
            step.logits_of(step.inputs[:samples])
    if (tower := sizes.tower) is not None:
        tower.dry_run(ops, config.dtype)
        levels = [allocate_meta((2, sizes.spec.hidden), config.dtype)] * tower.levels
        for tokens in (2, sizes.max_step_tokens):  # attention has tiles for few queries and for many
            shape = StepShape(tokens, 1, 0, tokens, 1, SamplingFeatures(), has_images=True)
            step.run(shape, images=[ImageRows(0, levels)])
    return recorder.variants


def _run_drafts(step: DeviceStep, sizes: NativeSizes) -> None:
    assert sizes.config.speculation is not None
    features = SamplingFeatures(history=True, drafts=True)
    shapes = {
        verifying_shape(sizes, 1, rows, features) for rows in range(1, 2 + sizes.config.speculation.drafts)
    }
    for power in range(1, (sizes.max_entries - 1).bit_length()):
        shapes.add(verifying_shape(sizes, 1 << power, 1 << power, features))
    for shape in shapes:
        for sites in {0, sizes.all_lora_sites}:
            step.run(shape._replace(adapted_sites=sites))
        if sizes.head is not None:
            step.draft(shape.entries, features)


def workspace_bytes(sizes: NativeSizes) -> int:
    """What an engine takes of a device besides its weights and its KV pool."""
    tensors: list[Tensor] = []

    def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensors.append(allocate_meta(shape, dtype))
        return tensors[-1]

    step = _meta_step(sizes, Ops(None), allocate)
    return step.sampler.deferred_bytes + sum(tensor.nbytes for tensor in tensors)


def _meta_step(sizes: NativeSizes, ops: Ops, allocate: Allocate) -> DeviceStep:
    weights = {weight.name: allocate_meta(weight.shape, weight.dtype) for weight in sizes.weights}
    return DeviceStep(sizes, weights, sizes.base_pages(allocate), ops, allocate)
