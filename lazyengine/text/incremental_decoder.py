"""The text that each token adds, in constant time.

Decoding a growing window again after each token is quadratic on a run of broken bytes, and cannot tell an
unfinished character from a real U+FFFD. So bytes are assembled here, and the tokenizer is asked only how
a token joins the one before it.
"""

from __future__ import annotations

import codecs
import itertools
import re
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

_REPLACEMENT = "\ufffd"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_ESCAPED_BYTES = dict.fromkeys(range(0xDC80, 0xDD00), _REPLACEMENT)

# A byte-level vocabulary writes the printable bytes of Latin-1 as themselves, and the rest from U+0100 on.
_HIDDEN = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF = {chr(0x100 + _HIDDEN.index(byte) if byte in _HIDDEN else byte): byte for byte in range(256)}


@dataclass(frozen=True)
class _Traits:
    special_ids: frozenset[int]
    size: int
    byte_level: bool
    byte_fallback: bool


# Listing a tokenizer's special tokens takes longer than decoding a whole answer.
_TRAITS: weakref.WeakKeyDictionary[Any, _Traits] = weakref.WeakKeyDictionary()


class IncrementalDecoder:
    """Decodes the tokens that follow a prompt, one at a time, and returns only whole characters.

    The pieces join to what ``tokenizer.decode`` adds to the prompt's text, without its clean-up of
    spaces. One difference: where a run of ``<0xNN>`` tokens holds a broken character, ``decode`` gives up
    on the run's sound characters too. Here they stay, since they have been shown.
    """

    def __init__(
        self,
        tokenizer: Any,
        prompt_token_ids: Sequence[int],
        skip_special_tokens: bool,
        markers: frozenset[int] = frozenset(),
    ) -> None:
        self._lookup, self._join = _primitives(tokenizer)
        self._traits = _TRAITS.get(tokenizer) or _TRAITS.setdefault(tokenizer, _traits(tokenizer, self._join))
        self._skipped = self._traits.special_ids if skip_special_tokens else frozenset()
        self._markers = markers
        self._previous: str | None = None
        self._unfinished = b""
        self._inherited = 0
        # An unfinished character has at most three bytes, hence three tokens.
        shown = (token_id for token_id in reversed(prompt_token_ids) if self._token(token_id))
        for token_id in reversed(list(itertools.islice(shown, 3))):
            self.push(token_id)
        # If the answer does not finish that character, its replacements belong to the prompt.
        self._inherited = len(self._utf8(self._unfinished, final=True)[0])

    def push(self, token_id: int) -> str:
        """The characters that this token completes. An id outside the vocabulary has none."""
        token = self._token(token_id)
        if not token:
            return ""
        previous, self._previous = self._previous, token
        if self._traits.byte_level:
            return self._feed(_level_bytes(token))
        byte = _BYTE_TOKEN.fullmatch(token) if self._traits.byte_fallback else None
        if byte and (previous is not None or int(byte[1], 16) >= 0x80):
            return self._feed(bytes.fromhex(byte[1]))
        if previous is None:
            return self._join([token])
        return self.flush() + self._join([previous, token])[len(self._join([previous])) :]

    def flush(self) -> str:
        """U+FFFD for the bytes of a character that will not be finished."""
        return self._feed(b"", final=True)

    def _token(self, token_id: int) -> str | None:
        skipped = token_id in self._skipped and token_id not in self._markers
        if skipped or not 0 <= token_id < self._traits.size:
            return None
        return self._lookup(token_id)

    def _feed(self, data: bytes, final: bool = False) -> str:
        text, self._unfinished = self._utf8(self._unfinished + data, final)
        if text and self._inherited:
            text = text.removeprefix(_REPLACEMENT * self._inherited)
            self._inherited = 0
        return text

    def _utf8(self, data: bytes, final: bool) -> tuple[str, bytes]:
        # Byte-level decoders write one U+FFFD for a broken character, byte fallback one for each byte.
        errors = "replace" if self._traits.byte_level else "surrogateescape"
        text, used = codecs.utf_8_decode(data, errors, final)
        return text if self._traits.byte_level else text.translate(_ESCAPED_BYTES), data[used:]


def _level_bytes(token: str) -> bytes:
    try:
        return bytes([_BYTE_OF[letter] for letter in token])
    except KeyError:  # An added token, which is stored as plain text.
        return token.encode()


def _primitives(tokenizer: Any) -> tuple[Callable[[int], str | None], Callable[[list[str]], str]]:
    """The tokenizer's functions from an id to its token, and from tokens to text."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        return tokenizer.convert_ids_to_tokens, tokenizer.convert_tokens_to_string
    return backend.id_to_token, " ".join if backend.decoder is None else backend.decoder.decode


def _traits(tokenizer: Any, join: Callable[[list[str]], str]) -> _Traits:
    def joins(token: str, expected: str) -> bool:
        try:
            return join(["a", token]) == expected
        except (LookupError, RuntimeError):  # Some tokenizers written in Python join only their own tokens.
            return False

    added = tokenizer.added_tokens_decoder
    special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
    # A Rust tokenizer answers None for an unknown id, and its ids may have gaps.
    size = 2**32 if hasattr(tokenizer, "backend_tokenizer") else len(tokenizer)
    return _Traits(special_ids, size, joins("\u0120b\u010a", "a b\n"), joins("<0x42>", "aB"))
