"""`launch` and the manual's examples, in this process."""

import ast
import contextlib
import functools
import json
import re

import anthropic
import gradio as gr
import httpx
import openai
import pytest
from fastapi import APIRouter
from gradio_client import Client
from starlette.middleware import Middleware

import lazyengine
from lazyengine import LLM, Chunk, InvalidRequest, OutOfMemory, launch
from lazyengine.serve.api.middleware import RequireKey
from tests.support.parrot import ANSWER
from tests.support.serving import HELLO, examples, free_port
from tests.support.tiny_pooling import save_embedder

MCP = {"Accept": "application/json, text/event-stream"}


@pytest.fixture(scope="module")
def llm(models):
    with contextlib.closing(LLM(models / "parrot", lease="inline")) as engine:
        yield engine


@pytest.fixture
def serve():
    """`launch` in the background. It returns a client of the server."""
    with contextlib.ExitStack() as stack:

        def start(*arguments, **options):
            local = {"server_name": "127.0.0.1", "server_port": free_port(), "prevent_thread_lock": True}
            app, url, _ = launch(*arguments, **options, **local, quiet=True)
            stack.callback(app.get_blocks().close, verbose=False)
            start.http = stack.enter_context(httpx.Client(base_url=url, timeout=120))
            return start.http

        yield start


@pytest.fixture
def run_page(models, monkeypatch):
    """Runs a page's examples one after another, with a small model."""
    monkeypatch.setattr(lazyengine, "LLM", functools.partial(LLM, lease="inline"), raising=False)

    def run(page):
        scope = {"__name__": "example"}
        for code in examples(page, "python", "diff"):
            exec(code.replace('"Qwen/Qwen3-4B-Instruct-2507"', repr(str(models / "parrot"))), scope)

    return run


def call_mcp(http, method, **params):
    request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    return http.post("/gradio_api/mcp/", json=request, headers=MCP)


def test_the_examples_of_migrating(run_page, capsys):
    run_page("migrating.md")
    printed = capsys.readouterr().out
    changed_import, found, _ = printed.partition(f"\n{ANSWER}\n{ANSWER}The capital of France is ")
    assert found and ANSWER in changed_import
    assert "\nOnce upon a time " in printed


def test_the_example_of_publishing(run_page, serve, monkeypatch):
    monkeypatch.setattr(lazyengine, "launch", serve, raising=False)
    run_page("publishing.md")
    assert serve.http.get("/poem", params={"about": "rain"}).text == ANSWER
    assert ANSWER in serve.http.post("/v1/chat/completions", json={"messages": HELLO}).text
    with contextlib.closing(
        Client(str(serve.http.base_url), verbose=False, analytics_enabled=False)
    ) as client:
        assert client.predict("A long text", api_name="/summarise") == ANSWER
    assert re.findall(r'"name":"(\w+)"', call_mcp(serve.http, "tools/list").text) == ["chat"]


def test_gradios_login_guards_everything_that_generates(llm, serve):
    routes = APIRouter()
    routes.add_api_route("/own", lambda: "mine")
    http = serve(llm, routes=routes, auth=("ann", "a password"))

    def statuses():
        responses = [
            http.post("/v1/chat/completions", json={"messages": HELLO}),
            http.get("/own"),
            call_mcp(http, "tools/call", name="chat", arguments={"message": "Hi"}),
            http.post("/gradio_api/run/mcp_chat", json={"data": ["Hi", ""]}),
            http.get("/health"),
        ]
        return [response.status_code for response in responses]

    assert statuses() == [401, 401, 401, 401, 200]
    http.post("/login", data={"username": "ann", "password": "a password"}).raise_for_status()
    assert statuses() == [200] * 5


def test_the_refusal_for_a_missing_key_says_how_each_kind_of_caller_sends_it(llm, serve):
    http = serve(llm, mcp_server=False, app_kwargs={"middleware": [Middleware(RequireKey, keys=["KEY"])]})
    words = http.get("/").json()["error"]["message"]
    assert "as the password" in words
    assert http.get("/", auth=("anyone", "KEY")).status_code == 200
    headers = ast.literal_eval(re.search(r"gradio_client.Client\(url, headers=(.*)\)", words)[1])
    with contextlib.closing(
        Client(str(http.base_url), headers=headers, verbose=False, analytics_enabled=False)
    ) as client:
        assert client.predict("Hi", api_name="/chat") == ANSWER


