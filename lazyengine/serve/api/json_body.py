"""JSON in and out of the server, in steps so short that the event loop never waits long for the GIL.

A parser or encoder in C holds the GIL until it returns, which for a few megabytes can take seconds.
"""

from __future__ import annotations

import json
import math
import re
import secrets
from collections.abc import Iterable, Iterator
from types import GeneratorType
from typing import Any

from lazyengine import limits
from lazyengine.serve.api.errors import HttpError, server_sent_event

Json = dict[str, Any]

# Fields that clients send unasked, and that are known not to matter.
IGNORED = frozenset(
    {"metadata", "priority", "prompt_cache_key", "request_id", "safety_identifier", "service_tier", "store"}
    | {"prediction", "prompt_cache_options", "prompt_cache_retention", "verbosity", "include_reasoning"}
)

MAX_DEPTH = 201
# The parser makes arrays without a pause, and each costs the garbage collector time.
MAX_ARRAYS = 2**20
# The next two are for `limit_parts`. Arrays, objects and strings, keys included.
MAX_PARTS = 24 * limits.MAX_MESSAGES
# Of numbers as text, token ids apart. More could never fit a prompt.
MAX_NUMBER_BYTES = limits.MAX_PROMPT_BYTES
# Python's own default, since converting digits takes quadratic time.
_MAX_DIGITS = 4300

# In a text without escaped quotes.
_STRING_OR_BRACKET = re.compile(r'"[^"]*"|[\[\]{}]')
_SURROGATE = re.compile("[\ud800-\udfff]")
_NOT_FINITE = "holds NaN, an infinity or a number that is too large. Send a finite number."

_PIECE_BYTES = 64 * 1024
_SLICE_ITEMS = 4096


def parse_object(body: bytes) -> Json:
    """The fields of a request. Their strings fit UTF-8. A number too large for a float is an infinity."""
    try:
        text = body.decode("utf-8-sig")
        check_structure(text)
        # Each call of a Python function lets other threads run.
        fields = json.loads(
            text,
            object_hook=lambda made: made,
            parse_int=_integer,
            parse_float=lambda digits: float(digits),
            parse_constant=lambda word: math.nan,
        )
    except ValueError as error:
        raise HttpError(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise HttpError(400, "The body must be a JSON object.")
    for field, item in _parts(fields):
        if isinstance(item, str) and not item.isascii() and _SURROGATE.search(item):
            raise _refusal(field, "holds half of a surrogate pair. Cut text between characters.")
        if isinstance(item, float) and math.isnan(item):
            raise _refusal(field, _NOT_FINITE)
    return fields


def _integer(digits: str) -> float:
    return int(digits) if len(digits) <= _MAX_DIGITS else math.nan


def check_structure(text: str) -> None:
    """Refuses what would be costly to parse, before it is parsed."""
    depth = arrays = 0
    field = ""
    unescaped = text.replace("\\\\", "__").replace('\\"', "__")
    for token in (match[0] for match in _STRING_OR_BRACKET.finditer(unescaped)):
        if token in ("]", "}"):
            depth -= 1
            if depth <= 0:  # the parser reads no further
                return
        elif token in ("[", "{"):
            depth += 1
            arrays += token == "["
        elif depth == 1:  # the last such string before an array or object is its key
            field = token[1:-1]
        if depth > MAX_DEPTH:
            raise _refusal(field, f"is nested over {MAX_DEPTH} levels deep. Flatten it.")
        if arrays > MAX_ARRAYS:
            raise _over_limit(field, f"{MAX_ARRAYS:,} arrays")


def limit_parts(fields: Json) -> None:
    """For a request whose parts each become a model, and may be written out in one go, as for its reply."""
    parts = number_bytes = 0
    for field, item in _parts(fields):
        if isinstance(item, str | list | dict):
            parts += 1
        elif isinstance(item, float) and math.isinf(item):
            raise _refusal(field, _NOT_FINITE)
        elif isinstance(item, int | float) and field not in IGNORED:
            number_bytes += len(f"{item},")
        if parts > MAX_PARTS:
            raise _over_limit(field, f"{MAX_PARTS:,} arrays, objects and strings")
        if number_bytes > MAX_NUMBER_BYTES:
            raise _over_limit(field, f"{MAX_NUMBER_BYTES:,} bytes of numbers other than token ids")


def _parts(fields: Json) -> Iterator[tuple[str, object]]:
    """Keys too, each with its field. Integers that only arrays enclose may be token ids, and are left out."""
    for field, value in fields.items():
        waiting: list[tuple[Iterable[object], bool]] = [([field, value], False)]
        while waiting:
            items, in_object = waiting.pop()
            for item in items if in_object else [each for each in items if type(each) is not int]:
                yield field, item
                if item and isinstance(item, dict):
                    waiting.append(([*item, *item.values()], True))
                elif item and isinstance(item, list):
                    waiting.append((item, in_object))


def _over_limit(field: str, limit: str) -> HttpError:
    return _refusal(field, f"takes the request over its limit of {limit}. Send less.")


def _refusal(field: str, fault: str) -> HttpError:
    shown = field[:100].encode(errors="replace").decode()
    return HttpError(400, f"{shown or 'The body'} {fault}", param=shown or None)


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


# Writes a generator as an array.
_encoder = json.JSONEncoder(separators=(",", ":"), default=list)


def encode(value: object) -> bytes:
    """For a small value. A generator in it is written as an array."""
    return _encoder.encode(value).encode()


def encode_event(event: Json) -> bytes:
    """A server-sent event that is named after its type."""
    return server_sent_event(encode(event), event["type"])


def encode_in_pieces(value: object) -> Iterator[bytes]:
    """The same for a value of any size. Its generators run only as the pieces are read.

    A generator may yield bytes, for an item that is already encoded.
    """
    piece = bytearray()
    for fragment in _fragments(value):
        piece += fragment
        if len(piece) >= _PIECE_BYTES:
            yield bytes(piece)
            piece.clear()
    yield bytes(piece)


def _fragments(value: Any) -> Iterator[bytes]:
    if not _may_be_large(value):
        yield value if isinstance(value, bytes) else encode(value)
    elif isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            yield (b"," if index else b"{") + encode(key) + b":"
            yield from _fragments(item)
        yield b"}"
    else:
        yield b"["
        for index, item in enumerate(_slices(value) if isinstance(value, list) else value):
            if index:
                yield b","
            yield from _fragments(item)
        yield b"]"


def _may_be_large(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_may_be_large, value.values()))
    return isinstance(value, GeneratorType) or (isinstance(value, list) and len(value) > _SLICE_ITEMS)


def _slices(items: list[object]) -> Iterator[bytes]:
    for start in range(0, len(items), _SLICE_ITEMS):
        yield encode(items[start : start + _SLICE_ITEMS])[1:-1]
