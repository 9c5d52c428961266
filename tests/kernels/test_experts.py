import pytest
import torch

from lazyengine_kernels.linear.matmul import Linear
from lazyengine_kernels.moe.matmul import Experts, MoeScratch
from lazyengine_kernels.moe.route import MoeRouter, Routes
from lazyengine_kernels.pointwise.activation import GELU, SILU
from lazyengine_kernels.pointwise.rms_norm import Norm


def no_routes(bench, tokens, top_k):
    experts = torch.full((tokens, top_k), -1, dtype=torch.int32, device=bench.device)
    return Routes(experts, bench.poisoned(tokens, top_k, dtype=torch.float32))


@pytest.mark.parametrize(
    ("experts", "top_k", "kind"), [(5, 2, "raw"), (128, 8, "scaled"), (256, 9, "shared"), (3, 4, "shared")]
)
def test_route(bench, experts, top_k, kind):
    scales = bench.randn(experts, dtype=torch.float32) if kind == "scaled" else None
    router = MoeRouter(experts, kind != "raw", kind == "shared", scales)
    logits = bench.randn(3, experts + 3, dtype=torch.float32)
    routes, expected = no_routes(bench, 3, top_k), no_routes(bench, 3, top_k)
    bench.kernels.route(routes, logits, router)
    bench.reference.route(expected, logits, router)
    assert torch.equal(routes.experts, expected.experts)
    bench.assert_close(routes.topk_weights, expected.topk_weights)


def test_broken_logits_still_choose_experts_that_exist(bench):
    logits = bench.tensor([[torch.nan] * 5, [-torch.inf] * 5, [0, torch.nan, 0, 0, 0]], torch.float32)
    bench.kernels.route(routes := no_routes(bench, 3, 3), logits, MoeRouter(5))
    assert routes.experts.tolist() == [[0, 1, 2], [0, 1, 2], [0, 2, 3]]


@pytest.mark.parametrize(
    ("tokens", "count", "top_k", "hidden", "size", "activation", "accumulate"),
    [
        (1, 5, 3, 36, 23, SILU, True),
        (1, 4, 2, 40, 16, GELU, False),
        (2, 9, 2, 136, 40, SILU, True),
        (21, 7, 3, 128, 24, GELU, False),
        (70, 6, 3, 48, 72, SILU, True),
        (130, 4, 3, 64, 16, SILU, False),
        *(pytest.param(n, 257, 9, 256, 128, SILU, True, marks=pytest.mark.gpu) for n in (1, 32, 4096)),
    ],
)
def test_experts(bench, tokens, count, top_k, hidden, size, activation, accumulate):
    gate_up, down = (
        bench.randn(count, 2 * size, hidden) * hidden**-0.5,
        bench.randn(count, hidden, size) * size**-0.5,
    )
    experts, single = Experts(Linear(gate_up, activation=activation), Linear(down)), torch.float32
    logits = bench.randn(tokens, count, dtype=single)
    logits[:, 1], logits[:, -1] = -9, 9  # one expert gets no token, and one gets all
    routes = Routes(logits.topk(top_k).indices.int(), bench.randn(tokens, top_k, dtype=single))
    lists = torch.full((tokens, 2 * count), -1, dtype=torch.int32, device=bench.device)
    scratch = MoeScratch(lists, bench.poisoned(tokens, top_k * size), bench.poisoned(tokens, top_k * hidden))
    out = (bench.randn if accumulate else bench.poisoned)(tokens, hidden, dtype=single)
    x, norm, expected = bench.randn(tokens, hidden), Norm(bench.randn(hidden), 0.1), out.clone()
    for ops, result in ((bench.kernels, out), (bench.reference, expected)):
        if tokens == 1:
            ops.moe_matvec(result, x.float(), norm, experts, routes, scratch, accumulate)
        else:
            ops.moe_matmul(result, x, experts, routes, scratch, accumulate)
    bench.assert_close(out, expected)
