"""Large bodies and replies, which are read and written a little at a time."""

import asyncio
import json

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lazyengine import LLM, limits
from lazyengine.frontend import async_stream
from lazyengine.serve.openai import app, json_body, middleware, responses
from lazyengine.serve.openai.errors import HttpError
from lazyengine.serve.openai.json_body import MAX_CONTAINERS, MAX_STRINGS, encode_in_pieces, parse_object

TEXT = st.text('"\\[]{}:,é🙂u')
VALUES = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner),
    max_leaves=12,
)
SCORED = {"prompt": "ab" * 40, "n": 32, "max_tokens": 1, "prompt_logprobs": 20}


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
    for items in ([[]] * MAX_CONTAINERS, [""] * MAX_STRINGS):
        with pytest.raises(HttpError, match=r"^metadata takes the request over its limit"):
            parse_object(json.dumps({"model": "it", "metadata": items}).encode())


@pytest.fixture(scope="module")
def api(models):
    return app.build_api([LLM(str(models / "parrot"))])


async def post(api, fields):
    async with httpx.AsyncClient(transport=httpx.ASGITransport(api), base_url="http://127.0.0.1") as client:
        return await client.post("/v1/completions", json=fields)


def test_each_answer_repeats_its_prompts_scores(api):
    choices = asyncio.run(post(api, {**SCORED, "prompt": ["abc", "defg"], "n": 2})).json()["choices"]
    scores = [choice["prompt_logprobs"] for choice in choices]
    assert [len(rows) for rows in scores] == [3, 3, 4, 4]
    assert scores[0] == scores[1]
    assert scores[2][0] is None
    assert {tuple(entry) for entry in scores[2][1].values()} == {("logprob", "rank", "decoded_token")}


def test_a_reply_is_built_only_as_it_is_read_and_a_stalled_reader_is_dropped(api, monkeypatch):
    built = []
    sent = []
    end = responses._CompletionFormatter._end
    monkeypatch.setattr(responses._CompletionFormatter, "_end", lambda *args: built.append(1) or end(*args))
    monkeypatch.setattr(async_stream, "SLOW_READER_S", 0.2)
    monkeypatch.setattr(middleware, "MAX_OPEN_REQUESTS", 1)

    async def never_read(message):
        sent.append(message["type"])
        if message["type"] == "http.response.body":
            await asyncio.Event().wait()

    async def stall():
        inbox = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": json.dumps(SCORED).encode()})
        scope = {"type": "http", "method": "POST", "path": "/v1/completions", "query_string": b""}
        await api({**scope, "headers": [(b"content-type", b"application/json")]}, inbox.get, never_read)

    asyncio.run(stall())
    assert (sent, len(built)) == (["http.response.start", "http.response.body"], 1)
    assert asyncio.run(post(api, {"prompt": "a", "max_tokens": 1})).status_code == 200
