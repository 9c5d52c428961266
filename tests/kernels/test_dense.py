import pytest
import torch
import triton

from lazyengine_kernels.linear.matmul import Linear
from lazyengine_kernels.pointwise.activation import GELU, SIGMOID, SILU
from lazyengine_kernels.pointwise.rms_norm import Norm

# The interpreter of Triton 3.4 wants rows of whole 16 elements, where TMA needs 16 bytes.
RAGGED = 80 if triton.__version__.startswith("3.4.") else 72


def test_copy_moves_only_the_words_asked_for(bench):
    source, out = bench.tensor(list(range(700))), bench.tensor([-1] * 700)
    bench.kernels.copy(out, source, 301)
    assert out.tolist() == [*range(301), *[-1] * 399]


@pytest.mark.parametrize("indirect", [False, True])
def test_gather(bench, indirect):
    table, index = bench.randn(11, 1100), bench.tensor([3, 0, 3, 4])
    through = bench.tensor([10, 9, 8, 7, 6]) if indirect else None
    out, expected = (bench.poisoned(4, 1100, dtype=torch.float32) for _ in range(2))
    bench.kernels.gather(out, table, index, through)
    bench.reference.gather(expected, table, index, through)
    assert torch.equal(out, expected)


@pytest.mark.parametrize("width", [36, 576, 2560])
def test_rms_norm(bench, width):
    x, norm = bench.randn(3, width, dtype=torch.float32) * 0.01, Norm(bench.randn(width), 1e-4)
    out, expected = bench.poisoned(3, width), bench.poisoned(3, width)
    bench.kernels.rms_norm(out, x, norm)
    bench.reference.rms_norm(expected, x, norm)
    bench.assert_close(out, expected)


def layer_and_output(bench, rows, outputs, inputs, kind):
    """A layer of the given kind, and two equal places for its result."""
    bias = bench.randn(outputs) if kind != "plain" else None
    linear = Linear(bench.randn(outputs, inputs) * inputs**-0.5, bias, activation=kind == "gated")
    if kind == "accumulate":
        out = bench.randn(rows, outputs, dtype=torch.float32)
    else:
        out = bench.poisoned(rows, outputs // 2 if kind == "gated" else outputs)
    return linear, out, out.clone()


@pytest.mark.parametrize("kind", ["plain", "gated", "accumulate"])
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"),
    [(2, 70, 36), (17, 96, 1024), (33, 130, 584), (130, 64, 512), (300, 272, RAGGED), (2100, 48, 64)],
)
def test_matmul(bench, rows, outputs, inputs, kind):
    linear, out, expected = layer_and_output(bench, rows, outputs, inputs, kind)
    for _ in range(2):  # the second matmul finds the counters as the first left them
        x = bench.randn(rows, inputs)
        bench.kernels.matmul(out, x, linear, kind == "accumulate")
        bench.reference.matmul(expected, x, linear, kind == "accumulate")
        bench.assert_close(out, expected)


@pytest.mark.parametrize("kind", ["plain", "gated", "accumulate"])
def test_a_matmul_in_the_tiles_for_the_widest_layers(bench, kind):
    linear, out, expected = layer_and_output(bench, 160, 12304, 64, kind)
    x = bench.randn(160, 64)
    bench.kernels.matmul(out, x, linear, kind == "accumulate")
    bench.reference.matmul(expected, x, linear, kind == "accumulate")
    bench.assert_close(out, expected)


@pytest.mark.parametrize("kind", ["plain", "gated", "accumulate"])
@pytest.mark.parametrize(("outputs", "inputs"), [(70, 36), (38, 576), (32, 4616)])
def test_matvec(bench, outputs, inputs, kind):
    linear, out, expected = layer_and_output(bench, 1, outputs, inputs, kind)
    norm = None if kind == "accumulate" else Norm(bench.randn(inputs), 1e-4)
    x = bench.randn(1, inputs) if norm is None else bench.randn(1, inputs, dtype=torch.float32) * 0.01
    bench.kernels.matvec(out, x, linear, norm, kind == "accumulate")
    bench.reference.matvec(expected, x, linear, norm, kind == "accumulate")
    bench.assert_close(out, expected)


@pytest.mark.parametrize("rows", [1, 5, 300])
def test_a_product_gated_by_gelu(bench, rows):
    linear, out, expected = layer_and_output(bench, rows, 48, 64, "gated")
    x = bench.randn(rows, 64)
    (bench.kernels.matvec if rows == 1 else bench.kernels.matmul)(out, x, linear._replace(activation=GELU))
    bench.reference.matmul(expected, x, linear._replace(activation=GELU))
    bench.assert_close(out, expected)


@pytest.mark.parametrize("softcap", [0.0, 2.5])
def test_scale_softcap(bench, softcap):
    x, out, expected = (
        bench.randn(3, 1100, dtype=torch.float32),
        bench.poisoned(3, 1100),
        bench.poisoned(3, 1100),
    )
    bench.kernels.scale_softcap(out, x, 3, softcap)
    bench.reference.scale_softcap(expected, x, 3, softcap)
    bench.assert_close(out, expected)


@pytest.mark.parametrize(("width", "scaled"), [(36, False), (3840, True)])
def test_add_norm(bench, width, scaled):
    x, out = (bench.randn(3, width, dtype=torch.float32) * size for size in (0.01, 1))
    norm, expected = Norm(bench.randn(width), 1e-4), out.clone()
    scalar = bench.tensor([0.7], torch.float32) if scaled else None
    bench.kernels.add_norm(out, x, norm, scalar)
    bench.reference.add_norm(expected, x, norm, scalar)
    bench.assert_close(out, expected)


@pytest.mark.parametrize(("activation", "size"), [(SIGMOID, 0), (GELU, 0), (SILU, 24)])
def test_gate(bench, activation, size):
    values, gates = bench.randn(3, 1300, dtype=torch.float32), bench.randn(3, 1250, dtype=torch.float32)
    out, expected = bench.poisoned(3, 1200), bench.poisoned(3, 1200)
    norm = Norm(bench.randn(size), 0.1) if size else None
    bench.kernels.gate(out, values, gates, activation, 77, 50, norm)
    bench.reference.gate(expected, values, gates, activation, 77, 50, norm)
    bench.assert_close(out, expected)
