"""A UI and the HTTP API on one port, through Gradio's own launch, on which ZeroGPU's start-up depends."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import gradio as gr
from fastapi import APIRouter, FastAPI, Request
from starlette.middleware import Middleware
from starlette.requests import HTTPConnection
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from lazyengine import limits
from lazyengine.errors import LazyEngineError
from lazyengine.internals.gradio import check_gradio, in_app, is_logged_in
from lazyengine.llm import LLM, client_of
from lazyengine.serve.api.app import build_api
from lazyengine.serve.api.base_app import frozen_heap
from lazyengine.serve.api.errors import HttpError
from lazyengine.serve.api.identity import AsVisitor
from lazyengine.serve.api.middleware import LimitBody, LimitStructure
from lazyengine.serve.api.routes import TASKS
from lazyengine.serve.api.statuses import to_http_error
from lazyengine.serve.chat.interface import chat_interface
from lazyengine.serve.mcp_tool import add_chat_tool, lifespan_with_tools
from lazyengine.validation import as_list, wrong_value

# Where the components of an author's UI send files. Gradio's `max_file_size` is the limit for those.
_UPLOADS = ("/gradio_api/upload", "/gradio_api/component_server")
# Where a client posts when its base URL lacks /v1. The API's 404 says so.
_WITHOUT_PREFIX = {path.removeprefix("/v1") for path in TASKS}


def launch(
    llm_or_llms: LLM | Sequence[LLM],
    demo: gr.Blocks | None = None,
    routes: APIRouter | Sequence[BaseRoute] | None = None,
    **gradio_kwargs: Any,
) -> Any:
    """Serve ``demo``, or else the chat, with the HTTP API, an MCP tool and your own ``routes`` beside it.

    A GPU call in any of them is billed to the caller. Other keywords go to ``demo.launch``, whose result is
    returned; its ``auth`` or ``auth_dependency`` guards the API and your routes too.
    """
    check_gradio("launch")
    if gradio_kwargs.get("auth"):
        check_gradio("password login")
    llms = as_list(llm_or_llms)
    api = build_api(llms)
    own = _app_of(routes)
    takes_files = demo is not None
    # A reranker that is a language model gets the chat only if nothing else can.
    able = [llm for llm in llms if client_of(llm).generates]
    talkers = [llm for llm in able if client_of(llm).task == "generate"] or able
    if demo is None and not talkers:
        demo = _page_without_chat()
    elif demo is None:
        demo = chat_interface(talkers if len(talkers) > 1 else talkers[0], analytics_enabled=False)
        if takes_files := demo.multimodal:
            gradio_kwargs.setdefault("max_file_size", limits.MAX_IMAGE_BYTES)
    elif not isinstance(demo, gr.Blocks):
        raise wrong_value("demo", demo, "Pass a gr.Blocks, such as chat_interface(llm).")
    app_kwargs = dict(gradio_kwargs.pop("app_kwargs", None) or {})
    dispatch = Middleware(_Dispatch, demo=demo, api=api, own=own, takes_files=takes_files)
    app_kwargs["middleware"] = [*(app_kwargs.get("middleware") or ()), dispatch]
    mcp_server = gradio_kwargs.pop("mcp_server", None if talkers else False)
    if mcp_server is not False:
        add_chat_tool(demo, api.state.models)
        app_kwargs["lifespan"] = lifespan_with_tools(demo, bool(mcp_server), app_kwargs.get("lifespan"))
        warnings.filterwarnings("ignore", "This MCP server includes a tool that has a gr.State input")
    # Server-side rendering would put a Node proxy between a client and its stream.
    options = {"ssr_mode": False, **gradio_kwargs}
    return demo.launch(app_kwargs=app_kwargs, mcp_server=mcp_server is not False, **options)


def _page_without_chat() -> gr.Blocks:
    with gr.Blocks(analytics_enabled=False) as page:
        gr.Markdown("No model here chats. Post to `/v1/embeddings` or `/v1/rerank`, and see `/v1/models`.")
    return page


def _app_of(routes: APIRouter | Sequence[BaseRoute] | None) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.add_middleware(AsVisitor)
    app.add_exception_handler(LazyEngineError, lambda call, error: to_http_error(error).response(call.scope))
    if isinstance(routes, APIRouter):
        app.include_router(routes)
    elif isinstance(routes, Sequence) and all(isinstance(route, BaseRoute) for route in routes):
        app.router.routes.extend(routes)
    elif routes is not None:
        raise wrong_value("routes", routes, "Pass a fastapi.APIRouter, or a list of routes.")
    return app


class _Dispatch:
    """Gives a request to the author's routes, to the API, or else to Gradio, which answers every path."""

    def __init__(self, app: ASGIApp, demo: gr.Blocks, api: FastAPI, own: FastAPI, takes_files: bool) -> None:
        self._gradio = app
        is_chat = isinstance(demo, gr.ChatInterface)  # what an author's other UIs send is not ours to limit
        self._limited = LimitBody(LimitStructure(app) if is_chat else app)
        self._demo = demo
        self._api = api
        self._own = own
        self._unlimited = _UPLOADS if takes_files else ()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            async with frozen_heap():
                await self._gradio(scope, receive, send)
        elif Match.FULL in _matches(self._own, scope):
            await self._serve(self._own, scope, receive, send)
        elif _is_meant_for_the_api(scope) or _matches(self._api, scope) != {Match.NONE}:
            await self._serve(self._api, scope, receive, send)
        elif scope["path"].rstrip("/") in self._unlimited:
            await self._gradio(scope, receive, send)
        else:
            await self._limited(scope, receive, send)

    async def _serve(self, app: FastAPI, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope) if scope["type"] == "http" else HTTPConnection(scope)
        if scope["path"] not in ("/health", "/version") and not await is_logged_in(scope["app"], request):
            response = HttpError(401, "This server needs a login.").response(scope)
            return await (response if scope["type"] == "http" else WebSocketClose())(scope, receive, send)
        with in_app(self._demo):  # so that a fresh worker closes its copies of the server's sockets
            await app(scope, receive, send)


def _is_meant_for_the_api(scope: Scope) -> bool:
    path: str = scope["path"]
    return path.startswith("/v1/") or (scope.get("method") == "POST" and path in _WITHOUT_PREFIX)


def _matches(app: FastAPI, scope: Scope) -> set[Match]:
    return {route.matches(dict(scope))[0] for route in app.routes}
