"""The functions with which kernels load and dequantise weights. layout.py defines unit, run, plane and word.

``PACKING`` is a ``PackedConstants``. A kernel that uses these must have no third axis in its grid: they use
``program_id(2)`` as a zero that the compiler cannot optimise away.
"""

from __future__ import annotations

from lazyengine_kernels.runtime.language import jit, tl


@jit
def fetch(
    rows: tl.tensor, start: tl.tensor, PACKING: tl.constexpr, U: tl.constexpr, BY_RUN: tl.constexpr = False
) -> tuple[tl.tensor, tl.tensor]:
    """Load U units from unit ``start`` of the ``rows`` [N, 1], and their words.

    There is one word for all, one a run, or in NVFP4 two a run. Past a row's end, units and words are zero.
    With ``BY_RUN``, each thread gets one run and its words.
    """
    UNITS: tl.constexpr = PACKING.units
    GROUP: tl.constexpr = PACKING.group // PACKING.planes
    # Triton makes loads as wide as their alignment allows, and drops hints to the contrary. Adding a zero
    # that it cannot see hides the alignment.
    hidden_zero = tl.program_id(2) if BY_RUN else 0
    at = start + tl.arange(0, U)[None, :]
    units = rows.to(tl.pointer_type(tl.uint16)) if PACKING.planes == 4 else rows
    codes = tl.load(units + 8 * hidden_zero + at, at < UNITS, other=0, eviction_policy="evict_first")
    first = (units + UNITS).to(tl.pointer_type(tl.uint32))
    if PACKING.nvfp4:
        group = start // 4 + tl.arange(0, U // 4)[None, :]
        words = tl.load(rows + 2 * UNITS + 2 * hidden_zero + group, group < UNITS // 4, other=0)
    elif GROUP >= UNITS:
        words = tl.load(first)
    elif GROUP % U == 0:
        words = tl.load(first + start // GROUP, start < UNITS, other=0)
    else:
        run = start // 8 + tl.arange(0, U // 8)[None, :]
        words = tl.load(first + hidden_zero + run // (GROUP // 8), run < UNITS // 8, other=0)
    return codes, words


@jit
def fetch_row_scales(rows: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    """What each row's dequantised weights, or their sums, have yet to be multiplied by.

    Only NVFP4 leaves a factor. Without it a weight has six binary digits, so 16 bits hold it exactly.
    """
    if PACKING.nvfp4:
        return tl.load((rows + PACKING.row_scale_offset).to(tl.pointer_type(tl.float32))) * 128
    else:
        return tl.full((), 1.0, tl.float32)


@jit
def scales_and_zeros(words: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    scales = words.to(tl.uint16).to(tl.float16, bitcast=True)
    zeros = (words >> 16).to(tl.uint16).to(tl.float16, bitcast=True)
    return scales.to(tl.float32), zeros.to(tl.float32)


@jit
def _fp8(codes: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    if NATIVE:
        halves = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4080
        halves = bits.to(tl.float16, bitcast=True) * 256
    return halves.to(tl.float32)


@jit
def _e2m1_moves(plane: tl.tensor, PACKING: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The mask of a plane's bits, and a factor that shifts both its sign and its magnitude into an fp32's."""
    sign = PACKING.sign_bits >> 4 * plane & 15
    low = PACKING.magnitude_bits >> 4 * plane & 15
    return 1 << sign | 7 << low, 1 << 31 - sign | 1 << 22 - low


@jit
def _e2m1(units: tl.tensor, moves: tl.tuple) -> tl.tensor:
    """One plane's values times 2 ** -126. What each shift makes of the other part misses the mask."""
    moved = (units.to(tl.int32) & moves[0]) * moves[1]
    return (moved & -0x7E400000).to(tl.float32, bitcast=True)  # 0x81C00000


@jit
def _nvfp4_scales(words: tl.tensor) -> tl.tensor:
    """The scales times 2 ** 119, which takes the largest to the top of fp32's range."""
    return ((words.to(tl.int32) << 20) + 0x70000000).to(tl.float32, bitcast=True)


@jit
def plane_shifts(anywhere: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    """For each plane, the power of two by which ``dequantize`` multiplies a unit to move that nibble.

    For NVFP4 they are ``_e2m1_moves``.

    These constants are the ``other`` of a load that is wholly masked. Triton dequantises in the tensor cores'
    own layout only if every input was loaded, and otherwise passes the weights through shared memory.
    """
    if PACKING.nvfp4:
        plane = 2 * tl.arange(0, 2)[None, None, :, None, None] + tl.arange(0, 2)[None, None, None, :, None]
        masks, factors = _e2m1_moves(plane, PACKING)
        return _as_loaded(masks, plane, anywhere), _as_loaded(factors, plane, anywhere)
    else:
        plane = tl.arange(0, 4)[None, None, :, None]
        return _as_loaded(1 << 19 - 4 * plane, plane, anywhere)


@jit
def _as_loaded(values: tl.tensor, plane: tl.tensor, anywhere: tl.tensor) -> tl.tensor:
    return tl.load(anywhere.to(tl.pointer_type(tl.int32)) + plane, plane < tl.program_id(2), other=values)


@jit
def dequantize(codes: tl.tensor, words: tl.tensor, shifts: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    """The weights that were fetched, in fp32 and in the order of their columns. See ``fetch_row_scales``."""
    N: tl.constexpr = codes.shape[0]
    RUNS: tl.constexpr = codes.shape[1] // 8
    if PACKING.nvfp4:
        scales = _nvfp4_scales(tl.reshape(words, (N, RUNS, 2, 1, 1)))
        weights = _e2m1(tl.reshape(codes, (N, RUNS, 1, 1, 8)), shifts) * scales
    elif PACKING.planes == 4:
        scales, zeros = scales_and_zeros(words[:, :, None, None])
        # Put in the top of 16.0's mantissa, a nibble n reads as 16 + n. A conversion would be far slower.
        raised = tl.reshape(codes, (N, RUNS, 1, 8)).to(tl.int32) * shifts & 0x780000 | 0x41800000
        weights = raised.to(tl.float32, bitcast=True) * scales - (16 + zeros) * scales
    else:
        runs = _fp8(tl.reshape(codes, (N, RUNS, 8)), PACKING.native)
        weights = runs * words[:, :, None].to(tl.float32, bitcast=True)
    return tl.reshape(weights, (N, RUNS * 8 * PACKING.planes))


@jit
def _sum_by_run(values: tl.tensor) -> tl.tensor:
    return tl.sum(tl.reshape(values, (values.shape[0], values.shape[1] // 8, 8)), 2)


@jit
def sum_runs(
    codes: tl.tensor, words: tl.tensor, x: tl.tensor, gain: tl.tensor, start: tl.tensor, PACKING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The dot products of the fetched weights with ``x * gain``, for each row and run.

    It also returns each run's sum of the squares of ``x``, for a fused RMSNorm. ``x`` points at one vector,
    or at one for each row. See ``fetch_row_scales``.
    """
    U: tl.constexpr = codes.shape[1]
    unit = tl.arange(0, U)[None, :]
    inside = start + unit < PACKING.units
    sums = 0.0
    totals = 0.0
    if PACKING.nvfp4:
        group_scales = tl.split(_nvfp4_scales(tl.reshape(words, (words.shape[0], U // 8, 2))) * 2.0**-74)
    squares = tl.zeros((1, U // 8), tl.float32)
    for plane in tl.static_range(tl.constexpr(PACKING.planes)):
        k = start * PACKING.planes + (unit // 8 * 32 + 8 * plane + unit % 8 if PACKING.planes == 4 else unit)
        values = tl.load(x + k, inside, other=0.0).to(tl.float32)
        if gain is not None:
            squares += _sum_by_run(values * values)
            values *= tl.load(gain + k, inside, other=0.0).to(tl.float32)
        if PACKING.nvfp4:
            # As below, 2 ** 74 keeps the terms normal.
            terms = _e2m1(codes, _e2m1_moves(plane, PACKING)) * (values * 2.0**74)
            sums += _sum_by_run(terms) * group_scales[plane // 2]
        elif PACKING.planes == 4:
            # Masked in place and read as a denormal float, a nibble n is n * 2 ** (4 * plane - 149), which
            # takes one instruction. Scaling the values by 2 ** 74 keeps the terms normal, and scaling the
            # sums makes up the rest.
            denormal = (codes.to(tl.uint32) & 15 << 4 * plane).to(tl.float32, bitcast=True)
            sums += _sum_by_run(denormal * (values * 2.0**74)) * 2.0 ** (75 - 4 * plane)
            totals += _sum_by_run(values)
        else:
            sums = _sum_by_run(_fp8(codes, PACKING.native) * values)
    if PACKING.nvfp4:
        return sums, squares
    elif PACKING.planes == 4:
        scales, zeros = scales_and_zeros(words)
        return (sums - zeros * totals) * scales, squares
    else:
        return sums * words.to(tl.float32, bitcast=True), squares
