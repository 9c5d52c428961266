"""Large bodies and replies, which are read and written a little at a time."""

import asyncio
import gc
import json
import threading
from dataclasses import asdict

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.testclient import TestClient

from lazyengine import LLM, Logprob, SamplingParams, limits
from lazyengine.serve.api import app, completions, json_body, middleware
from lazyengine.serve.api.errors import HttpError
from lazyengine.serve.api.json_body import MAX_ARRAYS, MAX_PARTS, encode_in_pieces, limit_parts, parse_object
from tests.support.serving import FOREVER
from tests.support.waiting import eventually

TEXT = st.text('"\\[]{}:,é🙂u')
VALUES = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner),
    max_leaves=12,
)
SCORED = {"prompt": "ab" * 40, "n": 32, "max_tokens": 1, "prompt_logprobs": 20}
SAMPLED = {"n": 2, "max_tokens": 20, "ignore_eos": True, "seed": 1, "logprobs": 20}


def lazily(value):
    if isinstance(value, dict):
        return {key: lazily(item) for key, item in value.items()}
    return (lazily(item) for item in value) if isinstance(value, list) else value


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.dictionaries(TEXT, VALUES, max_size=4))
def test_both_directions_agree_with_the_standard_library(fields):
    text = json.dumps(fields, separators=(",", ":"))
    assert b"".join(encode_in_pieces(lazily(fields))) == text.encode()
    assert parse_object(text.encode()) == fields
    with pytest.raises(HttpError, match=r"^deep is nested"):
        parse_object(f'{{"before": {text}, "deep": {"[" * json_body.MAX_DEPTH}'.encode())


def test_a_long_list_comes_in_pieces():
    reply = {"tokens": list(range(100_000))}
    pieces = list(encode_in_pieces(reply))
    assert len(pieces) > 5
    assert json.loads(b"".join(pieces)) == reply


def test_the_longest_conversation_passes_and_more_is_refused():
    message = {"role": "user", "name": "ann", "content": [{"type": "text", "text": '"[{' * 20}]}
    fields = {"messages": [message] * limits.MAX_MESSAGES, "seed": 10**4000}
    assert parse_object(b"\xef\xbb\xbf" + json.dumps(fields).encode()) == fields
    limit_parts(fields)
    with pytest.raises(HttpError, match=r"^metadata takes the request over its limit of 1,048,576 arrays"):
        parse_object(json.dumps({"model": "it", "metadata": [[]] * MAX_ARRAYS}).encode())
    for part in ([], {}, ""):
        with pytest.raises(HttpError, match=r"^metadata takes the request over its limit of 393,216"):
            limit_parts({"model": "it", "metadata": [part] * MAX_PARTS})


@pytest.mark.parametrize("number", [10**18, 1 / 3, 2**1023], ids=["integer", "float", "long"])
def test_numbers_pass_if_they_could_fit_a_prompt_or_are_token_ids_or_are_ignored(number):
    def body(count):
        numbers = {"enum": [number] * count}
        return {"prompt": [[7] * 100], "metadata": numbers, "tools": [{"parameters": numbers}]}

    most = limits.MAX_PROMPT_BYTES // len(f"{number},")
    limit_parts(body(most))
    with pytest.raises(HttpError, match=r"^tools takes the request over its limit of 2,097,152 bytes"):
        limit_parts(body(most + 1))


@pytest.fixture(scope="module")
def api(models):
    return app.build_api([LLM(str(models / "parrot"))])


async def post(api, fields):
    async with httpx.AsyncClient(transport=httpx.ASGITransport(api), base_url="http://127.0.0.1") as client:
        route = "/v1/chat/completions" if "messages" in fields else "/v1/completions"
        return await client.post(route, json=fields)


UNREAD = {
    "arrays": "[" + "[]," * 400_000 + "0]",
    "objects": "[" + "{}," * 400_000 + "0]",
    "strings": "[" + '"",' * 400_000 + "0]",
    "numbers": "[" + f"{10**4000}," * 600 + "0]",
    "overflow": "1e999",
}


@pytest.mark.parametrize("value", UNREAD.values(), ids=UNREAD)
def test_a_chat_takes_parts_that_would_be_too_many_to_translate(api, value):
    def send(route):
        body = '{"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "chat_template_kwargs": '
        headers = {"Content-Type": "application/json"}
        return TestClient(api).post(route, content=f'{body}{{"x": {value}}}}}', headers=headers)

    assert send("/v1/chat/completions").status_code == 200
    for route in ("/v1/messages", "/v1/responses"):
        assert (refused := send(route)).status_code == 400
        assert refused.json()["error"]["message"].startswith("chat_template_kwargs ")


def test_a_body_may_be_nested_201_deep(api):
    fields = {"prompt": "a", "max_tokens": 1, "metadata": json.loads("[" * 200 + "]" * 200)}
    assert asyncio.run(post(api, fields)).status_code == 200


