"""Rounds rows of weights to codes. It needs no sample text."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lazyengine.weights.quant.qweight import NVFP4, QuantizedRows, QuantScheme

_MAX_FP8 = 448.0
_MIN_FP16 = 2.0**-24
# Starting from three grids rather than one takes twice as long, for 3% less squared error.
_REFINEMENTS = 3
# The weights searched at a time. With fewer, the loader's threads spend their time handing over the GIL.
_BLOCK = 1 << 19
# The NVFP4 scales that are tried, in steps of e4m3 from the one that takes a group's largest weight to 6.
# On SmolLM2's weights they leave 25% less squared error than that one, and 1.5% more than all from -2 to 6.
_NVFP4_STEPS = (-1, 0, 1, 4, 5)
# The scale of the group with a row's largest weight. It leaves room for those steps under 448.
_NVFP4_TOP_SCALE = 256
_MIN_NORMAL_FP8 = 2.0**-6


def quantize(rows: Tensor, scheme: QuantScheme) -> QuantizedRows:
    """``rows`` is fp32, and is overwritten."""
    if scheme == NVFP4:
        return _quantize_nvfp4(rows)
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


def _quantize_nvfp4(rows: Tensor) -> QuantizedRows:
    """Each row has its own fp32 scale, where checkpoints have one a matrix, so any rows can go alone."""
    largest = torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True))
    row_scales = largest.div_(6 * _NVFP4_TOP_SCALE).clamp_min_(1e-30)
    groups = rows.div_(row_scales).view(-1, NVFP4.group)
    values = torch.empty(groups.shape, dtype=torch.uint8)
    scales = torch.empty(len(groups))
    step = _BLOCK // NVFP4.group
    for block, *results in zip(*(t.split(step) for t in (groups, values, scales)), strict=True):
        for result, found in zip(results, _search_nvfp4(block.numpy().T.copy()), strict=True):
            result.numpy()[...] = found.T
    return QuantizedRows(values.view(rows.shape), scales.view(len(rows), -1) * row_scales, None, row_scales)


def _search_nvfp4(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The codes of groups that lie in columns, and for each the e4m3 scale tried with least squared error."""
    signs = np.signbit(weights).view(np.uint8)
    magnitudes = np.abs(weights, out=weights)
    scaled, rounded, spare = (np.empty_like(weights) for _ in range(3))

    def round_to(scale: np.ndarray) -> None:
        np.minimum(np.multiply(magnitudes, 1 / scale, out=scaled), 6, out=rounded)
        # Adding 2 ** 22 times a value's power of two leaves one bit of its fraction. Below 1, steps stay 0.5.
        powers = np.maximum(rounded, 1, out=spare).view(np.int32)
        powers &= 0x7F800000
        powers += 22 << 23
        np.subtract(np.add(rounded, spare, out=rounded), spare, out=rounded)

    # An e4m3 value is an fp32 whose last 20 bits are zero.
    plain = np.maximum(magnitudes.max(0) / 6, 2 * _MIN_NORMAL_FP8).view(np.int32) + (1 << 19) >> 20
    best = np.ones(len(plain), np.float32)
    least = np.full(len(plain), np.inf, np.float32)
    for step in _NVFP4_STEPS:
        round_to(scale := (plain + step << 20).view(np.float32))
        scaled -= rounded
        error = np.einsum("ij,ij->j", scaled, scaled) * scale**2
        best = np.where(error < least, scale, best)
        least = np.minimum(error, least)
    round_to(best)
    # Codes count halves up to 2, ones up to 4, and then a two.
    codes = np.minimum(np.minimum(2 * rounded, rounded + 2), 7).astype(np.uint8)
    return codes | signs << 3, best
