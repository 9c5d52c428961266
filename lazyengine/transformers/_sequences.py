"""The table of ids that ``generate`` returns, filled a column at a time from rows that arrive unevenly."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from lazyengine.transformers._stopping import Criterion


class SequenceTable:
    """``prompts`` is [rows, width], and at most ``room`` columns follow it.

    A row stops at one of the ``ends``, or when a criterion says so, and is then filled with ``pad``. As in
    transformers, without any ``ends`` it goes on until all rows have stopped.

    Attributes:
        is_cut_short: All rows have stopped, and some of them before the engine would.
    """

    def __init__(
        self,
        prompts: np.ndarray,
        room: int,
        ends: Collection[int],
        pad: int | None,
        criteria: list[Criterion],
        streamer: Any,
    ) -> None:
        rows, self._width = prompts.shape
        self.is_cut_short = False
        self._ids = np.empty((rows, self._width + room), np.int64)
        self._ids[:, : self._width] = prompts
        self._ends = ends
        self._pad = pad
        self._criteria = criteria
        self._streamer = streamer
        self._pending: list[deque[int]] = [deque() for _ in range(rows)]
        self._running = set(range(rows))
        self._has_cut_a_row = False
        self._stream(prompts)

    def add(self, row: int, tokens: list[int]) -> None:
        self._pending[row].extend(tokens)
        if self._criteria or self._streamer is not None:
            while self._running and all(self._pending[each] for each in self._unpadded):
                self._add_column()

    def finish(self) -> np.ndarray:
        """Call it once no more tokens will come. Time or the context may have ended some rows early."""
        enough = all if self._pad is None else any
        while self._running and enough(self._pending[row] for row in self._unpadded):
            self._add_column()
        return self._ids[:, : self._width].copy()

    @property
    def _unpadded(self) -> Collection[int]:
        return self._running if self._ends else range(len(self._pending))

    def _add_column(self) -> None:
        unpadded = self._unpadded
        column = [
            tokens.popleft() if tokens and row in unpadded else self._pad
            for row, tokens in enumerate(self._pending)
        ]
        self._ids[:, self._width] = column
        self._width += 1
        self._stream(self._ids[:, self._width - 1])
        self._running -= {row for row, token in enumerate(column) if token in self._ends}
        for criterion in self._criteria:
            if stopped := self._running.intersection(criterion(self._ids[:, : self._width])):
                self._running -= stopped
                self._has_cut_a_row = True
        self.is_cut_short = self._has_cut_a_row and not self._running

    def _stream(self, ids: np.ndarray) -> None:
        if self._streamer is not None:
            self._streamer.put(torch.from_numpy(ids.copy()))
