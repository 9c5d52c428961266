"""Gradio's private names. Each is looked up when it is used, so that it can fail only its own feature.

An "event" is Gradio's record of a function with its inputs and outputs, and an "app" is a ``gr.Blocks``.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import anyio.to_thread
import gradio as gr
import gradio_client

from lazyengine.internals.names import require

_LOGIN_COOKIE = "access-token"

_TESTED = "6.0 to 6.34"
_NAMES = {
    "visitor": ("gradio.context:LocalContext.request",),
    "cancel": (
        "gradio.context:LocalContext.blocks",
        "gradio.context:LocalContext.event_id",
        "_queue in gradio:Blocks",
    ),
    "ZeroGPU's queue": (
        "server in gradio:Blocks",
        "active_jobs in gradio.queueing:Queue",
        "gradio.queueing:Queue.log_message",
        "_id in gradio.queueing:Event",
        "alive in gradio.queueing:Event",
    ),
    "simulated login": ("gradio.oauth:get_space",),
    "uploads": ("gradio.utils:get_upload_folder",),
    "endpoint": ("gradio:Blocks.fns", "gradio:Blocks.preprocess_data"),
    "chat page": (
        "gradio.context:Context.root_block",
        "gradio.context:get_blocks_context",
        "gradio:Blocks.process_api",
        "iterator in gradio:Blocks",
        "event_data in gradio:Blocks",
        "_data in gradio:EventData",
        "_id in gradio:Chatbot",
        "gradio:ChatInterface._load_chat_history",
        "gradio:ChatInterface._setup_events",
        "gradio:ChatInterface.example_clicked",
        "api_response in gradio:ChatInterface",
        "chatbot_state in gradio:ChatInterface",
        "chat_history_dataset in gradio:ChatInterface",
        "examples_messages in gradio:ChatInterface",
        "fake_api_btn in gradio:ChatInterface",
        "new_chat_button in gradio:ChatInterface",
        "original_stop_btn in gradio:ChatInterface",
        "saved_conversations in gradio:ChatInterface",
        "gradio.components.chatbot:TextMessage",
        "gradio.flagging:ChatCSVLogger",
        "gradio.helpers:special_args",
        "gradio_client.utils:is_file_obj",
        "gradio_client.utils:is_http_url_like",
        "gradio_client.utils:traverse",
    ),
    "launch": ("auth in gradio.routes:App", "auth_dependency in gradio.routes:App"),
    "password login": (
        "cookie_id in gradio.routes:App",
        "tokens in gradio.routes:App",
        f"{_LOGIN_COOKIE}- in gradio.routes:App",
    ),
    "MCP": (
        "mcp_server_obj in gradio:Blocks",
        "gradio.mcp:GradioMCPServer.get_block_fn_from_endpoint_name",
        "gradio.mcp:GradioMCPServer.valid_and_unique_tool_name",
        "tool_prefix in gradio.mcp:GradioMCPServer",
        "tool_to_endpoint in gradio.mcp:GradioMCPServer",
    ),
}

# The options of an event that visitors should not notice.
UNSEEN: dict[str, Any] = {"api_visibility": "undocumented", "show_progress": "hidden", "queue": False}

Preprocess = Callable[[list[Any]], Awaitable[Any]]


def check_gradio(*features: str) -> None:
    require("gradio", _TESTED, [name for feature in features for name in _NAMES[feature]])


def upload_folder() -> str:
    return gr.utils.get_upload_folder()


# The present request


def current_request() -> gr.Request | None:
    return gr.context.LocalContext.request.get(None)


def in_request(request: gr.Request | None) -> contextlib.AbstractContextManager[None]:
    """Makes this the present request, in which ``spaces`` looks for the visitor's token."""
    return _setting(gr.context.LocalContext.request, request)


def in_app(app: gr.Blocks) -> contextlib.AbstractContextManager[None]:
    """Makes this the present app, through which ``spaces`` finds the server's sockets."""
    return _setting(gr.context.LocalContext.blocks, app)


@contextlib.contextmanager
def _setting(variable: ContextVar[Any], value: object) -> Iterator[None]:
    before = variable.set(value)
    try:
        yield
    finally:
        variable.reset(before)


