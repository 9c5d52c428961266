"""Changes to a ``gr.ChatInterface`` that its arguments cannot make."""

from __future__ import annotations

import functools
import re
from typing import Any

import gradio as gr
from markdown_it import MarkdownIt

from lazyengine.errors import InvalidRequest
from lazyengine.internals.gradio import (
    Preprocess,
    answering_events,
    editing,
    history_state,
    map_texts,
    reopen_saved_chats_in_place,
    wrap_preprocess,
)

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
        return map_texts(shown, _escape_tags)

    def preprocess(payload: Any) -> Any:
        return from_page(payload and map_texts(payload, lambda text: text.replace(_LESS_THAN, "<")))

    # Not a subclass: defining one makes Gradio write a .pyi file into the package.
    vars(chatbot).update(postprocess=postprocess, preprocess=preprocess)
    reopen_saved_chats_in_place(demo)  # a new component would lack these two methods


def recover_from_errors(demo: gr.ChatInterface) -> None:
    """After a failed answer, shows the chat again and unlocks the text box.

    Gradio hides the chat behind the error and leaves the box locked, so a spent quota would end the chat.
    """
    submit_button = demo.textbox.submit_btn

    def recover(history: Any) -> tuple[Any, Any, Any]:
        return history, history, gr.update(interactive=True, submit_btn=submit_button, stop_btn=False)

    with editing(demo):
        for event in answering_events(demo):
            event.failure(
                recover,
                demo.chatbot,
                [demo.chatbot, history_state(demo), demo.textbox],
                api_visibility="undocumented",
                queue=False,
            )


def check_data_quietly(app: gr.Blocks, event: Any) -> None:
    """Lets an endpoint take a bare message, and tells a caller what is wrong with other ``data``.

    Gradio would tell the caller nothing, and write the values, prompt and all, to the log.
    """

    async def checked(values: list[Any], inputs: list[Any], preprocess: Preprocess) -> Any:
        if len(values) == 1:
            values = [*values, *(getattr(block, "value", None) for block in inputs[1:])]
        remedy = "Send the message alone, or every value that /gradio_api/info lists."
        if len(values) < len(inputs):
            raise InvalidRequest(f"data has too few values. {remedy}")
        try:
            return await preprocess(values)
        except gr.Error:
            raise
        except Exception:  # Each component fails in a way of its own.
            raise InvalidRequest(f"data has a value that cannot be used. {remedy}") from None

    wrap_preprocess(app, event, checked)


def _keep_indentation(message: Any) -> Any:
    # Gradio dedents a bare string. That breaks code, and the changed history would miss the cache.
    if isinstance(message, dict) and isinstance(message.get("content"), str):
        return {**message, "content": [{"type": "text", "text": message["content"]}]}
    return message


def _escape_tags(text: str) -> str:
    """Markdown with no tag outside its code, where an escape would be shown as it is."""
    return _escape_outside_code(text) if re.search(_TAG, text) else text


# Cached, because Gradio postprocesses the whole history again for every new token.
@functools.lru_cache(maxsize=128)
def _escape_outside_code(text: str) -> str:
    lines = re.findall(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", text)
    leaves = (token for token in _BLOCKS.parse(text) if token.content)
    # The cells of a table row share their line.
    spans = {(token.map[0], token.map[1]): token.type for token in leaves if token.map}
    pieces = []
    done = 0
    for (start, end), kind in spans.items():
        block = "".join(lines[start:end])
        pieces.append(re.sub(_TAG, _LESS_THAN, "".join(lines[done:start])))
        pieces.append(_INLINE.sub(_escape_match, block) if kind == "inline" else block)
        done = end
    return "".join(pieces) + re.sub(_TAG, _LESS_THAN, "".join(lines[done:]))


def _escape_match(match: re.Match[str]) -> str:
    return _LESS_THAN if match[0] == "<" else match[0]
