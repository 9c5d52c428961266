"""Two repairs to the page of a ``gr.ChatInterface``: HTML stays text, and an error is not the end."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import gradio as gr
from gradio.components.chatbot import TextMessage
from gradio.context import get_blocks_context
from gradio.events import Dependency
from markdown_it import MarkdownIt

# "<" in a spelling that nobody types, so that the escape can be undone.
_LESS_THAN = "&#0060;"
_TAG = r"<(?=[A-Za-z/!?])(?![A-Za-z]+://)"
_INLINE = re.compile(rf"\\.|(?<!`)(`{{1,3}})(?!`).+?(?<!`)\1(?!`)|{_TAG}", re.DOTALL)
_BLOCKS = MarkdownIt("commonmark", {"html": False}).enable("table").disable(["inline", "reference"])


def show_html_as_text(chatbot: gr.Chatbot) -> None:
    """Escapes tags on their way to the page. The model and the API keep the text as it was written.

    Gradio's sanitiser removes scripts, but lets a message draw forms and overlays, and hides the tags that
    a visitor is asking about.
    """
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


def recover_from_errors(demo: gr.ChatInterface) -> None:
    """After a failed answer, shows the chat again and unlocks the text box.

    Gradio covers the one and leaves the other locked, so a spent quota would cost the conversation.
    """
    submit_button = demo.textbox.submit_btn

    def recover(history: Any) -> tuple[Any, Any, Any]:
        return history, history, gr.update(interactive=True, submit_btn=submit_button, stop_btn=False)

    # Inside an author's own Blocks, the events belong to that.
    outer = get_blocks_context()
    with demo if outer is None else contextlib.nullcontext():
        for index, event in list((outer or demo).fns.items()):
            if event.fn and inspect.unwrap(event.fn) is demo.fn and demo.chatbot in event.outputs:
                Dependency(None, event.get_config(), index, event.fn).failure(
                    recover,
                    demo.chatbot,
                    [demo.chatbot, demo.chatbot_state, demo.textbox],
                    api_visibility="undocumented",
                    queue=False,
                )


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
