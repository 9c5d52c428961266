"""The token stream for an event loop, which never waits for the tokenizer, a queue or a worker."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import AsyncGenerator, Callable, Generator
from typing import TypeVar

from lazyengine.host.cancel_scope import CancelScope

T = TypeVar("T")


def in_thread(open_stream: Callable[[], Generator[T, None, None]]) -> AsyncGenerator[T, None]:
    """The items of a stream, which the first ``anext`` opens as the visitor of the present context.

    Cancelling or closing the result returns at once, and ends the stream's lease.
    """
    return _receive(open_stream, CancelScope())


async def _receive(
    open_stream: Callable[[], Generator[T, None, None]], scope: CancelScope
) -> AsyncGenerator[T, None]:
    loop = asyncio.get_running_loop()
    inbox: asyncio.Queue[T | BaseException | None] = asyncio.Queue()

    def post(item: T | BaseException | None) -> None:
        try:
            loop.call_soon_threadsafe(inbox.put_nowait, item)
        except RuntimeError:  # the loop has been closed
            scope.cancelled = True

    def pump() -> None:
        try:
            with contextlib.closing(open_stream()) as stream:
                for item in () if scope.cancelled else stream:
                    post(item)
        except BaseException as error:
            post(error)
        else:
            post(None)

    # Not a pool's thread: a stream holds it for minutes, and would starve the pool's other users.
    threading.Thread(target=scope.context.run, args=(pump,), name="astream", daemon=True).start()
    try:
        while (item := await inbox.get()) is not None:
            if isinstance(item, BaseException):
                raise item
            yield item
    finally:
        scope.cancelled = True
