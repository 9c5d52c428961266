"""How a step's inputs reach the device: as one run of 64-bit words, in a single copy.

A subclass of ``StepInputs`` declares each input once, with its size. The host's packing and the device's
views both follow from that declaration.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from lazyengine_kernels.runtime.language import cdiv

T = TypeVar("T", bound="StepInputs")


class SamplingFeatures(NamedTuple):
    """The optional stages of sampling that at least one row needs."""

    top_k: bool = False
    top_p: bool = False
    history: bool = False  # for penalties, biases and banned tokens
    logprobs: bool = False
    masks: bool = False
    drafts: bool = False  # set only with a history, since no other stage treats a draft's row differently

    @classmethod
    def all_but_drafts(cls) -> SamplingFeatures:
        return cls(top_k=True, top_p=True, history=True, logprobs=True, masks=True)


class InputCounts(NamedTuple):
    """What the sizes of the inputs depend on. An optional stage that no row needs counts 0."""

    samples: int
    tokens: int = 0
    sequences: int = 0
    cache_groups: int = 0
    mask_words: int = 0  # for each sample
    draft_rows: int = 0
    image_step_tokens: int = 0  # the tokens, if any is an image's
    entries: int = 0  # in a step that verifies drafts, its sequences and their padding
    adapted_tokens: int = 0  # the tokens, if any has an adapter


class StepShape(NamedTuple):
    """All that decides which kernels a step launches, and on what memory. Equal shapes share a CUDA graph."""

    tokens: int
    sequences: int
    decodes: int  # sequences that bring one token
    longest: int  # the most tokens that one brings
    samples: int
    features: SamplingFeatures
    alone: bool = False  # the rows are one sequence and its drafts
    has_images: bool = False
    entries: int = 0
    adapted_sites: int = 0  # a bit for each matrix that any token's adapter changes
    pools: bool = False  # the host wants the hidden states of the tokens that sample
    scores_prompt: bool = False  # the host will ask for the logits of tokens that do not sample

    @classmethod
    def decode(cls, rows: int, features: SamplingFeatures, alone: bool = False, **others: Any) -> StepShape:
        return cls(rows, rows, rows, 1, rows, features, alone, **others)

    def counts(self, vocabulary: int, cache_groups: int = 0) -> InputCounts:
        mask_words = cdiv(vocabulary, 64) if self.features.masks else 0
        draft_rows = self.samples if self.features.drafts or self.entries else 0
        image_step_tokens = self.tokens if self.has_images else 0
        return InputCounts(
            self.samples,
            self.tokens,
            self.sequences,
            cache_groups,
            mask_words,
            draft_rows,
            image_step_tokens,
            self.entries,
            self.tokens if self.adapted_sites else 0,
        )


def words(size: Callable[[InputCounts], int] | None) -> Any:
    """Declare an input of so many words. The last may have None, and then takes as many as it needs."""
    return field(metadata={"size": size})


@dataclass
class StepInputs:
    """On the host its fields hold lists or arrays of integers. On the device they are int64 tensors."""

    @classmethod
    @lru_cache(maxsize=1024)
    def layout(cls, counts: InputCounts) -> dict[str, slice]:
        """Where each input lies among the words."""
        layout = {}
        start = 0
        for declared in fields(cls):
            size = declared.metadata["size"]
            layout[declared.name] = slice(start, None if size is None else start + size(counts))
            start = layout[declared.name].stop
        return layout

    @classmethod
    def size(cls, counts: InputCounts) -> int:
        """The words that all inputs of a fixed size take."""
        return max(place.stop or 0 for place in cls.layout(counts).values())

    @classmethod
    def view(cls: type[T], memory: Tensor, counts: InputCounts) -> T:
        """The inputs as they will lie in the device's ``memory``."""
        return cls(**{name: memory[place] for name, place in cls.layout(counts).items()})

    def pack(self, counts: InputCounts) -> np.ndarray:
        parts = []
        for name, place in self.layout(counts).items():
            given = getattr(self, name)
            if place.start == place.stop and not len(given):  # most are, in a plain step
                continue
            part = np.asarray(given, np.int64)
            assert place.stop in (None, place.start + part.size), f"{name} has {part.size} words"
            parts.append(part)
        return np.concatenate(parts, axis=None)
