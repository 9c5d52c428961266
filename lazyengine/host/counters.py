"""An engine's counters, which the main process and its workers all see."""

from __future__ import annotations

import mmap
from ctypes import Structure, c_bool, c_int64, sizeof

from lazyengine.host.locks import ProcessLocks


class SharedCounters(Structure):
    epoch: int  # part of every block's hash, so a new one empties the prefix cache of every worker
    requests: int
    closed: bool  # whether the model's memory has been given back
    stays_eager: bool  # whether transformers' modules have proved unfit for a CUDA graph
    locks: ProcessLocks
    _fields_ = (("epoch", c_int64), ("requests", c_int64), ("closed", c_bool), ("stays_eager", c_bool))

    @classmethod
    def create(cls) -> SharedCounters:
        """Zeros, in memory that forks share."""
        counters = cls.from_buffer(mmap.mmap(-1, sizeof(cls)))
        counters.locks = ProcessLocks()
        return counters

    def next_request(self) -> int:
        """A number that no other thread or process gets."""
        with self.locks.exclusive(0):
            self.requests += 1
            return self.requests
