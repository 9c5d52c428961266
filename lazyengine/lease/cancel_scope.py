"""Lets one thread give up a stream on which another is waiting. A running generator cannot be closed."""

from __future__ import annotations

import contextvars
from types import SimpleNamespace
from typing import Any

from gradio.context import LocalContext

_scope: contextvars.ContextVar[CancelScope] = contextvars.ContextVar("lazyengine_reader")


class CancelScope:
    """A stream that is opened in ``context`` ends soon after any thread sets ``cancelled``.

    The context is a copy of the one in which this was built, and so holds the visitor's token.
    """

    def __init__(self) -> None:
        self.cancelled = False
        self.context = contextvars.copy_context()
        self.context.run(self._enter)

    def _enter(self) -> None:
        _scope.set(self)
        app: Any = _WatchedApp(self, LocalContext.blocks.get(None), LocalContext.event_id.get(None))
        LocalContext.blocks.set(app)
        LocalContext.event_id.set(app._id)


def is_cancelled(context: contextvars.Context) -> bool:
    scope = context.get(_scope)
    return scope is not None and scope.cancelled


class _WatchedApp:
    """All that ``spaces`` reads of a Gradio app, of its queue and of the caller's event in that.

    ``spaces`` leaves ZeroGPU's queue only when that event is no longer alive, and a route has no event.
    """

    def __init__(self, scope: CancelScope, blocks: Any, event_id: str | None) -> None:
        self._scope, self._id = scope, event_id or "lazyengine"
        self._real_queue = blocks._queue if blocks is not None and event_id is not None else None
        self._queue, self.active_jobs = self, [[self]]
        # A fresh worker closes its copies of the sockets on this port.
        self.server = getattr(blocks, "server", None) or SimpleNamespace(config=SimpleNamespace(port=-1))

    @property
    def alive(self) -> bool:
        jobs = self._real_queue.active_jobs if self._real_queue is not None else ()
        events = (event for job in jobs for event in job or () if event._id == self._id)
        return not self._scope.cancelled and all(event.alive for event in events)

    def log_message(self, *args: Any, **kwargs: Any) -> None:
        if self._real_queue is not None:
            self._real_queue.log_message(*args, **kwargs)
