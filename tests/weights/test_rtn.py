import pytest
import torch

from lazyengine.weights.quant.qweight import QuantScheme
from lazyengine.weights.quant.rtn import quantize
from lazyengine_kernels.packing.layout import PackedLayout


def through_memory(rows, scheme):
    """The weights that a kernel would read."""
    packing = PackedLayout(scheme.bits, rows.shape[1], scheme.group)
    packed = torch.empty(len(rows), packing.row_bytes, dtype=torch.uint8)
    packing.pack(packed, *quantize(rows.clone(), scheme))
    return packing.unpack(packed)


def test_the_search_beats_rounding_to_each_groups_range():
    rows = torch.randn(600, 256, generator=torch.Generator().manual_seed(0)) * 0.02
    groups = rows.view(-1, 32)
    low = groups.amin(1, keepdim=True)
    step = (groups.amax(1, keepdim=True) - low) / 15
    plain = (((groups - low) / step).round() * step + low - groups).square().sum()
    assert (through_memory(rows, QuantScheme(4, 32)) - rows).square().sum() < 0.87 * plain


def test_fp8_keeps_four_binary_digits_of_each_weight():
    rows = (
        torch.randn(50, 96, generator=torch.Generator().manual_seed(0)) * torch.logspace(-9, 4, 50)[:, None]
    )
    largest = rows.abs().amax(1, keepdim=True)
    assert ((through_memory(rows, QuantScheme(8, 96)) - rows).abs() <= rows.abs() / 16 + largest * 3e-6).all()


@pytest.mark.parametrize(
    "scheme", [QuantScheme(4, 32), QuantScheme(4, 64), QuantScheme(8, 96), QuantScheme(8, 64)]
)
def test_degenerate_groups_keep_their_values(scheme):
    ones, wobble = torch.ones(96), torch.linspace(-1e-6, 1e-6, 96)
    spike = torch.zeros(96).index_fill_(0, torch.tensor([5]), -900.0)
    rows = torch.stack([0 * ones, 0.3 * ones, -70 * ones, 1 + wobble, 1e-20 * ones, spike, 3e4 * ones])
    bound = 0.01 * rows.abs().amax(1, keepdim=True) + 1e-7
    assert ((through_memory(rows, scheme) - rows).abs() <= bound).all()
