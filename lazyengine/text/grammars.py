"""Grammars in llguidance's format, and a model's tokens as llguidance knows them."""

from __future__ import annotations

import functools
import json
import math
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import llguidance
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark
from tokenizers import Tokenizer

from lazyengine.errors import InvalidRequest
from lazyengine.host.exhaustion import naming_exhaustion
from lazyengine.structured_outputs import StructuredOutputsParams
from lazyengine.text.grammar_trials import GrammarTrials, Verdict
from lazyengine.text.schemas import enforceable, lossless, without_options

# One entry of a grammar: {"lark_grammar": ...}, {"json_schema": ...}, or a user's {"lark_or_gbnf": ...}.
Part = dict[str, Any]
# A part's key for the error to raise if it does not compile.
_REFUSAL = "refusal"

# Where whitespace is free, a model that is kept from what it wants to say writes it without end.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

# By default llguidance looks ahead through all the text that a grammar forces, with no bound on its time.
# That never returns for `start: /b+/ "b"` or /(a{9999}){9999}/, and would hang every caller of the engine.
_ROOT = {"lark_grammar": '%llguidance {"no_forcing": true}\nstart: @first'}

# llguidance counts its fuel between the bytes that it tries, and n optional pieces in a row cost n² at one
# byte, however quickly they compiled. Each takes one of these signs. 500 cost some 10 ms and 2 MiB.
_OPTIONAL = re.compile(r'[?*|]|\{(?!["}])')
_FEW_OPTIONALS = 500
# Lark copies a terminal into each that uses it, so a few lines can stand for any number of pieces.
_TERMINAL = re.compile(r"_?[A-Z][A-Z0-9_-]*")

# It stands before a grammar that a worker must not compile or follow in its own process.
_COSTLY = "costly "


def json_part(schema: Mapping[str, Any]) -> Part:
    schema = {"x-guidance": _SPACING, **schema}
    try:
        return {"json_schema": enforceable(schema)}
    except InvalidRequest as refusal:
        # llguidance has the last word on a strict schema: no answer may reach what cannot be enforced.
        return {"json_schema": lossless(schema) | {"x-guidance": _SPACING}, _REFUSAL: refusal}


def answer_part(params: StructuredOutputsParams) -> tuple[str, Part]:
    """The name of the field that is set, and what it describes."""
    if isinstance(params.json, Mapping):
        return "json", json_part(params.json)
    if params.regex is not None:
        # To Rust, \d and \w are the digits and letters of every script. Few who write them mean that.
        return "regex", {"lark_grammar": f"start: /(?:{llguidance.regex_to_lark(params.regex, 'dw')})/"}
    if params.choice is not None:
        return "choice", {"lark_grammar": "start: " + " | ".join(map(literal, params.choice))}
    if params.grammar is not None:
        return "grammar", {"lark_or_gbnf": params.grammar}
    return "json_object", json_part({"type": "object"})


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def is_costly(grammar: str | None) -> bool:
    return grammar is not None and grammar.startswith(_COSTLY)


