"""Ahead-of-time compilation, which needs no GPU and never starts CUDA.

Triton has no documented way to do this, so every use of its private names is in this module. It keeps what
it compiles on disk, keyed by its own version, the source and the target.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import torch

from lazyengine_kernels.runtime.launcher import Target, Variant

# Checked before anything is compiled. Only a compiled kernel has `asm["cubin"]` and `metadata`, so those
# cannot be listed. The latter holds `name`, `shared` and the fields of CUDAOptions.
PRIVATE_TRITON_NAMES = (
    "triton:compile",
    "triton:JITFunction.cache_key",
    "triton.compiler:ASTSource",
    "triton.backends.compiler:GPUTarget",
    "triton.backends.nvidia.compiler:CUDAOptions.enable_fp_fusion",
    "triton.backends.nvidia.compiler:CUDAOptions.maxnreg",
    "triton.backends.nvidia.compiler:CUDAOptions.num_stages",
    "triton.backends.nvidia.compiler:CUDAOptions.num_warps",
    "lazyengine_kernels.runtime.language:pdl_wait.arg_names",  # Triton sets it on each jit function
)
# The arguments that Triton appends to a kernel's own, as a `struct` format: a pointer to scratch memory,
# where it builds TMA descriptors, and from 3.5 on another for its profiler, which stays null.
HIDDEN_ARGUMENTS = "Q8x"

# Tensors of these types are promised to start on a 16-byte boundary.
ALIGNED = (torch.bfloat16, torch.float16, torch.float32, torch.uint8)
_TYPES = {
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.uint8: "*u8",
    torch.int32: "*i32",
    torch.int64: "*i64",
    int: "i32",
    float: "fp32",
}


@dataclass(frozen=True)
class Binary:
    """A variant's machine code, and what launching it takes."""

    name: str
    cubin: bytes = field(repr=False)
    threads: int
    shared_bytes: int


def compile_variant(variant: Variant, target: Target) -> Binary:
    import triton
    from triton.backends.compiler import GPUTarget

    constants = dict(variant.constants, PDL=target.has_pdl)
    constants.pop("spare_cache", None)
    options: dict[str, object] = {"enable_fp_fusion": True}  # not the default from Triton 3.10 on
    options |= {
        name: constants.pop(name) for name in ("num_warps", "num_stages", "maxnreg") if name in constants
    }
    signature = dict.fromkeys(variant.kernel.arg_names, "constexpr")
    hints = {}
    for index, (name, kind) in enumerate(zip(signature, variant.types, strict=False)):
        if kind is type(None):
            constants[name] = None
        else:
            signature[name] = _TYPES[kind]
        if kind in ALIGNED:
            hints[(index,)] = [["tt.divisibility", 16]]
    source = triton.compiler.ASTSource(variant.kernel, signature, constants, hints)
    while True:
        compiled = triton.compile(source, target=GPUTarget("cuda", target.capability, 32), options=options)
        metadata = compiled.metadata
        if metadata.shared <= target.shared_bytes or metadata.num_stages == 1:
            return Binary(metadata.name, compiled.asm["cubin"], 32 * metadata.num_warps, metadata.shared)
        # It does not fit, so try fewer pipeline stages. Versions of Triton differ in how many buffers a stage
        # takes: in attention, 3.4 has twice as many as 3.6.
        options["num_stages"] = metadata.num_stages - 1


def compile_all(variants: Iterable[Variant], target: Target) -> Iterator[tuple[Variant, Binary]]:
    variants = list(variants)
    for variant in variants:
        # Triton hashes a kernel's source on first use, which two threads must not do at once.
        _ = variant.kernel.cache_key
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as threads:
        yield from threads.map(lambda variant: (variant, compile_variant(variant, target)), variants)
