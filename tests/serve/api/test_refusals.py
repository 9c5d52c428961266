"""Requests that are refused, each before any GPU time is spent."""

import json
import socket

import openai
import pytest

from lazyengine import limits
from lazyengine.serve.api.json_body import MAX_ARRAYS
from lazyengine.serve.api.middleware import MAX_BODY_BYTES
from lazyengine.serve.chat.history_limit import MAX_ITEMS, MAX_SHOWN_MESSAGES
from tests.support.serving import HELLO, schema_format
from tests.support.tiny import SMOLLM

# OpenAI's client says so of /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

MISTAKES = [
    ("temperature", -1),
    ("temperature", "warm"),
    ("top_p", 2),
    ("n", limits.MAX_N + 1),
    ("max_tokens", -3),
    ("max_completion_tokens", "many"),
    ("min_tokens", -1),
    ("stop", [1]),
    ("seed", 0.5),
    ("logit_bias", {"999999": 1}),
    ("stop_token_ids", [999999]),
    ("top_logprobs", 3),
    ("messages", []),
    ("messages", "Hi"),
    ("messages", [{"content": "Hi"}]),
    ("messages", [{"role": "user", "content": 7}]),
    ("messages", [{"role": "user", "content": "Too long. " * 1000}]),
    ("tools", [{"type": "function"}]),
    ("tool_choice", "required"),
    ("tool_choice", "sometimes"),
    ("response_format", {"type": "json_schema"}),
    ("response_format", schema_format({"type": "nonsense"})),
    ("response_format", schema_format({"description": "x" * limits.MAX_GRAMMAR_BYTES})),
    ("structured_outputs", {"regex": "("}),
    ("chat_template", "{{ 1 }}"),
    ("chat_template_kwargs", {"chat_template": "{{ 1 }}"}),
    ("best_of", 2),
    ("add_special_tokens", True),
    ("typical_p", 0.5),
    ("system", "Be brief."),
    ("num_predict", "many"),
    ("repeat_penalty", -1),
    ("guided_regex", "("),
    ("thinking", {"type": "sometimes"}),
    ("thinking", {"type": "enabled", "budget_tokens": -5}),
    ("reasoning", {"effort": "<|user|>"}),
    ("response_format", {"type": "regex"}),
    ("response_format", {"type": "json_object", "value": 7}),
    ("model", 3),
]


@pytest.mark.parametrize(("field", "value"), MISTAKES, ids=[field for field, _ in MISTAKES])
def test_a_bad_request_is_a_400_that_names_its_field(space, client, field, value):
    with pytest.raises(openai.BadRequestError) as refused:
        client.chat.completions.create(model=SMOLLM, messages=HELLO, stream=True, extra_body={field: value})
    assert refused.value.param == field
    assert field in refused.value.body["message"]
    assert not space.new()


def test_a_wrong_name_is_answered_with_the_right_one(http):
    for path, field, words in (
        ("/v1/chat/completions", "max_length", "Use max_tokens"),
        ("/v1/chat/completions", "functions", "tools and tool_choice"),
        ("/v1/completions", "messages", "Post to /v1/chat/completions."),
        ("/v1/completions", "mirostat", "Leave it out."),
        ("/responses", "input", "ends in /v1"),
        ("/chat/completions", "messages", "ends in /v1"),
    ):
        assert words in http.post(path, json={field: 1}).json()["error"]["message"]


def test_other_refusals_have_their_own_status(space, client, http):
    with pytest.raises(openai.NotFoundError, match="parrot") as refused:
        client.chat.completions.create(model="gpt", messages=HELLO)
    assert refused.value.code == "model_not_found"
    with pytest.raises(openai.NotFoundError):
        client.moderations.create(model=SMOLLM, input="Hi")
    with pytest.raises(openai.BadRequestError, match="prompt"):
        client.completions.create(model=SMOLLM, prompt=[])

    route, as_json = "/v1/completions", {"Content-Type": "application/json"}
    for body in (b"", b"{", b"[]", b'{"prompt": NaN}', b"\xff", b"[" * 100_000):
        assert http.post(route, content=body, headers=as_json).status_code == 400
    assert http.post(route, content=b'{"prompt": "Hi"}').status_code == 415
    assert http.get(route).status_code == 405
    large = b" " * (MAX_BODY_BYTES + 1)
    for path in (route, "/gradio_api/queue/join"):
        for body in (large, iter([large])):  # with and without a declared length
            assert http.post(path, content=body, headers=as_json).status_code == 413
    for path in ("/gradio_api/queue/join", "/gradio_api/mcp/"):
        crowded = http.post(path, json={"data": [[]] * MAX_ARRAYS})
        assert crowded.status_code == 400 and "1,048,576 arrays" in crowded.text
    assert not space.new()