def leave_queue_when(is_cancelled: Callable[[], bool]) -> None:
    """A call that is made in the present context will leave ZeroGPU's queue once it ``is_cancelled``."""
    local = gr.context.LocalContext
    app: Any = _WatchedApp(is_cancelled, local.blocks.get(None), local.event_id.get(None))
    local.blocks.set(app)
    local.event_id.set(app._id)


class _WatchedApp:
    """Stands in for an app, its queue and the caller's entry in that queue, as far as ``spaces`` reads them.

    ``spaces`` leaves ZeroGPU's queue only when that entry is no longer alive, and an HTTP route has no entry.
    """

    def __init__(self, is_cancelled: Callable[[], bool], app: Any, entry_id: str | None) -> None:
        self._is_cancelled = is_cancelled
        self._id = entry_id or "lazyengine"
        self._real_queue = app._queue if app is not None and entry_id is not None else None
        self._queue = self
        self.active_jobs = [[self]]
        # A fresh worker closes its copies of the sockets on this port. Only a launched app has a server.
        self.server = getattr(app, "server", None) or SimpleNamespace(config=SimpleNamespace(port=-1))

    @property
    def alive(self) -> bool:
        jobs = self._real_queue.active_jobs if self._real_queue is not None else ()
        entries = (entry for job in jobs for entry in job or () if entry._id == self._id)
        return not self._is_cancelled() and all(entry.alive for entry in entries)

    def log_message(self, *args: Any, **kwargs: Any) -> None:
        if self._real_queue is not None:
            self._real_queue.log_message(*args, **kwargs)


async def is_logged_in(server: Any, request: Any) -> bool:
    """Whether Gradio's FastAPI app admits this request. Without a login it admits all."""
    if server.auth_dependency is not None:
        user = server.auth_dependency(request)
        return (await user if inspect.isawaitable(user) else user) is not None
    cookies = (f"{_LOGIN_COOKIE}-{kind}{server.cookie_id}" for kind in ("", "unsecure-"))
    return server.auth is None or any(request.cookies.get(name) in server.tokens for name in cookies)


def login_tokens(cookies: Mapping[str, str]) -> list[str]:
    return [value for name, value in cookies.items() if name.startswith(_LOGIN_COOKIE)]


# Events


def app_of(chat: gr.ChatInterface) -> gr.Blocks:
    """The author's own Blocks, while the chat is being built inside one. Else the chat."""
    return gr.context.Context.root_block or chat


def named_event(app: gr.Blocks, api_name: str) -> Any:
    return next((event for event in app.fns.values() if event.api_name == api_name), None)


def last_event(chat: gr.ChatInterface) -> Any:
    """The event that has just been added."""
    return list((gr.context.get_blocks_context() or chat).fns.values())[-1]


def event_payload(event: gr.EventData) -> Any:
    """What the component that triggered an event has sent with it."""
    return event._data


async def call_as_event(function: Callable[..., Any], *values: Any, event: gr.EventData | None = None) -> Any:
    """Calls a function as Gradio would, with the request if it asks for that. A generator gives a list."""
    arguments = gr.helpers.special_args(function, list(values), current_request(), event)[0]
    result = await anyio.to_thread.run_sync(function, *arguments)
    if inspect.isgenerator(result):
        return await anyio.to_thread.run_sync(list, result)
    return await result if inspect.isawaitable(result) else result


def wrap_preprocess(
    app: gr.Blocks, event: Any, wrapper: Callable[[list[Any], list[Any], Preprocess], Awaitable[Any]]
) -> None:
    """A request's values for this event will go to ``wrapper(values, input components, preprocess)``."""
    preprocess = app.preprocess_data

    async def wrapped(block_fn: Any, inputs: list[Any], *args: Any, **options: Any) -> Any:
        def proceed(values: list[Any]) -> Awaitable[Any]:
            return preprocess(block_fn, values, *args, **options)

        return await (wrapper(inputs, event.inputs, proceed) if block_fn is event else proceed(inputs))

    vars(app)["preprocess_data"] = wrapped


