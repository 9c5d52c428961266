"""FP8 activations: rounding them, and multiplying them by FP8 weights."""

import pytest
import torch

from lazyengine.weights.quant.qweight import QuantScheme
from lazyengine.weights.quant.rtn import quantize
from lazyengine_kernels.fp8 import matmul as fp8_matmul
from lazyengine_kernels.fp8.quantize import Fp8Rows
from lazyengine_kernels.linear.matmul import Linear, MatmulTile
from lazyengine_kernels.packing.layout import PackedLayout
from lazyengine_kernels.pointwise.activation import SILU
from tests.kernels.conftest import CAPABILITY

pytestmark = pytest.mark.skipif(
    CAPABILITY is not None and CAPABILITY < fp8_matmul.MIN_FP8_CAPABILITY, reason="the GPU has no FP8"
)


def rounded(ops, x):
    codes = torch.full_like(x, 255, dtype=torch.uint8)
    ops.fp8_quantize(out := Fp8Rows(codes, torch.full_like(x[:, :1], torch.nan, dtype=torch.float32)), x)
    return out


def check_matmul(bench, rows, outputs, packing, kind):
    """Against a plain matmul of the same values. Every row and group has a size of its own."""
    sizes = (torch.rand(outputs, packing.groups) + 0.2).repeat_interleave(packing.group, 1)
    weights = torch.randn(outputs, packing.inputs) * sizes[:, : packing.inputs] * packing.inputs**-0.5
    codes = quantize(weights, QuantScheme(8, packing.group))
    packed = torch.full((outputs, packing.row_bytes), 255, dtype=torch.uint8)  # which is NaN in FP8
    packing.pack(packed, *codes)
    bias = None if kind == "plain" else bench.randn(outputs)
    activation = SILU if kind == "gated" else 0
    linear = Linear(packed.to(bench.device), bias, activation, packing)
    plain = Linear(
        codes.weights(packing.group).to(bench.device), None if bias is None else bias.float(), activation
    )
    if kind == "gated":
        out = bench.poisoned(rows, outputs // 2)
    else:  # some columns of a wider result
        out = bench.randn(rows, outputs + 8, dtype=torch.float32)[:, :outputs]
    expected, same = out.clone(), out.clone()
    for _ in range(2 if rows <= 64 else 1):  # a second matmul finds split-K's counters as the first left them
        x = rounded(bench.reference, bench.randn(rows, packing.inputs) * bench.randn(rows, 1).abs().add(0.5))
        bench.kernels.fp8_matmul(out, x, linear, kind == "accumulate")
        bench.reference.fp8_matmul(same, x, linear, kind == "accumulate")
        bench.reference.matmul(expected, x.values(), plain, kind == "accumulate")
        bench.assert_close(same, expected)
        # Whatever the engine's type, Hopper's FP8 accumulator has 14 bits. It is held to bf16's bound.
        is_imprecise = CAPABILITY == 90 and packing.groups == 1
        bench.assert_close(out, expected, torch.bfloat16 if is_imprecise else None)


@pytest.mark.parametrize("width", [96, 4128])
def test_rounding_is_the_references_bit_for_bit(bench, width):
    x = bench.randn(5, width)
    x[1] = 0
    x[2] *= torch.logspace(-7, 3, width, device=bench.device)  # down to subnormal codes, and to zero
    x[3, 7] = -60000
    actual, expected = rounded(bench.kernels, x), rounded(bench.reference, x)
    assert torch.equal(actual.scales, expected.scales)
    assert torch.equal(actual.codes, expected.codes)
    # Half a unit in the last of three places, or of a subnormal's
    assert ((actual.values() - x).abs() <= torch.maximum(x.float().abs() / 16, actual.scales / 1024)).all()


def test_every_code_is_kept_and_ties_go_to_the_even_one(bench):
    sizes = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    sizes = torch.cat([sizes, (sizes[1:] + sizes[:-1]) / 2, torch.zeros(3)])
    x = torch.stack([sizes, -sizes])
    actual = rounded(bench.kernels, x.to(bench.device, bench.dtype))
    assert torch.equal(actual.values().cpu(), x.to(torch.float8_e4m3fn).float())


# Whole and ragged steps, split-K, a ragged last group, and a group of two steps.
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "group", "kind"),
    [
        (33, 38, 2080, 2080, "accumulate"),
        (100, 72, 256, 256, "gated"),
        (160, 4112, 128, 128, "plain"),
        (200, 72, 1024, 1024, "accumulate"),
        (260, 136, 256, 256, "gated"),
        (520, 136, 160, 160, "accumulate"),
        (33, 70, 544, 128, "gated"),
        (260, 24, 512, 256, "plain"),
    ],
)
def test_matmul(bench, rows, outputs, inputs, group, kind):
    check_matmul(bench, rows, outputs, PackedLayout(8, inputs, group), kind)


@pytest.mark.parametrize("group", [1152, 128])
def test_a_split_that_has_no_inputs_adds_nothing(bench, group, monkeypatch):
    """Nine steps in four parts are three steps each."""
    monkeypatch.setattr(fp8_matmul, "choose_tile", lambda *_: MatmulTile(64, 64, 128, 4, 3, 1))
    check_matmul(bench, 40, 64, PackedLayout(8, 1152, group), "plain")
