"""The ways in which models write a tool call, and how each is read."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from lazyengine.text.safe_encoder import well_formed

ToolCall = dict[str, Any]
# Each tool's name, and the JSON schema of its arguments.
Tools = Mapping[str, Mapping[str, Any]]
Reader = Callable[[str, int, Tools], tuple[ToolCall, int] | None]


@dataclass(frozen=True)
class CallFormat:
    """A call stands between `opening` and `closing`. Without those, a call is a whole answer in JSON.

    Attributes:
        read: The call whose body starts at a place in a text, and where the body ends. None if it is broken.
        head, tail: What a forced call writes between the markers and its JSON arguments. NAME is its name.
        separator: What stands between two calls. None where a message may hold only one.
        inner: The control tokens of a body.
    """

    opening: str
    closing: str
    read: Reader
    head: str
    tail: str
    separator: str | None
    inner: str = ""


def tool_call(name: str, arguments: object) -> ToolCall:
    """OpenAI's shape, in which the arguments are text."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    identity = f"call_{secrets.token_hex(12)}"
    # An escape in the model's JSON can stand for half of a surrogate pair, which UTF-8 cannot hold.
    function = {"name": well_formed(name), "arguments": well_formed(text)}
    return {"id": identity, "type": "function", "function": function}


def read_calls(form: CallFormat, text: str, tools: Tools) -> tuple[list[ToolCall], str]:
    """The calls in `text`, and the text around them. What cannot be read as a call stays text."""
    if not form.opening:
        return _read_bare(text, tools)
    calls = []
    around = []
    done = 0
    at = 0
    while (start := text.find(form.opening, at)) >= 0:
        at = start + len(form.opening)
        if found := _read_marked(form, text, at, tools):
            around.append(text[done:start])
            calls.append(found[0])
            done = at = found[1]
    return calls, "".join(piece for piece in [*around, text[done:]] if piece.strip())


def _read_marked(form: CallFormat, text: str, at: int, tools: Tools) -> tuple[ToolCall, int] | None:
    """The call whose body starts `at`, and the end of its closing marker, which a model may leave out."""
    if found := _attempt(form.read, text, at, tools):
        end = _skip_space(text, found[1])
        if text.startswith(form.closing, end):
            return found[0], end + len(form.closing)
        if form.closing.startswith(text[end:]):
            return found[0], len(text)
    # As with OpenAI, arguments may be no JSON. The caller can tell the model so, and let it try again.
    if (end := text.find(form.closing, at)) >= 0 and (broken := _BROKEN_JSON.fullmatch(text, at, end)):
        return found[0] if found else tool_call(broken[1], broken[2]), end + len(form.closing)
    return None


def _attempt(read: Reader, text: str, at: int, tools: Tools) -> tuple[ToolCall, int] | None:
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


def _read_json(text: str, at: int, tools: Tools) -> tuple[ToolCall, int] | None:
    value, end = _JSON.raw_decode(text, _skip_space(text, at))
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return None
    return tool_call(value["name"], value.get("arguments", value.get("parameters")) or {}), end


def _read_bare(text: str, tools: Tools) -> tuple[list[ToolCall], str]:
    """Only the name of a tool tells such a call from an answer in JSON."""
    calls: list[ToolCall] = []
    done = 0
    while (head := _BARE_HEAD.match(text, done)) and head[1] in tools:
        if not (found := _attempt(_read_json, text, head.end(), tools)):
            break
        calls.append(found[0])
        done = found[1]
    return calls, text[done:].strip() if calls else text


_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>\s*")
_FUNCTION_END = re.compile(r"\s*</function>")
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*", re.DOTALL)
_PYTHON = {"True": True, "False": False, "None": None}


def _read_tags(text: str, at: int, tools: Tools) -> tuple[ToolCall, int] | None:
    if not (function := _FUNCTION.match(text, at)):
        return None
    name = function[1]
    at = function.end()
    arguments: dict[str, object] = {}
    properties = tools.get(name, {}).get("properties")
    if text.startswith("{", at):  # a forced call
        arguments, at = _JSON.raw_decode(text, at)
    while parameter := _PARAMETER.match(text, at):
        schema = properties.get(parameter[1]) if isinstance(properties, Mapping) else None
        arguments[parameter[1]] = _typed(parameter[2], schema)
        at = parameter.end()
    return (tool_call(name, arguments), end.end()) if (end := _FUNCTION_END.match(text, at)) else None


def _typed(text: str, schema: object) -> object:
    """A value in tags has no quotes, so only its schema tells the string "1" from the number."""
    kinds = _kinds(schema)
    if "string" in kinds:
        return None if "null" in kinds and text in ("None", "null") else text
    try:
        return _PYTHON[text] if text in _PYTHON else json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        return text


def _kinds(schema: object) -> list[object]:
    if isinstance(schema, list):
        return [kind for option in schema for kind in _kinds(option)]
    if not isinstance(schema, Mapping):
        return [schema]
    listed = schema.get("enum")
    texts = isinstance(listed, list) and any(isinstance(item, str) for item in listed)
    return _kinds([schema.get("type"), schema.get("anyOf"), schema.get("oneOf"), texts and "string"])


_GEMMA_QUOTE = '<|"|>'
_GEMMA_NAME = re.compile(r"\s*call:([^\s{]+)\s*(?=\{)")
_GEMMA_PIECE = re.compile(
    r'<\|"\|>(?P<string>.*?)<\|"\|>|"(?:[^"\\]|\\.)*"|[\s{}\[\],:]'
    r'|(?P<key>[^\s{}\[\],:"<][^{}\[\],:"<]*)(?=:)|(?P<word>[^\s{}\[\],:"<]+)',
    re.DOTALL,
)


def _read_gemma(text: str, at: int, tools: Tools) -> tuple[ToolCall, int] | None:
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
            pieces.append(json.dumps(_PYTHON[piece[0]]) if piece[0] in _PYTHON else piece[0])
        depth += {"{": 1, "}": -1}.get(piece[0], 0)
        if not depth:
            return tool_call(head[1], json.loads("".join(pieces))), at
    return None


HERMES = CallFormat(
    "<tool_call>", "</tool_call>", _read_json, '\n{"name": "NAME", "arguments": ', "}\n", "\n"
)
QWEN_TAGS = CallFormat(
    "<tool_call>", "</tool_call>", _read_tags, "\n<function=NAME>\n", "\n</function>\n", "\n"
)
GEMMA = CallFormat("<|tool_call>", "<tool_call|>", _read_gemma, "call:NAME", "", "", _GEMMA_QUOTE)
LLAMA = CallFormat("", "", _read_json, '{"name": "NAME", "parameters": ', "}", None)
