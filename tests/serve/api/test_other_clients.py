"""Requests as Hugging Face's client, and the clients of other servers, write them."""

import asyncio
import json
import re

import jsonschema
import pytest
from huggingface_hub import AsyncInferenceClient, InferenceClient

from tests.support.parrot import ANSWER, REASONING
from tests.support.serving import CITY, FOREVER, FRANCE, HELLO, TOOLS, joined
from tests.support.tiny import SMOLLM

# OpenAI's client says so of /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

# As in the docs of InferenceClient, it has no type. No model would write it unasked.
CODE = {"properties": {"z": {"const": 7}}, "required": ["z"], "additionalProperties": False}


@pytest.fixture
def hub(space):
    with InferenceClient(base_url=space.url, api_key="unused") as client:
        yield client


@pytest.fixture
def parrot(client):
    def answer(messages, **fields):
        reply = client.chat.completions.create(model="parrot", messages=messages, extra_body=fields)
        return reply.choices[0]

    return answer


def test_the_hubs_client_needs_no_model_name(space, hub):
    ask = {"messages": FRANCE, "temperature": 0, "max_tokens": 2}
    with InferenceClient(f"{space.url}/v1", token="unused") as by_url:
        assert by_url.chat_completion(**ask).choices[0].message.content == "The capital"
    assert joined(hub.chat.completions.create(model="tgi", stream=True, **ask)) == "The capital"

    async def named():
        async with AsyncInferenceClient(base_url=space.url, api_key="unused") as client:
            return joined([c async for c in await client.chat_completion(HELLO, model="parrot", stream=True)])

    assert asyncio.run(named()) == ANSWER


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ({"type": "json_schema", "json_schema": {"name": "it", "schema": CODE, "strict": True}}, '{"z": 7}'),
        ({"type": "json", "value": CODE}, '{"z": 7}'),
        ({"type": "regex", "value": "z{3}"}, "zzz"),
    ],
    ids=["json_schema", "json", "regex"],
)
def test_the_hubs_client_has_its_format_enforced(hub, shape, expected):
    reply = hub.chat_completion(FOREVER, model="parrot", response_format=shape, max_tokens=64, temperature=0)
    assert reply.choices[0].message.content == expected


def test_the_hubs_client_forces_a_call_and_sends_it_back(hub):
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    forced = {"function": {"name": "weather"}}
    message = hub.chat_completion(messages, tools=TOOLS, tool_choice=forced, temperature=0).choices[0].message
    (call,) = message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), CITY)
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
    assert hub.chat_completion(messages, tools=TOOLS, max_tokens=1).usage.completion_tokens == 1


def test_a_json_schema_without_a_schema_is_any_object(parrot):
    shape = {"type": "json_schema", "json_schema": {"name": "it"}}
    reply = parrot(FOREVER, response_format=shape, thinking_token_budget=0, max_tokens=8, temperature=0)
    assert reply.message.content[0] == "{"


def test_other_spellings_reach_the_engine(parrot):
    assert re.fullmatch("[xy]{4}", parrot(FOREVER, guided_regex="[xy]{4}", temperature=0).message.content)
    assert parrot(FOREVER, num_predict=3, num_keep=24, stop="").message.content == "On and on"
    assert parrot(FOREVER, max_tokens=-1, stop_sequences=["", " on"]).message.content == "On and"


def test_reasoning_is_switched_as_other_servers_do_it(parrot):
    assert not hasattr(parrot(HELLO, thinking={"type": "disabled"}, max_tokens=16).message, "reasoning")
    cut = parrot(HELLO, thinking={"type": "enabled", "budget_tokens": 2}, max_tokens=16)
    assert cut.message.reasoning == "Let me"
    assert parrot(HELLO, reasoning={"effort": "low"}).message.reasoning == REASONING
    hidden = parrot(HELLO, reasoning={"exclude": True}).message
    assert (hidden.content, hasattr(hidden, "reasoning")) == (ANSWER, False)


def test_no_new_tokens_takes_no_lease(space, client):
    ask = {"model": "parrot", "messages": HELLO, "n": 2}
    whole = client.chat.completions.create(max_tokens=0, **ask)
    assert [(c.message.content, c.finish_reason) for c in whole.choices] == [("", "length")] * 2
    assert whole.usage.total_tokens == whole.usage.prompt_tokens > 0
    chunks = client.chat.completions.create(max_completion_tokens=0, stream=True, **ask)
    assert [(c.choices[0].delta.content, c.choices[0].finish_reason) for c in chunks] == [
        (None, "length")
    ] * 2
    assert not space.new()


def test_no_new_tokens_still_scores_the_prompt(client):
    ask = {"model": SMOLLM, "prompt": "One, two,", "echo": True, "logprobs": 1}
    (alone,) = client.completions.create(max_tokens=0, **ask).choices
    (longer,) = client.completions.create(max_tokens=1, **ask).choices
    assert (alone.text, alone.logprobs.tokens) == ("One, two,", longer.logprobs.tokens[:-1])
    assert alone.logprobs.token_logprobs[1:] == pytest.approx(longer.logprobs.token_logprobs[1:-1], abs=1e-3)
