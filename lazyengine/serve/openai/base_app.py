"""The part of the HTTP API that needs no engine, and so neither torch nor Gradio."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping
from typing import Any

import anyio
from fastapi import FastAPI, Request
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from lazyengine.internals.names import version
from lazyengine.serve.openai.errors import HttpError
from lazyengine.serve.openai.middleware import LimitBody

_NO_ROUTE = (
    "There is no such route. OpenAI's API is at /v1/chat/completions, /v1/completions and /v1/models, "
    "so a client's base URL ends in /v1."
)


def base_app(lengths: Mapping[str, int | None]) -> FastAPI:
    """An app that lists these models with their context lengths, and answers errors in OpenAI's shape."""
    app = FastAPI(openapi_url=None)
    our_version = version("lazyengine")
    app.add_middleware(LimitBody)
    for kind in (HttpError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _error_response)
    card = {"object": "model", "created": int(time.time()), "owned_by": "lazyengine"}
    cards = {name: {"id": name, **card, "max_model_len": length} for name, length in lengths.items()}

    @app.get("/v1/models")
    @app.get("/v1/models/")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": list(cards.values())}

    @app.get("/v1/models/{name:path}")
    async def show_model(name: str) -> dict[str, Any]:
        return cards[choose_model(cards, name)]

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return Response()

    @app.get("/version")
    async def show_version() -> dict[str, str]:
        return {"version": our_version}

    return app


def choose_model(names: Collection[str], asked: object) -> str:
    """The model that a request names, or the first if it names none."""
    if not isinstance(asked, str | None):
        raise HttpError(400, "model: Input should be a valid string.", param="model")
    name = (asked or "").strip() or next(iter(names))
    if name not in names:
        message = f"There is no model {name[:200]!r}. This server has {', '.join(names)}."
        raise HttpError(404, message, param="model", code="model_not_found")
    return name


async def read_object(request: Request) -> dict[str, Any]:
    # A browser lets any site's page post other content types to a server on loopback, with no CORS check.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HttpError(415, "Send the header 'Content-Type: application/json'.")
    try:
        fields = from_json((await request.body()).removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise HttpError(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise HttpError(400, "The body must be a JSON object.")
    return fields


class WhileConnected(Response):
    """A response whose work is cancelled when the client leaves, however early.

    It sends its status when it chooses. Starlette's streaming response would send 200 before any work.
    """

    async def respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        raise NotImplementedError

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with anyio.create_task_group() as tasks:

            async def watch() -> None:
                while (await receive())["type"] != "http.disconnect":
                    pass
                tasks.cancel_scope.cancel()

            tasks.start_soon(watch)
            await self.respond(scope, receive, send)
            tasks.cancel_scope.cancel()


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = _NO_ROUTE if error.status_code == 404 else error.detail
        error = HttpError(error.status_code, message, headers=error.headers)
    return (error if isinstance(error, HttpError) else HttpError(400, "The body was cut short.")).response()
