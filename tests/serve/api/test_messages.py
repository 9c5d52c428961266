"""/v1/messages, as the real `anthropic` client sees it."""

from typing import Literal

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from lazyengine import limits
from lazyengine.serve.api.middleware import MAX_BODY_BYTES
from tests.support.parrot import ANSWER, ARGUMENTS, REASONING
from tests.support.serving import CITY, FOREVER, FRANCE, HELLO
from tests.support.tiny import SMOLLM

WEATHER = {"name": "weather", "description": "Looks outside.", "input_schema": CITY}
CLOCK = {"name": "clock", "input_schema": {"type": "object", "properties": {}}}
THINKING = {"type": "adaptive"}
GREEDY = {"temperature": 0}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


class Capital(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]


@pytest.fixture(scope="module")
def shared_messages_client(server):
    with anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture
def messages(space, shared_messages_client):
    return shared_messages_client.with_options(default_headers={"X-IP-Token": space.token("ann")}).messages


@pytest.fixture(params=["whole", "streamed"])
def ask(request, messages):
    """Gives the message either way, once it or each event has been checked against the client's types."""

    def answer(conversation, model="parrot", max_tokens=64, **fields):
        fields |= {"model": model, "messages": conversation, "max_tokens": max_tokens}
        if request.param == "whole":
            return Message.model_validate(messages.create(**fields).to_dict())
        with messages.stream(**fields) as stream:
            raw = [event for event in stream if event.type.startswith(("message_", "content_block_"))]
            for event in raw:
                EVENT.validate_python(event.to_dict(warnings=False))
            assert [event.type for event in raw[-3:]] == [
                "content_block_stop",
                "message_delta",
                "message_stop",
            ]
            return stream.get_final_message()

    return answer


def test_it_answers_as_a_chat_does_and_bills_the_caller(space, client, ask):
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    message = ask(FRANCE, SMOLLM, system=system, extra_body=GREEDY)
    assert [lease.visitor for lease in space.new()] == ["ann"]
    chat = client.chat.completions.create(
        model=SMOLLM, messages=[{"role": "system", "content": "Be brief."}, *FRANCE], temperature=0
    )
    ((text, stop_reason),) = [(block.text, message.stop_reason) for block in message.content]
    assert "Paris" in text
    assert (text, stop_reason) == (chat.choices[0].message.content, "end_turn")
    usage = message.usage
    assert usage.input_tokens + usage.cache_read_input_tokens == chat.usage.prompt_tokens
    assert usage.output_tokens == chat.usage.completion_tokens


def test_the_model_thinks_only_when_asked(ask):
    thought, text = ask(HELLO, thinking=THINKING).content
    assert (thought.thinking, bool(thought.signature), text.text) == (REASONING, True, ANSWER)
    assert [block.type for block in ask(HELLO, max_tokens=16).content] == ["text"]
    assert ask(HELLO, thinking={"type": "enabled", "budget_tokens": 2}).content[0].thinking == "Let me"
    assert [block.text for block in ask(HELLO, thinking={**THINKING, "display": "omitted"}).content] == [
        ANSWER
    ]


def test_a_tool_round_trip(ask):
    history = [{"role": "user", "content": "How is the weather?"}]
    first = ask(history, tools=[WEATHER, CLOCK], thinking=THINKING)
    text, use = first.content
    assert (first.stop_reason, text.text, use.name, use.input) == (
        "tool_use",
        "One moment.",
        "weather",
        ARGUMENTS,
    )
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "Sunny"}
    history += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    assert ask(history, tools=[WEATHER, CLOCK], thinking=THINKING).content[-1].text == ANSWER


@pytest.mark.parametrize("stream", [False, True])
def test_the_clients_agent_loop_does_without_its_thread(space, shared_messages_client, stream):
    cities = []

    @anthropic.beta_tool
    def weather(city: str) -> str:
        """The weather in a city."""
        cities.append(city)
        return "Sunny"

    beta = shared_messages_client.with_options(default_headers={"X-IP-Token": space.token("ann")}).beta
    asked = [{"role": "user", "content": "How is the weather?"}]
    loop = beta.messages.tool_runner(
        model="parrot", max_tokens=64, tools=[weather], messages=asked, stream=stream
    )
    assert (loop.until_done().content[-1].text, cities) == (ANSWER, [ARGUMENTS["city"]])


def test_a_choice_forces_a_call(ask):
    choice = {"type": "tool", "name": "clock"}
    message = ask(HELLO, max_tokens=128, tools=[WEATHER, CLOCK], tool_choice=choice, extra_body=GREEDY)
    assert [(use.name, use.input) for use in message.content] == [("clock", {})]


def test_the_clients_helpers_parse_structured_output(messages):
    fields = {"model": "parrot", "messages": HELLO, "max_tokens": 64, "output_format": Capital}
    with messages.stream(**fields, extra_body=GREEDY) as stream:
        parsed = stream.get_final_message().parsed_output
    assert isinstance(parsed, Capital)
    assert parsed == messages.parse(**fields, extra_body=GREEDY).parsed_output


def test_it_says_why_it_stopped(ask):
    def ending(**fields):
        message = ask(FOREVER, **fields)
        return message.content[0].text, message.stop_reason, message.stop_sequence

    assert ending(max_tokens=3) == ("On and on", "max_tokens", None)
    assert ending(stop_sequences=[" on"]) == ("On and", "stop_sequence", " on")
    assert ending(max_tokens=0) == ("", "max_tokens", None)


