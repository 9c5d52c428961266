"""Triton where it is installed, and stand-ins that let the torch references import where it is not."""

from __future__ import annotations

from typing import Any

try:
    import triton.language as tl
    from triton import jit

    HAVE_TRITON = True
except ImportError:
    HAVE_TRITON = False
    tl = None

    def jit(function: Any) -> Any:
        return function


__all__ = ["HAVE_TRITON", "cdiv", "jit", "pdl_fence", "pdl_wait", "power_of_two", "prefetch", "tl"]


# Triton has functions for these two PDL instructions, but in 3.4 they do not compile.
@jit
def _await_previous() -> None:
    tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, is_pure=False, pack=1)


@jit
def _start_next() -> None:
    tl.inline_asm_elementwise(
        "griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, is_pure=False, pack=1
    )


@jit
def pdl_wait(PDL: tl.constexpr) -> None:
    """Wait for the previous kernel to end, and let the next one start early.

    With PDL (programmatic dependent launch) a kernel starts while the one before it still runs. Every kernel
    calls this or ``pdl_fence`` before it writes or returns, so waiting for one kernel is waiting for all
    before it. Until then it may read only weights, and what was written before the last ``pdl_fence``.
    """
    if PDL:
        _start_next()
        _await_previous()


@jit
def pdl_fence(PDL: tl.constexpr) -> None:
    """Like ``pdl_wait``, but no later kernel starts until the earlier ones have ended."""
    if PDL:
        _await_previous()
        _start_next()


@jit
def prefetch(pointers: tl.tensor, counts: tl.tensor, PDL: tl.constexpr) -> None:
    """Prefetch ``counts`` 16-bit elements from each pointer into the L2 cache.

    Before ``pdl_wait``, this keeps memory busy while small kernels run. It is safe for any memory, since L2
    is never stale. Pass a pointer for each thread, or a multiple: threads that share one would repeat it.
    """
    if PDL:
        aligned = pointers.to(tl.int64) % 16 == 0
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
            "=r,l,r",
            [pointers.to(tl.int64), tl.where(aligned, counts // 8 * 16, 0)],
            tl.int32,
            is_pure=False,
            pack=1,
        )


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The smallest power of two that is at least ``n``."""
    return 1 << (n - 1).bit_length()
