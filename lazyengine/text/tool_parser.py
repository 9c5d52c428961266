"""The ways in which models write a tool call, and how each is read."""

from __future__ import annotations

import json
import re
import secrets
import string
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace
from typing import Any

from lazyengine.text.argument_types import PYTHON_WORDS, ArgumentType, Schema, argument_schemas, argument_type
from lazyengine.text.safe_encoder import well_formed

ToolCall = dict[str, Any]
# A call's name, and its arguments as text.
Function = dict[str, str]
# Each tool's name, and the JSON schema of its arguments.
Tools = Mapping[str, Schema]
# The calls of one body, and where it ends.
Body = tuple[list[Function], int]
Reader = Callable[[str, int, Tools], Body | None]


def _openai_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def _mistral_id() -> str:
    """Mistral's templates refuse a history with any id but one of nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


@dataclass(frozen=True)
class CallFormat:
    """A call stands between `opening` and `closing`. Without those, a call is a whole answer in JSON.

    Attributes:
        read: Reads the body that starts at a place in a text. None if it is broken.
        head, tail: What a forced call writes between the markers and its JSON arguments. NAME is its name.
        separator: What stands between two calls. None where a message may hold only one.
        inner: The control tokens of a body.
        brackets: Where the markers are written only once, what stands inside them around all the calls.
    """

    opening: str
    closing: str
    read: Reader
    head: str
    tail: str
    separator: str | None
    inner: str = ""
    brackets: tuple[str, str] | None = None
    new_id: Callable[[], str] = _openai_id


def as_function(name: str, arguments: object) -> Function:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    # An escape in the model's JSON can stand for half of a surrogate pair, which UTF-8 cannot hold.
    return {"name": well_formed(name), "arguments": well_formed(text)}


def tool_calls(functions: list[Function], form: CallFormat | None) -> list[ToolCall]:
    """OpenAI's shape. The ids are ours, since those that a model writes may repeat."""
    new_id = _openai_id if form is None else form.new_id
    return [{"id": new_id(), "type": "function", "function": function} for function in functions]


def read_calls(form: CallFormat, text: str, tools: Tools) -> tuple[list[ToolCall], str]:
    """The calls in `text`, and the text around them. What cannot be read as a call stays text."""
    functions, rest = _read_all_marked(form, text, tools) if form.opening else _read_bare(text, tools)
    return tool_calls(functions, form), rest


def _read_all_marked(form: CallFormat, text: str, tools: Tools) -> tuple[list[Function], str]:
    functions = []
    around = []
    done = 0
    at = 0
    while (start := text.find(form.opening, at)) >= 0:
        at = start + len(form.opening)
        if found := _read_marked(form, text, at, tools):
            around.append(text[done:start])
            functions += found[0]
            done = at = found[1]
    return functions, "".join(piece for piece in [*around, text[done:]] if piece.strip())


def _read_marked(form: CallFormat, text: str, at: int, tools: Tools) -> Body | None:
    """The body that starts `at`, with its closing marker, which a model may leave out."""
    found = _attempt(form.read, text, at, tools)
    if not form.closing:
        return found
    if found:
        end = _skip_space(text, found[1])
        if text.startswith(form.closing, end):
            return found[0], end + len(form.closing)
        if text.startswith(form.opening, end):
            return found
        if form.closing.startswith(text[end:]):
            return found[0], len(text)
    # As with OpenAI, arguments may be no JSON. The caller can tell the model so, and let it try again.
    next_call = rf"(?={re.escape(form.opening)}\s*\{{)"
    ending = re.compile(f"{re.escape(form.closing)}|{next_call}").search(text, at)
    if ending and (broken := _BROKEN_JSON.fullmatch(text, at, ending.start())):
        if not found:
            return [as_function(broken[1], broken[2])], ending.end()
        if ending[0]:
            return found[0], ending.end()
    # Text follows and no marker, so this may be an example. Only the name of a tool tells.
    return found if found and all(function["name"] in tools for function in found[0]) else None


def _attempt(read: Reader, text: str, at: int, tools: Tools) -> Body | None:
    try:
        return read(text, at, tools)
    except (ValueError, RecursionError):
        return None


_SPACE = re.compile(r"\s*")
# Models write line breaks in strings as they are.
_JSON = json.JSONDecoder(strict=False)
_BROKEN_JSON = re.compile(r'\s*\{\s*"name":\s*"([^"\\]+)",\s*"arguments":\s*(.*?)\}?\s*', re.DOTALL)
_BARE_HEAD = re.compile(r'[\s;]*(?=\{\s*(?:"type":\s*"function",\s*)?"name":\s*"([^"]*)")')


def _skip_space(text: str, at: int) -> int:
    return space.end() if (space := _SPACE.match(text, at)) else at


def _read_json(text: str, at: int, tools: Tools) -> Body | None:
    value, end = _JSON.raw_decode(text, _skip_space(text, at))
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return None
    return [as_function(value["name"], value.get("arguments", value.get("parameters")) or {})], end


def _read_bare(text: str, tools: Tools) -> tuple[list[Function], str]:
    """Only the name of a tool tells such a call from an answer in JSON."""
    functions: list[Function] = []
    done = 0
    while (head := _BARE_HEAD.match(text, done)) and head[1] in tools:
        if not (found := _attempt(_read_json, text, head.end(), tools)):
            break
        functions += found[0]
        done = found[1]
    return functions, text[done:].strip() if functions else text


