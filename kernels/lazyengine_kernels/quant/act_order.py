"""``out = x[:, order]``, for a weight whose columns were sorted by quantisation group (GPTQ's act-order)."""

from __future__ import annotations

from torch import Tensor

from lazyengine_kernels.runtime.language import cdiv, jit, pdl_wait, tl
from lazyengine_kernels.runtime.launcher import Launcher

_BLOCK = 512


def reference(out: Tensor, x: Tensor, order: Tensor) -> None:
    out.copy_(x[:, order])


def launch(launcher: Launcher, out: Tensor, x: Tensor, order: Tensor) -> None:
    rows, width = out.shape
    launcher(_act_order_gather, (rows, cdiv(width, _BLOCK)), out, x, order, WIDTH=width, BLOCK=_BLOCK)


@jit
def _act_order_gather(
    out: tl.tensor,
    x: tl.tensor,
    order: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0) * WIDTH
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sources = tl.load(order + at, at < WIDTH, other=0)
    pdl_wait(PDL)
    tl.store(out + row + at, tl.load(x + row + sources), at < WIDTH)
