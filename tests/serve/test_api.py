"""The real `openai` client against one real server under the simulator."""

import asyncio
import contextlib
import json
import os
import selectors
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import jsonschema
import openai
import psutil
import pytest
from mcp import ClientSession
from mcp.client.streamable_http import streamable_http_client
from transformers import AutoTokenizer

from lazyengine import limits
from lazyengine.serve.openai.middleware import MAX_BODY_BYTES
from lazyengine.testing import run_space
from tests.support.parrot import ANSWER, ARGUMENTS, REASONING
from tests.support.serving import FOREVER, HELLO, crowd, eventually, examples
from tests.support.tiny import SMOLLM

# OpenAI's client says so of /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

OPEN_REQUESTS = 72  # lower than the real limit, which costs seconds to fill
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 12}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "clock"}},
]
STRICT = {"type": "function", "function": {**TOOLS[0]["function"], "strict": True}}


@pytest.fixture(scope="module")
def server(models):
    app = shutil.copy(Path(__file__).with_name("space.py"), models)
    env = {"LAZYENGINE_DEVICE": "cpu", "SMOL": SMOLLM, "OPEN_REQUESTS": str(OPEN_REQUESTS)}
    with run_space(app, env=env) as space:
        yield space


@pytest.fixture
def space(server):
    """The server, with `new()` for the leases of this test."""
    before = len(server.leases())
    server.new = lambda: server.leases()[before:]
    yield server
    server.configure(cold=False, slots=None, quota=None, token_lifetime=None, kill_after=None)
    eventually(lambda: all(lease.outcome for lease in server.new()))


@pytest.fixture(scope="module")
def shared_client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture
def visitor(space, shared_client):
    return lambda name: shared_client.with_options(default_headers={"X-IP-Token": space.token(name)})


@pytest.fixture
def client(visitor):
    return visitor("ann")


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=server.url, timeout=120) as client:
        yield client


@contextlib.contextmanager
def posted(space, **fields):
    """A chat request on a connection of its own, which is dropped on exit."""
    body, url = json.dumps({"model": "parrot", **fields}), httpx.URL(space.url)
    head = f"Host: {url.host}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    with socket.create_connection((url.host, url.port), timeout=120) as connection:
        connection.sendall(f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        yield connection


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}


def joined(chunks, field="content", index=0):
    deltas = (choice.delta for chunk in chunks for choice in chunk.choices if choice.index == index)
    return "".join(getattr(delta, field, None) or "" for delta in deltas)


def test_a_chat_is_the_same_streamed_and_the_second_is_cached(client):
    ask = {"model": SMOLLM, "messages": FRANCE, "temperature": 0, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**ask)
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason) == ("The capital of France is Paris.", "stop")
    type(whole).model_validate(whole.to_dict())

    *chunks, last = client.chat.completions.create(**ask, stream=True, stream_options={"include_usage": True})
    assert joined(chunks) == choice.message.content
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    scores = [score for c in chunks if c.choices[0].logprobs for score in c.choices[0].logprobs.content]
    assert [s.logprob for s in scores] == pytest.approx(
        [s.logprob for s in choice.logprobs.content], abs=1e-3
    )
    assert all(len(s.top_logprobs) == 2 and s.top_logprobs[0].token == s.token for s in scores)
    assert last.usage.completion_tokens == whole.usage.completion_tokens == len(scores)
    assert whole.usage.prompt_tokens_details.cached_tokens == 0
    assert last.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1


def test_completions_take_batches_ids_and_n(client, http):
    texts = ["The capital of France is", "One, two, three,"]
    ids = [http.post("/tokenize", json={"prompt": text}).json()["tokens"] for text in texts]
    ask = {"model": SMOLLM, "max_tokens": 3, "temperature": 0, "n": 2}
    whole = client.completions.create(prompt=texts, **ask)
    assert [(c.index, c.finish_reason) for c in whole.choices] == [(i, "length") for i in range(4)]
    assert "Paris" in whole.choices[1].text
    assert whole.choices[2].text.startswith(" four")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (sum(map(len, ids)), 12)
    streamed = [""] * 4
    for chunk in client.completions.create(prompt=ids, stream=True, **ask):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == [choice.text for choice in whole.choices]


