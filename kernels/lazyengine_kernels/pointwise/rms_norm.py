"""RMSNorm of each row, computed in fp32."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from lazyengine_kernels.runtime.language import jit, pdl_wait, power_of_two, tl
from lazyengine_kernels.runtime.launcher import Launcher


class Norm(NamedTuple):
    """An RMSNorm's parameters. Calling it runs the torch reference."""

    weight: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        x = x.float()
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * self.weight


def reference(out: Tensor, x: Tensor, norm: Norm) -> None:
    out.copy_(norm(x))


def launch(launcher: Launcher, out: Tensor, x: Tensor, norm: Norm) -> None:
    rows, width = x.shape
    block = power_of_two(width)
    warps = 8 if block > 2048 else 4
    launcher(_rms_norm, (rows,), out, x, norm.weight, norm.eps, WIDTH=width, BLOCK=block, num_warps=warps)


@jit
def _rms_norm(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    at = tl.arange(0, BLOCK)
    gain = tl.load(weight + at, at < WIDTH).to(tl.float32)
    pdl_wait(PDL)
    row = tl.program_id(0) * WIDTH
    values = tl.load(x + row + at, at < WIDTH, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    tl.store(out + row + at, values * scale * gain, at < WIDTH)