_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>\s*")
_FUNCTION_END = re.compile(r"\s*(?:</function>|(?=</?tool_call>))")
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>(\n?)")
# What can follow a value: its closing tag, another parameter, another call, or nothing.
_AFTER_VALUE = re.compile(
    r"(?P<closing></parameter>)|<parameter=(?P<key>[^>\n]+)>|<tool_call>\s*<function=|\Z"
)
_CALL_END = re.compile(r"</function>\s*(?:</tool_call>|\Z)|</tool_call>")


def _read_tags(text: str, at: int, tools: Tools) -> Body | None:
    if not (function := _FUNCTION.match(text, at)):
        return None
    name = function[1]
    at = function.end()
    arguments: dict[str, object] = {}
    schema = tools.get(name, {})
    unread = set(argument_schemas(schema))
    if text.startswith("{", at):  # a forced call
        arguments, at = _JSON.raw_decode(text, at)
    while parameter := _PARAMETER.match(text, at):
        kind = argument_type(schema, parameter[1])
        unread.discard(parameter[1])
        stop, at = _value_end(text, parameter, kind, unread)
        kind.put(arguments, parameter[1], text[parameter.end() : stop].removesuffix("\n"))
    return ([as_function(name, arguments)], end.end()) if (end := _FUNCTION_END.match(text, at)) else None


def _value_end(
    text: str, parameter: re.Match[str], kind: ArgumentType, unread: Container[str]
) -> tuple[int, int]:
    """Where a value ends, and where its closing tag does, which may be missing.

    A value that is closed can quote tags in mid-line. A string can on any line, but no `unread` parameter.
    """
    searched = parameter.end()
    is_closed = text.find("</parameter>", searched) >= 0
    for tag in _AFTER_VALUE.finditer(text, searched):
        if tag["closing"]:
            return tag.span()
        if not tag["key"] and (ending := _CALL_END.search(text, searched, tag.start())):
            return ending.start(), ending.start()
        mid_line = parameter[2] and "\n" not in (text[tag.start() - 1], text[tag.end() : tag.end() + 1])
        if is_closed and (mid_line or (kind.any_text and tag["key"] not in unread)):
            searched = tag.end()
        elif tag["key"]:
            return tag.start(), tag.start()
        else:
            break
    raise ValueError("The value has no end.")


_MISTRAL_NAME = re.compile(r"\s*([^\s\[{]+)\s*(?:\[CALL_ID\][^\[{]*)?(?:\[ARGS\]\s*|(?=\{))")
_BEFORE_ITEM = re.compile(r"\s*[\[,]")
_LIST_END = re.compile(r"\s*\]")


def _read_mistral(text: str, at: int, tools: Tools) -> Body | None:
    """A name and its arguments, or else a JSON list of calls, as far as they are whole."""
    if head := _MISTRAL_NAME.match(text, at):
        arguments, at = _JSON.raw_decode(text, head.end())
        return [as_function(head[1], arguments or {})], at
    functions: list[Function] = []
    while (mark := _BEFORE_ITEM.match(text, at)) and (found := _attempt(_read_json, text, mark.end(), tools)):
        functions += found[0]
        at = found[1]
    end = _LIST_END.match(text, at)
    return (functions, end.end() if end else at) if functions else None


_GEMMA_QUOTE = '<|"|>'
_GEMMA_NAME = re.compile(r"\s*call:([^\s{]+)\s*(?=\{)")
_GEMMA_PIECE = re.compile(
    r'<\|"\|>(?P<string>.*?)<\|"\|>|"(?:[^"\\]|\\.)*"|[\s{}\[\],:]'
    r'|(?P<key>[^\s{}\[\],:"<][^{}\[\],:"<]*)(?=:)|(?P<word>[^\s{}\[\],:"<]+)',
    re.DOTALL,
)


def _read_gemma(text: str, at: int, tools: Tools) -> Body | None:
    """The arguments are JSON but for bare keys, and strings that stand unescaped between control tokens."""
    if not (head := _GEMMA_NAME.match(text, at)):
        return None
    pieces = []
    depth = 0
    at = head.end()
    while piece := _GEMMA_PIECE.match(text, at):
        at = piece.end()
        if piece.lastgroup in ("string", "key"):
            pieces.append(json.dumps(piece["string"] if piece["key"] is None else piece["key"].strip()))
        else:
            pieces.append(json.dumps(PYTHON_WORDS[piece[0]]) if piece[0] in PYTHON_WORDS else piece[0])
        depth += {"{": 1, "}": -1}.get(piece[0], 0)
        if not depth:
            return [as_function(head[1], json.loads("".join(pieces)))], at
    return None


HERMES = CallFormat(
    "<tool_call>", "</tool_call>", _read_json, '\n{"name": "NAME", "arguments": ', "}\n", "\n"
)
QWEN_TAGS = CallFormat(
    "<tool_call>", "</tool_call>", _read_tags, "\n<function=NAME>\n", "\n</function>\n", "\n"
)
GEMMA = CallFormat("<|tool_call>", "<tool_call|>", _read_gemma, "call:NAME", "", "", _GEMMA_QUOTE)
LLAMA = CallFormat("", "", _read_json, '{"name": "NAME", "parameters": ', "}", None)
# Some of Mistral's templates put `[CALL_ID]` and an id before `[ARGS]`. Mistral's own grammars force none.
MISTRAL = CallFormat(
    "[TOOL_CALLS]", "", _read_mistral, "NAME[ARGS]", "", "", "[CALL_ID][ARGS]", new_id=_mistral_id
)
MISTRAL_LIST = replace(
    MISTRAL, head='{"name": "NAME", "arguments": ', tail="}", separator=", ", brackets=("[", "]")
)
MISTRAL_SPACED_LIST = replace(MISTRAL_LIST, brackets=(" [", "]"))  # as SentencePiece encodes it
