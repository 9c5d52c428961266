"""Changes to a ``gr.ChatInterface`` that its arguments cannot make."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
from collections.abc import AsyncGenerator, Callable
from typing import Any

import gradio as gr
from gradio.blocks import Block, BlockFunction
from gradio.components.chatbot import TextMessage
from gradio.context import Context, get_blocks_context
from gradio.events import Dependency
from markdown_it import MarkdownIt

from lazyengine.errors import InvalidRequest

# "<" in a spelling that nobody types, so that the escape can be undone.
_LESS_THAN = "&#0060;"
_TAG = r"<(?=[A-Za-z/!?])(?![A-Za-z]+://)"
_INLINE = re.compile(rf"\\.|(?<!`)(`{{1,3}})(?!`).+?(?<!`)\1(?!`)|{_TAG}", re.DOTALL)
_BLOCKS = MarkdownIt("commonmark", {"html": False}).enable("table").disable(["inline", "reference"])


def show_html_as_text(demo: gr.ChatInterface) -> None:
    """Escapes tags on their way to the page. The model and the API keep the text as it was written.

    Gradio's sanitiser removes scripts, but lets a message draw forms and overlays, and hides the tags that
    a visitor is asking about.
    """
    chatbot = demo.chatbot
    if not (chatbot.render_markdown and chatbot.sanitize_html):
        return
    to_page, from_page = chatbot.postprocess, chatbot.preprocess

    def postprocess(value: Any) -> Any:
        shown = to_page(value and [_keep_indentation(message) for message in value])
        return _with_texts(shown, _escape_tags)

    def preprocess(payload: Any) -> Any:
        return from_page(payload and _with_texts(payload, lambda text: text.replace(_LESS_THAN, "<")))

    # Not a subclass: defining one makes Gradio write a .pyi file into the package.
    vars(chatbot).update(postprocess=postprocess, preprocess=preprocess)
    # Gradio reopens a saved chat in a new component, which would lack these two.
    for event in _events(demo).values():
        if event.fn == demo._load_conversation:
            event.fn = functools.wraps(event.fn)(lambda index, saved: (index, saved[index]))


def recover_from_errors(demo: gr.ChatInterface) -> None:
    """After a failed answer, shows the chat again and unlocks the text box.

    Gradio covers the one and leaves the other locked, so a spent quota would cost the conversation.
    """
    submit_button = demo.textbox.submit_btn

    def recover(history: Any) -> tuple[Any, Any, Any]:
        return history, history, gr.update(interactive=True, submit_btn=submit_button, stop_btn=False)

    with editing(demo):
        for event in answering_events(demo):
            event.failure(
                recover,
                demo.chatbot,
                [demo.chatbot, demo.chatbot_state, demo.textbox],
                api_visibility="undocumented",
                queue=False,
            )


def reply_to_the_api_with(demo: gr.ChatInterface, view: Callable[[Any], str]) -> None:
    """Has the chat's endpoint return a view of what the page would be shown."""
    event = next(event for event in _events(demo).values() if demo.api_response in event.outputs)
    stream: Any = event.fn

    @functools.wraps(stream)
    async def viewed(*args: Any, **kwargs: Any) -> AsyncGenerator[tuple[str, Any], None]:
        async with contextlib.aclosing(stream(*args, **kwargs)) as replies:
            async for reply, history in replies:
                yield view(reply), history

    event.fn = viewed
    check_data_quietly(Context.root_block or demo, event)


def check_data_quietly(app: gr.Blocks, event: BlockFunction) -> None:
    """Lets an endpoint take a bare message, and tells a caller what is wrong with other ``data``.

    Gradio would tell the caller nothing, and write the values, prompt and all, to the log.
    """
    preprocess = app.preprocess_data

    async def checked(block_fn: BlockFunction, inputs: list[Any], *args: Any, **options: Any) -> Any:
        if block_fn is not event:
            return await preprocess(block_fn, inputs, *args, **options)
        if len(inputs) == 1:
            inputs = [*inputs, *(getattr(block, "value", None) for block in event.inputs[1:])]
        remedy = "Send the message alone, or every value that /gradio_api/info lists."
        if len(inputs) < len(event.inputs):
            raise InvalidRequest(f"data has too few values. {remedy}")
        try:
            return await preprocess(block_fn, inputs, *args, **options)
        except gr.Error:
            raise
        except Exception:  # Each component fails in a way of its own.
            raise InvalidRequest(f"data has a value that cannot be used. {remedy}") from None

    vars(app)["preprocess_data"] = checked


def editing(demo: gr.ChatInterface) -> contextlib.AbstractContextManager[Any]:
    """The context in which to add components and events: an author's own Blocks, if the chat is in one."""
    return demo if get_blocks_context() is None else contextlib.nullcontext()


def answering_events(demo: gr.ChatInterface) -> list[Dependency]:
    """The events that write an answer on the page: a new message, an example, a retry or an edit."""
    return [
        Dependency(None, event.get_config(), index, event.fn)
        for index, event in _events(demo).items()
        if event.fn and inspect.unwrap(event.fn) is demo.fn and demo.chatbot in event.outputs
    ]


def move(block: Block, anchor: Block, *, after: bool) -> None:
    """Puts `block` next to `anchor`, in the column that holds that."""
    while not isinstance(anchor.parent, gr.Column):
        assert anchor.parent is not None
        anchor = anchor.parent
    _take_out(block)
    block.parent = anchor.parent
    block.parent.children.insert(block.parent.children.index(anchor) + after, block)


def _take_out(block: Block) -> None:
    if (parent := block.parent) is not None:
        parent.children.remove(block)
        if isinstance(parent, gr.Accordion) and not parent.children:
            _take_out(parent)


def _events(demo: gr.ChatInterface) -> dict[int, BlockFunction]:
    return (get_blocks_context() or demo).fns


def _keep_indentation(message: Any) -> Any:
    # Gradio dedents a bare string. That breaks code, and the changed history would miss the cache.
    if isinstance(message, dict) and isinstance(message.get("content"), str):
        return {**message, "content": [{"type": "text", "text": message["content"]}]}
    return message


def _with_texts(conversation: Any, change: Callable[[str], str]) -> Any:
    for message in conversation.root:
        message.content = [
            TextMessage(text=change(part.text)) if isinstance(part, TextMessage) else part
            for part in message.content
        ]
    return conversation


def _escape_tags(text: str) -> str:
    """Markdown with no tag outside its code, where an escape would be shown as it is."""
    return _escape_outside_code(text) if re.search(_TAG, text) else text


# The whole history comes by again with every new token.
@functools.lru_cache(maxsize=128)
def _escape_outside_code(text: str) -> str:
    lines = re.findall(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", text)
    leaves = (token for token in _BLOCKS.parse(text) if token.content)
    # The cells of a table row share their line.
    spans = {(token.map[0], token.map[1]): token.type for token in leaves if token.map}
    pieces, done = [], 0
    for (start, end), kind in spans.items():
        block = "".join(lines[start:end])
        pieces.append(re.sub(_TAG, _LESS_THAN, "".join(lines[done:start])))
        pieces.append(_INLINE.sub(_escape_match, block) if kind == "inline" else block)
        done = end
    return "".join(pieces) + re.sub(_TAG, _LESS_THAN, "".join(lines[done:]))


def _escape_match(match: re.Match[str]) -> str:
    return _LESS_THAN if match[0] == "<" else match[0]
