"""Checks that a library still has the private names that we use."""

from __future__ import annotations

import importlib.metadata
import pkgutil
from collections.abc import Iterable


def require(library: str, tested: str, names: Iterable[str]) -> None:
    """Fail unless every "module:attribute.path" in ``names`` exists. ``tested`` names good versions."""
    if missing := [name for name in names if not _exists(name)]:
        raise incompatible(library, tested, ", ".join(missing))


def incompatible(library: str, tested: str, missing: str) -> Exception:
    from lazyengine.errors import LazyEngineError  # it imports Gradio, which has to wait for `spaces`

    return LazyEngineError(
        f"lazyengine {version('lazyengine')} cannot run with {library} {version(library)}, which lacks "
        f"{missing}. Upgrade lazyengine, or install a version of {library} that it was tested with: {tested}."
    )


def version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:  # a checkout on the path
        return "unknown"


def _exists(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True
