"""What an op needs in order to launch a kernel, and the launchers that need no GPU."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

Argument = Tensor | int | float | None

# The sizes of `Launcher.scratch` and `Launcher.counters`.
SCRATCH_FLOATS = 12 << 20
COUNTERS = 1024

# The most shared memory that one block may use. Every capability not listed has at least 99 KiB.
_SHARED_BYTES = {80: 166_912, 90: 232_448, 100: 232_448}


@dataclass(frozen=True)
class Target:
    """The kind of GPU that kernels are compiled for.

    Attributes:
        capability: 90 for sm_90. At least 80.
        portable: Use the tiles that fit every supported GPU, even where there are tuned ones.
    """

    capability: int
    portable: bool = False

    @property
    def hopper_tiles(self) -> bool:
        return self.capability == 90 and not self.portable

    @property
    def likely_multiprocessors(self) -> int:
        """For choosing tiles, which precedes the lease: an H100's, or those of ZeroGPU's default slice."""
        return 132 if self.hopper_tiles else 94

    @property
    def has_pdl(self) -> bool:
        """Whether a kernel may start before the previous one ends: PDL, programmatic dependent launch."""
        return self.capability >= 90

    @property
    def shared_bytes(self) -> int:
        return _SHARED_BYTES.get(self.capability, 101_376)


class Variant(NamedTuple):
    """All that decides a kernel's machine code. No run-time value is part of it."""

    kernel: Any
    types: tuple[Any, ...]  # per argument: a tensor's dtype, int, float or NoneType
    constants: tuple[tuple[str, Any], ...]  # compile-time arguments and options

    @classmethod
    def of(cls, kernel: Any, arguments: tuple[Argument, ...], constants: dict[str, Any]) -> Variant:
        types = tuple([a.dtype if isinstance(a, Tensor) else type(a) for a in arguments])
        return cls(kernel, types, tuple(constants.items()))


class Launcher(ABC):
    """Runs kernels in order.

    Attributes:
        multiprocessors: The GPU's number of SMs. It may decide grids and run-time arguments, but never a
            variant: kernels are compiled before the lease, when it is not known.
        scratch: Floats that any op may use until the next op starts.
        counters: Integers that are zero between ops. Split-K counts a tile's finished parts in them.
    """

    def __init__(self, target: Target, multiprocessors: int, device: str) -> None:
        self.target = target
        self.multiprocessors = multiprocessors
        self.scratch = torch.empty(SCRATCH_FLOATS, dtype=torch.float32, device=device)
        self.counters = torch.empty(COUNTERS, dtype=torch.int32, device=device)

    @abstractmethod
    def __call__(self, kernel: Any, grid: tuple[int, ...], *arguments: Argument, **constants: Any) -> None:
        """Launch ``kernel``, whose last parameter is ``PDL``; the launcher supplies that one.

        Tensors of bytes and of 16-bit and 32-bit floats must start on a 16-byte boundary. Among the
        constants may be Triton's ``num_warps``, ``num_stages`` and ``maxnreg``, and ``spare_cache``, which
        leaves as much of the L1 cache to later kernels as this one's shared memory allows.
        """


class Recorder(Launcher):
    """Records which variants a computation on meta tensors would launch."""

    def __init__(self, target: Target) -> None:
        super().__init__(target, multiprocessors=1, device="meta")
        self.variants: set[Variant] = set()

    def __call__(self, kernel: Any, grid: tuple[int, ...], *arguments: Argument, **constants: Any) -> None:
        self.variants.add(Variant.of(kernel, arguments, constants))


class Interpreter(Launcher):
    """Runs kernels on the CPU. ``TRITON_INTERPRET=1`` must be set before Triton is imported."""

    def __init__(self, target: Target, multiprocessors: int = 8) -> None:
        super().__init__(target, multiprocessors, device="cpu")
        self.counters.zero_()

    def __call__(self, kernel: Any, grid: tuple[int, ...], *arguments: Argument, **constants: Any) -> None:
        kernel[grid](*arguments, **constants, PDL=False)
