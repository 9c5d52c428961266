"""The tools of a request, and the choice among them."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping
from typing import Any

from lazyengine import limits
from lazyengine.errors import InvalidRequest
from lazyengine.text.schemas import as_strict
from lazyengine.text.tool_parser import Tools
from lazyengine.validation import brief, wrong_value

# A name is written between markers and quotes, unescaped.
_NAME = re.compile(r"[\w.:/-]{1,128}")
_EXAMPLE = '{"type": "function", "function": {"name": ...}}'


def as_tools(tools: object) -> list[Any]:
    """The tools as JSON schemas. A Python function is described by its signature and docstring."""
    if tools is None:
        return []
    if not isinstance(tools, list | tuple):
        raise wrong_value("tools", tools, "Pass a list of JSON schemas or functions.")
    if len(tools) > limits.MAX_TOOLS:
        raise InvalidRequest(
            f"tools has {len(tools):,} entries. Pass at most {limits.MAX_TOOLS}.", field="tools"
        )
    return [_described(tool, index) if inspect.isroutine(tool) else tool for index, tool in enumerate(tools)]


def parameters_by_name(tools: list[Any]) -> Tools:
    named: dict[str, Mapping[str, Any]] = {}
    for index, tool in enumerate(tools):
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        name = function.get("name") if isinstance(function, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(name, str) or not _NAME.fullmatch(name):
            raise InvalidRequest(
                f"tools[{index}] has the name {brief(name)}. Pass {_EXAMPLE}, with a name of letters, "
                "digits and _ . : / -.",
                field="tools",
            )
        if name in named:
            raise InvalidRequest(f"tools has two functions named {name!r}. Rename one.", field="tools")
        named[name] = function.get("parameters") or {"properties": {}}
        if not isinstance(named[name], Mapping):
            raise InvalidRequest(
                f"tools[{index}] has parameters {brief(named[name])}. Pass a JSON schema.", field="tools"
            )
        if function.get("strict") is True:
            named[name] = as_strict(named[name], "tools")
    return named


def read_choice(choice: object, tools: Tools) -> tuple[str, Tools]:
    """ "auto", "none", "required" or "named", and the tools that it leaves."""
    if choice is None or choice in ("auto", "none"):
        return ("none", {}) if choice == "none" else ("auto", tools)
    function = choice.get("function") if isinstance(choice, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if choice != "required" and not isinstance(name, str):
        raise wrong_value("tool_choice", choice, f'Pass "auto", "none", "required" or {_EXAMPLE}.')
    if not tools:
        raise InvalidRequest(
            "tool_choice asks for a call, and there are no tools. Pass tools.", field="tool_choice"
        )
    if name is None:
        return "required", tools
    if name not in tools:
        raise InvalidRequest(
            f"tool_choice names {brief(name)}, which is not in tools. Name one that is.", field="tool_choice"
        )
    return "named", {name: tools[name]}


def _described(function: Any, index: int) -> dict[str, Any]:
    from transformers.utils import get_json_schema  # Slow to import, and an engine may have no tokenizer.

    try:
        return dict(get_json_schema(function))
    except Exception as error:  # Its errors have no common base.
        raise InvalidRequest(
            f"tools[{index}] cannot be described ({error}). Give it type hints and a docstring with Args.",
            field="tools",
        ) from error
