"""``out[i] = table[index[i]]``, or ``table[through[index[i]]]``: embeddings, and rows that need logits.

It is a fence: a step starts with it, so the step's other kernels may read its description early.
"""

from __future__ import annotations

from torch import Tensor

from lazyengine_kernels.packing.dequant import decode, fetch, plane_shifts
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
    gpu: Launcher,
    out: Tensor,
    table: Tensor,
    index: Tensor,
    through: Tensor | None = None,
    packing: PackedLayout | None = None,
) -> None:
    rows, width = out.shape
    constants = {"WIDTH": width, "FORM": packing and packing.form(gpu.target), "BLOCK": _BLOCK}
    gpu(_gather, (rows, cdiv(width, _BLOCK)), out, table, index, through, **constants)


@jit
def _gather(
    out: tl.tensor,
    table: tl.tensor,
    index: tl.tensor,
    through: tl.tensor,
    WIDTH: tl.constexpr,
    FORM: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_fence(PDL)
    row = tl.program_id(0)
    source = tl.load(index + row)
    if through is not None:
        source = tl.load(through + source)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    if FORM is None:
        values = tl.load(table + source * WIDTH + at, at < WIDTH)
    else:
        U: tl.constexpr = BLOCK // FORM.planes
        rows = table + source * FORM.stride + tl.zeros((1, 1), tl.int32)
        codes, words = fetch(rows, tl.program_id(1) * U, FORM, U)
        values = decode(codes, words, plane_shifts(table), FORM)
    tl.store(out + row * WIDTH + at, values, at < WIDTH)