def test_the_key_may_come_in_anthropics_header(llm, serve):
    http = serve(llm, mcp_server=False, app_kwargs={"middleware": [Middleware(RequireKey, keys=["KEY"])]})

    def post(headers):
        return http.post("/v1/messages", json={"messages": HELLO, "max_tokens": 0}, headers=headers)

    assert post({"x-api-key": "KEY"}).status_code == 200
    assert post({"x-api-key": "KEY", "Authorization": "Bearer for a proxy"}).status_code == 200
    for headers in ({}, {"x-api-key": ""}, {"x-api-key": "KEYS"}):
        refused = post(headers)
        assert (refused.status_code, refused.json()["error"]["type"]) == (401, "authentication_error")
    with anthropic.Anthropic(base_url=str(http.base_url), api_key="KEY") as client:
        assert [model.id for model in client.models.list()] == [llm._client.name]
        with pytest.raises(anthropic.AuthenticationError) as refused:
            client.with_options(api_key="wrong").models.list()
        assert refused.value.body["type"] == "error"


def test_a_fault_in_a_stream_is_its_last_event_in_each_api(llm, serve, monkeypatch):
    def chunks():
        yield Chunk(0, "So far", [1])
        raise OutOfMemory("It is full.")

    really_open = llm._client.open
    monkeypatch.setattr(llm._client, "open", lambda *given: (really_open(*given).outputs, chunks()))
    http = serve(llm, mcp_server=False)
    options = {"api_key": "unused", "max_retries": 0}
    with anthropic.Anthropic(base_url=str(http.base_url), **options) as client:
        stream = client.messages.create(model="", messages=HELLO, max_tokens=9, stream=True)
        with pytest.raises(anthropic.APIStatusError, match=r"It is full\.") as failed:
            list(stream)
        assert failed.value.body["error"]["type"] == "overloaded_error"
    with openai.OpenAI(base_url=str(http.base_url.join("v1")), **options) as client:
        stream = client.responses.create(input="Hi", stream=True)
        with pytest.raises(openai.APIError, match=r"It is full\."):
            list(stream)
    text = http.post("/v1/responses", json={"input": "Hi", "stream": True}).text
    events = [(name, json.loads(data)) for name, data in re.findall(r"event: (.*)\ndata: (.*)\n\n", text)]
    assert [(e["type"], e["sequence_number"]) for _, e in events] == [
        (n, i) for i, (n, _) in enumerate(events)
    ]
    assert (events[-1][0], events[-1][1]["code"]) == ("error", "out_of_memory")


def test_mcp_adds_only_the_authors_stateless_endpoints(llm, serve):
    def echo(text):
        return text

    with gr.Blocks() as demo:
        box = gr.Textbox()
        box.submit(echo, box, box)
        box.blur(lambda text, seen: text, [box, gr.State()], box, api_name="recall")
    tools = call_mcp(serve(llm, demo, mcp_server=True), "tools/list").text
    assert re.findall(r'"name":"(\w+)"', tools) == ["chat", "echo"]


def test_a_fault_is_logged_without_its_message(llm, serve, monkeypatch, caplog):
    def fail(messages, *rest):
        raise RuntimeError(messages)

    monkeypatch.setattr(llm._client, "open", fail)
    http = serve(llm, mcp_server=False, auth_dependency=lambda request: request.headers.get("x-user"))
    body = {"messages": [{"role": "user", "content": "My diary"}]}
    assert http.post("/v1/chat/completions", json=body).status_code == 401
    response = http.post("/v1/chat/completions", json=body, headers={"X-User": "ann"})
    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
    assert "RuntimeError" in caplog.text
    assert "diary" not in caplog.text + response.text


def test_a_clash_between_two_fields_names_the_one_at_fault(llm, serve):
    http, as_json = serve(llm, mcp_server=False), {"response_format": {"type": "json_object"}}
    for fields, param in (
        ({"min_tokens": 1, **as_json}, "response_format"),
        ({"min_tokens": 9, "max_tokens": 2, **as_json}, "min_tokens"),
        ({"min_tokens": 1, "structured_outputs": {"regex": "a"}}, "min_tokens"),
    ):
        error = http.post("/v1/chat/completions", json={"messages": HELLO, **fields}).json()["error"]
        assert error["param"] == param
        assert error["message"].startswith(param)


def test_a_server_whose_models_do_not_chat(serve, tmp_path):
    with contextlib.closing(LLM(save_embedder(tmp_path), lease="inline")) as embedder:
        http = serve(embedder)
        assert "No model here chats" in http.get("/").text
        assert len(http.post("/v1/embeddings", json={"input": "Hi"}).json()["data"]) == 1
        assert http.post("/tokenize", json={"prompt": "Hi"}).json()["count"] == 1
        refused = http.post("/v1/chat/completions", json={"messages": HELLO})
        assert refused.status_code == 400
        assert "embeds texts, at /v1/embeddings. No model here serves this route." in refused.text


def test_launch_names_a_wrong_argument(llm):
    for arguments, words in (
        (("Qwen/Qwen3-8B",), "Pass an LLM"),
        (([],), "Pass an LLM"),
        (([llm, llm],), "same model name"),
        ((llm, print), "gr.Blocks"),
        ((llm, None, [print]), "APIRouter"),
    ):
        with pytest.raises(InvalidRequest, match=words):
            launch(*arguments)
