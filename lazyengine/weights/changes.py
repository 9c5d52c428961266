"""The arithmetic of merging: what an adapter does to a tensor, a few rows at a time, in fp32.

Nothing is read from an adapter's file until rows are asked for.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from lazyengine.weights.tensors import TensorOnDisk

# Changes some rows in place, given the number of the first.
Edit = Callable[[Tensor, int], object]


@dataclass(frozen=True, eq=False)
class LowRank:
    """Adds ``scale * b @ a``, or its transpose. For stacked experts, each has its own part of the factors."""

    a: TensorOnDisk  # [experts * rank, inputs]
    b: TensorOnDisk  # [outputs, rank * experts]
    stack: tuple[int, ...]  # the tensor's dimensions before its last two
    transposed: bool
    scale: float = 1.0

    @property
    def rank(self) -> int:
        return self.a.shape[0] // math.prod(self.stack)

    @property
    def shape(self) -> tuple[int, ...]:
        outputs, inputs = self.b.shape[0], self.a.shape[1]
        return (*self.stack, inputs, outputs) if self.transposed else (*self.stack, outputs, inputs)

    @cached_property
    def _factors(self) -> tuple[Tensor, Tensor]:
        """[experts, rows, rank] and [experts, rank, columns]."""
        a = self.a.read().unflatten(0, (-1, self.rank))
        b = self.b.read().unflatten(1, (self.rank, -1)).permute(2, 0, 1)
        return (a.mT, b.mT) if self.transposed else (b, a)

    def __call__(self, rows: Tensor, first: int) -> None:
        up, down = self._factors
        height = up.shape[1]
        while len(rows):
            expert, top = divmod(first, height)
            own, rows = rows[: height - top], rows[height - top :]
            # In one layout, tied tables with the same factors are rounded alike, and stay tied.
            left = up[expert, top : top + len(own)].float().contiguous()
            own.addmm_(left, down[expert].float().contiguous(), alpha=self.scale)
            first += len(own)


def add_bias(bias: TensorOnDisk, scale: float, rows: Tensor, first: int) -> None:
    rows.add_(bias.read_rows(range(first, first + len(rows)), torch.float32), alpha=scale)


def set_row_lengths(lengths: TensorOnDisk, rows: Tensor, first: int) -> None:
    """DoRA's last step."""
    rows *= (lengths.read_rows(range(first, first + len(rows)), torch.float32) / rows.norm(dim=1))[:, None]


def set_token_rows(tokens: list[int], values: TensorOnDisk, rows: Tensor, first: int) -> None:
    for number, token in enumerate(tokens):
        if first <= token < first + len(rows):
            values.read_into(rows[token - first][None], number)


def _scale_columns(scales: Tensor, rows: Tensor, first: int) -> None:
    rows *= scales


@dataclass(frozen=True, eq=False)
class Change:
    """What an adapter does to one tensor.

    Attributes:
        shape: The result's. A table may have more or fewer rows than the base's.
        saved: Takes the place of the base's tensor, before the edits.
        column_lengths: DoRA's, for a matrix that is stored transposed.
        first: Where these rows start in the fused tensor that the edits are for.
    """

    shape: tuple[int, ...]
    saved: TensorOnDisk | None = None
    edits: tuple[Edit, ...] = ()
    column_lengths: TensorOnDisk | None = None
    first: int = 0

    def then(self, edit: Edit) -> Change:
        return replace(self, edits=(*self.edits, edit))

    def rows(self, first: int, shape: tuple[int, ...]) -> Change:
        saved = self.saved and self.saved.rows(first, shape)
        return replace(self, shape=shape, saved=saved, first=self.first + first)

    def over(self, base: TensorOnDisk) -> TensorOnDisk:
        """The tensor that results."""
        base = self.saved or base
        if not self.edits and base.shape == self.shape:
            return base
        merged = _Merged(base.path, 0, torch.float32, self.shape, base, self)
        if self.column_lengths is None:
            return merged
        squares = torch.zeros(merged.row_shape)
        for rows in merged.pieces():
            squares += merged.read_rows(rows, torch.float32).square_().sum(0)
        scales = self.column_lengths.read().float().flatten() / squares.sqrt()
        return replace(merged, change=self.then(partial(_scale_columns, scales)))


@dataclass(frozen=True, eq=False)
class _Merged(TensorOnDisk):
    base: TensorOnDisk
    change: Change

    def rows(self, first: int, shape: tuple[int, ...]) -> TensorOnDisk:
        return self.change.rows(first, shape).over(self.base.rows(first, shape))

    def read_into(self, out: Tensor, first_row: int) -> None:
        rows = torch.zeros(out.shape)
        if (held := self.base.height - first_row) > 0:  # the rows of added tokens may lie past its end
            self.base.read_into(rows[:held], first_row)
        for edit in self.change.edits:
            edit(rows, self.change.first + first_row)
        out.copy_(rows)
