"""Text to token ids, with a way to say that some control tokens in the text are only text.

A chat template mixes a visitor's words with real control tokens in one string. To tell them apart
afterwards, `SafeEncoder.mask` swaps the first character of each typed control token for a lone surrogate,
which no well-formed text holds.
"""

from __future__ import annotations

import itertools
import re
import secrets
from collections.abc import Collection, Iterable
from typing import Any

from tokenizers import AddedToken, Tokenizer, models

_SURROGATE = re.compile("[\ud800-\udfff]")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def well_formed(text: str) -> str:
    """`text` with surrogate pairs joined, and U+FFFD for each lone surrogate, which UTF-8 cannot hold."""
    if text.isascii() or not _SURROGATE.search(text):
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


class SafeEncoder:
    """Encodes as a transformers tokenizer does, from any number of threads.

    Control tokens are the special tokens, and the other added tokens that one of `templates` writes:
    some models leave their role markers unflagged.
    """

    def __init__(self, tokenizer: Any, templates: Collection[str] = ()) -> None:
        self._tokenizer = tokenizer
        added: dict[int, AddedToken] = dict(sorted(tokenizer.added_tokens_decoder.items()))
        self._controls = {
            token_id: token.content for token_id, token in added.items() if _is_control(token, templates)
        }
        contents = set(self._controls.values())
        self._typed = re.compile(f"(?={_any_of(contents)}).", re.DOTALL)
        self._openings = {content[:end] for content in contents for end in range(1, len(content))}
        self._longest = max(map(len, contents), default=0)
        initials = sorted({content[0] for content in contents})
        self._masks = {initial: chr(0xD800 + index) for index, initial in enumerate(initials)}
        self._unmask = {ord(mask): initial for initial, mask in self._masks.items()}
        backend = getattr(tokenizer, "backend_tokenizer", None)
        self._fast = None if backend is None else _FastEncoder(backend, added, self._controls)

    def encode(self, text: str) -> list[int]:
        """The ids of well-formed `text`, with the tokens that the tokenizer adds but no second BOS."""
        if self._fast is None:
            ids = list(self._tokenizer.encode(text))
            added_first = ids[:1] == self._tokenizer.encode("")[:1]
        else:
            encoding = self._fast.plain.encode(text)
            ids = encoding.ids
            added_first = encoding.special_tokens_mask[:1] == [1]
        return ids[1:] if added_first and len(ids) > 1 and ids[0] == ids[1] else ids

    def mask(self, text: str) -> str:
        """Well-formed `text` with its control tokens disarmed for `encode_masked`."""
        masked = self._typed.sub(lambda match: self._masks[match[0]], text)
        # The next message could finish a control token that this one begins.
        end = len(text.rstrip())
        for start in range(max(0, end - self._longest), end):
            if text[start:end] in self._openings:
                masked = masked[:start] + self._masks[text[start]] + masked[start + 1 :]
        return masked

    def defuse(self, masked: str) -> str:
        """Well-formed text for another tokenizer: a zero-width space breaks each token that was masked."""
        return masked.translate({mask: initial + "\u200b" for mask, initial in self._unmask.items()})

    def encode_masked(self, masked: str) -> tuple[str, list[int]]:
        """The text with its masks undone, and its ids with nothing added. What was masked stays text."""
        marks = [match.start() for match in _SURROGATE.finditer(masked)]
        text = well_formed(masked.translate(self._unmask)) if marks else masked
        if self._fast is None:
            # Cutting after each mask leaves no typed control token whole.
            cuts = itertools.pairwise([0, *(mark + 1 for mark in marks), len(text)])
            pieces = (self._tokenizer.encode(text[a:b], add_special_tokens=False) for a, b in cuts)
            return text, [token_id for piece in pieces for token_id in piece]
        if not marks and not self._fast.matches_after_normalizing:
            return text, self._fast.plain.encode(text, add_special_tokens=False).ids
        return text, self._fast.encode_guarded(text, _SURROGATE.sub("?", masked))


