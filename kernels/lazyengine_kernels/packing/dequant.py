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
    """Load U units from unit ``start`` of the ``rows`` [N, 1], and their words: one a run, or one for all.

    Past a row's end, both are zero. With ``BY_RUN``, each thread gets one run and its word.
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
    if GROUP >= UNITS:
        words = tl.load(first)
    elif GROUP % U == 0:
        words = tl.load(first + start // GROUP, start < UNITS, other=0)
    else:
        run = start // 8 + tl.arange(0, U // 8)[None, :]
        words = tl.load(first + hidden_zero + run // (GROUP // 8), run < UNITS // 8, other=0)
    return codes, words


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
def plane_shifts(anywhere: tl.tensor) -> tl.tensor:
    """For each plane, the power of two by which ``dequantize`` multiplies a unit to move that nibble.

    These constants are the ``other`` of a load that is wholly masked. Triton dequantises in the tensor cores'
    own layout only if every input was loaded, and otherwise passes the weights through shared memory.
    """
    plane = tl.arange(0, 4)[None, None, :, None]
    words = anywhere.to(tl.pointer_type(tl.int32)) + plane
    return tl.load(words, plane < tl.program_id(2), other=1 << 19 - 4 * plane)


@jit
def dequantize(codes: tl.tensor, words: tl.tensor, shifts: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    """The weights that were fetched, in fp32 and in the order of their columns."""
    N: tl.constexpr = codes.shape[0]
    RUNS: tl.constexpr = codes.shape[1] // 8
    if PACKING.planes == 4:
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
    or at one for each row.
    """
    U: tl.constexpr = codes.shape[1]
    unit = tl.arange(0, U)[None, :]
    inside = start + unit < PACKING.units
    sums = 0.0
    totals = 0.0
    squares = tl.zeros((1, U // 8), tl.float32)
    for plane in tl.static_range(tl.constexpr(PACKING.planes)):
        k = start * PACKING.planes + (unit // 8 * 32 + 8 * plane + unit % 8 if PACKING.planes == 4 else unit)
        values = tl.load(x + k, inside, other=0.0).to(tl.float32)
        if gain is not None:
            squares += _sum_by_run(values * values)
            values *= tl.load(gain + k, inside, other=0.0).to(tl.float32)
        if PACKING.planes == 4:
            # Masked in place and read as a denormal float, a nibble n is n * 2 ** (4 * plane - 149), which
            # takes one instruction. Scaling the values by 2 ** 74 keeps the terms normal, and scaling the
            # sums makes up the rest.
            denormal = (codes.to(tl.uint32) & 15 << 4 * plane).to(tl.float32, bitcast=True)
            sums += _sum_by_run(denormal * (values * 2.0**74)) * 2.0 ** (75 - 4 * plane)
            totals += _sum_by_run(values)
        else:
            sums = _sum_by_run(_fp8(codes, PACKING.native) * values)
    if PACKING.planes == 4:
        scales, zeros = scales_and_zeros(words)
        return (sums - zeros * totals) * scales, squares
    else:
        return sums * words.to(tl.float32, bitcast=True), squares
