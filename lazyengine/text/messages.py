"""Conversations as people send them, made into the one form that chat templates take."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from lazyengine import limits
from lazyengine.errors import InvalidRequest
from lazyengine.validation import as_list, brief, field_of, wrong_value

Message = dict[str, Any]

# Templates write the role next to control tokens, so it must not be able to hold one.
_ROLE = re.compile(r"[a-z][a-z0-9_ -]{0,31}")
_TEXT_FIELDS = ("name", "tool_call_id", "reasoning", "reasoning_content", "thinking")
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
# Each is a part's type, and the key of its data. vLLM and Qwen let the type be left out.
_MEDIA_PARTS = {
    "audio": ("audio", "audio_url", "input_audio"),
    "a video": ("video", "video_url", "input_video"),
}
_REMEDIES = {"audio": "Send a transcript.", "a video": "Send some of its frames as images."}
_EXAMPLE = '{"role": "user", "content": "Hello"}'


def is_conversation(value: object) -> bool:
    """Whether `value` is one conversation, and not a raw prompt or a batch. Its first item decides."""
    if not isinstance(value, list | tuple) or not value:
        return False
    first = value[0]
    if isinstance(first, Mapping):
        return "role" in first or "content" in first
    return hasattr(first, "role") or _is_pair(first)


def normalize_messages(messages: object) -> list[Message]:
    """New dicts with a `role` and a string `content`, plus any fields about tools and reasoning.

    Takes dicts, objects such as ``gr.ChatMessage``, and ``[user, assistant]`` pairs, in any mix. Typed
    parts are joined with nothing between them. The arguments of a tool call become a dict, as templates
    expect. Normalising twice changes nothing.
    """
    if not isinstance(messages, list | tuple):
        raise wrong_value("messages", messages, f"Pass a list, such as [{_EXAMPLE}].")
    if len(messages) > limits.MAX_MESSAGES:
        raise InvalidRequest(
            f"messages has {len(messages)} entries, and the limit is {limits.MAX_MESSAGES}. Drop the oldest.",
            field="messages",
        )
    _check_brackets(messages)
    normal = []
    for index, item in enumerate(messages):
        where = f"messages[{index}]"
        if _is_pair(item):
            sides = zip(("user", "assistant"), item, strict=True)
            normal += [{"role": role, "content": _text(side, where)} for role, side in sides if side]
        else:
            normal.append(_message(item, where))
    return normal


def _check_brackets(messages: Iterable[object]) -> None:
    """Before any arguments are parsed, which takes 40 times their size if they are all brackets."""
    calls = (call for item in messages for call in as_list(field_of(item, "tool_calls") or []))
    texts = (field_of(field_of(call, "function") or call, "arguments") for call in calls)
    brackets = sum(text.count("[") for text in texts if isinstance(text, str))
    if brackets > limits.MAX_ARGUMENT_BRACKETS:
        raise InvalidRequest(
            f"The arguments of the tool calls in messages open {brackets:,} square brackets, and the "
            f"limit is {limits.MAX_ARGUMENT_BRACKETS:,}. Drop the oldest.",
            field="messages",
        )


def _is_pair(item: object) -> bool:
    # One side is enough: Gradio puts a file in the other as a tuple or a dict.
    return (
        isinstance(item, list | tuple)
        and len(item) == 2
        and any(side is None or isinstance(side, str) for side in item)
    )


def _message(item: object, where: str) -> Message:
    role = field_of(item, "role")
    if role is None:
        raise InvalidRequest(
            f"{where} has no role: it is {brief(item)}. Pass a message such as {_EXAMPLE}.", field="messages"
        )
    if not isinstance(role, str) or not _ROLE.fullmatch(role.lower()):
        raise InvalidRequest(
            f"{where} has the role {brief(role)}. Use system, user, assistant or tool.", field="messages"
        )
    # "developer" is OpenAI's newer name for "system", which few templates know.
    role = "system" if role.lower() == "developer" else role.lower()
    message = {"role": role, "content": _text(field_of(item, "content"), where)}
    for key in _TEXT_FIELDS:
        if (value := field_of(item, key)) is not None:
            if not isinstance(value, str | int):
                raise wrong_value("messages", value, "Pass a string.", what=f"The {key} of {where}")
            message[key] = str(value)
    if calls := field_of(item, "tool_calls"):
        if not isinstance(calls, list | tuple):
            raise InvalidRequest(
                f"The tool_calls of {where} are {brief(calls)}. Pass a list.", field="messages"
            )
        return {**message, "tool_calls": [_tool_call(call, where) for call in calls]}
    return message


def _text(content: object, where: str) -> str:
    if content is None:
        return ""
    if isinstance(content, tuple) and content and isinstance(content[0], str):
        # Gradio's (path, alt text).
        raise _not_text("a file", where)
    return "".join(_part_text(part, where) for part in as_list(content))


def _part_text(part: object, where: str) -> str:
    if isinstance(part, str):
        return part
    kind = field_of(part, "type")
    for medium, keys in _MEDIA_PARTS.items():
        if kind in keys or any(field_of(part, key) is not None for key in keys):
            raise _not_text(medium, where, _REMEDIES[medium])
    if field_of(field_of(part, "file") or part, "file_id"):
        raise _not_text("a file_id", where, "No files are stored here: send an image as a data URL.")
    if any(field_of(part, key) for key in ("files", "file", "path")):
        raise _not_text("a file", where)
    if isinstance(kind, str) and kind not in _TEXT_PARTS:
        raise _not_text(f"a part of type {brief(kind)}", where)
    text = field_of(part, _TEXT_PARTS[kind] if isinstance(kind, str) else "text")
    if not isinstance(text, str):
        raise InvalidRequest(
            f"The content of {where} holds {brief(part)}, which is not text. "
            'Pass a string (json.dumps makes one of data), or parts such as {"type": "text", "text": "Hi"}.',
            field="messages",
        )
    return text


def _not_text(what: str, where: str, remedy: str = "Leave it out, or paste its text.") -> InvalidRequest:
    return InvalidRequest(
        f"{where} holds {what}, but only text is supported, and images if the model sees them. {remedy}",
        field="messages",
    )


def _tool_call(call: object, where: str) -> dict[str, Any]:
    function = field_of(call, "function") or call
    name, arguments = field_of(function, "name"), field_of(function, "arguments") or {}
    if not isinstance(name, str):
        raise InvalidRequest(
            f"A tool call of {where} has no name. "
            'Pass {"type": "function", "function": {"name": ..., "arguments": ...}}.',
            field="messages",
        )
    # A model can write arguments that are no JSON, and its call must still be valid as history.
    if isinstance(arguments, str) and len(arguments) <= limits.MAX_PROMPT_BYTES:
        try:
            parsed = json.loads(arguments)
        except (ValueError, RecursionError):
            parsed = None
        arguments = parsed if isinstance(parsed, dict) else arguments
    identity = {} if field_of(call, "id") is None else {"id": field_of(call, "id")}
    return {**identity, "type": "function", "function": {"name": name, "arguments": arguments}}
