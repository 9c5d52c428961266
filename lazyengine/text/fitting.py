"""Fits a conversation to a chat template that rejects its shape, or that would leave some of its text out.

This is the only place where conversations are reshaped. A rule takes linear time, and keeps the contents of
the messages in their order, which images and `continue_final_message` rely on. Strangers' text has been
masked by then, so it stays text wherever it goes.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from lazyengine.errors import InvalidRequest
from lazyengine.text.dialects import REASONING_FIELDS
from lazyengine.text.messages import Message
from lazyengine.text.tool_parser import HERMES

Rule = Callable[[list[Message]], list[Message]]
# Applies a chat template, and raises `InvalidRequest` if that fails.
Render = Callable[[list[Message]], str]

_ROLES = ("system", "user", "assistant", "tool")
# Digits pass unchanged through whatever escaping a template does.
_TRACER = re.compile(r"7351908\d{7}")
_FIRST_TRACER = 7351908_0000000


def render_fitted(conversation: list[Message], render: Render, needed: Callable[[], Collection[Rule]]) -> str:
    """The text of the least changed conversation that the template shows in full.

    If there is none, the outcome is that of the conversation as it came. `needed` gives the template's
    `needed_rules`, and is called only if there is something to fit.
    """
    outcomes: list[str | InvalidRequest] = []
    for candidate in _candidates(conversation, needed):
        try:
            rendered = render(candidate)
        except InvalidRequest as error:
            outcomes.append(error)
            continue
        if _shows_all(render, candidate):
            return rendered
        outcomes.append(rendered)
    if isinstance(outcomes[0], InvalidRequest):
        raise outcomes[0]
    return outcomes[0]


def needed_rules(render: Render) -> frozenset[Rule]:
    """The rules whose examples a template rejects, or does not show in full."""
    return frozenset(rule for rule, example in _RULES.items() if not _shows_all(render, example))


def needs_parts(render: Render) -> bool:
    """Some templates take only lists of parts, and would leave a string out without a word."""

    def shown(example: list[Message]) -> int:
        try:
            return len(_TRACER.findall(render(example)))
        except InvalidRequest:
            return 0

    strings = [{"role": role, "content": str(_FIRST_TRACER)} for role in ("user", "assistant", "user")]
    return shown([in_parts(message) for message in strings]) > shown(strings)


def in_parts(message: Message) -> Message:
    if not isinstance(message["content"], str):
        return message
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


def spell_out_tools(conversation: list[Message], tools: list[Any]) -> list[Message]:
    """For a template that knows no tools: these, the calls and the results as text in the Hermes format."""
    plain = _calls_as_text(conversation)
    if not tools:
        return plain
    listing = "\n".join(map(_json, tools))
    lesson = (
        f"These functions are available:\n<tools>\n{listing}\n</tools>\nTo use one, answer in this form:\n"
        '<tool_call>\n{"name": "its name", "arguments": {"a parameter": "its value"}}\n</tool_call>'
    )
    if plain[0]["role"] == "system":
        return [{**plain[0], "content": f"{plain[0]['content']}\n\n{lesson}"}, *plain[1:]]
    return [{"role": "system", "content": lesson}, *plain]


def _candidates(
    conversation: list[Message], needed: Callable[[], Collection[Rule]]
) -> Iterator[list[Message]]:
    yield conversation
    tried = [conversation]
    # A template may take a rule's example and still reject this case, such as an image in a system message.
    for rules in (needed(), {*needed(), _system_as_user}, _RULES):
        fitted = conversation
        for rule in _RULES:
            fitted = rule(fitted) if rule in rules else fitted
        if fitted not in tried:
            tried.append(fitted)
            yield fitted


def _shows_all(render: Render, conversation: list[Message]) -> bool:
    """Tracers stand in for the texts, which a template may escape, cut reasoning from, or hold itself."""
    traced = _map_calls([dict(message) for message in conversation], dict)
    tracers = set()
    for number, (holder, key) in enumerate(_texts(traced), _FIRST_TRACER):
        holder[key] = str(number)
        tracers.add(str(number))
    try:
        return tracers <= set(_TRACER.findall(render(traced)))
    except InvalidRequest:
        return False


def _texts(conversation: list[Message]) -> Iterator[tuple[dict[str, Any], str]]:
    """Where the texts are that must be shown. Reasoning is not one: templates drop the old on purpose."""
    for message in conversation:
        if message["content"].strip():
            yield message, "content"
        for call in message.get("tool_calls", ()):
            yield call["function"], "name"
            if isinstance(call["function"]["arguments"], str):
                yield call["function"], "arguments"


def _arguments_as_objects(conversation: list[Message]) -> list[Message]:
    def wrap(function: dict[str, Any]) -> dict[str, Any]:
        given = function["arguments"]
        return function if isinstance(given, dict) else {**function, "arguments": {"arguments": given}}

    return _map_calls(conversation, wrap)


def _short_call_ids(conversation: list[Message]) -> list[Message]:
    """Mistral's templates insist on nine letters or digits."""

    def shorten(holder: dict[str, Any], key: str) -> dict[str, Any]:
        given = str(holder.get(key))
        if len(given) != 9 or not given.isalnum():
            given = hashlib.sha256(ascii(given).encode()).hexdigest()[:9]
        return {**holder, key: given}

    fitted = []
    for message in conversation:
        if "tool_calls" in message:
            fitted.append({**message, "tool_calls": [shorten(call, "id") for call in message["tool_calls"]]})
        else:
            fitted.append(shorten(message, "tool_call_id") if message["role"] == "tool" else message)
    return fitted


