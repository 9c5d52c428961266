"""An answer's text as its tokens arrive, cut at a stop string."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lazyengine.core.request import Request
from lazyengine.text.incremental_decoder import IncrementalDecoder


class Detokenizer:
    """Turns one answer's tokens into text that is safe to show.

    The result depends only on the arguments and the tokens pushed. It takes no lock and starts no thread,
    so a copy in a forked worker stops at the same token. The special tokens `markers` are never skipped.

    Attributes:
        stopped: The stop string that ended the text, or None. A match counts once its last character
            comes from a token after the first `min_tokens`. Of several, the one that starts first wins.
    """

    def __init__(
        self,
        tokenizer: Any,
        prompt_token_ids: Sequence[int],
        *,
        stop: Sequence[str] = (),
        min_tokens: int = 0,
        skip_special_tokens: bool = True,
        markers: frozenset[int] = frozenset(),
    ) -> None:
        self.stopped: str | None = None
        self._pieces = IncrementalDecoder(tokenizer, prompt_token_ids, skip_special_tokens, markers)
        self._stop = tuple(stop)
        self._min_tokens = min_tokens
        self._count = 0
        self._held = ""

    @classmethod
    def of(cls, request: Request, tokenizer: Any) -> Detokenizer:
        """A new message is decoded alone, which drops the space that SentencePiece puts before a word.

        To a grammar that space is a character like any other, so under one it stays.
        """
        stops = request.stops
        exact = request.guidance is not None and request.guidance.grammar is not None
        return cls(
            tokenizer,
            () if stops.new_message and not exact else request.decoder_prompt,
            stop=stops.strings,
            min_tokens=stops.min_tokens,
            skip_special_tokens=stops.skip_special_tokens,
            markers=stops.markers,
        )

    def push(self, token_id: int) -> str:
        """The text that is now safe: never part of a character or a stop string. Empty once stopped."""
        if self.stopped is not None:
            return ""
        self._count += 1
        new = self._pieces.push(token_id)
        if not self._stop or not new:
            return new
        text = self._held + new
        if self._count > self._min_tokens and (match := self._first_match(text, len(self._held))):
            cut, self.stopped = match
            self._held = ""
        else:
            cut = min(unfinished_match(text, stop) for stop in self._stop)
            self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        """What was held back, for an answer that ends without a stop string."""
        if self.stopped is not None:
            return ""
        held, self._held = self._held, ""
        return held + self._pieces.flush()

    def _first_match(self, text: str, old: int) -> tuple[int, str] | None:
        """The place and string of the first match that reaches past the first `old` characters."""
        found = ((text.find(stop, max(0, old - len(stop) + 1)), stop) for stop in self._stop)
        return min((match for match in found if match[0] >= 0), default=None)


def unfinished_match(text: str, stop: str) -> int:
    """Where the longest ending of `text` that could grow into `stop` begins; its length if none could."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
