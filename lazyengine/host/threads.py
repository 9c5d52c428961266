"""Tells the engine's own threads from its caller's."""

import threading


def in_engine_thread() -> bool:
    """Whether a finaliser has interrupted one of our own threads, which must not wait for one another.

    Those that another may wait for are named "lazyengine-...".
    """
    return threading.current_thread().name.startswith("lazyengine")