def test_it_goes_on_from_a_last_message_of_the_assistant(messages):
    begun = [*FRANCE, {"role": "assistant", "content": "The capital of France is"}]
    message = messages.create(model=SMOLLM, messages=begun, max_tokens=2, extra_body=GREEDY)
    assert message.content[0].text == " Paris."


def test_neighbouring_messages_of_one_role_are_one_turn(messages):
    def answer(*turns):
        message = messages.create(model=SMOLLM, messages=[*FRANCE, *turns], max_tokens=2, extra_body=GREEDY)
        return message.content[0].text, message.usage.input_tokens + message.usage.cache_read_input_tokens

    blocks = [{"type": "text", "text": text} for text in ("Well.", "The capital of France is")]
    empty = {"role": "assistant", "content": ""}
    apart = [{"role": "assistant", "content": [block]} for block in blocks]
    assert answer(*apart, empty) == answer({"role": "assistant", "content": blocks})


def test_callers_with_different_keys_share_no_cache(messages):
    def cached(key):
        secret, headers = [{"role": "user", "content": "A secret. " * 8}], {"x-api-key": key}
        message = messages.create(model="parrot", messages=secret, max_tokens=1, extra_headers=headers)
        return message.usage.cache_read_input_tokens > 40

    assert [cached("one"), cached("another"), cached("one")] == [False, False, True]


def test_other_refusals_have_anthropics_shape(space, http, messages):
    def refusal(kind, **fields):
        with pytest.raises(kind) as refused:
            messages.create(
                **{"model": "parrot", "messages": HELLO, "max_tokens": 1, "stream": True} | fields
            )
        assert refused.value.body["type"] == "error"
        return refused.value.body["error"]["type"]

    assert refusal(anthropic.NotFoundError, model="gpt") == "not_found_error"
    space.configure(quota=0)
    assert refusal(anthropic.RateLimitError) == "rate_limit_error"
    large = http.post("/v1/messages", json={"system": " " * MAX_BODY_BYTES})
    assert (large.status_code, large.json()["error"]["type"]) == (413, "request_too_large")
    doubled = http.post("/v1/v1/messages", json={}).json()
    assert (doubled["type"], "Anthropic's does not" in doubled["error"]["message"]) == ("error", True)


def saying(block):
    return [{"role": "user", "content": [block]}]


def shaped(schema):
    return {"format": {"type": "json_schema", "schema": schema}}


MISTAKES = [
    ("messages", [], "messages"),
    ("messages", [{"role": "tool", "content": "Hi"}], "messages.0.role"),
    ("messages", [{"role": "user", "content": "Too long. " * 1000}], "messages"),
    ("messages", saying({"type": "text"}), "messages.0.content.0.text.text"),
    ("messages", saying({"type": "tool_use", "id": "1", "name": "clock"}), "messages.0: a tool_use block"),
    ("messages", saying({"type": "image", "source": {"type": "file", "file_id": "1"}}), "stores nothing"),
    ("messages", saying({"type": "document", "source": {"type": "base64", "data": ""}}), "Send a PDF as"),
    ("system", [{"type": "image"}], "system.0.type"),
    ("max_tokens", -5, "max_tokens"),
    ("top_k", "many", "top_k"),
    ("stop_sequences", ["a"] * (limits.MAX_STOP_STRINGS + 1), "stop_sequences"),
    ("thinking", {"type": "enabled", "budget_tokens": -5}, "thinking.budget_tokens"),
    ("tools", [{"name": "clock"}], "tools.0.input_schema"),
    ("tools", [{"type": "web_search_20250305", "name": "web_search"}], "tools.0: only tools with"),
    ("tool_choice", {"type": "any"}, "tool_choice"),
    ("tool_choice", {"type": "tool"}, "tool_choice"),
    ("output_config", {"effort": "<|user|>"}, "output_config.effort"),
    ("output_config", shaped({"type": "array", "uniqueItems": True}), "output_config.format"),
    ("output_format", shaped({"type": "nonsense"})["format"], "output_format"),
    ("container", "container_1", "stores nothing"),
    ("mcp_servers", [{"name": "tools"}], "mcp_servers"),
    ("logprobs", True, "logprobs"),
]


@pytest.mark.parametrize(("field", "value", "words"), MISTAKES, ids=[words for *_, words in MISTAKES])
def test_a_bad_request_is_a_400_that_names_its_field(space, messages, field, value, words):
    with pytest.raises(anthropic.BadRequestError) as refused:
        messages.create(model=SMOLLM, messages=HELLO, max_tokens=1, stream=True, extra_body={field: value})
    error = refused.value.body["error"]
    assert error["type"] == "invalid_request_error"
    assert error["message"].startswith(field)
    assert words in error["message"]
    assert not space.new()


def test_a_coding_agents_extras_pass_and_its_tokens_can_be_counted(space, shared_messages_client):
    beta = shared_messages_client.with_options(default_headers={"X-IP-Token": space.token("ann")}).beta
    cached = {"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}
    sent = {"model": "parrot", "system": [cached], "messages": [{"role": "user", "content": [cached]}]}
    with pytest.raises(anthropic.NotFoundError, match="no such route"):
        beta.messages.count_tokens(**sent)
    count = beta.messages.create(**sent, max_tokens=0).usage.input_tokens
    assert not space.new()
    message = beta.messages.create(**sent, max_tokens=64, betas=["some-beta"], metadata={"user_id": "ann"})
    assert message.content[-1].text == ANSWER
    assert message.usage.input_tokens + message.usage.cache_read_input_tokens == count
