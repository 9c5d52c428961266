"""Schemas as pydantic and zod write them. What compiles is compared with `jsonschema`, value by value."""

import ipaddress
import json
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import UUID4, BaseModel, Field, SecretStr, create_model

from lazyengine import InvalidRequest
from lazyengine.text import schemas
from lazyengine.text.grammars import Vocabulary, json_part
from lazyengine.text.schemas import as_strict
from tests.support.parrot import byte_tokenizer


class Bus(BaseModel):
    kind: Literal["bus"] = "bus"


class Train(BaseModel):
    kind: Literal["train"] = "train"
    pulls: list[Annotated["Train | Bus", Field(discriminator="kind")]] = []


def pydantic(kind):
    return create_model("Form", value=(kind, ...)).model_json_schema()


def form(value, **more):
    return {"type": "object", "properties": {"value": value}, **more}


def record(names):
    return form({"type": "object", "propertyNames": names, "additionalProperties": {"type": "number"}})


def tagged(tag):
    return {"type": "object", "properties": {"k": {"type": "number", "const": tag}}, "required": ["k"]}


def closed(name):
    return {"type": "object", "properties": {name: {}}, "required": [name], "additionalProperties": False}


@pytest.fixture(scope="module")
def vocabulary():
    return Vocabulary(byte_tokenizer(["<end>"]), [256])


@pytest.fixture
def admits(vocabulary):
    schemas._enforceable.cache_clear()

    def check(schema, value):
        matcher = vocabulary.matcher(vocabulary.grammar("structured_outputs", [json_part(schema)]))
        tokens = vocabulary.index().tokenize_str(json.dumps({"value": value}))
        return matcher.consume_tokens(tokens) and matcher.is_accepting()

    return check