SHOWN = {"role": "user", "content": [{"type": "text", "text": "Hi"}]}


@pytest.mark.parametrize(
    ("history", "is_taken"),
    [
        ([SHOWN] * MAX_SHOWN_MESSAGES, True),
        ([SHOWN] * (MAX_SHOWN_MESSAGES + 1), False),
        ([0] * 1_000_000, False),
        ([SHOWN | {"content": [0] * (MAX_ITEMS["content"] + 1)}], False),
        ([SHOWN | {"options": [0] * (MAX_ITEMS["options"] + 1)}], False),
    ],
    ids=["longest", "longer", "no messages", "parts", "options"],
)
def test_the_page_takes_the_longest_chat_and_refuses_more_before_gradio_validates_it(http, history, is_taken):
    reply = http.post("/gradio_api/run/copy_to_server", json={"data": [history, None], "session_hash": "a"})
    assert reply.is_success == is_taken
    assert ("A chat may have" in reply.text) != is_taken


ODD_VALUES = {
    "digits": "9" * 5000,
    "nan": "NaN",
    "infinity": "-Infinity",
    "overflow": "1e999",
    "surrogate": r'"\ud83d"',
    "surrogate in a key": r'{"\ude00": 1}',
    "nested": "[" * 300 + "]" * 300,
    "past Python's stack": '{"a":' * 50_000 + "1" + "}" * 50_000,
}


@pytest.mark.parametrize("value", ODD_VALUES.values(), ids=ODD_VALUES)
def test_an_odd_json_value_is_a_400_that_names_its_field(space, http, value):
    for field, holder in (("seed", "%s"), ("tools", '[{"function": {"parameters": %s}}]')):
        body = f'{{"model": "parrot", "messages": {json.dumps(HELLO)}, "{field}": {holder % value}, "n": 1}}'
        refused = http.post(
            "/v1/chat/completions", content=body, headers={"Content-Type": "application/json"}
        )
        assert (refused.status_code, refused.json()["error"]["param"]) == (400, field)
    assert not space.new()


def test_strict_refuses_what_cannot_be_enforced(client):
    schema = {"type": "object", "properties": {"tags": {"type": "array", "uniqueItems": True}}}

    def ask(field, strict):
        shape = {"type": "json_schema", "json_schema": {"name": "it", "schema": schema, "strict": strict}}
        tool = {"type": "function", "function": {"name": "it", "parameters": schema, "strict": strict}}
        fields = {"tools": [tool], "tool_choice": "required"} if field == "tools" else {field: shape}
        return client.chat.completions.create(model=SMOLLM, messages=HELLO, max_tokens=1, **fields)

    for field in ("response_format", "tools"):
        assert ask(field, strict=False).usage.completion_tokens == 1
        with pytest.raises(openai.BadRequestError, match="uniqueItems at '#/properties/tags'") as refused:
            ask(field, strict=True)
        assert refused.value.param == field


def test_nothing_that_a_request_names_is_fetched(client, tmp_path):
    (file := tmp_path / "note.txt").write_text("Private")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/cat.png"
        parts = [
            {"type": "image_url", "image_url": {"url": where}} for where in (url, file.as_uri(), str(file))
        ]
        asked = [{"messages": [{"role": "user", "content": [part]}]} for part in parts]
        for fields in (*asked, {"messages": HELLO, "response_format": schema_format({"$ref": url})}):
            with pytest.raises(openai.BadRequestError):
                client.chat.completions.create(model=SMOLLM, **fields)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
