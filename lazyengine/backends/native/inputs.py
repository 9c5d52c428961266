"""A step as one run of 64-bit words, which the host writes and the device reads after a single copy."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from lazyengine.core.kv_cache import KvCache
from lazyengine.core.scheduler import Span
from lazyengine.core.sequence import Sequence
from lazyengine_kernels.attention.paging import PAGE
from lazyengine_kernels.runtime.language import cdiv


class SamplingFeatures(NamedTuple):
    """The optional stages of sampling that at least one row needs."""

    top_k: bool = False
    top_p: bool = False
    history: bool = False
    logprobs: bool = False
    masks: bool = False
    drafts: bool = False  # only a history tells a draft's row from any other


class StepShape(NamedTuple):
    """All that decides which kernels a step launches, and on what memory. Equal shapes share a graph."""

    tokens: int
    sequences: int
    decodes: int  # sequences that bring one token
    longest: int
    samples: int
    features: SamplingFeatures
    alone: bool = False  # the rows are one sequence and its drafts

    @classmethod
    def decode(cls, rows: int, features: SamplingFeatures, alone: bool = False) -> StepShape:
        return cls(rows, rows, rows, 1, rows, features, alone)

    def sizes(self, groups: int, vocabulary: int) -> dict[str, int]:
        """The fields in order. The block tables follow them, at whatever length."""
        tokens, sequences, samples = self.tokens, self.sequences, self.samples
        return {
            "settings": 4 * samples,
            "penalties": 4 * samples,
            **dict.fromkeys(("seeds", "wanted", "slots", "rows", "places"), samples),
            "masks": samples * cdiv(vocabulary, 64) * self.features.masks,
            "drafts": samples * self.features.drafts,
            "tokens": tokens,
            "sources": tokens,
            "positions": tokens,
            "pages": groups * tokens,
            "lengths": sequences,
            "starts": sequences + 1,
            "tables": groups * sequences,
        }


class Encoder:
    """Keeps each slot's sampling settings ready. Rows that only pad a step use page 0 and a spare slot."""

    def __init__(self, cache: KvCache, slots: int, vocabulary: int) -> None:
        self._cache, self._spare, self._mask_bytes = cache, slots, 8 * cdiv(vocabulary, 64)
        self._floats = np.zeros((2, slots + 1, 4))  # settings, then penalties
        self._integers = np.zeros((2, slots + 1), np.int64)  # seeds, then log-probabilities wanted
        self._features = np.zeros((slots + 1, 4), bool)

    def admit(self, sequence: Sequence) -> None:
        s, slot = sequence.request.sampling, sequence.slot
        self._floats[0, slot] = s.temperature, s.top_k, s.top_p, s.min_p
        self._floats[1, slot] = s.needs_history, s.repetition_penalty, s.presence_penalty, s.frequency_penalty
        self._integers[:, slot] = sequence.request.seed, s.logprobs or 0
        self._features[slot] = s.top_k > 0, s.top_p < 1, s.needs_history, s.logprobs is not None

    def features(self, sequences: list[Sequence], drafts: bool = False) -> SamplingFeatures:
        wanted: np.ndarray = np.asarray(self._features[[s.slot or 0 for s in sequences]].any(0))
        top_k, top_p, history, logprobs = wanted.tolist()
        masks = any(s.guide is not None and s.guide.active for s in sequences)
        return SamplingFeatures(top_k, top_p, history, logprobs, masks, drafts and history)

    def encode(self, spans: list[Span], shape: StepShape, drafts: Mapping[int, int]) -> np.ndarray:
        """``drafts`` holds the tokens of the spans that are drafts, by index."""
        pad = [0] * (shape.sequences - len(spans))
        starts = [0, *itertools.accumulate([stop - start for _, start, stop, _ in spans] + [1] * len(pad))]
        drawing = [(span, end - 1) for span, end in zip(spans, starts[1:], strict=False) if span.samples]
        slots = np.array([span.sequence.slot for span, _ in drawing] + [self._spare] * len(pad), np.int64)
        samples = [row for _, row in drawing] + pad + [span.stop for span, _ in drawing] + pad
        head = [
            self._floats[:, slots].view(np.int64),
            self._integers[:, slots],
            slots,
            np.array(samples, np.int64),
        ]
        if shape.features.masks:
            head.append(self._masks([span.sequence for span, _ in drawing], shape.samples))
        if shape.features.drafts:
            head.append(numbers := np.zeros(shape.samples, np.int64))
            for index in drafts:
                numbers[index] = numbers[index - 1] + 1
        tokens = _tokens(spans, drafts, pad, tape=self._spare + 1 + sum(part.size for part in head))
        pages, tables, addresses = self._pages(spans, pad)
        lengths = [span.stop for span in spans] + [1] * len(pad)
        rest = np.array(tokens + pages + lengths + starts + tables + addresses, np.int64)
        return np.concatenate([*head, rest], axis=None)

    def _masks(self, sequences: list[Sequence], rows: int) -> np.ndarray:
        size = self._mask_bytes
        masks = [s.guide.mask() if s.guide is not None and s.guide.active else None for s in sequences]
        masks += [None] * (rows - len(masks))
        whole = [b"\xff" * size if mask is None else mask[:size].ljust(size, b"\0") for mask in masks]
        return np.frombuffer(b"".join(whole), np.int64)

    def _pages(self, spans: list[Span], pad: list[int]) -> tuple[list[int], list[int], list[int]]:
        """Group by group: each token's page, and where each sequence's table lies among the addresses."""
        pages: list[int] = []
        tables, addresses = [], [0]
        owned = [self._cache.tables(span.sequence) for span in spans]
        for group, kind in enumerate(self._cache.groups):
            previous = None
            for (sequence, start, stop, _), each in zip(spans, owned, strict=True):
                if kind.recurrent:  # its table is the page to read, and its tokens' is the page to write
                    state_pages = self._cache.state_pages(sequence)
                    tables.append(len(addresses))
                    addresses.append(state_pages.source)
                    pages += [state_pages.page] * (stop - start)
                    continue
                first, mine = each[group].first, each[group].pages
                if sequence is not previous:  # its drafts share its table
                    addresses += mine
                tables.append(len(addresses) - len(mine) - first)
                previous = sequence
                if stop - start == 1:
                    pages.append(mine[start // PAGE - first])
                else:
                    pages += [mine[position // PAGE - first] for position in range(start, stop)]
            pages += pad
            tables += pad
        return pages, tables, addresses


def _tokens(spans: list[Span], drafts: Mapping[int, int], pad: list[int], tape: int) -> list[int]:
    """Tokens, their sources and their positions.

    A source is an index into the device's tape, which holds each slot's latest draw and then the step's
    words. The tokens start at index ``tape``.
    """
    tokens: list[int] = []
    sources: list[int] = []
    positions: list[int] = []
    for index, (sequence, start, stop, _) in enumerate(spans):
        if start >= len(sequence.tokens):  # a draft, or a token that the host has not seen yet
            sources.append(tape + len(tokens) if index in drafts else sequence.slot or 0)
            tokens.append(drafts.get(index, 0))
            positions.append(sequence.shift + start)
        else:
            sources += range(tape + len(tokens), tape + len(tokens) + stop - start)
            tokens += sequence.tokens[start:stop]
            positions += range(sequence.shift + start, sequence.shift + stop)
    return tokens + pad + sources + [tape] * len(pad) + positions + pad
