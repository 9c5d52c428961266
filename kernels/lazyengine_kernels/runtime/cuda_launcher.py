"""Launches compiled kernels, and captures them in CUDA graphs."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Callable, Mapping
from ctypes import byref, c_void_p
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from lazyengine_kernels.runtime.compiler import HIDDEN_ARGUMENTS, Binary, compile_variant
from lazyengine_kernels.runtime.driver import CudaError, Driver, LaunchAttribute, LaunchConfig
from lazyengine_kernels.runtime.features import DriverFeatures
from lazyengine_kernels.runtime.language import cdiv
from lazyengine_kernels.runtime.launcher import Argument, Launcher, Target, Variant

_MAX_ARGUMENTS = 32
_MAX_DYNAMIC_SHARED_BYTES = 8  # CUfunction_attribute
_CARVE_OUT = 9  # CUfunction_attribute
_RESERVED_SHARED_BYTES = 1024  # which the driver adds for each program
_PROGRAMMATIC_SERIALIZATION = 6  # CUlaunchAttributeID: switches PDL on
_NON_BLOCKING = 1  # CUstream_flags


class _Function(NamedTuple):
    module: int
    handle: int
    config: LaunchConfig
    packer: struct.Struct


class CudaLauncher(Launcher):
    """Launches on ``stream`` from one thread at a time, in whose current context it was built.

    A variant that is missing from ``binaries`` is compiled on the spot and counted in ``compiled``.

    It does without each of the ``features`` that the driver refuses. A launch can fail for many reasons, so
    PDL and graphs are blamed only once the same work has succeeded without them.
    """

    def __init__(
        self,
        driver: Driver,
        stream: int,
        target: Target,
        multiprocessors: int,
        binaries: Mapping[Variant, Binary],
        features: DriverFeatures | None = None,
    ) -> None:
        super().__init__(target, multiprocessors, device="cuda")
        self.compiled = 0
        self._driver = driver
        self._stream = stream
        self._binaries = binaries
        self._features = features or DriverFeatures()
        self._may_overlap = target.has_pdl  # but not during a capture that tries without PDL
        self._functions: dict[Variant, _Function] = {}
        self._scratch = self.scratch.data_ptr()
        self._graphs: list[int] = []
        self._pdl_attribute = LaunchAttribute(_PROGRAMMATIC_SERIALIZATION, 0, (1,))
        # The driver takes an array of pointers to the arguments. Each points at a cell of eight bytes.
        self._values = (ctypes.c_uint64 * _MAX_ARGUMENTS)()
        first = ctypes.addressof(self._values)
        self._addresses = (c_void_p * _MAX_ARGUMENTS)(*range(first, first + 8 * _MAX_ARGUMENTS, 8))
        size = self.counters.nbytes
        driver.cuMemcpyHtoDAsync_v2(self.counters.data_ptr(), bytes(size), size, stream)

    def __call__(self, kernel: Any, grid: tuple[int, ...], *arguments: Argument, **constants: Any) -> None:
        variant = Variant.of(kernel, arguments, constants)
        _, handle, config, packer = self._functions.get(variant) or self._load(variant)
        values = [a.data_ptr() if isinstance(a, Tensor) else a for a in arguments if a is not None]
        packer.pack_into(self._values, 0, *values, self._scratch)
        config.grid = (*grid, 1, 1)[:3]
        config.stream = self._stream
        if "spare_cache" in constants and self._features.l1_hint.usable:
            self._carve_out(handle, math.prod(grid), config.shared_bytes)
        self._launch(handle, config)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Return a function that launches what ``work`` would, from a graph if the driver allows it."""
        if not self._features.graphs.usable:
            return work
        try:
            return partial(self._replay, self._capture_with_or_without_pdl(work), work)
        except CudaError as error:
            if error.is_fault:
                raise
            if error.is_out_of_memory:  # a later lease may have room for the graph
                return work
            refusal = CudaError(error.function, error.name)  # without the frames, which hold tensors
            return partial(self._run_without_graph, work, refusal)

    def close(self) -> None:
        """Unload everything. The stream must be idle."""
        while self._graphs:
            self._driver.cuGraphExecDestroy(self._graphs.pop())
        while self._functions:
            self._driver.cuModuleUnload(self._functions.popitem()[1].module)

    @property
    def _uses_pdl(self) -> bool:
        return self._may_overlap and self._features.pdl.usable

    def _launch(self, function: int, config: LaunchConfig) -> None:
        """Without the attribute, a kernel's PDL instructions wait for nothing: the same binary serves."""
        config.attribute_count = overlap = self._uses_pdl
        try:
            self._driver.cuLaunchKernelEx(byref(config), function, self._addresses, None)
        except CudaError as error:
            if not overlap:
                raise
            config.attribute_count = 0
            try:
                self._driver.cuLaunchKernelEx(byref(config), function, self._addresses, None)
            except CudaError:
                raise error from None  # in a capture, the second says only that the first has spoilt it
            self._features.pdl.note_refusal(error)
        else:
            if overlap:
                self._features.pdl.note_success()

    def _capture_with_or_without_pdl(self, work: Callable[[], None]) -> int:
        """A driver may take PDL on a stream and not in a graph. The graph saves more."""
        overlap = self._uses_pdl
        try:
            return self._capture(work)
        except CudaError as error:
            if not overlap or error.is_out_of_memory:
                raise
            self._may_overlap = False
            try:
                executable = self._capture(work)
            finally:
                self._may_overlap = True
            self._features.pdl.note_refusal(error)
            return executable

    def _capture(self, work: Callable[[], None]) -> int:
        stream = self._stream
        self._stream = self._driver.create("cuStreamCreate", _NON_BLOCKING)
        try:
            self._graphs.append(self._driver.capture(self._stream, work))
        finally:
            capturing, self._stream = self._stream, stream
            self._driver.cuStreamDestroy_v2(capturing)
        return self._graphs[-1]

    def _replay(self, executable: int, work: Callable[[], None]) -> None:
        if not self._features.graphs.usable:
            return work()
        try:
            self._driver.cuGraphLaunch(executable, self._stream)
        except CudaError as error:
            self._run_without_graph(work, error)
        else:
            self._features.graphs.note_success()

    def _run_without_graph(self, work: Callable[[], None], refusal: CudaError) -> None:
        work()
        self._features.graphs.note_refusal(refusal)

    def _carve_out(self, function: int, programs: int, shared_bytes: int) -> None:
        """Carve no more shared memory out of the L1 cache than this launch can use.

        The driver would make room for as many programs as fit. A multiprocessor keeps that division for as
        long as PDL makes kernels overlap on it, and those that load straight into registers then lack cache.
        """
        wanted = cdiv(programs, self.multiprocessors) * (shared_bytes + _RESERVED_SHARED_BYTES)
        percent = min(100, cdiv(100 * wanted, self.target.shared_bytes))
        try:
            self._driver.cuFuncSetAttribute(function, _CARVE_OUT, percent)
        except CudaError as error:
            self._features.l1_hint.note_refusal(error)
        else:
            self._features.l1_hint.note_success()

    def _load(self, variant: Variant) -> _Function:
        binary = self._binaries.get(variant)
        if binary is None:
            binary = compile_variant(variant, self.target)
            self.compiled += 1
        module = self._driver.create("cuModuleLoadData", binary.cubin)
        handle = self._driver.create("cuModuleGetFunction", module, binary.name.encode())
        if binary.shared_bytes > 48 << 10:
            self._driver.cuFuncSetAttribute(handle, _MAX_DYNAMIC_SHARED_BYTES, binary.shared_bytes)
        config = LaunchConfig(
            block=(binary.threads, 1, 1),
            shared_bytes=binary.shared_bytes,
            attributes=ctypes.pointer(self._pdl_attribute),
        )
        # Each argument fills one cell, but for None, which is compiled in.
        codes = {int: "i4x", float: "f4x", type(None): ""}
        own_arguments = "".join(codes.get(kind, "Q") for kind in variant.types)
        packer = struct.Struct("=" + own_arguments + HIDDEN_ARGUMENTS)
        self._functions[variant] = _Function(module, handle, config, packer)
        return self._functions[variant]
