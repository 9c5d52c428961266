"""How long a conversation the page may send. Gradio validates it on the event loop, a kilobyte to a fault."""

from __future__ import annotations

from collections.abc import Sequence

import gradio as gr

from lazyengine.errors import InvalidRequest
from lazyengine.internals.gradio import before_event
from lazyengine.validation import field_of

# More than a prompt may have, since the oldest turns are left out of it.
MAX_SHOWN_MESSAGES = 32_768
# The items of these lists, in all messages together.
MAX_ITEMS = {"content": 98_304, "options": 163_840}


def limit_history(demo: gr.ChatInterface) -> None:
    def check(values: list[object], blocks: Sequence[object], _: object) -> None:
        for value, block in zip(values, blocks, strict=False):
            if isinstance(block, gr.Chatbot) and isinstance(value, list):
                _check(value)

    before_event(demo, check)


def _check(history: list[object]) -> None:
    if len(history) > MAX_SHOWN_MESSAGES:
        raise InvalidRequest(f"A chat may have {MAX_SHOWN_MESSAGES:,} messages. Start a new one.")
    for key, most in MAX_ITEMS.items():
        lists = (field_of(message, key) for message in history)
        if sum(len(items) for items in lists if isinstance(items, list)) > most:
            raise InvalidRequest(f"A chat may have {most:,} items in its messages' {key}. Start a new one.")
