"""Names what the host has run out of, where Python's own error would not."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Iterator

from lazyengine.errors import LazyEngineError, OutOfMemory

_NO_FILES = "The process has run out of file descriptors. Raise `ulimit -n`, or take fewer calls at once."
_NO_DISK = "The temporary folder is full, or cannot be written. Free space there, or point TMPDIR at another."
_NO_MEMORY = "The process has run out of memory or address space. Free memory, or raise `ulimit -v`."
_NO_THREADS = (
    "The process can start no more threads or processes. Raise `ulimit -u` and `ulimit -v`, free memory, or "
    "take fewer calls at once."
)
_BY_ERRNO = {
    errno.EMFILE: _NO_FILES,
    errno.ENFILE: _NO_FILES,
    errno.ENOSPC: _NO_DISK,
    errno.EDQUOT: _NO_DISK,
    errno.EFBIG: _NO_DISK,
    errno.ENOMEM: _NO_MEMORY,
    errno.EAGAIN: _NO_THREADS,
}
# These errors have no number of their own.
_BY_WORDS = {
    "can't start new thread": _NO_THREADS,
    "can't allocate memory": _NO_MEMORY,  # torch's allocator for the CPU
    "No usable temporary directory": _NO_DISK,
}


def exhaustion_behind(error: BaseException) -> LazyEngineError | None:
    """Our error for it, if ``error`` or one that caused it means that the host has run out of something."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, LazyEngineError):
        if (message := _message(cause)) is not None:
            named = OutOfMemory(message) if message is _NO_MEMORY else LazyEngineError(message)
            named.__cause__ = error
            return named
        cause = cause.__cause__
    return None


@contextlib.contextmanager
def naming_exhaustion() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (named := exhaustion_behind(error)) is None:
            raise
        raise named from error


def _message(error: BaseException) -> str | None:
    if isinstance(error, MemoryError):
        return _NO_MEMORY
    if isinstance(error, OSError) and error.errno in _BY_ERRNO:
        return _BY_ERRNO[error.errno]
    return next((message for words, message in _BY_WORDS.items() if words in str(error)), None)
