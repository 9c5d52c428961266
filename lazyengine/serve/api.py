"""The HTTP API: a plain FastAPI app over some engines, which any ASGI server can run or mount."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import time
from collections.abc import Callable, Generator, Sequence
from typing import Any

import anyio
from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from lazyengine import intake, limits
from lazyengine.async_stream import in_thread
from lazyengine.coerce import brief
from lazyengine.errors import InvalidRequest
from lazyengine.llm import LLM
from lazyengine.serve import protocol
from lazyengine.serve.callers import AsVisitor, cache_salt
from lazyengine.serve.guards import Admission, LimitBody
from lazyengine.serve.refusals import Refusal
from lazyengine.serve.replies import event, reply

Parts = Generator[bytes, None, None]


class Service:
    """The engines by the names that requests use, and the requests open on them. The first is the default."""

    def __init__(self, llms: Sequence[LLM]) -> None:
        if not llms or not all(isinstance(llm, LLM) for llm in llms):
            raise InvalidRequest(f"Cannot serve {brief(llms)}. Pass an LLM, or a list of them.")
        self.models = {llm._model_name: llm for llm in llms}
        if len(self.models) < len(llms):
            raise InvalidRequest("Two of the engines have the same model name. Serve each model once.")
        self.admission = Admission()

    def find(self, name: str | None) -> tuple[str, LLM]:
        name = name or next(iter(self.models))
        if name not in self.models:
            message = f"There is no model {brief(name)}. This server has {', '.join(self.models)}."
            raise Refusal(404, message, param="model", code="model_not_found")
        return name, self.models[name]


def build_api(llms: Sequence[LLM]) -> FastAPI:
    """An app with every route of ``docs/serving.md``. It asks for no key: ``RequireKey`` adds that."""
    service, created, version = Service(llms), int(time.time()), _version()
    app = FastAPI(openapi_url=None)
    app.state.service = service
    app.add_middleware(AsVisitor)
    app.add_middleware(LimitBody)
    for kind in (Refusal, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _refuse)
    app.add_api_route("/v1/chat/completions", _chat, methods=["POST"])
    app.add_api_route("/v1/completions", _complete, methods=["POST"])
    app.add_api_route("/tokenize", _tokenize, methods=["POST"])
    app.add_api_route("/detokenize", _detokenize, methods=["POST"])

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        card = {"object": "model", "created": created, "owned_by": "lazyengine"}
        cards = [{"id": name, **card, "max_model_len": m.max_model_len} for name, m in service.models.items()]
        return {"object": "list", "data": cards}

    @app.get("/health")
    async def health() -> Response:
        return Response()

    @app.get("/version")
    async def show_version() -> dict[str, str]:
        return {"version": version}

    return app


async def _chat(request: Request) -> Response:
    return _generate(request, protocol.parse(protocol.ChatRequest, await _fields(request)))


async def _complete(request: Request) -> Response:
    return _generate(request, protocol.parse(protocol.CompletionRequest, await _fields(request)))


def _generate(request: Request, body: protocol.ChatRequest | protocol.CompletionRequest) -> Response:
    salt = cache_salt(request, body.cache_salt, body.user)
    return _Relayed(request, body, lambda name, llm: reply(llm, name, body, salt), streamed=body.stream)


async def _tokenize(request: Request) -> Response:
    fields = await _fields(request)
    body = protocol.parse(
        protocol.TokenizeMessages if "messages" in fields else protocol.TokenizePrompt, fields
    )

    def parts(name: str, llm: LLM) -> Parts:
        prompter = intake.require(llm._prompter, "/tokenize")
        if isinstance(body, protocol.TokenizeMessages):
            tokens = prompter.encode_chat(body.messages, **body.template())[1]
        else:
            assert isinstance(body, protocol.TokenizePrompt)
            if body.add_special_tokens or len(body.prompt.encode()) > limits.MAX_PROMPT_BYTES:
                tokens = prompter.encode(body.prompt)  # which refuses a text over the limit
            else:
                tokens = llm.get_tokenizer().encode(body.prompt, add_special_tokens=False, verbose=False)
        yield json.dumps(
            {"count": len(tokens), "max_model_len": llm.max_model_len, "tokens": tokens}
        ).encode()

    return _Relayed(request, body, parts)


async def _detokenize(request: Request) -> Response:
    body = protocol.parse(protocol.Detokenize, await _fields(request))

    def parts(name: str, llm: LLM) -> Parts:
        llm._intake._check_tokens("tokens", body.tokens)
        yield json.dumps({"prompt": llm.get_tokenizer().decode(body.tokens)}).encode()

    return _Relayed(request, body, parts)


async def _fields(request: Request) -> dict[str, Any]:
    # A page on any site may post other types to a server on loopback, without the browser asking first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise Refusal(415, "Send the header 'Content-Type: application/json'.")
    return protocol.read_fields(await request.body())


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, error.detail, headers=error.headers)
    return (error if isinstance(error, Refusal) else Refusal(400, "The body was cut short.")).response()


class _Relayed(Response):
    """Sends what a thread of its own yields, and cancels that when the client leaves, however early.

    The status waits for the first part. Starlette's streaming response would have sent 200 by then.
    """

    def __init__(
        self,
        request: Request,
        body: protocol.Body,
        parts: Callable[[str, LLM], Parts],
        streamed: bool = False,
    ) -> None:
        super().__init__()
        service: Service = request.app.state.service
        name, llm = service.find(body.model)
        self._open, self._admission = lambda: parts(name, llm), service.admission
        self._request, self._streamed = body, streamed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with anyio.create_task_group() as tasks:

            async def watch() -> None:
                while (await receive())["type"] != "http.disconnect":
                    pass
                tasks.cancel_scope.cancel()

            tasks.start_soon(watch)
            await self._respond(scope, receive, send)
            tasks.cancel_scope.cancel()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        begun, last = False, b""
        try:
            with self._admission.place():
                async with contextlib.aclosing(in_thread(self._open)) as parts:
                    async for part in parts:
                        if not begun:
                            await send(
                                {"type": "http.response.start", "status": 200, "headers": self._head()}
                            )
                            begun = True
                        await send({"type": "http.response.body", "body": part, "more_body": True})
        except Exception as error:
            refusal = Refusal.of(error)
            if isinstance(error, InvalidRequest):
                field = self._request.blame(error)
                refusal = Refusal(
                    400, str(error) if field in str(error) else f"{field}: {error}", param=field
                )
            if not begun:
                return await refusal.response()(scope, receive, send)
            last = event(refusal.body())
        await send({"type": "http.response.body", "body": last})

    def _head(self) -> list[tuple[bytes, bytes]]:
        if not self._streamed:
            return [(b"content-type", b"application/json")]
        unbuffered = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
        return [(b"content-type", b"text/event-stream"), *unbuffered]


def _version() -> str:
    try:
        return importlib.metadata.version("lazyengine")
    except importlib.metadata.PackageNotFoundError:  # a checkout on the path
        return "unknown"
