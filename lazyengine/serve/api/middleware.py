"""Checks that run before the routes: the API key, and the limits on a body and on open requests."""

from __future__ import annotations

import base64
import contextlib
import secrets
from collections.abc import Iterator, Sequence
from urllib.parse import urlsplit

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from lazyengine.serve.api.errors import HttpError
from lazyengine.serve.api.json_body import MAX_ARRAYS, check_structure

# Room for the longest prompt when JSON's escapes have tripled it.
MAX_BODY_BYTES = 8 * 1024 * 1024

# Running and waiting together. Each holds a thread, and on ZeroGPU a place in its queue.
MAX_OPEN_REQUESTS = 256

# These need no key. Gradio's launch requests startup-events itself, and a second request does nothing.
_KEYLESS = ("/health", "/version", "/gradio_api/startup-events")

_HOW_TO_SEND_KEY = (
    "This server needs its API key. In a browser, reload the page and enter the key as the password, with "
    "any user name. A program sends the header 'Authorization: Bearer KEY' or 'x-api-key: KEY': "
    "OpenAI(api_key=KEY), Anthropic(api_key=KEY), or "
    "gradio_client.Client(url, headers={'Authorization': 'Bearer KEY'})."
)


class RequireKey:
    """Refuses every request without one of the keys, whatever routes lie behind.

    A program sends it as a bearer token or as x-api-key. A browser asks for a password, with any user name.
    """

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        self._keys = [key.encode() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        if scope["type"] == "lifespan" or path in _KEYLESS or self._admits(Headers(scope=scope)):
            await self._app(scope, receive, send)
            return
        challenge = {"WWW-Authenticate": 'Basic realm="The API key is the password", charset="UTF-8"'}
        error = HttpError(401, _HOW_TO_SEND_KEY, code="invalid_api_key", headers=challenge)
        await (error.response(scope) if scope["type"] == "http" else WebSocketClose())(scope, receive, send)

    def _admits(self, headers: Headers) -> bool:
        offers = _authorization(headers), headers.get("x-api-key", "").strip().encode("latin-1")
        return any(secrets.compare_digest(offer, key) for offer in offers if offer for key in self._keys)


def _authorization(headers: Headers) -> bytes:
    """The bearer token or the password, if there is one."""
    scheme, _, value = headers.get("authorization", "").partition(" ")
    # A browser also sends a saved password with requests from other sites' pages, so check the origin.
    with contextlib.suppress(ValueError):
        hosts = headers.get("host"), headers.get("x-forwarded-host")
        is_ours = "origin" not in headers or urlsplit(headers["origin"]).netloc in hosts
        if scheme.lower() == "basic" and is_ours:
            return base64.b64decode(value).partition(b":")[2]
    return value.strip().encode("latin-1") if scheme.lower() == "bearer" else b""


class LimitBody:
    """Answers 413 to a body that is declared too long, or as soon as it turns out to be."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        message = f"The body is over the limit of {MAX_BODY_BYTES:,} bytes. Send less."
        left = MAX_BODY_BYTES

        async def receive_counted() -> Message:
            nonlocal left
            received = await receive()
            left -= len(received.get("body", b""))
            if left < 0:
                raise HTTPException(413, message)
            return received

        if scope["type"] == "http" and int(Headers(scope=scope).get("content-length", 0)) > MAX_BODY_BYTES:
            await HttpError(413, message).response(scope)(scope, receive, send)
        else:
            await self._app(scope, receive_counted, send)


class LimitStructure:
    """Answers 400 to JSON that has too many arrays for an app that parses it on the event loop.

    It reads the whole body, so it belongs inside ``LimitBody``.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (
            scope.get("method") != "POST"
            or "form" in Headers(scope=scope).get("content-type", "").split(";")[0]
        ):
            return await self._app(scope, receive, send)
        try:
            body = await Request(scope, receive).body()
            if len(body) > MAX_ARRAYS:
                await run_in_threadpool(check_structure, body.decode(errors="replace"))
        except ClientDisconnect:
            return
        except HTTPException as error:
            return await HttpError(error.status_code, error.detail).response(scope)(scope, receive, send)
        except HttpError as error:
            return await error.response(scope)(scope, receive, send)
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, receive_again, send)


class Admission:
    """Counts the open requests of one event loop."""

    def __init__(self) -> None:
        self._open = 0

    @contextlib.contextmanager
    def admit(self) -> Iterator[None]:
        if self._open >= MAX_OPEN_REQUESTS:
            message = f"The server has {MAX_OPEN_REQUESTS} requests open, which is its limit. Try again."
            raise HttpError(429, message, code="queue_full", headers={"Retry-After": "1"})
        self._open += 1
        try:
            yield
        finally:
            self._open -= 1
