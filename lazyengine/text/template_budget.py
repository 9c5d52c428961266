"""Bounds what a stranger's conversation costs a chat template, whose output is known only once it is whole.

Templates indent nested values, repeat a call's name for each result, and scan all messages for each message.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType

from lazyengine import limits
from lazyengine.errors import InvalidRequest
from lazyengine.host.cancel_scope import raise_if_cancelled, take_turn
from lazyengine.host.sandbox import OverBudget
from lazyengine.text.messages import Message

# After so much CPU time a template waits for the one turn of its process, since each slows all other threads.
_QUICK_S = 0.25
_SLOW_TURNS: dict[int, threading.Semaphore] = {}
_CALLS_PER_CHECK = 1024
# The file name that Jinja gives the code which it compiles from a string.
_TEMPLATE = "<template>"


class _Clock:
    """A trace function. It waits or raises only in a call that a template makes, where no lock is held."""

    def __init__(self, turns: contextlib.ExitStack) -> None:
        self._turns = turns
        self._started = time.thread_time()
        self._calls = 0
        self._has_turn = False

    def __call__(self, frame: FrameType, event: str, argument: object) -> None:
        self._calls += 1
        if self._calls > _CALLS_PER_CHECK and frame.f_back and frame.f_back.f_code.co_filename == _TEMPLATE:
            self._calls = 0
            self._check()

    def _check(self) -> None:
        raise_if_cancelled()
        spent = time.thread_time() - self._started
        if spent > limits.MAX_TEMPLATE_SECONDS:
            raise OverBudget
        if spent > _QUICK_S and not self._has_turn:
            self._turns.enter_context(take_turn(_SLOW_TURNS.setdefault(os.getpid(), threading.Semaphore())))
            self._has_turn = True


@contextlib.contextmanager
def template_budget() -> Iterator[None]:
    """In this block, a template raises ``OverBudget`` once the time is up, or ``Cancelled``.

    Jinja has no other way to be interrupted, and transformers gives it only plain data to read.
    """
    with contextlib.ExitStack() as stack:
        stack.callback(sys.settrace, sys.gettrace())
        sys.settrace(_Clock(stack))
        try:
            yield
        except OverBudget:
            raise InvalidRequest(
                f"The chat template takes over {limits.MAX_TEMPLATE_SECONDS:g} s of CPU time for these "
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
