"""What the Hub's proxy does for ZeroGPU: it gives each request a fresh token that names its visitor."""

import secrets

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lazyengine.testing import _tokens

COOKIE = "zerogpu-visitor"


class VisitorProxy:
    """Tells visitors apart by a cookie, since on loopback they all have the same address.

    Clients that keep no cookies are all "anonymous". A request that brings its own token keeps it.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or _tokens.HEADER in (request := HTTPConnection(scope)).headers:
            await self._app(scope, receive, send)
            return
        visitor = request.cookies.get(COOKIE)
        token = _tokens.HEADER.encode(), _tokens.issue(visitor or "anonymous").encode()

        async def send_with_cookie(message: Message) -> None:
            if message["type"] == "http.response.start":
                cookie = f"{COOKIE}=visitor-{secrets.token_hex(3)}; Path=/; SameSite=Lax".encode()
                message = {**message, "headers": [*message.get("headers", ()), (b"set-cookie", cookie)]}
            await send(message)

        scope = {**scope, "headers": [*scope["headers"], token]}
        await self._app(scope, receive, send if visitor else send_with_cookie)
