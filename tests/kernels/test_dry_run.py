"""No step needs a variant that the dry run has missed, which would be compiled in a visitor's lease."""

import pytest
import torch

from lazyengine.backends.native import dry_run
from lazyengine.backends.native.drafts.shapes import verifying_shape
from lazyengine.backends.native.sizes import NativeSizes
from lazyengine.backends.native.vision.loading import describe_tower
from lazyengine.core.speculation import Speculation
from lazyengine.device.base import allocate_meta
from lazyengine.engine.config import EngineConfig
from lazyengine.engine.step_inputs import SamplingFeatures, StepShape
from lazyengine.models.hf_config import describe
from lazyengine.models.quantization import by_preset
from lazyengine.models.vision.families import VISION_FAMILIES
from lazyengine.models.workspace import ImageRows
from lazyengine_kernels.ops import Ops
from lazyengine_kernels.runtime.launcher import Recorder, Target
from tests.support.published_shapes import shorten, with_tower

# Tokens, sequences, decodes, the longest span, and samples.
STEPS = [(3, 3, 3, 1, 3), (9, 9, 9, 1, 9), (160, 160, 160, 1, 160), (40, 21, 20, 20, 20), (300, 1, 0, 300, 0)]
STEPS += [(1025, 1, 0, 1025, 1), (4000, 110, 100, 390, 109), (4096, 11, 10, 4086, 10)]


@pytest.mark.parametrize("capability", [90, 120])
@pytest.mark.parametrize(("name", "text"), [("gemma-3", "gemma-3-27b"), ("qwen3.5", "qwen3.5-9b")])
@pytest.mark.parametrize("preset", [None, "int4", "fp8"])
def test_steps_of_any_size_with_and_without_images_were_foreseen(capability, name, text, preset):
    config = with_tower(name, shorten(text, 1000), depth=1)
    spec = describe(name, config)
    target = Target(capability)
    sizes = NativeSizes(
        by_preset(spec, preset) if preset else spec,
        EngineConfig(torch.bfloat16, 8192, capability, target),
        describe_tower(VISION_FAMILIES[config["model_type"]], config),
    )
    step = dry_run._meta_step(sizes, Ops(recorder := Recorder(target)), allocate_meta)
    image = ImageRows(0, [allocate_meta((2, spec.hidden), torch.bfloat16)] * sizes.tower.levels)
    for counts in STEPS:
        step.run(StepShape(*counts, SamplingFeatures()))
        step.run(StepShape(*counts, SamplingFeatures(), has_images=True), images=[image])
    assert recorder.variants - dry_run.find_variants(sizes, target) == set()


def test_drafts_in_more_rows_than_there_are_slots_were_foreseen():
    target = Target(120)
    settings = {"slots": 3, "disabled": frozenset({"graphs"}), "speculation": Speculation(3)}
    spec = describe("gemma", shorten("gemma-3-27b", 1000))
    sizes = NativeSizes(spec, EngineConfig(torch.bfloat16, 8192, 120, target, **settings))
    step = dry_run._meta_step(sizes, Ops(recorder := Recorder(target)), allocate_meta)
    for rows in range(4, 13):
        step.run(verifying_shape(sizes, 3, rows, SamplingFeatures()))
    assert recorder.variants - dry_run.find_variants(sizes, target) == set()