def test_echo_scores_the_prompt_as_evaluation_harnesses_ask(client):
    ask = {"model": SMOLLM, "temperature": 0, "logprobs": 1}
    (first,) = client.completions.create(prompt="One, two,", max_tokens=2, **ask).choices
    (echo,) = client.completions.create(
        prompt=f"One, two,{first.text}", max_tokens=1, echo=True, **ask
    ).choices
    scores = echo.logprobs
    assert scores.token_logprobs[0] is None
    assert scores.token_logprobs[-3:-1] == pytest.approx(first.logprobs.token_logprobs, abs=1e-3)
    scored = client.completions.create(
        prompt="One, two,", extra_body={"prompt_logprobs": 0}, max_tokens=1, **ask
    )
    _, *ranked = scored.choices[0].prompt_logprobs
    expected = pytest.approx(scores.token_logprobs[1 : 1 + len(ranked)], abs=1e-3)
    assert [entry["logprob"] for score in ranked for entry in score.values()] == expected
    assert all(echo.text.startswith(t, at) for t, at in zip(scores.tokens, scores.text_offset, strict=True))


def test_echo_gives_what_is_left_of_a_truncated_prompt(client):
    extra = {"truncate_prompt_tokens": 2, "add_special_tokens": True}
    (echo,) = client.completions.create(
        model="parrot", prompt="Go on and on", max_tokens=1, echo=True, logprobs=False, extra_body=extra
    ).choices
    assert not echo.text.startswith("Go")
    assert echo.logprobs is None


def test_sampling_fields_reach_the_engine(client, http):
    def answer(**fields):
        return client.chat.completions.create(model="parrot", messages=FOREVER, **fields).choices[0]

    stopped = answer(stop=" on")
    assert (stopped.message.content, stopped.stop_reason) == ("On and", " on")
    assert answer(max_completion_tokens=3).message.content == "On and on"
    assert answer(extra_body={"max_time": 0.05}).stop_reason == "max_time"
    (z,) = http.post("/tokenize", json={"model": "parrot", "prompt": "z"}).json()["tokens"]
    assert answer(max_tokens=3, logit_bias={str(z): 100}).message.content == "zzz"
    assert answer(extra_body={"structured_outputs": {"regex": "[xy]{4}"}}).message.content.strip("xy") == ""
    drawn = [answer(max_tokens=8, temperature=100, seed=seed).message.content for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2]
    assert answer(max_tokens=3, temperature=100, extra_body={"top_k": 1}).message.content == "On and on"
    assert answer(max_tokens=3, temperature=100, top_p=0).message.content == "On and on"
    idle = {"store": False, "audio": None, "best_of": 1, "tools": [], "stop": [], "functions": []}
    idle |= {"prompt_cache_retention": "24h", "verbosity": "medium", "add_special_tokens": False}
    assert answer(max_tokens=1, extra_body=idle).message.content == "On"


def test_reasoning_is_apart_from_the_answer(client):
    ask = {"model": "parrot", "messages": HELLO}
    message = client.chat.completions.create(**ask).choices[0].message
    assert (message.reasoning, message.content) == (REASONING, ANSWER)
    chunks = list(client.chat.completions.create(**ask, n=2, stream=True))
    assert [(joined(chunks, "reasoning", i), joined(chunks, index=i)) for i in (0, 1)] == [
        (REASONING, ANSWER)
    ] * 2
    muted = client.chat.completions.create(**ask, reasoning_effort="none", max_tokens=16).choices[0].message
    assert not hasattr(muted, "reasoning")
    cut = client.chat.completions.create(**ask, max_tokens=16, extra_body={"thinking_token_budget": 2})
    assert cut.choices[0].message.reasoning == "Let me"


def test_a_forced_tool_call_and_its_result(client):
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    forced = {"type": "function", "function": {"name": "weather"}}
    ask = {"model": SMOLLM, "tools": TOOLS, "temperature": 0}
    (choice,) = client.chat.completions.create(messages=messages, tool_choice=forced, **ask).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name, choice.message.content) == (
        "tool_calls",
        "weather",
        None,
    )
    jsonschema.validate(json.loads(call.function.arguments), CITY)
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
    assert client.chat.completions.create(messages=messages, max_tokens=1, **ask).usage.completion_tokens == 1


def test_the_clients_own_accumulator_reads_a_streamed_tool_call(client):
    messages = [{"role": "user", "content": "How is the weather?"}]
    with client.chat.completions.stream(model="parrot", messages=messages, tools=[STRICT]) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "One moment.")
    assert (call.function.name, call.function.parsed_arguments) == ("weather", ARGUMENTS)


