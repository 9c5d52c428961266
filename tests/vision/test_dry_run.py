"""A tower's kernels are compiled before the lease, for an image of any size."""

import pytest
import torch

from lazyengine.backends.native.vision.loading import describe_tower
from lazyengine.device.base import allocate_meta
from lazyengine.models.vision.families import VISION_FAMILIES
from lazyengine_kernels.ops import Ops
from lazyengine_kernels.runtime.launcher import Recorder, Target
from tests.support.published_shapes import TOWERS, shorten, with_tower


@pytest.mark.parametrize("capability", [90, 120])
@pytest.mark.parametrize("name", TOWERS)
def test_every_size_of_pass_is_foreseen(name, capability):
    config = with_tower(name, shorten(TOWERS[name].text, 1000), depth=2)
    tower = describe_tower(VISION_FAMILIES[config["model_type"]], config)
    foreseen, launched = Recorder(Target(capability)), Recorder(Target(capability))
    tower.dry_run(Ops(foreseen), torch.bfloat16)
    for tokens in [3 << power for power in range(14)]:
        tower._run_on_meta(Ops(launched), allocate_meta, torch.bfloat16, tokens)
    assert launched.variants and launched.variants <= foreseen.variants
