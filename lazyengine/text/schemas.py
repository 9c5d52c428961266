"""JSON schemas as pydantic, zod and people write them, cut down to what llguidance can enforce.

A schema is a stranger's, so the work here is linear in its size, and none of its patterns is compiled.
"""

from __future__ import annotations

import functools
import itertools
import json
import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from lazyengine.errors import InvalidRequest
from lazyengine.validation import as_list

logger = logging.getLogger("lazyengine")

Schema = dict[str, Any]

# A schema carries its strictness with it, as the name of the argument that an error is about.
_STRICT = "x-lazyengine-strict"

# Keywords that hold a schema or a list of them, and those that hold schemas by name.
_APPLICATORS = {"allOf", "anyOf", "oneOf", "items", "prefixItems", "additionalItems", "additionalProperties"}
_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum")
_ENFORCED = {
    *_APPLICATORS,
    *_LOWER_BOUNDS,
    *_UPPER_BOUNDS,
    *("$ref", "type", "const", "enum", "multipleOf", "minLength", "maxLength", "pattern", "format"),
    *("minItems", "maxItems", "properties", "patternProperties", "required"),
    *("minProperties", "maxProperties"),
}
# Keywords that llguidance lacks, each with the values at which it constrains nothing.
_UNENFORCED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties", "propertyNames"), (True, {})),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), ({},)),
    **dict.fromkeys(("not", "uniqueItems"), (False,)),
    **dict.fromkeys(("if", "contains", "$dynamicRef", "$recursiveRef"), ()),
}
_CONSTRAINTS = {*_ENFORCED, *_UNENFORCED}
_KEPT = {*_ENFORCED, *_NAMED_SCHEMAS, "$schema", "$id", "id", "$anchor", "x-guidance"}

_DRAFT = re.compile(
    r"(http://json-schema\.org/draft-0[467]|https://json-schema\.org/draft/20(19-09|20-12))/schema#?"
)
_FORMATS = ("date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid")
# pydantic's, for what any string can be.
_FREE_FORMATS = ("binary", "directory-path", "file-path", "password", "path")
_UUID_OF_VERSION = "^[0-9a-f]{8}-[0-9a-f]{4}-VERSION[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"

# Group 1 is look-around, an atomic group, a word boundary or a back-reference. The other branches step over
# escapes and character classes, in which the same characters mean something else.
_BEYOND_REGULAR = re.compile(r"(\(\?(?:<?[=!]|>|P=)|\\[bBZk1-9])|\\.|\[(?:\\.|[^\]\\])*\]?", re.DOTALL)
_ONE_OF_ADVICE = re.compile(r"oneOf constraints are not supported\..*?with anyOf", re.DOTALL)

# The largest float that fits 64 signed bits, in which llguidance holds a bound.
_MAX_BOUND = 2**63 - 1024
# Many places can refer to one large schema. These bound what each of them reads of it.
_MAX_REF_HOPS = 8
_MAX_TAG_CANDIDATES = 32
_MAX_VALUES = 256
_MAX_NAMES_LENGTH = 4096


def as_strict(schema: Mapping[str, Any], field: str) -> Schema:
    """`schema`, marked so that what cannot be enforced is an error about the argument `field`."""
    return {**schema, _STRICT: field}


def enforceable(schema: Mapping[str, Any]) -> Schema:
    """A copy that llguidance compiles. What is lost from it is logged, or refused if it is strict."""
    return dict(json.loads(_enforceable(json.dumps(schema, ensure_ascii=False))))


def lossless(schema: Mapping[str, Any]) -> Schema:
    """A copy with all its constraints. llguidance refuses one that it lacks, if an answer can reach it."""
    root: Schema = json.loads(json.dumps(schema))
    _Cleaner(root).clean(keeps_all=True)
    return root


def without_options(error: str) -> str:
    """llguidance's error, without its advice to set an option that callers do not have."""
    return _ONE_OF_ADVICE.sub("strict cannot enforce a oneOf whose options may overlap: use anyOf", error)


@functools.lru_cache(maxsize=128)
def _enforceable(text: str) -> str:
    """Cached, so that a batch or a busy client cleans a schema once, and warns once."""
    root = json.loads(text)
    strict = root.pop(_STRICT, None)
    cleaner = _Cleaner(root)
    lost = cleaner.clean()
    # llguidance proves some more oneOfs exclusive, so it has the last word on a strict schema's.
    if isinstance(root.get("x-guidance"), dict) and not (strict and lost.pop("oneOf", None)):
        root["x-guidance"]["coerce_one_of"] = True
    if lost and strict:
        field = "tools" if strict == "tools" else "structured_outputs"
        keyword, place = next(iter(lost.items()))
        raise InvalidRequest(
            f"A strict schema has {keyword} at {place!r}, which cannot be enforced. "
            "Remove that, or leave out strict and check the answer yourself.",
            field=field,
        )
    if lost:  # only our own words: a schema is part of a prompt
        logger.warning(
            "A JSON schema has what cannot be enforced, so check answers for: %s.", ", ".join(lost)
        )
    return json.dumps(root, ensure_ascii=False)


