"""The pieces with which kernels read a quantised matrix. ``FORM`` is a ``packing.PackedConstants``.

A kernel that uses them has no third axis in its grid: that program id is a zero that the compiler cannot see.
"""

from __future__ import annotations

from lazyengine_kernels.runtime.language import jit, tl


@jit
def fetch(
    rows: tl.tensor, start: tl.tensor, FORM: tl.constexpr, U: tl.constexpr, BY_RUN: tl.constexpr = False
) -> tuple[tl.tensor, tl.tensor]:
    """U units of the rows that begin at ``rows`` [N, 1], and a word for each run or one for all.

    Past a row's end, both are zero. BY_RUN deals out one run and its word to each thread.
    """
    UNITS: tl.constexpr = FORM.units
    GROUP: tl.constexpr = FORM.group // FORM.planes
    # Triton makes loads as wide as their alignment allows, and forgets hints to the contrary.
    unknown = tl.program_id(2) if BY_RUN else 0
    at = start + tl.arange(0, U)[None, :]
    units = rows.to(tl.pointer_type(tl.uint16)) if FORM.planes == 4 else rows
    codes = tl.load(units + 8 * unknown + at, at < UNITS, other=0, eviction_policy="evict_first")
    first = (units + UNITS).to(tl.pointer_type(tl.uint32))
    if GROUP >= UNITS:
        words = tl.load(first)
    elif GROUP % U == 0:
        words = tl.load(first + start // GROUP, start < UNITS, other=0)
    else:
        run = start // 8 + tl.arange(0, U // 8)[None, :]
        words = tl.load(first + unknown + run // (GROUP // 8), run < UNITS // 8, other=0)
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
    """What ``decode`` multiplies a unit by, for each plane.

    It comes from a load that loads nothing. Triton decodes in the tensor cores' own layout only if all that
    goes in was loaded, and otherwise passes the weights through shared memory.
    """
    plane = tl.arange(0, 4)[None, None, :, None]
    words = anywhere.to(tl.pointer_type(tl.int32)) + plane
    return tl.load(words, plane < tl.program_id(2), other=1 << 19 - 4 * plane)


@jit
def decode(codes: tl.tensor, words: tl.tensor, shifts: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """The weights that were fetched, in fp32 and in the order of their columns."""
    N: tl.constexpr = codes.shape[0]
    RUNS: tl.constexpr = codes.shape[1] // 8
    if FORM.planes == 4:
        scales, zeros = scales_and_zeros(words[:, :, None, None])
        # As the top of 16.0's fraction, a nibble reads 16 + itself. A conversion would be far slower.
        raised = tl.reshape(codes, (N, RUNS, 1, 8)).to(tl.int32) * shifts & 0x780000 | 0x41800000
        weights = raised.to(tl.float32, bitcast=True) * scales - (16 + zeros) * scales
    else:
        runs = _fp8(tl.reshape(codes, (N, RUNS, 8)), FORM.native)
        weights = runs * words[:, :, None].to(tl.float32, bitcast=True)
    return tl.reshape(weights, (N, RUNS * 8 * FORM.planes))


@jit
def _by_run(values: tl.tensor) -> tl.tensor:
    return tl.sum(tl.reshape(values, (values.shape[0], values.shape[1] // 8, 8)), 2)


@jit
def sum_runs(
    codes: tl.tensor, words: tl.tensor, x: tl.tensor, gain: tl.tensor, start: tl.tensor, FORM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """By row and run, the weights that were fetched times ``x`` and ``gain``. And by run, x's squares.

    ``x`` points at one vector, or at one for each row.
    """
    U: tl.constexpr = codes.shape[1]
    unit = tl.arange(0, U)[None, :]
    inside = start + unit < FORM.units
    sums = 0.0
    totals = 0.0
    squares = tl.zeros((1, U // 8), tl.float32)
    for plane in tl.static_range(tl.constexpr(FORM.planes)):
        k = start * FORM.planes + (unit // 8 * 32 + 8 * plane + unit % 8 if FORM.planes == 4 else unit)
        values = tl.load(x + k, inside, other=0.0).to(tl.float32)
        if gain is not None:
            squares += _by_run(values * values)
            values *= tl.load(gain + k, inside, other=0.0).to(tl.float32)
        if FORM.planes == 4:
            # Left in place and read as a float, a nibble is itself times 2 ** (4 * plane - 149), for one
            # instruction. The sums make up for that, and the values for as much as keeps those normal.
            tiny = (codes.to(tl.uint32) & 15 << 4 * plane).to(tl.float32, bitcast=True)
            sums += _by_run(tiny * (values * 2.0**74)) * 2.0 ** (75 - 4 * plane)
            totals += _by_run(values)
        else:
            sums = _by_run(_fp8(codes, FORM.native) * values)
    if FORM.planes == 4:
        scales, zeros = scales_and_zeros(words)
        return (sums - zeros * totals) * scales, squares
    else:
        return sums * words.to(tl.float32, bitcast=True), squares
