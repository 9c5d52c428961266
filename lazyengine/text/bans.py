"""The guide for bans that depend on the tokens so far: repeated n-grams, and bad words of several tokens."""

from __future__ import annotations

import itertools
from array import array

import numpy as np

from lazyengine.core.request import Request
from lazyengine.core.sequence import Guide
from lazyengine.text.guide import allows


class PromptBans:
    """What the answers to one prompt share.

    An n-gram is known by its last token and by a 64-bit hash of those before, which are its *prefix*. So one
    pass over an array finds all that continue an answer, whatever n is.
    """

    def __init__(self, request: Request) -> None:
        assert request.bans is not None
        self.bans = bans = request.bans
        self.length = request.prompt_length
        context = request.context
        self.tail = context[-max(bans.ngram_size, *bans.words, *bans.words_ids, 1) :]
        ngrams = context if bans.ngram_size else ()
        columns = [itertools.islice(ngrams, start, None) for start in range(bans.ngram_size - 1)]
        prefixes = zip(*columns, strict=False) if columns else itertools.repeat(())
        self.last_tokens = np.array(ngrams[len(columns) :], np.int32)
        self.prefixes = np.fromiter(map(hash, prefixes), np.int64, len(self.last_tokens))
        self.timed, self.until = np.array(request.sampling.banned_until, np.int64).reshape(-1, 2).T


class AnswerBans:
    """Follows one answer."""

    def __init__(self, prompt: PromptBans) -> None:
        self._prompt = prompt
        self._bans = prompt.bans
        self._tokens = array("i", prompt.tail)
        self._prefixes = array("q")  # one for each token of the answer
        self._banned: np.ndarray | None = None

    def push(self, token: int) -> None:
        self._prefixes.append(self._prefix())
        self._tokens.append(token)
        self._banned = None

    def pop(self) -> None:
        self._prefixes.pop()
        self._tokens.pop()
        self._banned = None

    @property
    def leave_nothing(self) -> bool:
        return len(self._banned_next()) >= self._bans.num_allowed and not self._allowed_next().any()

    def mask(self, first: bytes | None) -> bytes:
        """The tokens of the mask ``first`` that are not banned, or all of them if there are none."""
        mask = self._allowed_next()
        if first is None:
            return mask.tobytes()
        both = mask[: len(first)] & np.frombuffer(first[: len(mask)], np.uint8)
        return both.tobytes() if both.any() else first

    def _allowed_next(self) -> np.ndarray:
        mask = np.frombuffer(self._bans.allowed, np.uint8)
        if not len(banned := self._banned_next()):
            return mask
        allowed = np.unpackbits(mask, bitorder="little")
        allowed[banned] = 0
        return np.packbits(allowed, bitorder="little")

    def _banned_next(self) -> np.ndarray:
        """Those that the sampler bans by position are included, since they may be all that is left."""
        if self._banned is None:
            prompt = self._prompt
            parts = [prompt.timed[prompt.until > prompt.length + len(self._prefixes)], *self._word_endings()]
            if self._bans.ngram_size:
                prefix = self._prefix()
                answer = np.frombuffer(self._tokens, np.int32)[len(prompt.tail) :]
                parts.append(answer[np.frombuffer(self._prefixes, np.int64) == prefix])
                parts.append(prompt.last_tokens[prompt.prefixes == prefix])
            self._banned = np.concatenate(parts)
        return self._banned

    def _word_endings(self) -> list[np.ndarray]:
        tables = ((self._bans.words, len(self._prefixes)), (self._bans.words_ids, len(self._tokens)))
        return [
            np.frombuffer(endings, np.int32)
            for words, reach in tables
            for length, by_prefix in words.items()
            if length <= reach and (endings := by_prefix.get(self._last(length)))
        ]

    def _prefix(self) -> int:
        """One that is still too short equals no other."""
        return hash(self._last(self._bans.ngram_size - 1))

    def _last(self, count: int) -> tuple[int, ...]:
        return tuple(self._tokens[-count:]) if count > 0 else ()


class BanGuide:
    """A ``Guide`` that takes the banned tokens out of what ``inner`` allows.

    Where that would leave none, ``inner`` has its way, so that a grammar holds and reasoning is closed.
    """

    active = True

    def __init__(self, prompt: PromptBans, sampled: tuple[int, ...], inner: Guide | None) -> None:
        self._bans = AnswerBans(prompt)
        for token in sampled:
            self._bans.push(token)
        self._inner = inner
        self._drafts: list[int] = []
        self._ahead: list[tuple[int, bytes | None]] | None = None

    @property
    def pending(self) -> bool:
        return self._inner is not None and self._inner.pending

    @property
    def complete(self) -> bool:
        return (self._inner is not None and self._inner.complete) or self._bans.leave_nothing

    @property
    def stop_reason(self) -> str | None:
        return self._inner.stop_reason if self._inner is not None and self._inner.complete else "banned"

    def mask(self) -> bytes | None:
        return self._bans.mask(None if self._inner is None else self._inner.mask())

    def advance(self, token: int) -> None:
        self._bans.push(token)
        self._drafts = []
        self._ahead = None
        if self._inner is not None:
            self._inner.advance(token)
            if not self._inner.active:
                self._inner = None

    def look_ahead(self, drafts: list[int], most: int) -> None:
        self._drafts = drafts[:most]
        self._ahead = None
        if self._inner is not None:
            self._inner.look_ahead(drafts, most)

    @property
    def ahead(self) -> list[tuple[int, bytes | None]]:
        if self._ahead is None and not self.pending:
            unmasked: list[tuple[int, bytes | None]] = [(token, None) for token in self._drafts]
            self._ahead = self._unbanned(unmasked if self._inner is None else self._inner.ahead)
        return self._ahead or []

    def _unbanned(self, offered: list[tuple[int, bytes | None]]) -> list[tuple[int, bytes | None]]:
        ahead: list[tuple[int, bytes | None]] = []
        mask = self.mask() if offered else None
        for token, inner_mask in offered:
            if not allows(mask, token):
                break
            self._bans.push(token)
            if self._bans.leave_nothing:
                self._bans.pop()
                break
            mask = self._bans.mask(inner_mask)
            ahead.append((token, mask))
        for _ in ahead:
            self._bans.pop()
        return ahead
