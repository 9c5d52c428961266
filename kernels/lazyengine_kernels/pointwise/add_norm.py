"""``out = (out + rms_norm(x)) * scalar`` in fp32: the residual add after a sandwich norm, as in Gemma."""

from __future__ import annotations

from torch import Tensor

from lazyengine_kernels.pointwise.rms_norm import Norm
from lazyengine_kernels.runtime.language import jit, pdl_wait, power_of_two, tl
from lazyengine_kernels.runtime.launcher import Launcher


def reference(out: Tensor, x: Tensor, norm: Norm, scalar: Tensor | None = None) -> None:
    out.add_(norm(x))
    if scalar is not None:
        out.mul_(scalar)


def launch(launcher: Launcher, out: Tensor, x: Tensor, norm: Norm, scalar: Tensor | None = None) -> None:
    rows, width = x.shape
    block = power_of_two(width)
    warps = 8 if block > 2048 else 4
    launcher(_add_norm, (rows,), out, x, *norm, scalar, WIDTH=width, BLOCK=block, num_warps=warps)


@jit
def _add_norm(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    scalar: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0) * WIDTH
    at = tl.arange(0, BLOCK)
    gain = tl.load(weight + at, at < WIDTH, other=0.0).to(tl.float32)
    factor = 1.0
    if scalar is not None:
        factor = tl.load(scalar).to(tl.float32)
    pdl_wait(PDL)
    values = tl.load(x + row + at, at < WIDTH, other=0.0)
    residual = tl.load(out + row + at, at < WIDTH, other=0.0)
    scale = tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    tl.store(out + row + at, (residual + values * scale * gain) * factor, at < WIDTH)