class _FastEncoder:
    """Private views of a Rust tokenizer, which share its vocabulary and none of its settings.

    `plain` encodes as the original does. The guarded one knows each control token only by a secret alias.
    """

    def __init__(self, backend: Tokenizer, added: dict[int, AddedToken], controls: dict[int, str]) -> None:
        self._controls = controls
        self._unknown = backend.token_to_id(getattr(backend.model, "unk_token", None) or "<unk>")
        secret = secrets.token_hex(8)
        self._aliases = {token_id: f"<{secret}{token_id}>" for token_id in controls}
        names = {token_id: token.content for token_id, token in added.items()}
        self.plain = _view(backend, added, names)
        self.plain.post_processor = backend.post_processor
        # With no vocabulary it finds the added tokens several times faster than `plain`.
        self._finder = Tokenizer(models.WordLevel({"": 0}, unk_token=""))
        self._finder.normalizer = backend.normalizer
        _add_tokens(self._finder, added, names)
        self._found_ids = {self._finder.token_to_id(name): key for key, name in controls.items()}
        names |= self._aliases
        self._guarded = _view(backend, added, names)
        self._true_ids = {self._guarded.token_to_id(name): token_id for token_id, name in names.items()}
        # Then a look-alike, say in full-width letters, can become a control token without being masked.
        self.matches_after_normalizing = backend.normalizer is not None and any(
            added[token_id].normalized for token_id in controls
        )

    def encode_guarded(self, text: str, disarmed: str) -> list[int]:
        """The ids of `text`, in which a control token counts only if `disarmed` has it in the same place."""
        found = self._finder.encode(disarmed)
        pieces = []
        done = 0
        for found_id, (start, end) in zip(found.ids, found.offsets, strict=True):
            if (token_id := self._found_ids.get(found_id)) is None:
                continue
            content = self._controls[token_id]
            if (at := disarmed.find(content, max(start, done), end)) >= 0:
                pieces += [text[done:at], self._aliases[token_id]]
                done = at + len(content)
        ids = []
        for token_id in self._guarded.encode("".join([*pieces, text[done:]]), add_special_tokens=False).ids:
            if token_id in self._true_ids:
                ids.append(self._true_ids[token_id])
            elif token_id in self._controls and token_id != self._unknown:
                # A Unigram or whole-word vocabulary can reach a control token from plain text.
                spelt = (self.plain.model.tokenize(letter) for letter in self._controls[token_id])
                ids += [token.id for tokens in spelt for token in tokens]
            else:
                ids.append(token_id)
        return ids


def _view(backend: Tokenizer, added: dict[int, AddedToken], names: dict[int, str]) -> Tokenizer:
    """`backend` with its added tokens under `names`. Added in order and unrenamed, they keep their ids."""
    view = Tokenizer(backend.model)
    view.normalizer = backend.normalizer
    view.pre_tokenizer = backend.pre_tokenizer
    _add_tokens(view, added, names)
    return view


def _add_tokens(target: Tokenizer, added: dict[int, AddedToken], names: dict[int, str]) -> None:
    flags = {key: {flag: getattr(token, flag) for flag in _FLAGS} for key, token in added.items()}
    target.add_tokens([AddedToken(names[key], **flags[key]) for key in added])


def _is_control(token: AddedToken, templates: Collection[str]) -> bool:
    content = token.content
    # Ordinary words and runs of whitespace are added to vocabularies too.
    is_marker = len(content) > 2 and content[0] in "<[" and content[-1] in ">]"
    written = is_marker and ("|" in content or any(content in template for template in templates))
    return bool(content.strip()) and (token.special or written)


def _any_of(words: Iterable[str]) -> str:
    """A regular expression for the start of any of `words`, as a trie: a model can have thousands."""
    branches = []
    for initial, group in itertools.groupby(sorted(words), key=lambda word: word[:1]):
        if not initial:
            return ""
        branches.append(re.escape(initial) + _any_of(word[1:] for word in group))
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches) or '(?!)'})"