def _unknown_roles_as_user(conversation: list[Message]) -> list[Message]:
    return [message if message["role"] in _ROLES else _as_user(message) for message in conversation]


def _join_opening_system(conversation: list[Message]) -> list[Message]:
    opening, rest = _split_opening(conversation)
    return [*_join_neighbours(opening), *rest]


def _late_system_as_user(conversation: list[Message]) -> list[Message]:
    """It stays in its place. At the top it would apply to earlier turns, and void their cached blocks."""
    opening, rest = _split_opening(conversation)
    return [*opening, *_system_as_user(rest)]


def _system_as_user(conversation: list[Message]) -> list[Message]:
    return [_as_user(message) if message["role"] == "system" else message for message in conversation]


def _calls_as_text(conversation: list[Message]) -> list[Message]:
    plain = []
    for message, results in _with_results(conversation):
        if message is not None and "tool_calls" in message:
            calls = (
                f"{HERMES.opening}\n{_json(c['function'])}\n{HERMES.closing}" for c in message["tool_calls"]
            )
            plain.append(
                {"role": message["role"], "content": "\n".join([message["content"], *calls]).strip()}
            )
        elif message is not None:
            plain.append(message)
        plain += _results_as_text(results)
    return plain


def _text_before_calls(conversation: list[Message]) -> list[Message]:
    fitted = []
    for message in conversation:
        if "tool_calls" in message and message["content"].strip():
            fitted.append({"role": message["role"], "content": message["content"]})
        fitted.append({**message, "content": ""} if "tool_calls" in message else message)
    return fitted


def _user_beside_calls(conversation: list[Message]) -> list[Message]:
    """Mistral's templates join an assistant's messages, and the older ones then refuse text with calls."""
    fitted = conversation[:1]
    for previous, message in itertools.pairwise(conversation):
        has_calls = "tool_calls" in previous or "tool_calls" in message
        if has_calls and previous["role"] == message["role"] == "assistant":
            fitted.append({"role": "user", "content": ""})
        fitted.append(message)
    return fitted


def _fill_empty_answers(conversation: list[Message]) -> list[Message]:
    def is_empty(message: Message) -> bool:
        return message["role"] == "assistant" and not message["content"] and "tool_calls" not in message

    return [{**message, "content": " "} if is_empty(message) else message for message in conversation]


def _one_call_a_message(conversation: list[Message]) -> list[Message]:
    fitted = []
    for message, results in _with_results(conversation):
        if message is None or "tool_calls" not in message:
            fitted += results if message is None else [message, *results]
            continue
        # A result follows its call, since some templates name it after the latest. Calls with none go first.
        place = {result.get("tool_call_id"): index for index, result in enumerate(results)}
        calls = sorted(message["tool_calls"], key=lambda call: place.get(str(call.get("id")), -1))
        singles = [{"role": message["role"], "content": "", "tool_calls": [call]} for call in calls]
        singles[0] = {**message, "tool_calls": calls[:1]}
        unanswered = max(0, len(calls) - len(results))
        fitted += singles[:unanswered]
        fitted += filter(None, itertools.chain(*itertools.zip_longest(singles[unanswered:], results)))
    return fitted


