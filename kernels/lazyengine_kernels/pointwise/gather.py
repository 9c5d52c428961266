"""``out[i] = table[index[i]]``, or ``table[through[index[i]]]``: embeddings, and rows that need logits.

A step starts with it, and it calls ``pdl_fence``. So later kernels may read the step's inputs, such as
positions and block tables, before their own ``pdl_wait``.
"""

from __future__ import annotations

from torch import Tensor

from lazyengine_kernels.packing.dequant import dequantize, fetch, fetch_row_scales, plane_shifts
from lazyengine_kernels.packing.layout import PackedLayout
from lazyengine_kernels.runtime.language import cdiv, jit, pdl_fence, tl
from lazyengine_kernels.runtime.launcher import Launcher

_BLOCK = 1024


def reference(
    out: Tensor,
    table: Tensor,
    index: Tensor,
    through: Tensor | None = None,
    packing: PackedLayout | None = None,
) -> None:
    rows = table[index if through is None else through[index]]
    out.copy_(rows if packing is None else packing.unpack(rows))


def launch(
    launcher: Launcher,
    out: Tensor,
    table: Tensor,
    index: Tensor,
    through: Tensor | None = None,
    packing: PackedLayout | None = None,
) -> None:
    rows, width = out.shape
    constants = {"WIDTH": width, "PACKING": packing and packing.constants(launcher.target), "BLOCK": _BLOCK}
    launcher(_gather, (rows, cdiv(width, _BLOCK)), out, table, index, through, **constants)


@jit
def _gather(
    out: tl.tensor,
    table: tl.tensor,
    index: tl.tensor,
    through: tl.tensor,
    WIDTH: tl.constexpr,
    PACKING: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_fence(PDL)
    row = tl.program_id(0)
    source = tl.load(index + row)
    if through is not None:
        source = tl.load(through + source)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    if PACKING is None:
        values = tl.load(table + source * WIDTH + at, at < WIDTH)
    else:
        U: tl.constexpr = BLOCK // PACKING.planes
        rows = table + source * PACKING.stride + tl.zeros((1, 1), tl.int32)
        codes, words = fetch(rows, tl.program_id(1) * U, PACKING, U)
        values = dequantize(codes, words, plane_shifts(table, PACKING), PACKING)
        values *= fetch_row_scales(rows, PACKING)
    tl.store(out + row * WIDTH + at, values, at < WIDTH)
