from dataclasses import dataclass

import pytest
import torch

from lazyengine.engine.step_inputs import InputCounts, StepInputs, words

COUNTS = InputCounts(samples=2, tokens=3)


@dataclass
class Inputs(StepInputs):
    seeds: list = words(lambda n: n.samples)
    masks: list = words(lambda n: n.samples * n.mask_words)
    ids: list = words(lambda n: n.tokens)
    tail: list = words(None)


def test_the_device_reads_each_input_where_the_host_put_it():
    sent = Inputs(tail=[9], ids=[4, -5, 6], masks=[], seeds=[2**63 - 1, 1])
    received = Inputs.view(torch.from_numpy(sent.pack(COUNTS)), COUNTS)
    assert {name: tensor.tolist() for name, tensor in vars(received).items()} == vars(sent)
    assert Inputs.size(COUNTS) == 5


def test_an_input_of_the_wrong_size_cannot_shift_the_others():
    with pytest.raises(AssertionError, match="seeds has 3 words"):
        Inputs(seeds=[1, 2, 3], masks=[], ids=[4, 5], tail=[]).pack(COUNTS)