class Vocabulary:
    """A tokenizer, and llguidance's index of its tokens.

    The index takes about a second to build, so the main process does that once and workers inherit it. It
    starts no thread and holds no lock.
    """

    def __init__(self, tokenizer: Any, end_tokens: Collection[int]) -> None:
        self.tokenizer = tokenizer
        self._index: LLTokenizer | None = None
        self._lacking = "it is not a tokenizer.json"
        if (backend := getattr(tokenizer, "backend_tokenizer", None)) is not None:
            try:
                self._index = LLTokenizer(_without_limits(backend), eos_token=sorted(end_tokens) or None)
            except ValueError as error:
                self._lacking = str(error).partition("\n")[0][:200]
        self._trials: dict[int, GrammarTrials] = {}  # by process: a fork inherits no sandbox and no lock

    @property
    def can_guide(self) -> bool:
        return self._index is not None

    def index(self, field: str | None = None, what: str | None = None) -> LLTokenizer:
        """If there is none, the error is about the argument `field`, or its part `what`."""
        if self._index is None:
            raise InvalidRequest(
                f"{what or field or 'A guided answer'} needs llguidance, which cannot read this model's "
                f"tokenizer ({self._lacking}). Leave it out.",
                field=field,
            )
        return self._index

    def expression(self, text: str) -> str:
        """Lark for exactly `text`. A control token cannot be matched as text, and is named by its id."""
        index = self.index()
        pieces: list[str] = []
        plain: list[int] = []
        for token in index.tokenize_str(text, parse_special=True):
            if index.is_special_token(token):
                pieces += [literal(index.decode_str(plain)), f"<[{token}]>"]
                plain = []
            else:
                plain.append(token)
        return " ".join(piece for piece in [*pieces, literal(index.decode_str(plain))] if piece != '""')

    def grammar(self, field: str, parts: list[Part], what: str | None = None) -> str:
        """A grammar that starts at the first of `parts`, and is known to compile. Errors are as above."""
        attempt = functools.partial(_attempt, self.index(field, what))
        trials = self._trials.get(pid := os.getpid()) or self._trials.setdefault(pid, GrammarTrials(attempt))
        whole = [_ROOT, {**parts[0], "name": "first"}, *parts[1:]]
        refusals = [part[_REFUSAL] for part in whole if _REFUSAL in part]
        whole = [{key: value for key, value in part.items() if key != _REFUSAL} for part in whole]
        with naming_exhaustion():
            verdict = trials.verdict(json.dumps(whole, ensure_ascii=False))
        if verdict.error:
            raise refusals[0] if refusals else _unusable(field, what or field, verdict.error)
        return verdict.grammar

    def matcher(self, grammar: str) -> LLMatcher:
        """If the grammar `is_costly`, call this only in a sandbox with a deep stack."""
        return _compile(self.index(), grammar.removeprefix(_COSTLY))


def _without_limits(backend: Tokenizer) -> str:
    """The tokenizer as JSON, without a padding or truncation that would apply to what llguidance encodes."""
    if backend.padding or backend.truncation:
        backend = Tokenizer.from_str(backend.to_str())
        backend.no_padding()
        backend.no_truncation()
    return backend.to_str()


def _attempt(index: LLTokenizer, source: str, costly: bool) -> Verdict:
    """Compile the parts in `source`, and compute the first mask. It runs in a sandbox."""
    parts = json.loads(source)
    copies = 1
    try:
        for part in parts:
            if "lark_or_gbnf" in part:
                part["lark_grammar"] = lark = any_to_lark(part.pop("lark_or_gbnf"))
                copies *= _most_copies(lark)
        grammar = json.dumps({"grammars": parts}, ensure_ascii=False)
        matcher = _compile(index, grammar)
    except MemoryError:
        raise
    except Exception as error:  # The converter from GBNF raises a bare Exception.
        return Verdict(error=str(error) or repr(error))
    matcher.compute_bitmask()
    if matcher.is_error():
        return Verdict(error=matcher.get_error().replace("NoExtensionBias", "no text matches it"))
    if costly or copies * len(_OPTIONAL.findall(grammar)) > _FEW_OPTIONALS:
        return Verdict(_COSTLY + grammar)
    return Verdict(grammar)


def _most_copies(lark: str) -> int:
    """A bound on how often one piece of a terminal is copied. One mention of a name is its definition."""
    return math.prod(max(1, mentions - 1) for mentions in Counter(_TERMINAL.findall(lark)).values())


def _compile(index: LLTokenizer, grammar: str) -> LLMatcher:
    return LLMatcher(index, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))


def _unusable(field: str, what: str, error: str) -> InvalidRequest:
    words = " ".join(without_options(error).replace("<non-verbose/>", "").split())
    return InvalidRequest(f"{what} cannot be used ({words[:400]}). Correct or simplify it.", field=field)
