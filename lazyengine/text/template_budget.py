"""Bounds what a stranger's conversation costs a chat template, whose output is known only once it is whole.

Templates indent nested values, repeat a call's name for each result, and scan all messages for each message.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping

from lazyengine import limits
from lazyengine.errors import InvalidRequest
from lazyengine.host.cancel_scope import raise_if_cancelled
from lazyengine.host.exhaustion import naming_exhaustion
from lazyengine.host.sandbox import NICENESS, OverBudget, Sandbox
from lazyengine.host.turns import Turns
from lazyengine.text.messages import Message

# Messages and tool calls. So few are quick even for a template that takes time with their square.
_FEW_MESSAGES = 256
_STACK_BYTES = 8 * 2**20
_SANDBOXES = Turns(2)


def render_within_budget(conversation: list[Message], render: Callable[[], str]) -> str:
    """Nothing interrupts Jinja, so a long conversation is rendered in a sandbox."""
    if sum(1 + len(message.get("tool_calls", ())) for message in conversation) <= _FEW_MESSAGES:
        return render()
    seconds, memory = limits.MAX_TEMPLATE_SECONDS, limits.MAX_TEMPLATE_BYTES
    try:
        with (
            _SANDBOXES.take(),
            naming_exhaustion(),
            contextlib.closing(Sandbox(render, memory, _STACK_BYTES, NICENESS)) as sandbox,
        ):
            return sandbox.call((), seconds, raise_if_cancelled)
    except OverBudget:
        raise InvalidRequest(
            f"The chat template takes over {seconds:g} s of CPU time or {memory >> 20} MiB for these "
            "messages. Drop the oldest.",
            field="messages",
        ) from None


def check_repetition(conversation: list[Message]) -> None:
    calls = (call for message in conversation for call in message.get("tool_calls", ()))
    longest = max((len(call["function"]["name"]) for call in calls), default=0)
    if longest * sum(message["role"] == "tool" for message in conversation) > limits.MAX_PROMPT_BYTES:
        raise InvalidRequest(
            f"A tool call in messages has a name of {longest:,} characters, which a template repeats for "
            "each result. Shorten it.",
            field="messages",
        )


def check_nesting(field: str, value: object) -> None:
    """Each value counts once for every list or dict around it."""
    level = [value]
    depth = total = 0
    while level := [item for each in level for item in _items(each)]:
        depth += 1
        total += depth * len(level)
        if total > limits.MAX_NESTED_VALUES:
            raise InvalidRequest(
                f"{field} holds too many nested values: the limit is {limits.MAX_NESTED_VALUES:,}, with "
                "each counted once for every level. Send fewer, or flatten them.",
                field=field,
            )


def _items(value: object) -> Iterable[object]:
    if isinstance(value, list | tuple):
        return value
    return value.values() if isinstance(value, Mapping) else ()
