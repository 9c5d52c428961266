"""A step as one run of 64-bit words, which the host writes and the device reads after a single copy."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lazyengine.core.cache import Cache
from lazyengine.core.request import Sampling
from lazyengine.core.scheduler import Span
from lazyengine_kernels.paging import PAGE


class Features(NamedTuple):
    """The optional stages of sampling that at least one row needs."""

    top_k: bool = False
    top_p: bool = False
    history: bool = False
    logprobs: bool = False

    @classmethod
    def of(cls, samplings: list[Sampling]) -> Features:
        return cls(
            any(s.top_k for s in samplings),
            any(s.top_p < 1 for s in samplings),
            any(s.needs_history for s in samplings),
            any(s.logprobs is not None for s in samplings),
        )


class Shape(NamedTuple):
    """All that decides which kernels a step launches, and on what memory. Equal shapes share a graph."""

    tokens: int
    sequences: int
    decodes: int  # sequences that bring one token
    longest: int
    draws: int
    features: Features

    @classmethod
    def decode(cls, rows: int, features: Features) -> Shape:
        return cls(rows, rows, rows, 1, rows, features)

    def sizes(self, groups: int) -> dict[str, int]:
        """The fields in order, floats first. The block tables follow them, at whatever length."""
        tokens, sequences, draws = self.tokens, self.sequences, self.draws
        return {
            "settings": 4 * draws,
            "penalties": 4 * draws,
            "tokens": tokens,
            "sources": tokens,
            "positions": tokens,
            "pages": groups * tokens,
            "lengths": sequences,
            "starts": sequences + 1,
            "tables": groups * sequences,
            **dict.fromkeys(("rows", "slots", "seeds", "places", "wanted"), draws),
        }


def encode(spans: list[Span], shape: Shape, cache: Cache, spare_slot: int) -> np.ndarray:
    """The words of a step. Rows that only pad it to ``shape`` use page 0 and the spare slot.

    A token's source is an index into the device's tape: each slot's latest draw, then these words.
    """
    padding = shape.sequences - len(spans)
    pad = [0] * padding
    tape = spare_slot + 1 + 8 * shape.draws
    tokens: list[int] = []
    sources: list[int] = []
    positions: list[int] = []
    starts = [0]
    for sequence, start, stop, _ in spans:
        if start >= len(sequence.tokens):  # the host has not seen this token yet
            tokens.append(0)
            sources.append(sequence.slot or 0)
        else:
            sources += range(tape + len(tokens), tape + len(tokens) + stop - start)
            tokens += sequence.tokens[start:stop]
        positions += range(start, stop)
        starts.append(len(tokens))
    fields = [
        *(tokens, pad, sources, [tape] * padding, positions, pad),
        *_pages(spans, cache, pad),
        *([span.stop for span in spans], [1] * padding),
        *(starts, range(len(tokens) + 1, shape.tokens + 1)),
    ]
    tables, addresses = _tables(spans, cache, pad)
    floats, draws = _draws(spans, starts, padding, spare_slot)
    integers = [word for field in (*fields, tables, *draws, addresses) for word in field]
    return np.concatenate([np.array(floats, np.float64).view(np.int64), np.array(integers, np.int64)])


def _pages(spans: list[Span], cache: Cache, pad: list[int]) -> list[list[int]]:
    fields = []
    for group in range(len(cache.groups)):
        pages: list[int] = []
        for sequence, start, stop, _ in spans:
            table = cache.tables(sequence)[group]
            for block in range(start // PAGE, (stop - 1) // PAGE + 1):
                count = min(stop, (block + 1) * PAGE) - max(start, block * PAGE)
                pages += [table.pages[block - table.first]] * count
        fields.append(pages + pad)
    return fields


def _tables(spans: list[Span], cache: Cache, pad: list[int]) -> tuple[list[int], list[int]]:
    tables, addresses = [], [0]
    for group in range(len(cache.groups)):
        for span in spans:
            table = cache.tables(span.sequence)[group]
            tables.append(len(addresses) - table.first)
            addresses += table.pages
        tables += pad
    return tables, addresses


def _draws(
    spans: list[Span], starts: list[int], padding: int, spare_slot: int
) -> tuple[list[float], list[tuple[int, ...]]]:
    settings: list[float] = []
    penalties: list[float] = []
    rows = []
    for (sequence, _, stop, draws), end in zip(spans, starts[1:], strict=True):
        if draws:
            s = sequence.request.sampling
            settings += (s.temperature, s.top_k, s.top_p, s.min_p)
            penalties += (s.needs_history, s.repetition_penalty, s.presence_penalty, s.frequency_penalty)
            rows.append((end - 1, sequence.slot, sequence.request.seed, stop, s.logprobs or 0))
    rows += [(0, spare_slot, 0, 0, 0)] * padding
    floats = [*settings, *(0, 0, 1, 0) * padding, *penalties, *(0, 1, 0, 0) * padding]
    return floats, list(zip(*rows, strict=True))
