"""CUDA graphs of torch's own ops.

``torch.cuda.CUDAGraph`` leaves the allocator and the random generator mid-capture when a capture fails, as
it does for any model that reads a tensor on the host. So the driver captures, and torch only lends a pool.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator

import torch

from lazyengine_kernels.runtime.driver import Driver


class _Graph:
    """It is destroyed with its last reference. The driver lets a launch that is under way end first."""

    def __init__(self, driver: Driver, stream: int, executable: int) -> None:
        self._driver = driver
        self._stream = stream
        self._executable = executable
        self.destroy = weakref.finalize(self, driver.cuGraphExecDestroy, executable)
        self.destroy.atexit = False

    def __call__(self) -> None:
        self._driver.cuGraphLaunch(self._executable, self._stream)


class TorchGraphs:
    """The graphs of one stream. They share a pool, so no tensor that a capture makes may outlive it."""

    def __init__(self, driver: Driver, stream: int, index: int) -> None:
        self._driver = driver
        self._stream = stream
        self._index = index
        self._holds: list[tuple[int, int]] = []  # each capture takes one on the pool
        self._graphs: weakref.WeakSet[_Graph] = weakref.WeakSet()

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        with self._allocating_from_pool():
            graph = _Graph(self._driver, self._stream, self._driver.capture(self._stream, work))
        self._graphs.add(graph)
        return graph

    def close(self) -> None:
        for graph in list(self._graphs):
            graph.destroy()
        while self._holds:
            torch._C._cuda_releasePool(self._index, self._holds.pop())

    @contextlib.contextmanager
    def _allocating_from_pool(self) -> Iterator[None]:
        """cuBLAS's workspace must be the pool's too, since another engine's end frees any other."""
        pool = self._holds[0] if self._holds else torch.cuda.graph_pool_handle()
        torch._C._cuda_clearCublasWorkspaces()
        torch._C._cuda_beginAllocateCurrentThreadToPool(self._index, pool)
        self._holds.append(pool)
        try:
            yield
        finally:
            torch._C._cuda_endAllocateToPool(self._index, pool)
            torch._C._cuda_clearCublasWorkspaces()
