"""Grammars in llguidance's format, and a model's tokens as llguidance knows them."""

from __future__ import annotations

import functools
import json
import os
import threading
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

import llguidance
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark
from tokenizers import Tokenizer

from lazyengine.errors import InvalidRequest
from lazyengine.structured_outputs import StructuredOutputsParams
from lazyengine.text.schemas import enforceable, without_options

T = TypeVar("T")

# One entry of a grammar: {"lark_grammar": ...} or {"json_schema": ...}.
Part = dict[str, Any]

# Where whitespace is free, a model that is kept from what it wants to say writes it without end.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

# By default llguidance looks ahead through all the text that a grammar forces, with no bound on its time.
# That never returns for `start: /b+/ "b"` or /(a{9999}){9999}/, and would hang every caller of the engine.
_ROOT = {"lark_grammar": '%llguidance {"no_forcing": true}\nstart: @first'}

# llguidance compiles by recursion, and a chain of 1,000 `$ref`s overflows a thread's usual 8 MiB, which
# kills the process. The deepest grammars within MAX_GRAMMAR_BYTES take under a third of this.
_STACK_BYTES = 512 * 2**20
_STARTING: dict[int, threading.Lock] = {}


def json_part(schema: Mapping[str, Any]) -> Part:
    return {"json_schema": enforceable({"x-guidance": _SPACING, **schema})}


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
        try:
            return "grammar", {"lark_grammar": any_to_lark(params.grammar)}
        except Exception as error:  # The converter from GBNF raises a bare Exception.
            raise _unusable("structured_outputs", "structured_outputs.grammar", str(error)) from error
    return "json_object", json_part({"type": "object"})


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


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
        self._checked = functools.lru_cache(maxsize=16)(functools.partial(_check, self._index))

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
        self.index(field, what)
        whole = [_ROOT, {**parts[0], "name": "first"}, *parts[1:]]
        grammar, error = self._checked(json.dumps({"grammars": whole}, ensure_ascii=False))
        if error:
            raise _unusable(field, what or field, error)
        return grammar

    def matcher(self, grammar: str) -> LLMatcher:
        return _compile(self.index(), grammar)


def _without_limits(backend: Tokenizer) -> str:
    """The tokenizer as JSON, without a padding or truncation that would apply to what llguidance encodes."""
    if backend.padding or backend.truncation:
        backend = Tokenizer.from_str(backend.to_str())
        backend.no_padding()
        backend.no_truncation()
    return backend.to_str()


def _check(index: LLTokenizer | None, grammar: str) -> tuple[str, str]:
    """The grammar, so that a batch's requests share one string, and what is wrong with it."""
    assert index is not None
    try:
        matcher = _compile(index, grammar)
    except ValueError as error:
        return grammar, str(error)
    matcher.compute_bitmask()
    return grammar, matcher.get_error().replace("NoExtensionBias", "no text matches it")


def _compile(index: LLTokenizer, grammar: str) -> LLMatcher:
    quiet = LLParserLimits(verbose_errors=False)
    return _on_deep_stack(lambda: LLMatcher(index, grammar, log_level=0, limits=quiet))


def _on_deep_stack(work: Callable[[], T]) -> T:
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    # The size is a setting of the whole process, and a fork can inherit a lock that is held.
    with _STARTING.setdefault(os.getpid(), threading.Lock()):
        usual = threading.stack_size(_STACK_BYTES)
        try:
            threading.Thread(target=run, name="lazyengine-grammar", daemon=True).start()
        finally:
            threading.stack_size(usual)
    return result.result()


def _unusable(field: str, what: str, error: str) -> InvalidRequest:
    words = " ".join(without_options(error).replace("<non-verbose/>", "").split())
    return InvalidRequest(f"{what} cannot be used ({words[:400]}). Correct or simplify it.", field=field)
