"""Kernels that read quantised weights, against plain matmuls with the dequantised weights."""

from itertools import cycle

import pytest
import torch

from lazyengine.weights.quant.qweight import QuantizedRows
from lazyengine_kernels.linear.matmul import Linear
from lazyengine_kernels.moe import matmul_few_tokens
from lazyengine_kernels.moe.matmul import Experts, MoeScratch
from lazyengine_kernels.moe.route import Routes
from lazyengine_kernels.packing.layout import PackedLayout
from lazyengine_kernels.pointwise.activation import SILU
from lazyengine_kernels.pointwise.rms_norm import Norm
from lazyengine_kernels.quant import matmul_few_rows

# Whole and ragged tiles, a ragged last group, and groups that are narrower and wider than a tile.
PACKINGS = [
    PackedLayout(4, 96, 32),
    PackedLayout(4, 1120, 128),
    PackedLayout(4, 512, 512),
    PackedLayout(8, 608, 608),
    PackedLayout(8, 352, 32),
    PackedLayout(8, 512, 128),
    PackedLayout(4, 352, 16),
]
LONG = [
    PackedLayout(4, 8736, 32),
    PackedLayout(4, 8192, 4096),
    PackedLayout(8, 4640, 128),
    PackedLayout(4, 2144, 16),
]
KINDS = ["plain", "gated", "accumulate"]
FEW_ROWS = [(*kind, 64, tile) for kind, tiles in matmul_few_rows.TILES.items() for tile in tiles]
FEW_ROWS += [(octets, 4, 16, matmul_few_rows.TILES[octets, 4][-2]) for octets in (1, 2)]


