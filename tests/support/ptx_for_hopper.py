"""Assembles sm_120's PTX for sm_90. Each instruction that Hopper lacks becomes some that round the same."""

import re
import subprocess
import tempfile
from pathlib import Path

import triton

# Only the newest assembler reads the version of PTX that sm_120 gets.
_PTXAS = max(Path(triton.__file__).parent.glob("backends/nvidia/bin/ptxas*"))


def _in_two_halves(op, result, *operands):
    """Arithmetic on a pair of floats."""
    lines = [".reg .b64 both", ".reg .f32 lo<3>, hi<3>"]
    for place, operand in enumerate(operands):
        lines += [f"mov.b64 both, {operand}", f"mov.b64 {{lo{place}, hi{place}}}, both"]
    for half in ("lo", "hi"):
        halves = ", ".join(f"{half}{place}" for place in range(len(operands)))
        lines.append(f"{op.removesuffix('x2')} {half}0, {halves}")
    return [*lines, f"mov.b64 {result}, {{lo0, hi0}}"]


def _two_at_a_time(op, result, first, second, third):
    """The largest or smallest of three floats."""
    return [".reg .f32 pair", f"{op} pair, {first}, {second}", f"{op} {result}, pair, {third}"]


def _widened(op, result, *operands):
    """Arithmetic in fp32, whose operands have 16 bits but for the last."""
    op, _, narrow_type = op.rpartition(".")
    *narrow, last = operands
    wide = [f"wide{place}" for place in range(len(narrow))]
    casts = [f"cvt.f32.{narrow_type} {to}, {source}" for to, source in zip(wide, narrow, strict=True)]
    return [".reg .f32 wide<2>", *casts, f"{op} {', '.join([result, *wide, last])}"]


_REWRITES = {
    r"\b((?:add|sub|mul|fma)(?:\.\w+)*?\.f32x2)\s+([^;]+);": _in_two_halves,
    r"\b((?:max|min)(?:\.\w+)*?\.f32)\s+((?:[^;,]+,){3}[^;,]+);": _two_at_a_time,
    r"\b((?:add|sub|fma)(?:\.\w+)*?\.f32\.b?f16)\s+([^;]+);": _widened,
}


def rewrite_for_hopper(ptx):
    for pattern, rewrite in _REWRITES.items():

        def replace(match, rewrite=rewrite):
            lines = rewrite(match[1], *(word.strip() for word in match[2].split(",")))
            return "{ " + "; ".join(lines) + "; }"

        ptx = re.sub(pattern, replace, ptx)
    return ptx


def assemble_for_hopper(ptx):
    """Any other instruction that Hopper lacks fails here by name."""
    ptx, targets = re.subn(r"\.target sm_\w+", ".target sm_90a", ptx)
    assert targets == 1 and "wgmma" not in ptx
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(rewrite_for_hopper(ptx))
        subprocess.run([_PTXAS, "--gpu-name=sm_90a", source, "-o", binary], check=True)
        return binary.read_bytes()
