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
# Values, each times its depth. So few are quick to write out, even indented.
_FEW_VALUES = 262_144
_STACK_BYTES = 8 * 2**20
_SANDBOXES = Turns(2)


def render_within_budget(conversation: list[Message], variables: object, render: Callable[[], str]) -> str:
    """Nothing interrupts Jinja, so what may be costly is rendered in a sandbox."""
    if _is_short(conversation) and _has_few_values([conversation, variables]):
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
            "messages. Drop the oldest, or send less in tools and chat_template_kwargs.",
            field="messages",
        ) from None


def _is_short(conversation: list[Message]) -> bool:
    names = [call["function"]["name"] for message in conversation for call in message.get("tool_calls", ())]
    repeated = max(map(len, names), default=0) * sum(message["role"] == "tool" for message in conversation)
    return len(conversation) + len(names) <= _FEW_MESSAGES and repeated <= limits.MAX_PROMPT_BYTES


def _has_few_values(level: list[object]) -> bool:
    """An integer also counts for its bits, since writing it takes time with their square."""
    depth = total = 0
    while level := [item for each in level for item in _items(each)]:
        depth += 1
        total += sum(depth + (item.bit_length() if isinstance(item, int) else 0) for item in level)
        if total > _FEW_VALUES:
            return False
    return True


def _items(value: object) -> Iterable[object]:
    if isinstance(value, list | tuple):
        return value
    return value.values() if isinstance(value, Mapping) else ()
