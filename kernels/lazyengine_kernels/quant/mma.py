"""Tensor-core matmuls (PTX's ``mma``) on values that each thread already holds in registers.

``tl.dot`` chooses which thread holds which value, and goes through shared memory to get them there. Here
element t of a tensor belongs to thread t, so a thread multiplies what it loaded. An element is a *pair*:
two 16-bit floats of ``DTYPE`` in an unsigned word, the first in its low half.
"""

from __future__ import annotations

import os

from lazyengine_kernels.runtime.language import HAVE_TRITON, jit, tl

# Triton's interpreter runs no assembly, so each instruction is spelt out for it too.
_INTERPRETED = HAVE_TRITON and tl.constexpr(os.environ.get("TRITON_INTERPRET") == "1")


@jit
def unstack(values: tl.tensor) -> tl.tuple:
    """The four columns of a [threads, 4] tensor."""
    even, odd = tl.split(tl.reshape(values, (values.shape[0], 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@jit
def stack(columns: tl.tuple) -> tl.tensor:
    """[threads] tensors, a power of two up to 16, as the columns of one. Each value stays with its thread."""
    joined = columns
    for _ in tl.static_range(4):
        if len(joined) > 1:
            halves, joined = joined, ()
            for i in tl.static_range(len(halves) // 2):
                joined += (tl.join(halves[i], halves[i + len(halves) // 2]),)
    return tl.reshape(joined[0], (columns[0].shape[0], len(columns)))


@jit
def twice(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Each fp32 value, rounded, as both halves of a pair."""
    if _INTERPRETED:
        return _pairs(tl.join(values, values), DTYPE)
    else:
        CODE: tl.constexpr = "cvt.rn." + ("bf16" if tl.bfloat16 == DTYPE else "f16") + "x2.f32 $0, $1, $1;"
        return tl.inline_asm_elementwise(CODE, "=r,f", [values], tl.uint32, is_pure=True, pack=1)


@jit
def widen(words: tl.tensor) -> tl.tensor:
    """The four signed bytes of each word as two pairs of 16-bit integers, along a new last axis."""
    if _INTERPRETED:
        halves = tl.join(words, words >> 16)
        return (halves & 0xFF | halves << 8 & 0xFF0000) | (halves & 0x80 | halves << 8 & 0x800000) * 0x1FE
    else:
        CODE: tl.constexpr = "prmt.b32 $0, $2, 0, 0x9180; prmt.b32 $1, $2, 0, 0xb3a2;"
        both = tl.inline_asm_elementwise(
            CODE, "=&r,=r,r", [words], (tl.uint32, tl.uint32), is_pure=True, pack=1
        )
        return tl.join(both[0], both[1])


@jit
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """a * b + c, on both halves."""
    if _INTERPRETED:
        return _pairs(_floats(a, DTYPE) * _floats(b, DTYPE) + _floats(c, DTYPE), DTYPE)
    else:
        CODE: tl.constexpr = "fma.rn." + ("bf16" if tl.bfloat16 == DTYPE else "f16") + "x2 $0, $1, $2, $3;"
        return tl.inline_asm_elementwise(CODE, "=r,r,r,r", [a, b, c], tl.uint32, is_pure=True, pack=1)


@jit
def mma(sums: tl.tuple, a: tl.tuple, b: tl.tuple, DTYPE: tl.constexpr) -> tl.tuple:
    """In each warp, add 16 rows of ``a`` times 8 rows of ``b``, transposed, to fp32 ``sums``.

    A quad is four neighbouring threads. Between them, those of quad q hold the 16 columns of row q of ``b``
    and of two rows of ``a``: one in pairs 0 and 2, the other in pairs 1 and 3. Thread t of the quad gets
    four sums: the first of these rows times b's rows 2t and 2t + 1, and then the second times the same.
    """
    if _INTERPRETED:
        WARPS: tl.constexpr = b[0].shape[0] // 32
        left = tl.join(tl.join(a[0], a[2]), tl.join(a[1], a[3]))
        right = tl.join(b[0], b[1])
        # [warps, a's quads, b's quads, pairs of columns, a quad's two rows, halves]
        left = tl.reshape(_floats(left, DTYPE), (WARPS, 8, 1, 8, 2, 2))
        right = tl.reshape(_floats(right, DTYPE), (WARPS, 1, 8, 8, 1, 2))
        more = unstack(tl.reshape(tl.sum(tl.sum(left * right, 5), 3), (32 * WARPS, 4)))
        return sums[0] + more[0], sums[1] + more[2], sums[2] + more[1], sums[3] + more[3]
    else:
        return tl.inline_asm_elementwise(
            "mma.sync.aligned.m16n8k16.row.col.f32."
            + ("bf16.bf16" if tl.bfloat16 == DTYPE else "f16.f16")
            + ".f32 {$0,$1,$2,$3}, {$8,$9,$10,$11}, {$12,$13}, {$4,$5,$6,$7};",
            "=f,=f,=f,=f,f,f,f,f,r,r,r,r,r,r",
            sums + a + b,
            (tl.float32, tl.float32, tl.float32, tl.float32),
            is_pure=False,
            pack=1,
        )


@jit
def _floats(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.join(pairs, pairs >> 16).to(tl.uint16).to(DTYPE, bitcast=True).to(tl.float32)


@jit
def _pairs(floats: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    low, high = tl.split(floats.to(DTYPE).to(tl.uint16, bitcast=True).to(tl.uint32))
    return low | high << 16
