"""What the ops of a gated DeltaNet layer share: where its state lies, and the rule that updates it.

A row of ``projected`` holds a token's queries, keys and values, then an output gate for each value (the
checkpoint's z), a write strength for each value head (b, or beta before its sigmoid), and a step size for
each (a). A row of ``convolved`` holds the queries, keys and values after the convolution. Both are fp32, and
so is the state.

A step reads a sequence's state from the page ``addresses[tables[sequence]]``, unless the sequence starts
in that step. It writes the new state to the page that ``pages`` gives for the sequence's tokens. The two may
be the same.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lazyengine_kernels.attention.paging import UNIT, Pages, SequenceBatch
from lazyengine_kernels.runtime.language import cdiv, jit, power_of_two, tl


@dataclass(frozen=True)
class DeltaShape:
    """A layer's sizes. ``taps`` is the convolution's kernel size.

    Its state is a [value_size, key_size] matrix for each value head, and then the convolution's last
    ``taps - 1`` inputs.
    """

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int

    @property
    def values(self) -> int:
        return self.value_heads * self.value_size

    @property
    def padded_key_size(self) -> int:
        return max(16, power_of_two(self.key_size))

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.values

    @property
    def projected(self) -> int:
        return self.channels + self.values + 2 * self.value_heads

    @property
    def matrices(self) -> int:
        return self.values * self.key_size

    @property
    def update(self) -> int:
        """The numbers that describe one token's effect on the matrices. See ``verify``."""
        return self.value_heads * (self.value_size + self.key_size + 1)

    @property
    def floats(self) -> int:
        return cdiv(self.matrices + (self.taps - 1) * self.channels, UNIT) * UNIT


class Recurrence(NamedTuple):
    """One layer's view of the pages of states, each [layers, floats], and its small weights."""

    shape: DeltaShape
    pages: Pages
    number: int  # the layer's place within a page
    filters: Tensor  # [channels, taps]
    rates: Tensor  # [2 * value_heads] the logarithm of each head's decay rate, then its step's bias

    def states(self, batch: SequenceBatch, pages: Tensor, sequence: int) -> tuple[slice, Tensor, Tensor]:
        """A sequence's rows, its state before them, and the place for its state after them."""
        start, stop = batch.starts[sequence : sequence + 2].tolist()
        after = self.pages.view(int(pages[start]), self.number)
        if batch.lengths[sequence] == stop - start:
            return slice(start, stop), torch.zeros_like(after), after
        before = self.pages.view(int(batch.addresses[batch.tables[sequence]]), self.number)
        return slice(start, stop), before, after

    def arguments(self, batch: SequenceBatch, pages: Tensor) -> tuple[Any, ...]:
        """The kernels' arguments for ``locate``."""
        layer = self.number * self.pages.base_page.stride(0) // UNIT
        return self.pages.base_page, layer, batch.lengths, batch.starts, batch.tables, batch.addresses, pages

    def constants(self) -> dict[str, Any]:
        shape = self.shape
        return {
            "KEY_HEADS": shape.key_heads,
            "HEADS": shape.value_heads,
            "KEY": shape.key_size,
            "VALUE": shape.value_size,
            "CHANNELS": shape.channels,
            "ROW": shape.projected,
            "PADDED": shape.padded_key_size,
            "UNIT": UNIT,
        }


class Accepted(NamedTuple):
    """For each sequence of a step that verified drafts: how many of its rows count, or 0 for padding.

    If one of those brings it to its snapshot's length, the state after that row also goes to that page.
    """

    kept: Tensor
    snapshot_lengths: Tensor
    snapshot_pages: Tensor

    def targets(self, batch: SequenceBatch, pages: Tensor, sequence: int) -> list[tuple[int, int]]:
        """Each page that a sequence writes, after the number of rows that it takes in."""
        start, stop = batch.starts[sequence : sequence + 2].tolist()
        kept = int(self.kept[sequence])
        cut = int(self.snapshot_lengths[sequence] - batch.lengths[sequence]) + stop - start
        both = [(cut, int(self.snapshot_pages[sequence])), (kept, int(pages[start]))]
        return [(rows, page) for rows, page in both if 0 < rows <= kept]


def delta_terms(convolved: Tensor, projected: Tensor, layer: Recurrence) -> tuple[Tensor, ...]:
    """The queries, keys, values, decays and write strengths of some rows, each [rows, heads, size, 1]."""
    shape = layer.shape
    heads = shape.value_heads
    log_rate, bias = layer.rates.chunk(2)
    pairs = convolved[:, : -shape.values].unflatten(1, (2, -1, shape.key_size, 1))
    pairs = pairs * torch.rsqrt(pairs.square().sum(3, keepdim=True) + 1e-6)
    queries, keys = pairs.repeat_interleave(heads // shape.key_heads, dim=2).unbind(1)
    values = convolved[:, -shape.values :].unflatten(1, (heads, -1, 1))
    strengths, steps = projected[:, -2 * heads :].chunk(2, dim=1)
    decays = torch.exp(-log_rate.exp() * F.softplus(steps + bias))
    return queries, keys, values, decays[..., None, None], strengths.sigmoid()[..., None, None]


def reference_delta_rule(
    out: Tensor,
    convolved: Tensor,
    projected: Tensor,
    layer: Recurrence,
    batch: SequenceBatch,
    pages: Tensor,
    sequences: range,
) -> None:
    """Token by token: decay the state, move what it recalls for the key towards the value, and query it."""
    shape = layer.shape
    heads = shape.value_heads
    for sequence in sequences:
        rows, before, after = layer.states(batch, pages, sequence)
        queries, keys, values, decays, strengths = delta_terms(convolved[rows], projected[rows], layer)
        writes = keys.mT * strengths
        state = before[: shape.matrices].view(heads, -1, shape.key_size).clone()
        results = []
        for query, key, value, decay, write in zip(queries, keys, values, decays, writes, strict=True):
            state.mul_(decay).addcmul_(value - torch.bmm(state, key), write)
            results.append(torch.bmm(state, query))
        out[rows] = torch.stack(results).flatten(1) * shape.key_size**-0.5
        after[: shape.matrices] = state.flatten()


@jit
def locate(
    states: tl.tensor,
    layer: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    tables: tl.tensor,
    addresses: tl.tensor,
    pages: tl.tensor,
    sequence: tl.tensor,
    UNIT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A sequence's first row, its counts of new and earlier tokens, and its states before and after."""
    row = tl.load(starts + sequence).to(tl.int32)
    count = tl.load(starts + sequence + 1).to(tl.int32) - row
    before = states + (tl.load(addresses + tl.load(tables + sequence)) + layer) * UNIT
    after = states + (tl.load(pages + row) + layer) * UNIT
    return row, count, tl.load(lengths + sequence).to(tl.int32) - count, before, after


@jit
def softplus(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0) + tl.log(1 + tl.exp(-tl.abs(x)))
