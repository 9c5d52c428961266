"""``y = x * factor`` in the type of ``out``, which may be ``x``.

Unless ``softcap`` is 0, logit soft-capping follows: ``softcap * tanh(y / softcap)``.
"""

from __future__ import annotations

from torch import Tensor

from lazyengine_kernels.pointwise.activation import tanh
from lazyengine_kernels.runtime.language import cdiv, jit, pdl_wait, tl
from lazyengine_kernels.runtime.launcher import Launcher

_BLOCK = 1024


def reference(out: Tensor, x: Tensor, factor: float = 1.0, softcap: float = 0.0) -> None:
    y = x.float() * factor
    out.copy_((y / softcap).tanh() * softcap if softcap else y)


def launch(launcher: Launcher, out: Tensor, x: Tensor, factor: float = 1.0, softcap: float = 0.0) -> None:
    rows, width = x.shape
    launcher(
        _scale_softcap,
        (rows, cdiv(width, _BLOCK)),
        out,
        x,
        float(factor),
        SOFTCAP=softcap,
        WIDTH=width,
        BLOCK=_BLOCK,
    )


@jit
def _scale_softcap(
    out: tl.tensor,
    x: tl.tensor,
    factor: tl.tensor,
    SOFTCAP: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    row = tl.program_id(0) * WIDTH
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    y = tl.load(x + row + at, at < WIDTH, other=0.0).to(tl.float32) * factor
    if SOFTCAP > 0:
        y = tanh(y / SOFTCAP) * SOFTCAP
    tl.store(out + row + at, y, at < WIDTH)
