"""A worker's signs of life, in memory that a forked worker shares with whoever watches it."""

from __future__ import annotations

import mmap

# Those of a `LeaseReport`, in order. To attach is to fork a worker and start CUDA in it.
LEASE_PHASES = ("attach", "upload", "restore", "prefill", "decode", "save")
PHASES = (*LEASE_PHASES, "detach")
# In place of a job's number, which is positive.
NO_JOB = 0
SEVERAL_JOBS = -1


class Heartbeat:
    """``beats`` changes whenever the worker gets somewhere. Any of its threads may beat."""

    def __init__(self) -> None:
        self._words = memoryview(mmap.mmap(-1, 32)).cast("q")

    @property
    def beats(self) -> int:
        return self._words[0]

    @property
    def phase(self) -> str:
        return PHASES[self._words[1]]

    @property
    def percent_uploaded(self) -> int:
        return self._words[2]

    @property
    def job(self) -> int:
        """The number of the job that has the device, which is to blame if the worker dies or stalls."""
        return self._words[3]

    @job.setter
    def job(self, number: int) -> None:
        self._words[3] = number

    def beat(self, phase: str | None = None) -> None:
        self._words[0] += 1
        if phase is not None:
            self._words[1] = PHASES.index(phase)

    def uploaded(self, share: float) -> None:
        self._words[2] = int(100 * share)
        self.beat("upload" if share < 1 else "prefill")
