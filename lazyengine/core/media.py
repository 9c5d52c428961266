"""A prompt's images as plain data, and what they mean for its tokens' cache keys, positions and steps."""

from __future__ import annotations

import struct
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple


class Array(NamedTuple):
    """A tensor as plain data."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    data: bytes


@dataclass(frozen=True)
class Crop:
    """What a tower reads by itself: an image, or one of the parts that its processor cuts it into.

    Attributes:
        digest: 32 bytes that cover all that decides its embeddings.
        num_tokens: How many embeddings the tower makes of it.
        cost: How many tokens the decoder could prefill in the time that this takes.
        columns: With M-RoPE, its tokens are a grid of this width. Otherwise 0.
    """

    digest: bytes = field(repr=False)
    arrays: tuple[Array, ...] = field(repr=False)
    num_tokens: int
    cost: int
    columns: int = 0

    @property
    def size(self) -> int:
        """In bytes."""
        return sum(len(array.data) for array in self.arrays)


class ImageRun(NamedTuple):
    """Tokens ``start`` to ``stop`` of a prompt, which stand for a crop's embeddings from ``first`` on.

    The rope position of a text token after it is that token's index plus ``rope_shift``.
    """

    start: int
    stop: int
    crop: Crop
    first: int
    rope_shift: int


def find_runs(indices: list[int], crops: list[Crop]) -> tuple[ImageRun, ...]:
    """Deal the placeholder tokens at ``indices`` out to the crops, which must need exactly as many."""
    runs = []
    taken = rope_shift = 0
    for crop in crops:
        own = indices[taken : taken + crop.num_tokens]
        taken += crop.num_tokens
        if crop.columns:  # text resumes after the grid's largest position
            rope_shift += max(crop.columns, crop.num_tokens // crop.columns) - crop.num_tokens
        firsts = [i for i, index in enumerate(own) if not i or index != own[i - 1] + 1]
        for first, end in zip(firsts, [*firsts[1:], len(own)], strict=True):
            runs.append(ImageRun(own[first], own[end - 1] + 1, crop, first, rope_shift))
    return tuple(runs)


@dataclass(frozen=True)
class Media:
    """A prompt's images. The native backend takes ``runs``, and transformers' modules take ``arrays``.

    Attributes:
        tokens: Reading them costs as much as a prompt of so many tokens.
        startup_s: What a fresh worker needs before it can read the first.
        bidirectional: The tokens of a run attend to all of it, so one step has to compute them together.
        placeholders: Tokens that the answer may not hold, since resuming it would take them for an image.
    """

    tokens: int
    arrays: tuple[Array, ...] = field(default=(), repr=False)
    runs: tuple[ImageRun, ...] = ()
    startup_s: float = 0.0
    bidirectional: bool = False
    placeholders: frozenset[int] = frozenset()

    @property
    def size(self) -> int:
        """In bytes."""
        crops = sum(run.crop.size for run in self.runs if not run.first)
        return crops + sum(len(array.data) for array in self.arrays)

    @property
    def end(self) -> int:
        """Where the last image's tokens stop."""
        return self.runs[-1].stop if self.runs else 0

    @property
    def longest_whole_run(self) -> int:
        """The most tokens that one step may have to compute together."""
        return max(run.stop - run.start for run in self.runs) if self.bidirectional else 0

    def runs_within(self, start: int, stop: int) -> Iterator[ImageRun]:
        """Those that have a token from ``start`` to ``stop``."""
        for index in range(self._count_before(start), len(self.runs)):
            if self.runs[index].start >= stop:
                break
            yield self.runs[index]

    def replace_keys(self, keys: list[int], start: int) -> None:
        """Put the images' cache keys among the token ids from ``start`` on. Each is 63 bits of a digest."""
        for run in self.runs_within(start, start + len(keys)):
            words = [~(word >> 1) for word in struct.unpack("<4Q", run.crop.digest)]  # no id is negative
            for index in range(max(start, run.start), min(start + len(keys), run.stop)):
                keys[index - start] = words[(index - run.start) % len(words)]

    def rope_shift(self, index: int) -> int:
        """That of the last run that stops by ``index``."""
        count = self._count_before(index)
        return self.runs[count - 1].rope_shift if count else 0

    def fit_span(self, start: int, stop: int, budget: int) -> tuple[int, int]:
        """Where a span towards ``stop`` should end, and what its crops cost.

        Only its first crop may cost more than ``budget`` allows. It ends before a bidirectional run that
        does not fit, unless it starts in that run, which it then finishes all the same.
        """
        cost = 0
        for run in self.runs_within(start, stop):
            own = run.crop.cost if run.start >= start and not run.first else 0
            may_wait = run.start > start and (self.bidirectional or cost > 0)
            if may_wait and run.stop - start + cost + own > budget:
                return run.start, cost
            cost += own
            if self.bidirectional:
                stop = max(stop, run.stop)
        return stop, cost

    def cost_within(self, start: int, stop: int) -> int:
        """What the crops that begin from ``start`` to ``stop`` cost."""
        runs = self.runs_within(start, stop)
        return sum(run.crop.cost for run in runs if run.start >= start and not run.first)

    def _count_before(self, index: int) -> int:
        return bisect_right(self.runs, index, key=attrgetter("stop"))
