"""The shape that an answer must have."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from lazyengine import limits
from lazyengine.errors import InvalidRequest
from lazyengine.validation import as_bool, brief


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
            object.__setattr__(self, "json_object", as_bool(f"{_NAME}.json_object", self.json_object) or None)
        given = [name for name in _KINDS if getattr(self, name) is not None]
        if len(given) != 1:
            raise InvalidRequest(
                f"{_NAME} sets {' and '.join(given) or 'nothing'}. Set exactly one of {', '.join(_KINDS)}."
            )
        if check := _CHECKS.get(kind := given[0]):
            object.__setattr__(self, kind, check(f"{_NAME}.{kind}", getattr(self, kind)))


_NAME = "structured_outputs"
_KINDS = tuple(spec.name for spec in fields(StructuredOutputsParams))


def as_structured_outputs(name: str, value: object) -> StructuredOutputsParams:
    if isinstance(value, StructuredOutputsParams):
        return value
    if not isinstance(value, Mapping):
        raise InvalidRequest(f"{name} is {brief(value)}. Pass a StructuredOutputsParams, or a dict like one.")
    if unknown := [key for key in value if key not in _KINDS]:
        raise InvalidRequest(f"{name} has no field {brief(unknown[0])}. Set one of {', '.join(_KINDS)}.")
    return StructuredOutputsParams(**value)


def as_schema(name: str, value: Any) -> dict[str, Any]:
    """A plain copy of a JSON schema that is within the limit."""
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
    try:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, allow_nan=False)
        schema = json.loads(_text(name, text))
    except InvalidRequest:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"{name} is not JSON ({error}). Pass a JSON schema.") from error
    if not isinstance(schema, dict):
        raise InvalidRequest(f'{name} is {brief(value)}. Pass a JSON schema, such as {{"type": "object"}}.')
    return schema


def _text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise InvalidRequest(f"{name} is {brief(value)}. Pass a string.")
    try:
        size = len(value[: limits.MAX_GRAMMAR_BYTES + 1].encode())
    except UnicodeEncodeError as error:
        raise InvalidRequest(f"{name} holds half of a surrogate pair. Pass well-formed text.") from error
    if size > limits.MAX_GRAMMAR_BYTES:
        raise InvalidRequest(f"{name} is over the limit of {limits.MAX_GRAMMAR_BYTES:,} bytes. Shorten it.")
    return value


def _choice(name: str, value: object) -> tuple[str, ...]:
    if not isinstance(value, list | tuple) or not value or not all(isinstance(item, str) for item in value):
        raise InvalidRequest(f"{name} is {brief(value)}. Pass a list of one or more strings.")
    if len(value) > limits.MAX_CHOICES:
        raise InvalidRequest(f"{name} has {len(value):,} entries. Pass at most {limits.MAX_CHOICES:,}.")
    _text(name, "".join(value))
    return tuple(value)


_CHECKS = {"json": as_schema, "regex": _text, "choice": _choice, "grammar": _text}