@pytest.mark.parametrize(("field", "item"), [("messages", {}), ("tools", {}), ("prompt", "")])
def test_a_list_that_is_far_too_long_is_refused_by_its_length(api, field, item):
    fields = {} if field == "prompt" else {"messages": FOREVER}
    error = asyncio.run(post(api, {**fields, field: [item] * 100_000})).json()["error"]
    assert error["param"] == field
    assert "100000" in error["message"].replace(",", "")


def test_the_collector_skips_older_objects_only_while_the_server_runs(api):
    older = []
    with TestClient(api):
        assert not any(each is older for each in gc.get_objects())
    assert any(each is older for each in gc.get_objects())


def test_each_answer_repeats_its_prompts_scores(api):
    choices = asyncio.run(post(api, {**SCORED, "prompt": ["abc", "defg"], "n": 2})).json()["choices"]
    scores = [choice["prompt_logprobs"] for choice in choices]
    assert [len(rows) for rows in scores] == [3, 3, 4, 4]
    assert scores[0] == scores[1]
    assert scores[2][0] is None
    assert {tuple(entry) for entry in scores[2][1].values()} == {("logprob", "rank", "decoded_token")}


def live_logprobs():
    return sum(type(each) is Logprob for each in gc.get_objects())


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_keeps_no_object_for_each_log_probability(api, monkeypatch, stream):
    alive, usage = [], completions._usage
    monkeypatch.setattr(
        completions, "_usage", lambda outputs: alive.append(live_logprobs()) or usage(outputs)
    )
    more = {"stream": True, "stream_options": {"include_usage": True}} if stream else {"echo": True}
    before = live_logprobs()
    reply = asyncio.run(post(api, {"prompt": "ab" * 20, **SAMPLED, **more}))
    assert reply.status_code == 200
    (at_the_end,) = alive
    assert at_the_end - before < 100  # of over 800


def test_a_whole_reply_has_the_log_probabilities_that_the_engine_gave(api, models):
    params = SamplingParams(**SAMPLED, prompt_logprobs=20)
    (output,) = LLM(str(models / "parrot")).generate("abc", params, use_tqdm=False)
    reply = asyncio.run(post(api, {"prompt": "abc", **SAMPLED, "echo": True, "prompt_logprobs": 20})).json()
    scores = [row and {str(t): asdict(entry) for t, entry in row.items()} for row in output.prompt_logprobs]
    for choice, answer in zip(reply["choices"], output.outputs, strict=True):
        assert choice["prompt_logprobs"] == scores
        rows = zip(
            [*output.prompt_token_ids, *answer.token_ids],
            [*output.prompt_logprobs, *answer.logprobs],
            strict=True,
        )
        assert choice["logprobs"]["token_logprobs"] == [row and row[token].logprob for token, row in rows]


@pytest.mark.parametrize(
    ("fields", "blamed"),
    [
        ({"prompt": "a", **SAMPLED}, "logprobs"),
        ({"prompt": ["ab" * 8] * 2, "max_tokens": 0, "prompt_logprobs": 20}, "prompt_logprobs"),
        ({"prompt": "ab" * 20, "max_tokens": 0, "echo": True, "logprobs": 20}, "logprobs"),
        ({"messages": FOREVER, "logprobs": True, "top_logprobs": 20}, "top_logprobs"),
    ],
)
def test_a_reply_with_too_many_log_probabilities_is_refused_by_its_field(api, monkeypatch, fields, blamed):
    monkeypatch.setattr(limits, "MAX_REPLY_LOGPROBS", 500)
    reply = asyncio.run(post(api, fields))
    assert reply.status_code == 400
    error = reply.json()["error"]
    assert error["param"] == blamed
    assert error["message"].startswith(f"{blamed} takes the reply over its limit of 500")


@pytest.fixture
def never_read(api, monkeypatch):
    """Posts as a client whose connection is full. Returns once the server has hung up and freed its place."""
    monkeypatch.setattr(limits, "SLOW_READER_S", 0.2)
    monkeypatch.setattr(middleware, "MAX_OPEN_REQUESTS", 1)
    sent = []

    async def stall(message):
        sent.append(message["type"])
        if message["type"] == "http.response.body":
            await asyncio.Event().wait()

    async def call(fields):
        inbox = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": json.dumps(fields).encode()})
        scope = {"type": "http", "method": "POST", "path": "/v1/completions", "query_string": b""}
        await api({**scope, "headers": [(b"content-type", b"application/json")]}, inbox.get, stall)
        assert sent == ["http.response.start", "http.response.body"]
        assert (await post(api, {"prompt": "a", "max_tokens": 0})).status_code == 200

    return lambda fields: asyncio.run(call(fields))


def test_a_reply_is_built_only_as_it_is_read(never_read, monkeypatch):
    built = []
    end = completions._CompletionFormatter._end

    def counted_end(self, answer):
        built.append(bool(answer.token_ids))
        return end(self, answer)

    monkeypatch.setattr(completions._CompletionFormatter, "_end", counted_end)
    never_read(SCORED)
    assert sum(built) == 1


def test_a_stream_that_is_never_read_is_ended(never_read):
    never_read({"prompt": "<|forever|>", "n": 4, "max_tokens": None, "ignore_eos": True, "stream": True})
    eventually(lambda: all(thread.name != "astream" for thread in threading.enumerate()))
