"""Text to token ids, with a way to say that some control tokens in the text are only text.

A chat template mixes a visitor's words with real control tokens in one string. To tell them apart
afterwards, `SafeEncoder.mask` swaps the first character of each typed control token for a lone surrogate,
which no well-formed text holds.
"""

from __future__ import annotations

import itertools
import re
import secrets
from array import array
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from tokenizers import AddedToken, Tokenizer, models

from lazyengine.text.windows import WINDOW, encode_in_windows

_SURROGATE = re.compile("[\ud800-\udfff]")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# More tokens than cutting a text in two can add, even through a control token.
_TOKENS_PER_CUT = 32


def well_formed(text: str) -> str:
    """`text` with surrogate pairs joined, and U+FFFD for each lone surrogate, which UTF-8 cannot hold."""
    if text.isascii() or not _SURROGATE.search(text):
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


class SafeEncoder:
    """Encodes as a transformers tokenizer does, from any number of threads.

    Control tokens are the special tokens, and the other added tokens that one of `templates` writes:
    some models leave their role markers unflagged. Ids come as arrays, at four bytes each, since a text
    may have far more of them than its caller keeps.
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
        self._swallows_spaces = any(token.lstrip or token.rstrip for token in added.values())
        backend = getattr(tokenizer, "backend_tokenizer", None)
        self._fast = None if backend is None else _FastEncoder(backend, added, self._controls)

    def encode(self, text: str, add_special_tokens: bool = True) -> array[int]:
        """The ids of well-formed `text`, with the tokens that the tokenizer adds but no second BOS."""
        if self._fast is None:
            ids = array("I", self._tokenizer.encode(text, add_special_tokens=add_special_tokens))
            added_first = add_special_tokens and list(ids[:1]) == self._tokenizer.encode("")[:1]
        else:
            ids = encode_in_windows(self._fast.plain, text)
            added_first = add_special_tokens and bool(self._fast.before)
            if add_special_tokens:
                ids = self._fast.before + ids + self._fast.after
        return ids[1:] if added_first and len(ids) > 1 and ids[0] == ids[1] else ids

    def surely_exceeds(self, text: str, count: int) -> bool:
        """Whether well-formed `text` has far more than `count` tokens. It stops as soon as it can tell."""
        found = 0
        for start in range(0, len(text), WINDOW):
            piece = text[start : start + WINDOW]
            ids = self.encode(piece.strip() if self._swallows_spaces else piece, add_special_tokens=False)
            found += max(0, len(ids) - _TOKENS_PER_CUT)
            # The margin is for runs of digits and the like, which a cut groups in another way.
            if found > 1.5 * count:
                return True
        return False

    def leading_controls(self, text: str) -> list[int]:
        """The control tokens with which `text` starts, whitespace aside."""
        ids = []
        for token_id in self.encode(text, add_special_tokens=False):
            content = self._controls.get(token_id, "").strip()
            if content and text.lstrip().startswith(content):
                ids.append(token_id)
                text = text.lstrip().removeprefix(content)
        return ids

    def mask(self, text: str) -> str:
        """Well-formed `text` with its control tokens disarmed for `encode_masked`."""
        masked = self._typed.sub(lambda match: self._masks[match[0]], text)
        # The next message could finish a control token that this one begins.
        end = len(text.rstrip())
        for start in range(max(0, end - self._longest), end):
            if text[start:end] in self._openings:
                masked = masked[:start] + self._masks[text[start]] + masked[start + 1 :]
        return masked

    def unmask(self, masked: str) -> str:
        """Well-formed text with the masks undone."""
        return well_formed(self._replace_masks(masked, ""))

    def defuse(self, masked: str) -> str:
        """Well-formed text for another tokenizer: a zero-width space breaks each token that was masked."""
        return self._replace_masks(masked, "\u200b")

    def encode_masked(self, masked: str) -> array[int]:
        """The ids of the unmasked text, with nothing added. What was masked stays text."""
        text = self.unmask(masked)
        if self._fast is None:
            # Cutting after each mask leaves no typed control token whole.
            cuts = itertools.pairwise([0, *(mark.end() for mark in _SURROGATE.finditer(masked)), len(text)])
            pieces = (self.encode(text[a:b], add_special_tokens=False) for a, b in cuts)
            return array("I", itertools.chain.from_iterable(pieces))
        if text == masked and not self._fast.matches_after_normalizing:
            return self.encode(text, add_special_tokens=False)
        return self._fast.encode_guarded(text, masked)

    def _replace_masks(self, masked: str, suffix: str) -> str:
        for initial, mask in self._masks.items():
            masked = masked.replace(mask, initial + suffix)
        return masked


class _FastEncoder:
    """Private views of a Rust tokenizer, which share its vocabulary and none of its settings.

    `plain` encodes as the original does, but for the ids that that adds `before` and `after` a text. The
    guarded one knows each control token only by a secret alias.
    """

    def __init__(self, backend: Tokenizer, added: dict[int, AddedToken], controls: dict[int, str]) -> None:
        self._controls = controls
        self._unknown = backend.token_to_id(getattr(backend.model, "unk_token", None) or "<unk>")
        secret = secrets.token_hex(8)
        self._aliases = {token_id: f"<{secret}{token_id}>" for token_id in controls}
        names = {token_id: token.content for token_id, token in added.items()}
        self.plain = _view(backend, added, names)
        self.before, self.after = _added_around(backend)
        # With no vocabulary it finds the added tokens several times faster than `plain`.
        self._finder = _without_vocabulary()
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

    def encode_guarded(self, text: str, masked: str) -> array[int]:
        """The ids of `text`, in which a control token counts only if `masked` has it in the same place."""
        pieces = []
        done = 0
        for at, token_id in self._find_controls(masked):
            if at >= done:
                pieces += [text[done:at], self._aliases[token_id]]
                done = at + len(self._controls[token_id])
        ids = array("I")
        for token_id in encode_in_windows(self._guarded, "".join([*pieces, text[done:]])):
            if token_id in self._true_ids:
                ids.append(self._true_ids[token_id])
            elif token_id in self._controls and token_id != self._unknown:
                # A Unigram or whole-word vocabulary can reach a control token from plain text.
                spelt = (self.plain.model.tokenize(letter) for letter in self._controls[token_id])
                ids.extend(token.id for tokens in spelt for token in tokens)
            else:
                ids.append(token_id)
        return ids

    def _find_controls(self, masked: str) -> Iterator[tuple[int, int]]:
        """The position and the id of each control token that the tokenizer would find, in order."""
        margin = WINDOW // 16
        for first in range(0, len(masked), WINDOW):
            shift = max(0, first - margin)
            piece = _SURROGATE.sub("?", masked[shift : first + WINDOW + margin])
            found = self._finder.encode(piece)
            for found_id, (start, end) in zip(found.ids, found.offsets, strict=True):
                if (token_id := self._found_ids.get(found_id)) is None:
                    continue
                at = piece.find(self._controls[token_id], start, end)
                if at >= 0 and first <= shift + at < first + WINDOW:
                    yield shift + at, token_id


def _without_vocabulary() -> Tokenizer:
    """It makes one token of any text."""
    return Tokenizer(models.WordLevel({"": 0}, unk_token=""))


def _added_around(backend: Tokenizer) -> tuple[array[int], array[int]]:
    """The ids that the post-processor puts before a text, and after it."""
    probe = _without_vocabulary()
    probe.post_processor = backend.post_processor
    encoding = probe.encode("text")
    at = encoding.special_tokens_mask.index(0)
    return array("I", encoding.ids[:at]), array("I", encoding.ids[at + 1 :])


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