class _Cleaner:
    """Changes a schema in place. Where it changes what a schema admits without saying so, it admits less."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._nodes = list(self._walk())
        # A keyword through which a `$ref` may point has to stay where it is.
        self._pointed_at = {key for _, node in self._nodes for key in _pointer(node.get("$ref")) or ()}

    def clean(self, keeps_all: bool = False) -> dict[str, str]:
        """Returns each kind of constraint that cannot be enforced, with its first place."""
        root = self._root
        # Whoever lists properties means an object, though JSON Schema would then admit a string too.
        if "properties" in root:
            root.setdefault("type", "object")
        lost: dict[str, str] = {}
        for place, node in self._nodes:
            _rewrite(node)
            self._rewrite_property_names(node)
            whole = dict(node)
            for keyword in list(self._drop_unenforced(node)):
                lost.setdefault(keyword, place)
                if keeps_all:
                    node.update(whole)
        # llguidance would pass over a keyword that is newer than the declared draft.
        kept = _KEPT.union(_UNENFORCED) - {"$schema"} if keeps_all else _KEPT
        for _, node in self._nodes:
            # Not only for tidiness: llguidance cannot follow a recursive `$ref` that has any key beside it.
            for key in node.keys() - kept - self._pointed_at:
                del node[key]
        return lost

    def _walk(self) -> Iterator[tuple[str, Schema]]:
        """Each subschema once, with the end of its path."""
        waiting: list[tuple[str, Any]] = [("#", self._root)]
        seen = set()
        while waiting:
            place, node = waiting.pop()
            if not isinstance(node, dict) or id(node) in seen:
                continue
            seen.add(id(node))
            place = place[-200:]
            yield place, node
            for key, value in node.items():
                if key in _NAMED_SCHEMAS and isinstance(value, dict):
                    waiting += [(f"{place}/{key}/{name}", child) for name, child in value.items()]
                elif key in _APPLICATORS:
                    waiting += [(f"{place}/{key}", child) for child in as_list(value)]
                elif key == "$ref":
                    waiting.append((value, self._target(value)))

    def _target(self, reference: object) -> Any:
        if (keys := _pointer(reference)) is None:
            return None
        node: Any = self._root
        try:
            for key in keys:
                node = node[int(key) if isinstance(node, list) else key]
        except (LookupError, TypeError, ValueError):  # llguidance reports it
            return None
        return node

    def _resolve(self, node: Any) -> Schema:
        """The schema that a bare `$ref` stands for. Any other is returned as it is."""
        for _ in range(_MAX_REF_HOPS):
            if not isinstance(node, dict) or _constraints(node) != {"$ref"}:
                break
            node = self._target(node["$ref"])
        return node if isinstance(node, dict) else {"allOf": [node]}

    def _rewrite_property_names(self, node: Schema) -> None:
        """Both libraries describe a mapping's keys so. A list or a pattern of them can be enforced."""
        if "propertyNames" not in node:
            return
        names = self._resolve(node["propertyNames"])
        if names.get("type", "string") != "string":
            return
        if _constraints(names) <= {"type"}:
            del node["propertyNames"]
            return
        if "properties" in node or "patternProperties" in node or "additionalProperties" in self._pointed_at:
            return
        if (pattern := _names_pattern(names)) is not None:
            del node["propertyNames"]
            node["patternProperties"] = {pattern: node.get("additionalProperties", True)}
            node["additionalProperties"] = False

    def _drop_unenforced(self, node: Schema) -> Iterator[str]:
        for keyword, idle in _UNENFORCED.items():
            if keyword in node and node.pop(keyword) not in idle:
                yield keyword
        if "format" in node and node["format"] not in _FORMATS:
            name = node.pop("format")
            # zod writes the pattern that a format of its own stands for.
            is_spelt_out = "pattern" in node or "allOf" in node
            if "string" in as_list(node.get("type", "string")) and not (
                is_spelt_out or name in _FREE_FORMATS
            ):
                yield "an unknown format"
        if not _is_regular(node.get("pattern")):
            del node["pattern"]
            yield "a pattern that looks around"
        if isinstance(keys := node.get("patternProperties"), dict) and not all(map(_is_regular, keys)):
            del node["patternProperties"]
            node.pop("additionalProperties", None)  # which would now apply to those keys too
            yield "a pattern that looks around"
        yield from _drop_property_counts(node)
        if isinstance(options := node.get("oneOf"), list) and not self._make_exclusive(options):
            yield "oneOf"

    def _make_exclusive(self, options: list[Any]) -> bool:
        """Whether no value fits two options. A union's tag is made required, since a reader needs it."""
        options = [self._resolve(option) for option in options]
        if _are_disjoint(map(_types, options)) or _are_disjoint(map(_values, options)):
            return True
        if not all(
            option.get("type") == "object"
            and isinstance(option.get("properties"), dict)
            and isinstance(option.get("required", []), list)
            for option in options
        ):
            return False
        for tag in itertools.islice(options[0]["properties"], _MAX_TAG_CANDIDATES):
            if _are_disjoint(_values(self._resolve(option["properties"].get(tag))) for option in options):
                for option in options:
                    if tag not in option.setdefault("required", []):
                        option["required"].append(tag)
                return True
        return False