UUID = "1b4e28ba-2fa1-41d2-883f-0016d3cca427"
# A schema, a value that fits it, and one that does not.
ENFORCED = {
    "Path": (pydantic(Path), "a/b", 1),
    "SecretStr": (pydantic(SecretStr), "a", 1),
    "UUID4": (pydantic(UUID4), UUID, UUID.replace("-4", "-1")),
    "a tag with a default": (
        pydantic(Annotated[Bus | Train, Field(discriminator="kind")]),
        {"kind": "bus"},
        {},
    ),
    "a recursive union": (pydantic(Train), {"kind": "train", "pulls": [{"kind": "bus"}]}, {"pulls": [1]}),
    "a dict with listed keys": (pydantic(dict[Literal["a.", "b"], int]), {"a.": 1}, {"ax": 1}),
    "z.record": (record({"type": "string"}), {"a": 1}, {"a": "1"}),
    "z.record with a pattern": (record({"type": "string", "pattern": "^[a-z]+$"}), {"a": 1}, {"A": 1}),
    "z.record's values": (record({"enum": ["a"]}), {"a": 1}, {"a": "1"}),
    "z.startsWith": (form({"type": "string", "format": "starts_with", "pattern": "^a.*"}), "ab", "b"),
    "z.optional": (form({"anyOf": [{"not": {}}, {"type": "string"}]}), "a", 1),
    "z.float64": (form({"type": "number", "minimum": -1.79e308, "maximum": 1.79e308}), 1.5, "a"),
    "numbers as tags": (form({"oneOf": [tagged(1), tagged(2)]}), {"k": 2}, {"k": 3}),
    "OpenAPI's format": (form({"type": "integer", "format": "int32"}), 1, 1.5),
    "idle keywords": (form({"type": "array", "uniqueItems": False, "if": {}, "minContains": 1}), [1, 1], 1),
    "an idle count": (form({**tagged(1), "required": [], "minProperties": 0}), {}, {"k": 2}),
    "no look-ahead": (form({"type": "string", "pattern": r"^\(?=[(?!]\\b$"}), "=!\\b", "="),
    "no draft": (form({"type": "null"}, **{"$schema": "http://json-schema.org/schema#"}), None, 1),
    "keywords as names": (form(closed("uniqueItems")), {"uniqueItems": 1}, {}),
    "keywords as data": (form({"const": {"not": {}, "format": "x"}}), {"not": {}, "format": "x"}, {}),
    "a $ref elsewhere": (
        form({"$ref": "#/parts/a"}, parts={"a": {"type": "string", "format": "path"}}),
        "a",
        1,
    ),
}
# A schema, the words for what it loses, a value that fits it, and one that is still kept out.
LOOSENED = {
    "set": (pydantic(set[str]), "uniqueItems", ["a"], [1]),
    "IPv4Network": (pydantic(ipaddress.IPv4Network), "an unknown format", "10.0.0.0/8", 1),
    "Decimal": (form({"type": "string", "pattern": "^(?![.]$)[0-9.]+$"}), "looks around", "1.5", 1),
    "a word boundary": (form({"type": "string", "pattern": r"\bcat\b"}), "looks around", "a cat", 1),
    "z.record with long keys": (record({"minLength": 2}), "propertyNames", {"ab": 1}, {"ab": "1"}),
    "overlapping options": (form({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "oneOf", 1.5, "a"),
    "not": (form({"type": "string", "not": {"const": "a"}}), "not", "b", 1),
    "a count": (form({**tagged(1), "required": [], "minProperties": 1}), "minProperties", {"k": 1}, 1),
    "keys that look around": (
        form({"type": "object", "patternProperties": {"^(?!a)": {}}, "additionalProperties": False}),
        "looks around",
        {"b": 1},
        1,
    ),
}


@pytest.mark.parametrize(("schema", "right", "wrong"), ENFORCED.values(), ids=ENFORCED)
def test_what_can_be_enforced_is_and_strict_agrees(admits, caplog, schema, right, wrong):
    before = json.dumps(schema)
    jsonschema.Draft202012Validator(schema).validate({"value": right})
    for asked in (schema, as_strict(schema, "tools")):
        assert admits(asked, right)
        assert not admits(asked, wrong)
    assert not caplog.messages
    assert json.dumps(schema) == before


@pytest.mark.parametrize(("schema", "words", "right", "wrong"), LOOSENED.values(), ids=LOOSENED)
def test_the_rest_is_logged_once_or_refused_if_strict(admits, caplog, schema, words, right, wrong):
    jsonschema.validate({"value": right}, schema)
    assert admits(schema, right)
    assert not admits(schema, wrong)
    (warning,) = caplog.messages
    assert words in warning.partition(":")[2]
    with pytest.raises(InvalidRequest, match=words) as refused:
        admits(as_strict(schema, "tools"), right)
    assert "strict" in str(refused.value)
    assert not any(word in str(refused.value) for word in ("coerce", "lenient", "guidance"))


@pytest.mark.parametrize(
    "schema",
    [
        form({"type": "integer"}) | {"$defs": {"unused": {"type": "array", "uniqueItems": True}}},
        form({"type": "integer", "items": {"uniqueItems": True}}),
        form({"type": "integer", "pattern": "(?=a)"}),
    ],
)
def test_strict_takes_what_cannot_be_enforced_where_no_answer_reaches_it(admits, schema):
    assert admits(as_strict(schema, "tools"), 1)
    assert not admits(as_strict(schema, "tools"), "1")


DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
DEPENDENT = {"type": "object", "dependentRequired": {"a": ["b"]}}


@pytest.mark.parametrize(
    "schema",
    [
        DRAFT_7 | DEPENDENT,
        form(DRAFT_7 | DEPENDENT | {"$id": "urn:x:y"}),
        form({"type": "array", "uniqueItems": True}) | {"x-guidance": {"lenient": True}},
    ],
    ids=["an older draft", "within", "lenient"],
)
def test_strict_refuses_what_llguidance_would_pass_over(admits, schema):
    with pytest.raises(InvalidRequest, match="which cannot be enforced"):
        admits(as_strict(schema, "tools"), 1)


def test_an_unused_definition_changes_nothing_else_in_a_strict_schema(admits):
    tagged = [{"type": "object", "properties": {"k": {"const": tag}}} for tag in "ab"]
    schema = as_strict(form({"oneOf": tagged}) | {"$defs": {"unused": {"uniqueItems": True}}}, "tools")
    assert admits(schema, {"k": "a"}) and not admits(schema, {})


def test_strict_keeps_a_one_of_that_only_llguidance_can_tell_apart(admits):
    assert admits(as_strict(form({"oneOf": [closed("a"), closed("b")]}), "tools"), {"b": 1})


KEYWORDS = st.sampled_from(sorted({*schemas._KEPT, *schemas._UNENFORCED, "then"}))
JUNK = st.recursive(
    st.sampled_from([None, True, False, 1, "object", "string", "#", "#/oneOf/0", "#/type/x", "(?="]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYWORDS, inner, max_size=5),
    max_leaves=10,
)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.dictionaries(KEYWORDS, JUNK, max_size=6))
def test_a_malformed_schema_is_left_for_llguidance_to_refuse(schema):
    assert not schemas.enforceable(schema).keys() & schemas._UNENFORCED.keys()
