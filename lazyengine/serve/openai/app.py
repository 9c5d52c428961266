"""The HTTP API: a plain FastAPI app over some engines, which any ASGI server can run or mount."""

from __future__ import annotations

import contextlib
import json
import logging
import math
import traceback
from collections.abc import Callable, Generator, Sequence
from functools import partial

from fastapi import FastAPI, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from lazyengine.errors import InvalidRequest, LazyEngineError, LeaseLost, LeaseRefused, OutOfMemory
from lazyengine.frontend.async_stream import in_thread
from lazyengine.frontend.engine_client import EngineClient
from lazyengine.internals.gradio import check_gradio
from lazyengine.llm import LLM
from lazyengine.serve.engines import clients_of
from lazyengine.serve.openai import requests
from lazyengine.serve.openai.base_app import WhileConnected, base_app, choose_model, read_object
from lazyengine.serve.openai.errors import HttpError, server_sent_event
from lazyengine.serve.openai.identity import AsVisitor, cache_salt
from lazyengine.serve.openai.middleware import Admission
from lazyengine.serve.openai.responses import response_body
from lazyengine.validation import brief

logger = logging.getLogger("lazyengine")

Parts = Generator[bytes, None, None]

# Sent as Retry-After when ZeroGPU refuses a lease and names no wait.
_RETRY_AFTER_S = 60


class ServedModels:
    """The engines by the names that requests use, and the requests open on them. The first is the default."""

    def __init__(self, llms: Sequence[LLM]) -> None:
        if not (clients := clients_of(llms)):
            raise InvalidRequest(f"Cannot serve {brief(llms)}. Pass an LLM, or a list of them.")
        self.clients = {client.name: client for client in clients}
        if len(self.clients) < len(llms):
            raise InvalidRequest("Two of the engines have the same model name. Serve each model once.")
        self.admission = Admission()

    def find(self, asked: object) -> EngineClient:
        return self.clients[choose_model(self.clients, asked)]


def build_api(llms: Sequence[LLM]) -> FastAPI:
    """An app with every route of ``docs/serving.md``. It asks for no key: ``RequireKey`` adds that."""
    check_gradio("visitor", "cancel")
    models = ServedModels(llms)
    app = base_app({name: client.config.max_length for name, client in models.clients.items()})
    app.state.models = models
    app.add_middleware(AsVisitor)
    app.add_api_route("/v1/chat/completions", _chat, methods=["POST"])
    app.add_api_route("/v1/completions", _complete, methods=["POST"])
    app.add_api_route("/tokenize", _tokenize, methods=["POST"])
    app.add_api_route("/detokenize", _detokenize, methods=["POST"])
    return app


def to_http_error(error: Exception) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, InvalidRequest):
        return HttpError(400, str(error))
    if isinstance(error, LeaseRefused):
        wait = {"Retry-After": str(math.ceil(error.retry_after or _RETRY_AFTER_S))}
        if error.retry_after is not None or "exceeded" in error.title:
            return HttpError(429, str(error), code="insufficient_quota", headers=wait)
        return HttpError(503, str(error), code="lease_refused", headers=wait)
    if isinstance(error, LeaseLost):
        return HttpError(503, str(error), code="lease_lost")
    if isinstance(error, OutOfMemory):
        return HttpError(503, str(error), code="out_of_memory")
    # An exception's message may quote a prompt, so the log gets only its type and place.
    cause = error.__cause__ or error
    place = "".join(traceback.format_tb(cause.__traceback__ or error.__traceback__))
    logger.error("A request failed with %s:\n%s", type(cause).__name__, place)
    return HttpError(500, str(error) if isinstance(error, LazyEngineError) else "The server failed.")


async def _chat(request: Request) -> Response:
    return _generate(request, requests.parse(requests.ChatRequest, await read_object(request)))


async def _complete(request: Request) -> Response:
    return _generate(request, requests.parse(requests.CompletionRequest, await read_object(request)))


def _generate(request: Request, body: requests.ChatRequest | requests.CompletionRequest) -> Response:
    salt = cache_salt(request, body.cache_salt, body.user)
    return _ThreadedResponse(
        request, body, lambda client: response_body(client, body, salt), streamed=body.stream
    )


async def _tokenize(request: Request) -> Response:
    fields = await read_object(request)
    kind = requests.TokenizePrompt if fields.get("messages") is None else requests.TokenizeMessages
    body = requests.parse(kind, fields)

    def parts(client: EngineClient) -> Parts:
        if isinstance(body, requests.TokenizeMessages):
            tokens = client.tokenize_chat(body.messages, body.template())
        else:
            assert isinstance(body, requests.TokenizePrompt)
            tokens = client.tokenize(body.prompt, body.add_special_tokens)
        counted = {"count": len(tokens), "max_model_len": client.config.max_length, "tokens": tokens}
        yield json.dumps(counted).encode()

    return _ThreadedResponse(request, body, parts)


async def _detokenize(request: Request) -> Response:
    body = requests.parse(requests.Detokenize, await read_object(request))

    def parts(client: EngineClient) -> Parts:
        yield json.dumps({"prompt": client.detokenize(body.tokens)}).encode()

    return _ThreadedResponse(request, body, parts)


class _ThreadedResponse(WhileConnected):
    """Sends what a thread of its own yields. The status waits for the first part."""

    def __init__(
        self,
        request: Request,
        body: requests.Body,
        parts: Callable[[EngineClient], Parts],
        streamed: bool = False,
    ) -> None:
        super().__init__()
        models: ServedModels = request.app.state.models
        self._open = partial(parts, models.find(body.model))
        self._admission = models.admission
        self._body = body
        self._streamed = streamed

    async def respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        begun = False
        last = b""
        try:
            with self._admission.admit():
                async with contextlib.aclosing(in_thread(self._open)) as parts:
                    async for part in parts:
                        if not begun:
                            await send(self._head())
                            begun = True
                        await send({"type": "http.response.body", "body": part, "more_body": True})
        except Exception as error:
            failure = self._body.blame(error) if isinstance(error, InvalidRequest) else to_http_error(error)
            if not begun:
                return await failure.response()(scope, receive, send)
            last = server_sent_event(failure.body())
        await send({"type": "http.response.body", "body": last})

    def _head(self) -> dict[str, object]:
        headers = [(b"content-type", b"application/json")]
        if self._streamed:
            unbuffered = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
            headers = [(b"content-type", b"text/event-stream"), *unbuffered]
        return {"type": "http.response.start", "status": 200, "headers": headers}