def matrix(bench, outputs, packing):
    """Packed rows in which any code may occur, and their weights in fp32."""
    shape, groups = (outputs, packing.inputs), (outputs, packing.groups)
    size = (torch.rand(groups) + 0.5) * packing.inputs**-0.5
    if packing.is_nvfp4:
        scales = torch.randint(127, groups, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
        row_scales = size[:, :1] / 300
        codes = QuantizedRows(
            torch.randint(16, shape, dtype=torch.uint8), scales * row_scales, None, row_scales
        )
    elif packing.bits == 4:
        values = torch.randint(16, shape, dtype=torch.uint8)
        codes = QuantizedRows(values, (size / 4).half().float(), (torch.rand(groups) * 7 + 4).half().float())
    else:
        values = torch.randint(127, shape, dtype=torch.uint8) + 128 * torch.randint(
            2, shape, dtype=torch.uint8
        )
        codes = QuantizedRows(values.view(torch.float8_e4m3fn), size / 100)
    rows = torch.full((outputs, packing.row_bytes), 255, dtype=torch.uint8)
    packing.pack(rows, *codes)
    return rows.to(bench.device), codes.weights(packing.group).to(bench.device)


def layer_and_output(bench, rows, outputs, packing, kind):
    packed, weights = matrix(bench, outputs, packing)
    bias = None if kind == "plain" else bench.randn(outputs)
    activation = SILU if kind == "gated" else 0
    if kind == "accumulate":
        out = bench.randn(rows, outputs, dtype=torch.float32)
    else:
        out = bench.poisoned(rows, outputs // 2 if activation else outputs)
    plain = Linear(weights, None if bias is None else bias.float(), activation)
    return Linear(packed, bias, activation, packing), plain, out


@pytest.mark.parametrize("packing", PACKINGS, ids=str)
def test_unpack_and_gather_give_the_weights(bench, packing):
    packed, weights = matrix(bench, 11, packing)
    assert torch.equal(packing.unpack(packed), weights)
    bench.kernels.unpack(out := bench.poisoned(11, packing.inputs, dtype=torch.float32), packed, packing)
    assert ((out - weights).abs() <= 1e-6 * weights.abs().max() * (packing.bits == 4)).all()
    index = bench.tensor([10, 0, 3])
    bench.kernels.gather(rows := torch.full_like(out[:3], torch.nan), packed, index, None, packing)
    assert torch.equal(rows, out[index])


@pytest.mark.parametrize(("packing", "kind"), list(zip(PACKINGS + LONG, cycle(KINDS))), ids=str)
def test_matvec(bench, packing, kind):
    linear, plain, out = layer_and_output(bench, 1, 22, packing, kind)
    x, expected, same = bench.randn(1, packing.inputs), out.clone(), out.clone()
    bench.kernels.quant_matvec(out, x, linear, kind == "accumulate")
    bench.reference.quant_matvec(same, x, linear, kind == "accumulate")
    bench.reference.matmul(expected, x, plain, kind == "accumulate")
    bench.assert_close(out, expected)
    bench.assert_close(same, expected)


@pytest.mark.parametrize(("packing", "kind"), list(zip(PACKINGS, cycle(KINDS))), ids=str)
@pytest.mark.parametrize(("rows", "outputs"), [(2, 6), (5, 70), (9, 70), (33, 130), (150, 48)])
def test_matmul(bench, packing, kind, rows, outputs):
    linear, plain, out = layer_and_output(bench, rows, outputs, packing, kind)
    expected = out.clone()
    for _ in range(2):  # the second matmul finds the counters as the first left them
        x = bench.randn(rows, packing.inputs)
        bench.kernels.quant_matmul(out, x, linear, kind == "accumulate")
        bench.reference.matmul(expected, x, plain, kind == "accumulate")
        bench.assert_close(out, expected)


@pytest.mark.parametrize(
    ("octets", "bits", "group", "tile", "kind"),
    [(*case, KINDS[index % 3]) for index, case in enumerate(FEW_ROWS)],
    ids=str,
)
def test_a_few_rows_over_several_steps_of_each_tile(bench, octets, bits, group, tile, kind, monkeypatch):
    monkeypatch.setattr(matmul_few_rows, "max_rows", lambda *_: 16)
    monkeypatch.setattr(matmul_few_rows, "choose_tile", lambda *_: tile)
    packing = PackedLayout(bits, 1024 * tile.warps * tile.depth // bits + 96, group)
    linear, plain, out = layer_and_output(bench, 8 * octets, tile.n + 6, packing, kind)
    x, expected = bench.randn(8 * octets, packing.inputs), out.clone()
    bench.kernels.quant_matmul(out, x, linear, kind == "accumulate")
    bench.reference.matmul(expected, x, plain, kind == "accumulate")
    bench.assert_close(out, expected)


@pytest.mark.parametrize("packing", [PackedLayout(4, 32, 32), PackedLayout(8, 32, 32)], ids=str)
def test_a_few_rows_see_each_weight_about_as_its_rounding_leaves_it(bench, packing):
    """A scale that was rounded to 16 bits would make the error half as large again."""
    packed, weights = matrix(bench, 32, packing)
    seen = bench.poisoned(packing.inputs, 32, dtype=torch.float32)
    for out, x in zip(
        seen.split(8), torch.eye(packing.inputs).to(bench.device, bench.dtype).split(8), strict=True
    ):
        bench.kernels.quant_matmul(out, x, Linear(packed, packing=packing))
    rounding = (weights.to(bench.dtype) - weights).norm() + 1e-6 * weights.norm()
    assert (seen.T - weights).norm() < 1.25 * rounding


@pytest.mark.parametrize("rows", [1, 8, 32])
def test_every_nvfp4_code_is_exact_with_every_scale(bench, rows):
    """Each of x's rows picks one column, and each column of the weight holds every code with every scale."""
    packing = PackedLayout(4, 32, 16)
    # The interpreter would take minutes over all scales. These are zero, a denormal, and the largest.
    chosen = range(127) if bench.device == "cuda" else (0, 1, 126)
    scales = torch.tensor(chosen, dtype=torch.uint8).view(torch.float8_e4m3fn).float().repeat_interleave(16)
    values = (torch.arange(len(scales))[:, None] + torch.arange(32) * 7) % 16
    codes = QuantizedRows(
        values.byte(), torch.stack([scales, scales.flip(0)], 1), None, torch.ones(len(scales), 1)
    )
    packing.pack(packed := torch.zeros(len(scales), packing.row_bytes, dtype=torch.uint8), *codes)
    linear = Linear(packed.to(bench.device), packing=packing)
    multiply = bench.kernels.quant_matvec if rows == 1 else bench.kernels.quant_matmul
    columns = torch.arange(32) if rows > 1 else torch.tensor([0, 9, 18, 27])  # one of each plane
    for some in columns.split(rows):
        out = bench.poisoned(rows, len(scales), dtype=torch.float32)
        multiply(out, torch.eye(32)[some].to(bench.device, bench.dtype), linear)
        assert torch.equal(out.cpu(), codes.weights(16).T[some])


@pytest.mark.parametrize("rows", [3, 300])
def test_matmuls_fill_their_own_columns_of_a_wider_result(bench, rows):
    linear, plain, _ = layer_and_output(bench, rows, 40, PACKINGS[0], "plain")
    x, out, end = bench.randn(rows, 96), bench.poisoned(rows, 48, dtype=torch.float32), bench.randn(8, 96)
    bench.kernels.matmul(out[:, 40:], x, Linear(end))
    bench.kernels.quant_matmul(out[:, :40], x, linear)
    bench.assert_close(out, x.float() @ torch.cat([plain.weight, end.float()]).T)


@pytest.mark.parametrize("tokens", [1, 7, 13, 130])
@pytest.mark.parametrize(("bits", "group"), [(4, 32), (4, 16), (8, 64)])
def test_experts(bench, tokens, bits, group):
    count, top_k, hidden, size, single = 4, 3, 160, 96, torch.float32
    packed, plain = [], []
    for outputs, inputs, activation in ((2 * size, hidden, SILU), (hidden, size, 0)):
        rows, weights = matrix(bench, count * outputs, packing := PackedLayout(bits, inputs, group))
        packed.append(Linear(rows.unflatten(0, (count, -1)), None, activation, packing))
        plain.append(Linear(weights.unflatten(0, (count, -1)), None, activation))
    logits = bench.randn(tokens, count, dtype=single)
    routes = Routes(logits.topk(top_k).indices.int(), bench.randn(tokens, top_k, dtype=single))
    lists = torch.full((tokens, 2 * count), -1, dtype=torch.int32, device=bench.device)
    scratch = MoeScratch(lists, bench.poisoned(tokens, top_k * size), bench.poisoned(tokens, top_k * hidden))
    x, norm = bench.randn(tokens, hidden), Norm(bench.randn(hidden), 0.1)
    out, expected = (bench.poisoned(tokens, hidden, dtype=single) for _ in range(2))
    for ops, result, linears in ((bench.kernels, out, packed), (bench.reference, expected, plain)):
        if tokens == 1:
            ops.moe_matvec(result, x.float() * 1e5, norm, Experts(*linears), routes, scratch)
        else:
            ops.moe_matmul(result, x, Experts(*linears), routes, scratch)
    bench.assert_close(out, expected)


def test_the_experts_of_a_few_tokens_with_long_rows(bench):
    if bench.dtype == torch.float32:
        pytest.skip("this kernel takes 16 bits")
    rows, weights = matrix(bench, 3 * 38, packing := PackedLayout(4, 2080, 32))
    linear = Linear(rows.unflatten(0, (3, -1)), None, SILU, packing)
    choices = bench.tensor([[2, 0], [1, 2]], torch.int32)
    x, out, expected = bench.randn(2, 2080), bench.poisoned(4, 19), bench.poisoned(4, 19)
    matmul_few_tokens.launch(bench.launcher, out, x, linear, choices)
    for pair, expert in enumerate(choices.flatten().tolist()):
        plain = Linear(weights.unflatten(0, (3, -1))[expert], None, SILU)
        bench.reference.matmul(expected[pair, None], x[pair // 2, None], plain)
    bench.assert_close(out, expected)


def test_act_order_gather(bench):
    x, order = bench.randn(3, 700), torch.randperm(700).int().to(bench.device)
    bench.kernels.act_order_gather(out := bench.poisoned(3, 700), x, order)
    assert torch.equal(out, x[:, order.long()])
