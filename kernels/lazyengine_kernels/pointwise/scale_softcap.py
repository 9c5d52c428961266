"""``x * factor`` in the type of ``out``, bent softly to within any ``cap``. ``out`` may be ``x``."""

from __future__ import annotations

from torch import Tensor

from lazyengine_kernels.pointwise.activation import tanh
from lazyengine_kernels.runtime.language import cdiv, follow, jit, tl
from lazyengine_kernels.runtime.launcher import Launcher

_BLOCK = 1024


def reference(out: Tensor, x: Tensor, factor: float = 1.0, cap: float = 0.0) -> None:
    y = x.float() * factor
    out.copy_((y / cap).tanh() * cap if cap else y)


def launch(gpu: Launcher, out: Tensor, x: Tensor, factor: float = 1.0, cap: float = 0.0) -> None:
    rows, width = x.shape
    gpu(_rescale, (rows, cdiv(width, _BLOCK)), out, x, float(factor), CAP=cap, WIDTH=width, BLOCK=_BLOCK)


@jit
def _rescale(
    out: tl.tensor,
    x: tl.tensor,
    factor: tl.tensor,
    CAP: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow(OVERLAP)
    row, at = tl.program_id(0) * WIDTH, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    y = tl.load(x + row + at, at < WIDTH, other=0.0).to(tl.float32) * factor
    if CAP > 0:
        y = tanh(y / CAP) * CAP
    tl.store(out + row + at, y, at < WIDTH)
