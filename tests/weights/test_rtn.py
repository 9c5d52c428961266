import pytest
import torch

from lazyengine.weights.quant.qweight import NVFP4, QuantScheme
from lazyengine.weights.quant.rtn import quantize
from lazyengine_kernels.packing.layout import E2M1, PackedLayout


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


def test_nvfp4s_search_beats_taking_each_groups_largest_weight_to_six():
    rows = torch.randn(600, 256, generator=torch.Generator().manual_seed(0)) * 0.02
    groups = rows.view(-1, 16, 1)
    grids = groups.abs().amax(1, keepdim=True) / 6 * torch.tensor(E2M1)
    plain = (groups - grids).square().amin(2).sum()
    assert (through_memory(rows, NVFP4) - rows).square().sum() < 0.8 * plain


def test_nvfp4_has_e4m3_scales_and_gives_each_weight_its_nearest_code():
    rows = torch.randn(50, 256, generator=torch.Generator().manual_seed(0))
    rows *= torch.logspace(-6, 0, 256) * torch.logspace(-9, 4, 50)[:, None]
    codes = quantize(rows.clone(), NVFP4)
    e4m3 = (codes.scales / codes.row_scales).to(torch.float8_e4m3fn).float()
    assert torch.equal(e4m3 * codes.row_scales, codes.scales)
    assert torch.equal(held := through_memory(rows, NVFP4), codes.weights(16))
    scales = codes.scales.repeat_interleave(16, 1)
    nearest = (rows[:, :, None] - scales[:, :, None] * torch.tensor(E2M1)).abs().amin(2)
    assert ((held - rows).abs() <= nearest + 1e-5 * scales).all()


def test_fp8_keeps_four_binary_digits_of_each_weight():
    rows = (
        torch.randn(50, 96, generator=torch.Generator().manual_seed(0)) * torch.logspace(-9, 4, 50)[:, None]
    )
    largest = rows.abs().amax(1, keepdim=True)
    assert ((through_memory(rows, QuantScheme(8, 96)) - rows).abs() <= rows.abs() / 16 + largest * 3e-6).all()


@pytest.mark.parametrize(
    "scheme", [QuantScheme(4, 32), QuantScheme(4, 64), QuantScheme(8, 96), QuantScheme(8, 64), NVFP4]
)
def test_degenerate_groups_keep_their_values(scheme):
    ones, wobble = torch.ones(96), torch.linspace(-1e-6, 1e-6, 96)
    spike = torch.zeros(96).index_fill_(0, torch.tensor([5]), -900.0)
    rows = torch.stack([0 * ones, 0.3 * ones, -70 * ones, 1 + wobble, 1e-20 * ones, spike, 3e4 * ones])
    bound = 0.01 * rows.abs().amax(1, keepdim=True) + 1e-7
    assert ((through_memory(rows, scheme) - rows).abs() <= bound).all()