def test_100_of_100_sampled_answers_fit_the_schema(client):
    fields = [{"type": "string", "maxLength": 4}, {"type": "integer", "minimum": 1, "maximum": 30}]
    schema = {"type": "array", "prefixItems": fields, "items": False, "minItems": 2}
    asked = {"response_format": schema_format(schema)}
    choices = client.completions.create(
        model=SMOLLM, prompt="Pet:", temperature=1, n=100, max_tokens=None, extra_body=asked
    ).choices
    assert [choice.finish_reason for choice in choices] == ["stop"] * 100
    for choice in choices:
        jsonschema.validate(json.loads(choice.text), schema)
    assert len({choice.text for choice in choices}) > 20


def test_the_small_routes_take_no_lease(space, client, http):
    assert [(m.id, m.max_model_len) for m in client.models.list()] == [(SMOLLM, 1024), ("parrot", 32768)]
    assert client.models.retrieve(SMOLLM).id == SMOLLM
    assert http.get("/v1/models/").json() == http.get("/v1/models").json()
    expected = AutoTokenizer.from_pretrained(SMOLLM).apply_chat_template(FRANCE, add_generation_prompt=True)
    counted = http.post("/tokenize", json={"messages": FRANCE}).json()
    assert counted == {
        "tokens": expected["input_ids"],
        "count": len(expected["input_ids"]),
        "max_model_len": 1024,
    }
    tokens = http.post("/tokenize", json={"prompt": "Ünï 🙂", "add_special_tokens": False}).json()["tokens"]
    assert http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": "Ünï 🙂"}
    assert http.post("/detokenize", json={"tokens": [10**9]}).json()["error"]["param"] == "tokens"
    assert http.get("/version").json()["version"]
    assert http.get("/health").status_code == 200
    assert "gradio" in http.get("/").text
    assert not space.new()


MISTAKES = [
    ("temperature", -1),
    ("temperature", "warm"),
    ("top_p", 2),
    ("n", limits.MAX_N + 1),
    ("max_tokens", 0),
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
    ("sampling", {}),
    ("temprature", 1),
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
        ("/v1/chat/completions", "guided_json", "Use structured_outputs."),
        ("/v1/chat/completions", "temprature", "Did you mean temperature?"),
        ("/v1/completions", "functions", "Leave it out."),
        ("/v1/responses", "input", "/v1/chat/completions"),
        ("/chat/completions", "messages", "ends in /v1"),
    ):
        assert words in http.post(path, json={field: 1}).json()["error"]["message"]


def test_other_refusals_have_their_own_status(space, client, http):
    with pytest.raises(openai.NotFoundError, match="parrot") as refused:
        client.chat.completions.create(model="gpt", messages=HELLO)
    assert refused.value.code == "model_not_found"
    with pytest.raises(openai.NotFoundError):
        client.embeddings.create(model=SMOLLM, input="Hi")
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
    assert not space.new()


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


def test_concurrent_callers_each_pay_for_their_own_lease(space, visitor):
    ask = {"model": "parrot", "messages": FOREVER, "stream": True}
    with visitor("ann").chat.completions.create(**ask), visitor("bob").chat.completions.create(**ask):
        assert [(lease.visitor, lease.outcome) for lease in space.new()][-1] == ("bob", None)
        assert {lease.visitor for lease in space.new() if lease.outcome is None} == {"ann", "bob"}


def test_an_authors_routes_bill_the_caller(space, http):
    def call(name):
        return http.get(f"/own/{name}", headers={"X-IP-Token": space.token(name)})

    names = ["async", "decorated", "sync"]
    with ThreadPoolExecutor(3) as pool:
        assert [response.json() for response in pool.map(call, names)] == [ANSWER] * 3
    assert sorted(lease.visitor for lease in space.new()) == names
    space.configure(quota=0)
    assert [call(name).status_code for name in ("async", "sync")] == [429, 429]


def test_the_mcp_tool_bills_its_caller(space):
    async def call():
        async with (
            httpx.AsyncClient(headers={"X-IP-Token": space.token("agent")}, timeout=120) as http,
            streamable_http_client(f"{space.url}/gradio_api/mcp/", http_client=http) as (read, write, _),
            ClientSession(read, write) as session,
        ):
            await session.initialize()
            assert [tool.name for tool in (await session.list_tools()).tools] == ["chat"]
            return [await session.call_tool("chat", {"message": "Hi", "model": m}) for m in ("parrot", "gpt")]

    answered, refused = asyncio.run(call())
    assert answered.content[0].text == ANSWER
    assert refused.isError
    assert "There is no model 'gpt'" in refused.content[0].text
    assert [lease.visitor for lease in space.new()] == ["agent"]


