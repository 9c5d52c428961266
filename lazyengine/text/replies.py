"""Sorts a reply's text, as it arrives, into reasoning, answer and tool calls."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from lazyengine.core.request import Guidance, Thinking
from lazyengine.text.detokenizer import unfinished_match
from lazyengine.text.dialects import REASONING_FIELDS
from lazyengine.text.tool_calls import CallFormat, ToolCall, Tools, read_calls, tool_call
from lazyengine.text.turns import Turn


class Said(NamedTuple):
    reasoning: str
    text: str


class Reply(Protocol):
    """What it returns does not depend on how the text was cut. `calls` is filled by the last push."""

    calls: list[ToolCall]

    def push(self, text: str, last: bool) -> Said:
        """What is now sure to be reasoning or answer, and no part of a marker."""


def open_reply(turn: Turn, guidance: Guidance | None, tokenizer: Any) -> Reply:
    if guidance is not None and guidance.grammar is not None:
        return _MarkedReply(turn, guidance.thinking, exact=True)
    if (described := turn.dialect.response_template) is not None:
        return _DescribedReply(turn, described, tokenizer)
    return _MarkedReply(turn, turn.thinking, exact=False)


class _MarkedReply:
    """With `exact` a grammar wrote the answer, which must keep every character and may quote any marker."""

    def __init__(self, turn: Turn, thinking: Thinking | None, exact: bool) -> None:
        self.calls: list[ToolCall] = []
        self._reasoning = _ReasoningSplitter(thinking)
        self._wanted = turn.choice != "none"
        form = None if exact and not self._wanted else turn.calls
        self._catcher = None if form is None else _CallCatcher(form, turn.tools, exact)

    def push(self, text: str, last: bool) -> Said:
        reasoning, text = self._reasoning.push(text, last)
        if self._catcher is not None:
            text, calls = self._catcher.push(text, last)
            self.calls += calls if self._wanted else []
        return Said(reasoning, text)


class _ReasoningSplitter:
    """Reasoning can only open a reply. A marker further on is something that the answer talks about."""

    def __init__(self, thinking: Thinking | None) -> None:
        self._markers = thinking or Thinking("", "")
        self._undecided = thinking is not None and not thinking.begun
        self._inside = thinking is not None and thinking.begun
        self._trimmer = _Trimmer()
        self._gap = 0
        self._held = ""

    def push(self, text: str, last: bool) -> Said:
        text, self._held, reasoning = self._held + text, "", ""
        opening, closing = self._markers.opening, self._markers.closing
        if self._undecided:
            if text.lstrip().startswith(opening):
                text, self._inside = text.lstrip().removeprefix(opening), True
            elif opening.startswith(text.lstrip()) and not last:
                self._held = text
                return Said("", "")
            self._undecided = False
        if self._inside:
            reasoning, closed, text = text.partition(closing)
            if closed:
                self._inside, self._gap = False, len(self._markers.gap)
            elif not last:
                cut = unfinished_match(reasoning, closing)
                reasoning, self._held = reasoning[:cut], reasoning[cut:]
        while self._gap and text:
            text, self._gap = (text[1:], self._gap - 1) if text[0] == "\n" else (text, 0)
        return Said(self._trimmer.push(reasoning), text)


class _Trimmer:
    """Strips a text that arrives in pieces."""

    def __init__(self) -> None:
        self._space: str | None = None

    def push(self, text: str) -> str:
        text = text.lstrip() if self._space is None else self._space + text
        shown = text.rstrip()
        if text:
            self._space = text[len(shown) :]
        return shown


class _CallCatcher:
    """Passes text on until a call begins, and reads all that follows once the reply has ended."""

    def __init__(self, form: CallFormat, tools: Tools, only_first: bool) -> None:
        self._form, self._tools = form, tools
        self._only_first = only_first or not form.opening
        self._watching = True
        self._caught: list[str] = []
        self._held = ""

    def push(self, text: str, last: bool) -> tuple[str, list[ToolCall]]:
        shown = ""
        if self._caught:
            self._caught.append(text)
        else:
            shown = self._watch(text) if self._watching else text
        if not last:
            return shown, []
        calls, rest = read_calls(self._form, "".join(self._caught), self._tools)
        # The space before a call belongs to its markup, unless the answer goes on after it.
        return shown + (self._held + rest if rest or not self._caught else ""), calls

    def _watch(self, text: str) -> str:
        text, opening = self._held + text, self._form.opening or "{"
        start = text.find(opening)
        cut = unfinished_match(text, opening) if start < 0 else start
        shown = text[:cut].rstrip()
        if shown and self._only_first:
            self._watching, self._held = False, ""
            return text
        if start < 0:
            self._held = text[len(shown) :]
        else:
            self._held, self._caught = text[len(shown) : start], [text[start:]]
        return shown


class _DescribedReply:
    """Reads by the tokenizer's `response_template`, with transformers' parser."""

    def __init__(self, turn: Turn, described: Mapping[str, Any], tokenizer: Any) -> None:
        self.calls: list[ToolCall] = []
        self._found: list[Any] = []
        self._wanted = turn.choice != "none"
        self._reasoning, self._text = _Trimmer(), _Trimmer()
        fields = {
            key: value for key, value in described["fields"].items() if turn.tools or key != "tool_calls"
        }
        tools = [{"name": name, "parameters": schema} for name, schema in turn.tools.items()]
        start = {"response_template": {**described, "fields": fields}, "tools": tools}
        try:
            self._parser = tokenizer.get_response_parser(prefix=turn.prompt, **start)
        except ValueError:  # The prompt ends with a message to continue, and that holds a broken call.
            self._parser = tokenizer.get_response_parser(prefix="", **start)

    def push(self, text: str, last: bool) -> Said:
        events = []
        try:
            if self._parser is not None:
                events += self._parser.feed(text)
                events += self._parser.finalize()[1] if last else []
        except (ValueError, LookupError, TypeError, RecursionError):
            # The model wrote a broken call, and the parser cannot go on from there.
            self._parser = None
        reasoning = answer = ""
        for event in events:
            if event["type"] == "region_chunk" and event["field"] in REASONING_FIELDS:
                reasoning += event["text"]
            elif event["type"] == "region_chunk" and event["field"] == "content":
                answer += event["text"]
            elif event["type"] == "region_close" and event["field"] == "tool_calls":
                self._found += event["value"] if isinstance(event["value"], list) else [event["value"]]
        if last and self._wanted:
            self.calls = [call for call in map(_described_call, self._found) if call is not None]
        return Said(self._reasoning.push(reasoning), self._text.push(answer))


def _described_call(value: object) -> ToolCall | None:
    function = value.get("function", value) if isinstance(value, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        return None
    return tool_call(function["name"], function.get("arguments") or {})
