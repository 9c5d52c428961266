"""Tokenises a long text in overlapping windows.

A Rust tokenizer holds the GIL for a whole call, and takes some 350 bytes of memory for each character. So
it is given one window at a time. Two windows are joined only where they agree, token for token, in the
middle of their overlap. If every pair does, no window's edge has had any effect, in either direction.
"""

from __future__ import annotations

import bisect
import itertools
from array import array

from tokenizers import Encoding, Tokenizer, models

# In characters: a few milliseconds of work. An eighth of it overlaps, which is several of the longest tokens.
WINDOW = 8192


def encode_in_windows(tokenizer: Tokenizer, text: str) -> array[int]:
    """The ids of `tokenizer.encode(text)`, for a tokenizer with no post-processor."""
    size = WINDOW
    while size < len(text):
        if (ids := _join_windows(tokenizer, text, size)) is not None:
            return ids
        size *= 4
    return array("I", _encode(tokenizer, text, size).ids)


class _Window:
    """The tokens of `size` characters from `start` on, with `lead` put before them."""

    def __init__(self, tokenizer: Tokenizer, text: str, start: int, size: int, lead: str = "") -> None:
        self.end = start + size
        encoding = _encode(tokenizer, lead + text[start : self.end], size)
        shift = start - len(lead)
        self.ids = encoding.ids
        self.starts = [shift + offsets[0] for offsets in encoding.offsets]
        self._words = encoding.word_ids

    def index(self, position: int) -> int:
        """That of the first token that starts at `position` or later."""
        return bisect.bisect_left(self.starts, position)

    def between(self, start: int, end: int) -> list[tuple[int, int, bool]]:
        """The id and the position of each token there, and whether it starts a word of the pre-tokenizer."""
        return [
            (self.ids[i], self.starts[i], i == 0 or self._words[i] != self._words[i - 1])
            for i in range(self.index(start), self.index(end))
        ]


def _join_windows(tokenizer: Tokenizer, text: str, size: int) -> array[int] | None:
    """None if two windows of this size disagree."""
    ids = array("I")
    window = _Window(tokenizer, text, 0, size)
    first = 0
    while window.end < len(text):
        if (found := _next_window(tokenizer, text, window, size)) is None:
            return None
        following, seam = found
        ids.extend(window.ids[first : window.index(seam)])
        window = following
        first = window.index(seam)
    ids.extend(window.ids[first:])
    return ids


def _next_window(tokenizer: Tokenizer, text: str, window: _Window, size: int) -> tuple[_Window, int] | None:
    """A window that agrees with the end of this one, and the position at which it takes over."""
    margin = size // 32
    seam = window.end - 3 * margin
    shared = window.between(seam, window.end - margin)
    # BPE decides between neighbours. Other models weigh a word as a whole, so the seam needs a word's start.
    is_local = isinstance(tokenizer.model, models.BPE)
    if not any(is_local or starts_word for _, _, starts_word in shared):
        return None
    # In a run of digits or of one letter, the start decides how all the rest is grouped. So a few are tried,
    # also behind a line break, which takes the space that SentencePiece puts before a text.
    first = window.index(seam - margin)
    for start, lead in itertools.product(window.starts[first : first + 3], ("", "\n")):
        following = _Window(tokenizer, text, start, size, lead)
        if following.between(seam, window.end - margin) == shared:
            return following, seam
    return None


def _encode(tokenizer: Tokenizer, text: str, size: int) -> Encoding:
    # Only a batch lets go of the GIL. It also starts a pool of threads, which a process that forks avoids.
    return tokenizer.encode(text) if size <= WINDOW else tokenizer.encode_batch([text])[0]
