"""The shape that an answer must have."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from lazyengine import limits
from lazyengine.errors import InvalidRequest
from lazyengine.validation import as_bool, brief, wrong_value


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """Exactly one constraint on an answer's text, with vLLM's names. It does not apply to the reasoning.

    Attributes:
        json: A JSON schema, as a dict or as text. A pydantic model stands for its schema.
        json_object: True for any JSON object.
        regex: A regular expression in Rust's syntax, which the whole answer matches.
        choice: The answer is one of these strings.
        grammar: A grammar in llguidance's Lark syntax, or in GBNF.
    """

    json: Mapping[str, Any] | str | type | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None

    def __post_init__(self) -> None:
        if self.json_object is not None:
            is_set = as_bool(_NAME, self.json_object, what=f"{_NAME}.json_object")
            object.__setattr__(self, "json_object", is_set or None)
        given = [name for name in _KINDS if getattr(self, name) is not None]
        if len(given) != 1:
            raise InvalidRequest(
                f"{_NAME} sets {' and '.join(given) or 'nothing'}. Set exactly one of {', '.join(_KINDS)}.",
                field=_NAME,
            )
        if check := _CHECKS.get(kind := given[0]):
            object.__setattr__(self, kind, check(f"{_NAME}.{kind}", getattr(self, kind)))


_NAME = "structured_outputs"
_KINDS = tuple(spec.name for spec in fields(StructuredOutputsParams))


def as_structured_outputs(name: str, value: object) -> StructuredOutputsParams:
    if isinstance(value, StructuredOutputsParams):
        return value
    if not isinstance(value, Mapping):
        raise wrong_value(_NAME, value, "Pass a StructuredOutputsParams, or a dict like one.", what=name)
    if unknown := [key for key in value if key not in _KINDS]:
        raise InvalidRequest(
            f"{name} has no field {brief(unknown[0])}. Set one of {', '.join(_KINDS)}.", field=_NAME
        )
    return StructuredOutputsParams(**value)


def as_schema(name: str, value: Any, field: str = _NAME) -> dict[str, Any]:
    """A plain copy of a JSON schema within the limit. `name` is the argument `field`, or a part of it."""
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
    try:
        text = value if isinstance(value, str) else _as_json(value)
        schema = json.loads(_text(name, text, field))
    except InvalidRequest:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"{name} is not JSON ({error}). Pass a JSON schema.", field=field) from error
    if not isinstance(schema, dict):
        raise wrong_value(field, value, 'Pass a JSON schema, such as {"type": "object"}.', what=name)
    return schema


def _as_json(value: object) -> str:
    """Cut off once it is surely over the limit, as each piece has a character."""
    pieces = json.JSONEncoder(ensure_ascii=False, allow_nan=False).iterencode(value)
    return "".join(itertools.islice(pieces, limits.MAX_GRAMMAR_BYTES + 1))


def _text(name: str, value: object, field: str = _NAME) -> str:
    if not isinstance(value, str):
        raise wrong_value(field, value, "Pass a string.", what=name)
    try:
        size = len(value[: limits.MAX_GRAMMAR_BYTES + 1].encode())
    except UnicodeEncodeError as error:
        raise InvalidRequest(
            f"{name} holds half of a surrogate pair. Pass well-formed text.", field=field
        ) from error
    if size > limits.MAX_GRAMMAR_BYTES:
        raise InvalidRequest(
            f"{name} is over the limit of {limits.MAX_GRAMMAR_BYTES:,} bytes. Shorten it.", field=field
        )
    return value


def _choice(name: str, value: object) -> tuple[str, ...]:
    if not isinstance(value, list | tuple) or not value or not all(isinstance(item, str) for item in value):
        raise wrong_value(_NAME, value, "Pass a list of one or more strings.", what=name)
    if len(value) > limits.MAX_CHOICES:
        raise InvalidRequest(
            f"{name} has {len(value):,} entries. Pass at most {limits.MAX_CHOICES:,}.", field=_NAME
        )
    _text(name, "".join(value))
    return tuple(value)


_CHECKS: dict[str, Callable[[str, Any], object]] = {
    "json": as_schema,
    "regex": _text,
    "choice": _choice,
    "grammar": _text,
}