def test_callers_share_a_cache_only_by_choice(visitor):
    def cached(name, proxy="10.0.0.1", **fields):
        messages, headers = [{"role": "user", "content": "A secret. " * 8}], {"X-Forwarded-For": proxy}
        usage = (
            visitor(name)
            .chat.completions.create(
                model="parrot", messages=messages, max_tokens=1, extra_body=fields, extra_headers=headers
            )
            .usage
        )
        return usage.prompt_tokens_details.cached_tokens > 40  # past what any two chats have in common

    assert [cached("ann"), cached("bob"), cached("ann", proxy="10.0.0.2")] == [False, False, True]
    assert not cached("ann", user="carol")
    assert [cached("ann", cache_salt="ours"), cached("bob", cache_salt="ours")] == [False, True]


@pytest.mark.parametrize("stream", [False, True])
def test_a_spent_quota_is_a_429_with_its_wait(space, client, stream):
    space.configure(quota=0)
    with pytest.raises(openai.RateLimitError, match="quota") as refused:
        client.chat.completions.create(model="parrot", messages=HELLO, stream=stream)
    assert (refused.value.code, refused.value.response.headers["Retry-After"]) == (
        "insufficient_quota",
        "3600",
    )


def test_a_lost_lease_keeps_what_was_paid_for(space, client):
    stream = client.chat.completions.create(model="parrot", messages=FOREVER, stream=True)
    space.configure(quota=0)
    space.kill()
    chunks = list(stream)
    assert joined(chunks).startswith("On")
    assert (chunks[-1].choices[0].finish_reason, chunks[-1].choices[0].stop_reason) == (
        "length",
        "lease_lost",
    )


@pytest.fixture
def first_token(space, client):
    """Checks that the GPU's one slot is free, or soon will be."""
    space.configure(slots=1)
    return lambda: client.chat.completions.create(model="parrot", messages=FOREVER, max_tokens=1)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_the_gpu(space, first_token, stream):
    with posted(space, messages=FOREVER, stream=stream, min_tokens=30_000):
        eventually(space.new)
    first_token()
    left, _ = space.new()  # and no renewal
    assert left.outcome == "done"
    assert left.held_s < left.requested_s / 2


@contextlib.contextmanager
def frozen_lease(space):
    """A cold call whose worker is stopped. Yields its connection."""
    space.configure(cold=True)
    with posted(space, messages=FOREVER, stream=True, min_tokens=30_000) as connection:
        pid = eventually(lambda: space.new() and space.new()[0].pid)
        os.kill(pid, signal.SIGSTOP)
        try:
            yield connection
        finally:
            os.kill(pid, signal.SIGCONT)


def test_health_answers_while_a_cold_call_is_being_cancelled(space, http, first_token):
    with frozen_lease(space) as connection:
        connection.close()
        assert [http.get("/health").status_code for _ in range(20)] == [200] * 20
        assert [(lease.cold, lease.outcome) for lease in space.new()] == [(True, None)]
    first_token()
    assert [lease.outcome for lease in space.new()] == ["done", "done"]


def test_a_full_queue_is_a_429_and_those_who_leave_it_start_no_worker(space, http, first_token):
    threads = psutil.Process(space.pid).num_threads
    with frozen_lease(space), contextlib.ExitStack() as waiting:
        before = threads()
        connections = [waiting.enter_context(posted(space, messages=HELLO)) for _ in range(OPEN_REQUESTS)]
        with selectors.DefaultSelector() as answered:
            for connection in connections:
                answered.register(connection, selectors.EVENT_READ)
            ((key, _),) = answered.select(120)
        assert key.fileobj.recv(12) == b"HTTP/1.1 429"
        refused = http.post("/v1/completions", json={"prompt": "Hi"})
        assert (refused.json()["error"]["code"], refused.headers["Retry-After"]) == ("queue_full", "1")
        assert http.get("/health").status_code == 200
        waiting.close()
        eventually(lambda: threads() <= before)
    first_token()
    assert len([lease for lease in space.new() if lease.pid]) == 2


def test_64_streaming_clients_lose_no_request(space):
    space.configure(slots=4)
    answers = crowd(space.url)
    assert len(space.new()) >= sum(answers) >= 64


def test_the_examples_of_the_manual(space, capsys):
    scope = {"__name__": "example"}
    for code in examples("serving.md", "python"):
        exec(code.replace("http://127.0.0.1:8000", space.url), scope)
    scope["client"].close()
    assert capsys.readouterr().out.endswith(("Paris\n", "Rome\n", "Madrid\n"))
    assert len(space.new()) == 2
