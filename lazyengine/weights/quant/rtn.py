"""Rounds rows of weights to codes. It needs no sample text."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lazyengine.weights.quant.qweight import QuantizedRows, QuantScheme

_MAX_FP8 = 448.0
_MIN_FP16 = 2.0**-24
# Starting from three grids rather than one takes twice as long, for 3% less squared error.
_REFINEMENTS = 3
# The weights searched at a time. With fewer, the loader's threads spend their time handing over the GIL.
_BLOCK = 1 << 19


def quantize(rows: Tensor, scheme: QuantScheme) -> QuantizedRows:
    """``rows`` is fp32, and is overwritten."""
    count, inputs = rows.shape
    if lacking := -inputs % scheme.group:
        rows = F.pad(rows, (0, lacking))
    groups = rows.view(-1, scheme.group)
    if scheme.bits == 8:
        scales = torch.maximum(groups.amax(1), -groups.amin(1)).div_(_MAX_FP8).clamp_min_(1e-30)
        values = groups.div_(scales[:, None]).to(torch.float8_e4m3fn)
        zeros = None
    else:
        values = torch.empty(groups.shape, dtype=torch.uint8)
        scales, zeros = torch.empty(2, len(groups))
        step = max(1, _BLOCK // scheme.group)
        for block, *results in zip(*(t.split(step) for t in (groups, values, scales, zeros)), strict=True):
            # numpy keeps to one thread, and the loader has its own. Its sums are fastest down columns.
            for result, found in zip(results, _search(block.numpy().T.copy()), strict=True):
                result.numpy()[...] = found.T
        zeros = zeros.view(count, -1)
    return QuantizedRows(values.view(count, -1)[:, :inputs], scales.view(count, -1), zeros)


def _search(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The codes of groups that lie in columns, and each one's scale and zero, for a low squared error.

    It takes turns: round to the grid, then fit the grid to those codes by least squares.
    """
    size = len(weights)
    mean = weights.mean(0)
    # A range that holds 0, and a step that stays near its span, keep every zero within fp16.
    low, high = np.minimum(weights.min(0), 0), np.maximum(weights.max(0), 0)
    span = np.maximum((high - low) / 15, _MIN_FP16)
    weights -= mean
    codes = np.empty_like(weights)

    def round_to(scale: np.ndarray, centre: np.ndarray) -> None:
        np.add(np.multiply(weights, 1 / scale, out=codes), centre, out=codes)
        np.clip(np.rint(codes, out=codes), 0, 15, out=codes)

    scale = span
    centre = (mean - low) / span  # the centre is the code of the mean
    for _ in range(_REFINEMENTS):
        round_to(scale, centre)
        centre = codes.mean(0)
        spread = np.maximum(np.einsum("ij,ij->j", codes, codes) - size * centre**2, 1e-3)
        scale = np.clip(np.einsum("ij,ij->j", codes, weights) / spread, 0.6 * span, 1.5 * span)
    scale = scale.astype(np.float16).astype(np.float32)
    zero = (centre - mean / scale).astype(np.float16).astype(np.float32)
    round_to(scale, zero + mean / scale)
    return codes.astype(np.uint8), scale, zero
