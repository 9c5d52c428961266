"""Lets one thread give up a stream on which another is waiting. A running generator cannot be closed."""

from __future__ import annotations

import contextvars
import threading

from lazyengine.internals.gradio import leave_queue_when

_scope: contextvars.ContextVar[CancelScope] = contextvars.ContextVar("lazyengine_cancel_scope")


class Cancelled(Exception):
    """Ends work whose result nobody waits for any more."""


class CancelScope:
    """A stream that is opened in ``context`` ends soon after any thread sets ``cancelled``.

    The context is a copy of the one in which this was built, and so holds the visitor's token.
    """

    def __init__(self) -> None:
        self.cancelled = False
        self.thread = threading.current_thread()
        self.context = contextvars.copy_context()
        self.context.run(self._enter)

    def _enter(self) -> None:
        _scope.set(self)
        leave_queue_when(lambda: self.cancelled)


def calling_thread(context: contextvars.Context) -> threading.Thread:
    """The thread that made a call, which one of ours may be reading for it."""
    scope = context.get(_scope)
    return threading.current_thread() if scope is None else scope.thread


def is_cancelled(context: contextvars.Context) -> bool:
    scope = context.get(_scope)
    return scope is not None and scope.cancelled


def raise_if_cancelled() -> None:
    """For slow work that is done while a stream is being opened."""
    if is_cancelled(contextvars.copy_context()):
        raise Cancelled