def before_event(chat: gr.ChatInterface, hook: Callable[[list[Any], Sequence[Any], Any], None]) -> None:
    """Call ``hook(values, input components, payload)`` before Gradio reads a request to a chat's event.

    The hook that is added last runs first.
    """
    app = app_of(chat)
    process = app.process_api
    chat_ids = {chat.textbox._id, chat.chatbot._id}

    @functools.wraps(process)
    async def hooked(block_fn: Any, inputs: list[Any], *args: Any, **options: Any) -> Any:
        event = app.fns[block_fn] if isinstance(block_fn, int) else block_fn
        is_the_chats = app is chat or any(block._id in chat_ids for block in (*event.inputs, *event.outputs))
        if is_the_chats and options.get("iterator") is None:  # later steps of a generator have an iterator
            event_data = options.get("event_data")
            hook(inputs, event.inputs, None if event_data is None else event_data._data)
        return await process(block_fn, inputs, *args, **options)

    vars(app)["process_api"] = hooked


def before_download(chat: gr.ChatInterface, hook: Callable[[], None]) -> None:
    """Call ``hook`` when a request to one of the chat's events names a file by URL, before Gradio gets it."""

    def visit(file: dict[str, Any]) -> None:
        if gradio_client.utils.is_http_url_like(file["path"]):
            hook()

    def search(values: list[Any], _: Sequence[Any], payload: Any) -> None:
        gradio_client.utils.traverse([values, payload], visit, gradio_client.utils.is_file_obj)

    before_event(chat, search)


# The chat page


class RewiredChatInterface(gr.ChatInterface):
    """Gradio's components and layout, with the events that ``wire`` adds in place of Gradio's."""

    def __init__(
        self, fn: Callable[..., Any], wire: Callable[[gr.ChatInterface], None], **options: Any
    ) -> None:
        self._wire = wire
        super().__init__(fn, **options)

    def _setup_events(self) -> None:
        self._wire(self)


def block_id(block: Any) -> int:
    """A number that is unique on the page, and the same each time that the app starts."""
    return block._id


def list_saved_chats(chat: gr.ChatInterface) -> Callable[[Any], gr.Dataset]:
    """The function that turns saved conversations into the side panel's titles."""
    return chat._load_chat_history


def map_texts(conversation: Any, change: Callable[[str], str]) -> Any:
    """Change each text of a conversation, in the form in which a Chatbot exchanges it with the page."""
    text_part = gr.components.chatbot.TextMessage
    for message in conversation.root:
        message.content = [
            text_part(text=change(part.text)) if isinstance(part, text_part) else part
            for part in message.content
        ]
    return conversation


def move_next_to(block: Any, anchor: Any, *, after: bool) -> None:
    """Put ``block`` before or after ``anchor``, in the column that holds the anchor."""
    while not isinstance(anchor.parent, gr.Column):
        anchor = anchor.parent
    _take_out(block)
    block.parent = anchor.parent
    block.parent.children.insert(block.parent.children.index(anchor) + after, block)


def _take_out(block: Any) -> None:
    if (parent := block.parent) is not None:
        parent.children.remove(block)
        if isinstance(parent, gr.Accordion) and not parent.children:
            _take_out(parent)


# The simulator


def keep_login_mocked() -> None:
    """On a Space, Gradio would sign visitors in at the Hub, with secrets that only the Hub gives out."""
    from gradio import oauth

    vars(oauth)["get_space"] = lambda: None


# MCP


def set_mcp_tools(app: gr.Blocks, name: str, api_name: str, keep: Callable[[list[Any]], bool]) -> None:
    """List the endpoint ``api_name`` first, as ``name``, and then the tools whose inputs ``keep`` accepts."""
    if (server := app.mcp_server_obj) is not None:
        first = f"/{api_name}"
        event_at: Any = server.get_block_fn_from_endpoint_name
        others = {
            tool: endpoint
            for tool, endpoint in server.tool_to_endpoint.items()
            if endpoint != first and keep(event_at(endpoint).inputs)
        }
        name = server.valid_and_unique_tool_name(f"{server.tool_prefix}{name}", set(others))
        server.tool_to_endpoint = {name: first, **others}
