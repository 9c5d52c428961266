"""Set to -inf the logit of every token whose bit is clear in its row of ``masks``, which is int64.

``out`` may be ``logits``.
"""

from __future__ import annotations

import torch
from torch import Tensor

from lazyengine_kernels.runtime.language import cdiv, jit, pdl_wait, tl
from lazyengine_kernels.runtime.launcher import Launcher

_BLOCK = 2048


def reference(out: Tensor, logits: Tensor, masks: Tensor) -> None:
    tokens = torch.arange(logits.shape[1], device=logits.device)
    out.copy_(logits.masked_fill(masks[:, tokens // 64] >> tokens % 64 & 1 == 0, -torch.inf))


def launch(launcher: Launcher, out: Tensor, logits: Tensor, masks: Tensor) -> None:
    rows, vocabulary = logits.shape
    grid = (cdiv(vocabulary, _BLOCK), rows)
    launcher(_token_mask, grid, out, logits, masks, VOCABULARY=vocabulary, WORDS=masks.shape[1], BLOCK=_BLOCK)


@jit
def _token_mask(
    out: tl.tensor,
    logits: tl.tensor,
    masks: tl.tensor,
    VOCABULARY: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    row = tl.program_id(1)
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = token < VOCABULARY
    allowed = (tl.load(masks + row * WORDS + token // 64, inside) >> (token % 64)) & 1
    values = tl.load(logits + row * VOCABULARY + token, inside)
    tl.store(out + row * VOCABULARY + token, tl.where(allowed != 0, values, -float("inf")), inside)
