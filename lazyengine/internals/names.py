"""Checks that a library still has the private names that we use. A name takes one of three forms.

"module:Class.method"    an attribute that can be looked up
"name in module:Class"   one that only instances have, so it is searched for in the class's code
"name in module"         a local variable or a string in the module's functions
"""

from __future__ import annotations

import importlib.metadata
import inspect
import pkgutil
from collections.abc import Iterable
from types import CodeType, FunctionType


def require(library: str, tested: str, names: Iterable[str]) -> None:
    """Fail unless all ``names`` exist. ``tested`` says which versions of the library are known to work."""
    if missing := [name for name in names if not _exists(name)]:
        raise incompatible(library, tested, ", ".join(missing))


def incompatible(library: str, tested: str, missing: str) -> Exception:
    from lazyengine.errors import LazyEngineError  # it imports Gradio, which has to wait for `spaces`

    return LazyEngineError(
        f"lazyengine {version('lazyengine')} cannot run with {library} {version(library)}, which lacks "
        f"{missing}. Upgrade lazyengine, or install a version of {library} that it was tested with: {tested}."
    )


def version(distribution: str, default: str = "unknown") -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:  # a checkout on the path
        return default


def _exists(name: str) -> bool:
    word, _, path = name.rpartition(" in ")
    try:
        owner = pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return False
    if not word:
        return True
    is_class = inspect.isclass(owner)
    members = [member for each in (owner.__mro__ if is_class else [owner]) for member in vars(each).values()]
    functions = [inspect.unwrap(member) for member in members if type(member) in (FunctionType, staticmethod)]
    return any(_mentions(each.__code__, word, is_class) for each in functions if type(each) is FunctionType)


def _mentions(code: CodeType, word: str, as_attribute: bool) -> bool:
    if word in (*code.co_varnames, *code.co_cellvars, *code.co_consts):
        return True
    if as_attribute and word in code.co_names:
        return True
    return any(_mentions(inner, word, as_attribute) for inner in code.co_consts if type(inner) is CodeType)
