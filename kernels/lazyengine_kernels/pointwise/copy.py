"""Copy 64-bit words between the device and page-locked host memory.

A kernel does this, since with cudaMemcpy a step's few words would queue behind weights and KV blocks.
"""

from __future__ import annotations

from torch import Tensor

from lazyengine_kernels.runtime.language import cdiv, jit, pdl_wait, tl
from lazyengine_kernels.runtime.launcher import Launcher

_BLOCK = 256


def reference(out: Tensor, source: Tensor, count: int) -> None:
    out[:count] = source[:count]


def launch(launcher: Launcher, out: Tensor, source: Tensor, count: int) -> None:
    launcher(_copy, (cdiv(count, _BLOCK),), out, source, count, BLOCK=_BLOCK)


@jit
def _copy(
    out: tl.tensor, source: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    pdl_wait(PDL)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(source + at, at < count, volatile=True), at < count)
