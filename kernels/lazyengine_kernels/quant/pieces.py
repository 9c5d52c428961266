"""Loads quantised weights, and dequantises them straight into the operands of mma.py.

A thread loads *pieces*, of 16 bytes of codes each. A sum may take its columns in any order, so the thread
also loads the columns of x that match.
"""

from __future__ import annotations

from lazyengine_kernels.packing.dequant import scales_and_zeros
from lazyengine_kernels.quant.mma import fma, mma, twice, unstack, widen
from lazyengine_kernels.runtime.language import jit, tl


@jit
def fetch_weights(
    rows: tl.tuple, first_words: tl.tuple, pieces: tl.tuple, start: tl.tensor, PACKING: tl.constexpr
) -> tl.tuple:
    """Piece by piece and then row by row: four words of codes, and their group's word, or NVFP4's two."""
    COLUMNS: tl.constexpr = 32 if PACKING.planes == 4 else 16
    PIECES: tl.constexpr = PACKING.inputs // COLUMNS
    fetched: tl.tuple = ()
    for i in tl.static_range(len(pieces)):
        piece = start + pieces[i]
        for r in tl.static_range(len(rows)):
            at = (rows[r] + 4 * piece)[:, None] + tl.arange(0, 4)[None, :]
            codes = tl.load(at, (piece < PIECES)[:, None], other=0, eviction_policy="evict_first")
            if PACKING.nvfp4:
                both = (rows[r] + 4 * PIECES).to(tl.pointer_type(tl.uint16)) + piece
                words = tl.load(both, piece < PIECES, other=0).to(tl.uint32)
            elif PACKING.group >= PACKING.inputs:
                words = first_words[r]
            else:
                group = piece // (PACKING.group // COLUMNS)
                words = tl.load(rows[r] + 4 * PIECES + group, piece < PIECES, other=0)
            fetched += ((codes, words),)
    return fetched


@jit
def fetch_inputs(
    row: tl.tensor, live: tl.tensor, pieces: tl.tuple, start: tl.tensor, PACKING: tl.constexpr
) -> tl.tuple:
    """For each piece, the pairs of x that it multiplies. Past the last piece they are zero."""
    PAIRS: tl.constexpr = 16 if PACKING.planes == 4 else 8
    fetched: tl.tuple = ()
    for i in tl.static_range(len(pieces)):
        first = (start + pieces[i]) * PAIRS
        pairs: tl.tuple = ()
        at = (row + first)[:, None] + tl.arange(0, 4)[None, :]
        inside = live & (2 * first < PACKING.inputs)
        for j in tl.static_range(0, PAIRS, 4):
            pairs += unstack(tl.load(at + j, inside[:, None], other=0))
        fetched += (pairs,)
    return fetched


@jit
def _dequantize_scaled_piece(
    codes: tl.tensor, words: tl.tensor, PACKING: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tuple:
    """A piece's weights, as pairs in the order of their columns."""
    FRACTION: tl.constexpr = 7 if tl.bfloat16 == DTYPE else 10
    BIAS: tl.constexpr = 127 if tl.bfloat16 == DTYPE else 15
    zero = tl.zeros((1, 1), tl.uint32)
    if PACKING.planes == 4:
        scales, zeros = scales_and_zeros(words[:, None])
        offset = twice((8 - zeros) * scales, DTYPE)
        # Put in the low bits of the float 2 ** FRACTION, a nibble n reads as 2 ** FRACTION + n. Since
        # `power` includes a zero that the compiler cannot see, the mask and the OR become one instruction.
        POWER: tl.constexpr = (BIAS + FRACTION << FRACTION) * 0x10001
        power = zero + POWER + tl.program_id(2)
        one = zero + (BIAS << FRACTION) * 0x10001
        parts: tl.tuple = ()
        for plane in tl.static_range(4):  # each nibble minus 8, exactly
            parts += (fma(codes >> 4 * plane & 0xF000F | power, one, zero + POWER + 0x80088008, DTYPE),)
    else:
        # With its bits moved to their places in DTYPE, a code is 2 ** (7 - BIAS) times its value.
        # Scales make up for that, so they must be under 256, which allows weights of over 100,000.
        scales = words[:, None].to(tl.float32, bitcast=True) * 2.0 ** (BIAS - 7)
        offset = zero
        moved = widen(codes) << FRACTION - 3 & (0x8000 | 0x7F << FRACTION - 3) * 0x10001
        low, high = tl.split(tl.permute(tl.reshape(moved, (codes.shape[0], 2, 4)), (0, 2, 1)))
        parts = low, high
    # A scale has more digits than DTYPE, so it is applied as a coarse and a fine part. A weight's error is
    # then little more than that of its own rounding.
    coarse = twice(scales, DTYPE)
    fine = twice(scales - coarse.to(tl.uint16).to(DTYPE, bitcast=True).to(tl.float32), DTYPE)
    pairs: tl.tuple = ()
    for i in tl.static_range(len(parts)):
        pairs += unstack(fma(parts[i], coarse, fma(parts[i], fine, offset, DTYPE), DTYPE))
    return pairs


@jit
def _e2m1_pairs(
    codes: tl.tensor, PLANE: tl.constexpr, PACKING: tl.constexpr, FRACTION: tl.constexpr
) -> tl.tensor:
    """One plane's values, times the smallest normal number of a float with so many bits of fraction."""
    SIGN: tl.constexpr = PACKING.sign_bits >> 4 * PLANE & 15
    RISE: tl.constexpr = FRACTION - 1 - (PACKING.magnitude_bits >> 4 * PLANE & 15)
    magnitudes = codes << RISE if RISE >= 0 else codes >> -RISE
    return codes << 15 - SIGN & 0x80008000 | magnitudes & 0x70007 << FRACTION - 1


@jit
def _dequantize_nvfp4_piece(
    codes: tl.tensor, words: tl.tensor, PACKING: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tuple:
    """The same for NVFP4. The pairs are exact, and lack the factor of ``fetch_row_scales``."""
    FRACTION: tl.constexpr = 7 if tl.bfloat16 == DTYPE else 10
    # A word has five bits of exponent. bf16's other three are set, which makes up for its smaller codes.
    TOP: tl.constexpr = 0x70007000 if tl.bfloat16 == DTYPE else 0
    zero = tl.zeros((1, 1), tl.uint32)
    pairs: tl.tuple = ()
    for plane in tl.static_range(4):
        scales = (words[:, None] >> plane // 2 * 8 & 0xFF) * (0x10001 << FRACTION - 3) + TOP
        pairs += unstack(fma(_e2m1_pairs(codes, plane, PACKING, FRACTION), scales, zero, DTYPE))
    return pairs


@jit
def dequantize_piece(piece: tl.tuple, PACKING: tl.constexpr, DTYPE: tl.constexpr) -> tl.tuple:
    if PACKING.nvfp4:
        return _dequantize_nvfp4_piece(piece[0], piece[1], PACKING, DTYPE)
    else:
        return _dequantize_scaled_piece(piece[0], piece[1], PACKING, DTYPE)


@jit
def multiply_piece(sums: tl.tuple, a: tl.tuple, b: tl.tuple, xs: tl.tuple, DTYPE: tl.constexpr) -> tl.tuple:
    """Multiply a dequantised piece of each of two rows of weights by x, and add the results to ``sums``."""
    for i in tl.static_range(0, len(xs), 2):
        sums = mma(sums, (a[i], b[i], a[i + 1], b[i + 1]), (xs[i], xs[i + 1]), DTYPE)
    return sums