def _rewrite(node: Schema) -> None:
    """Says in llguidance's terms what it would refuse as it is written."""
    if "$schema" in node and not _DRAFT.fullmatch(str(node["$schema"])):
        del node["$schema"]
    if node.get("not") in (True, {}):  # zod's `never` and `undefined`
        del node["not"]
        node["allOf"] = [False]
    if "then" not in node and "else" not in node:
        node.pop("if", None)
    if version := re.fullmatch("uuid([1-8])", str(node.get("format"))):
        node.setdefault("pattern", _UUID_OF_VERSION.replace("VERSION", version[1]))
    for keywords, clamp, limit in ((_LOWER_BOUNDS, max, -_MAX_BOUND), (_UPPER_BOUNDS, min, _MAX_BOUND)):
        for keyword in keywords:
            if isinstance(node.get(keyword), int | float):
                node[keyword] = clamp(node[keyword], limit)


def _drop_property_counts(node: Schema) -> Iterator[str]:
    """Among optional properties, llguidance can count only to one, and only in a closed object."""
    listed = node.get("properties")
    required = {name for name in as_list(node.get("required")) if isinstance(name, str)}
    if not isinstance(listed, dict) or listed.keys() <= required:
        return
    is_closed = node.get("additionalProperties") is False and not node.get("patternProperties")
    for keyword in ("minProperties", "maxProperties"):
        if isinstance(count := node.get(keyword), int) and not (is_closed and count == len(required) + 1):
            del node[keyword]
            if keyword == "minProperties":
                is_idle = count <= len(required)
            else:
                is_idle = is_closed and count >= len(listed)
            if not is_idle:
                yield keyword


def _pointer(reference: object) -> list[str] | None:
    """The keys from the root to the target of a local `$ref`."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    return [key.replace("~1", "/").replace("~0", "~") for key in unquote(reference).split("/")[1:]]


def _constraints(node: Schema) -> set[str]:
    return {keyword for keyword in _CONSTRAINTS if keyword in node}


def _is_regular(pattern: object) -> bool:
    return not isinstance(pattern, str) or not any(_BEYOND_REGULAR.findall(pattern))


def _names_pattern(names: Schema) -> str | None:
    """A pattern for the keys that a `propertyNames` admits, if it only lists them or gives one."""
    constraints = _constraints(names) - {"type"}
    if constraints == {"pattern"}:
        pattern = names["pattern"]
        return pattern if isinstance(pattern, str) and len(pattern) <= _MAX_NAMES_LENGTH else None
    listed = sorted(name for name in _values(names) or () if isinstance(name, str))
    if constraints in ({"enum"}, {"const"}) and 0 < sum(map(len, listed)) <= _MAX_NAMES_LENGTH:
        return f"^(?:{'|'.join(map(re.escape, listed))})$"
    return None


def _values(node: Schema) -> set[object] | None:
    """All the values that a schema admits, if it lists a few scalars."""
    listed = [node["const"]] if "const" in node else node.get("enum")
    if not isinstance(listed, list) or len(listed) > _MAX_VALUES:
        return None
    try:
        return set(listed)
    except TypeError:
        return None


def _types(node: Schema) -> set[object] | None:
    name = node.get("type")
    return {"number" if name == "integer" else name} if isinstance(name, str) else None


def _are_disjoint(sets: Iterator[set[object] | None]) -> bool:
    """None stands for a set that is not known."""
    seen: set[object] = set()
    for members in sets:
        if members is None or not seen.isdisjoint(members):
            return False
        seen |= members
    return True
