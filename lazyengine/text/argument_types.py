"""What a tool's schema says of each argument, for the call formats that write values without quotes."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]

PYTHON_WORDS = {"True": True, "False": False, "None": None}
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}


@dataclass
class ArgumentType:
    """All that an argument may be.

    Attributes:
        types: JSON Schema's names. Empty if the schema does not say.
        words: The strings that an `enum` or a `const` lists.
        any_text: Whether other strings fit too.
    """

    types: set[str] = field(default_factory=set)
    words: set[str] = field(default_factory=set)
    any_text: bool = False

    def put(self, arguments: dict[str, Any], key: str, text: str) -> None:
        """Add the value that `text` spells. A blank that is no value of this type is null, or left out."""
        if text.strip() or self.any_text or text in self.words or not self.types:
            arguments[key] = self._value(text)
        elif "null" in self.types:
            arguments[key] = None

    def _value(self, text: str) -> object:
        """Only the schema tells the string "1" from the number."""
        if text in self.words:
            return text
        if "null" in self.types and text in ("None", "null"):
            return None
        if self.any_text or self.types - {"null"} == {"string"}:
            return text
        word = text.strip()
        try:
            return PYTHON_WORDS[word] if word in PYTHON_WORDS else json.loads(text, parse_constant=str)
        except (ValueError, RecursionError):
            return text


def argument_schemas(parameters: Schema) -> dict[str, list[object]]:
    """The arguments that a tool's `parameters` list, each with all the schemas that it is given."""
    schemas: dict[str, list[object]] = {}
    for branch in _branches([parameters], parameters):
        if isinstance(properties := branch.get("properties"), Mapping):
            for name, schema in properties.items():
                schemas.setdefault(name, []).append(schema)
    return schemas


def argument_type(parameters: Schema, name: str) -> ArgumentType:
    found = ArgumentType()
    for branch in _branches(argument_schemas(parameters).get(name, []), parameters):
        values = [branch["const"]] if "const" in branch else _listed(branch.get("enum"))
        declared = branch.get("type")
        types = {kind for kind in [declared, *_listed(declared)] if isinstance(kind, str)}
        found.types |= types | {_JSON_TYPES[type(value)] for value in values if type(value) in _JSON_TYPES}
        found.words |= {value for value in values if isinstance(value, str)}
        found.any_text |= "string" in types and not values
        if branch.get("nullable"):  # OpenAPI's word, which transformers writes for an Optional
            found.types.add("null")
    return found


def _branches(schemas: list[object], root: Schema) -> Iterator[Schema]:
    """`schemas`, and all that they refer to or combine. Each comes once, since references can loop."""
    waiting = list(schemas)
    seen = set()
    while waiting:
        schema = waiting.pop()
        if isinstance(schema, Mapping) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            waiting.append(_target(schema.get("$ref"), root))
            for keyword in ("anyOf", "oneOf", "allOf"):
                waiting += _listed(schema.get(keyword))


def _target(reference: object, root: Schema) -> object:
    """What a JSON pointer into `root` names. None for any other reference: nothing is fetched."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    target: Any = root
    try:
        for step in unquote(reference).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            target = target[int(key) if isinstance(target, list) else key]
    except (LookupError, TypeError, ValueError):
        return None
    return target


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