def _stray_results_as_text(conversation: list[Message]) -> list[Message]:
    fitted = []
    for message, results in _with_results(conversation):
        if message is not None:
            fitted.append(message)
        fitted += results if message is not None and "tool_calls" in message else _results_as_text(results)
    return fitted


def _have_a_user(conversation: list[Message]) -> list[Message]:
    has_one = any(message["role"] == "user" for message in conversation)
    return conversation if has_one else _open_with_user(conversation)


def _open_with_user(conversation: list[Message]) -> list[Message]:
    opening, rest = _split_opening(conversation)
    if not rest:
        return [*opening[:-1], _as_user(opening[-1])]
    return conversation if rest[0]["role"] == "user" else [*opening, {"role": "user", "content": ""}, *rest]


def _join_neighbours(conversation: list[Message]) -> list[Message]:
    fitted = []
    for role, group in itertools.groupby(conversation, lambda m: "tool" if "tool_calls" in m else m["role"]):
        run = list(group)
        if role == "tool" or len(run) == 1:
            fitted += run
            continue
        keys = [key for key in ("content", *REASONING_FIELDS) if any(key in message for message in run)]
        joined = {key: "\n\n".join(message[key] for message in run if message.get(key)) for key in keys}
        fitted.append({**run[0], **joined})
    return fitted


def _as_user(message: Message) -> Message:
    return {**message, "role": "user"}


def _split_opening(conversation: list[Message]) -> tuple[list[Message], list[Message]]:
    """The system messages at the start, and the rest."""
    opening = list(itertools.takewhile(lambda message: message["role"] == "system", conversation))
    return opening, conversation[len(opening) :]


def _with_results(conversation: list[Message]) -> list[tuple[Message | None, list[Message]]]:
    """Each message with the tool results that follow it. Those at the very start follow None."""
    groups: list[tuple[Message | None, list[Message]]] = [(None, [])]
    for message in conversation:
        if message["role"] == "tool" and "tool_calls" not in message:
            groups[-1][1].append(message)
        else:
            groups.append((message, []))
    return groups


def _results_as_text(results: list[Message]) -> list[Message]:
    text = "\n".join(f"<tool_response>\n{result['content']}\n</tool_response>" for result in results)
    return [{"role": "user", "content": text}] if results else []


def _map_calls(
    conversation: list[Message], change: Callable[[dict[str, Any]], dict[str, Any]]
) -> list[Message]:
    """The conversation with `change` applied to the function of each call."""
    return [
        {**m, "tool_calls": [{**call, "function": change(call["function"])} for call in m["tool_calls"]]}
        if "tool_calls" in m
        else m
        for m in conversation
    ]


def _json(value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise InvalidRequest(
            f"tools or tool_calls hold something that is not JSON ({error}).", field="tools"
        ) from error


def _said(*roles: str) -> list[Message]:
    return [{"role": role, "content": "text"} for role in roles]


def _called(*ids: str, arguments: object = None, text: str = "") -> list[Message]:
    """A question, a message with a call for each of `ids`, the results, an answer and another question."""
    function = {"name": "name", "arguments": arguments or {"key": "value"}}
    calls = [{"id": each, "type": "function", "function": function} for each in ids]
    results = [{"role": "tool", "content": "text", "tool_call_id": each} for each in ids]
    calling = {"role": "assistant", "content": text, "tool_calls": calls}
    return [*_said("user"), calling, *results, *_said("assistant", "user")]


# In the order in which they apply, each with a conversation that only a template which needs it cannot show.
_RULES: dict[Rule, list[Message]] = {
    _unknown_roles_as_user: _said("user", "critic", "user"),
    _join_opening_system: _said("system", "system", "user"),
    _late_system_as_user: _said("user", "assistant", "system", "user"),
    _system_as_user: _said("system", "user"),
    _have_a_user: _said("system"),
    _calls_as_text: _called("call00001"),
    _arguments_as_objects: _called("call00001", arguments="{"),
    _text_before_calls: _called("call00001", text="text"),
    _one_call_a_message: _called("call00001", "call00002"),
    _user_beside_calls: [*_said("user", "assistant"), *_called("call00001")[1:]],
    _short_call_ids: _called("call_of_another_length"),
    _stray_results_as_text: _said("user", "assistant", "tool"),
    _open_with_user: _said("assistant", "user"),
    _join_neighbours: _said("user", "user", "assistant", "assistant", "user"),
    _fill_empty_answers: [*_said("user"), {"role": "assistant", "content": ""}, *_said("user")],
}
