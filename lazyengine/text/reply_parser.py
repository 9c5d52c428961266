"""Sorts a reply's text, as it arrives, into reasoning, answer and tool calls."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from lazyengine.core.request import Guidance, ReasoningMarkers
from lazyengine.text.detokenizer import unfinished_match
from lazyengine.text.dialects import REASONING_FIELDS
from lazyengine.text.tool_parser import CallFormat, ToolCall, Tools, read_calls, tool_call
from lazyengine.text.turns import Turn

_PARSER_ERRORS = (ValueError, LookupError, TypeError, RecursionError)
_BOUNDS = ("open", "open_pattern", "close", "close_pattern")


class TextDelta(NamedTuple):
    reasoning: str
    text: str


class Reply(Protocol):
    """What it returns does not depend on how the text was cut. `calls` is filled by the last push."""

    calls: list[ToolCall]

    def push(self, text: str, last: bool, ending: str = "") -> TextDelta:
        """What is now sure to be reasoning or answer. `ending` spells the token that ended the reply."""


def open_reply(turn: Turn, guidance: Guidance | None, tokenizer: Any) -> Reply:
    if guidance is not None and guidance.grammar is not None:
        return _MarkedReply(turn, guidance.thinking, exact=True)
    if (described := turn.dialect.response_template) is not None:
        # It may be for a newer transformers, or the prompt may end in a broken call that is to be continued.
        with contextlib.suppress(*_PARSER_ERRORS):
            return _DescribedReply(turn, described, tokenizer)
    return _MarkedReply(turn, turn.thinking, exact=False)


class _MarkedReply:
    """With `exact` a grammar wrote the answer, which must keep every character and may quote any marker."""

    def __init__(self, turn: Turn, thinking: ReasoningMarkers | None, exact: bool) -> None:
        self.calls: list[ToolCall] = []
        self._reasoning = _ReasoningSplitter(thinking)
        self._catcher = None if turn.calls is None else _CallCatcher(turn.calls, turn.tools, exact)

    def push(self, text: str, last: bool, ending: str = "") -> TextDelta:
        reasoning, text = self._reasoning.push(text, last)
        if self._catcher is not None:
            text, self.calls = self._catcher.push(text, last)
        return TextDelta(reasoning, text)


class _ReasoningSplitter:
    """Reasoning can only open a reply. A marker further on is something that the answer talks about."""

    def __init__(self, thinking: ReasoningMarkers | None) -> None:
        self._markers = thinking or ReasoningMarkers("", "")
        self._undecided = thinking is not None and not thinking.begun
        self._inside = thinking is not None and thinking.begun
        self._trimmer = _Trimmer()
        self._gap = 0
        self._held = ""

    def push(self, text: str, last: bool) -> TextDelta:
        text = self._held + text
        self._held = ""
        reasoning = ""
        opening, closing = self._markers.opening, self._markers.closing
        if self._undecided:
            if text.lstrip().startswith(opening):
                text = text.lstrip().removeprefix(opening)
                self._inside = True
            elif opening.startswith(text.lstrip()) and not last:
                self._held = text
                return TextDelta("", "")
            self._undecided = False
        if self._inside:
            reasoning, closed, text = text.partition(closing)
            if closed:
                self._inside = False
                self._gap = len(self._markers.gap)
            elif not last:
                cut = unfinished_match(reasoning, closing)
                reasoning, self._held = reasoning[:cut], reasoning[cut:]
        while self._gap and text:
            if text[0] == "\n":
                text = text[1:]
                self._gap -= 1
            else:
                self._gap = 0
        return TextDelta(self._trimmer.push(reasoning), text)


class _Trimmer:
    """Strips a text that arrives in pieces. The start of one that has `begun` is in the prompt."""

    def __init__(self, begun: bool = False) -> None:
        self._space = "" if begun else None

    def push(self, text: str) -> str:
        text = text.lstrip() if self._space is None else self._space + text
        shown = text.rstrip()
        if text:
            self._space = text[len(shown) :]
        return shown


class _CallCatcher:
    """Passes text on until a call begins, and reads all that follows once the reply has ended."""

    def __init__(self, form: CallFormat, tools: Tools, only_first: bool) -> None:
        self._form = form
        self._tools = tools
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
        # The space before a call belongs to its markup, unless text follows.
        return shown + (self._held + rest if rest or not self._caught else ""), calls

    def _watch(self, text: str) -> str:
        text = self._held + text
        opening = self._form.opening or "{"
        start = text.find(opening)
        cut = unfinished_match(text, opening) if start < 0 else start
        shown = text[:cut].rstrip()
        if shown and self._only_first:
            self._watching = False
            self._held = ""
            return text
        if start < 0:
            self._held = text[len(shown) :]
        else:
            self._held = text[len(shown) : start]
            self._caught = [text[start:]]
        return shown


class _DescribedReply:
    """Reads by the tokenizer's `response_template`, with transformers' parser.

    That gives up at a broken call. The reply is then read again as if there were no tools, so that its calls
    stay text. What follows the start of a call is held back until the end, since it may yet move.
    """

    def __init__(self, turn: Turn, described: Mapping[str, Any], tokenizer: Any) -> None:
        self.calls: list[ToolCall] = []
        self._turn = turn
        self._described = described
        self._tokenizer = tokenizer
        self._heard: list[str] = []
        self._shown = (0, 0)  # characters of reasoning and of text
        self._start(turn.tools)

    def push(self, text: str, last: bool, ending: str = "") -> TextDelta:
        self._heard.append(text)
        try:
            said = self._read(text, last, ending)
        except _PARSER_ERRORS:
            self._start({})
            reasoning, answer = self._read("".join(self._heard), last, ending)
            said = TextDelta(reasoning[self._shown[0] :], answer[self._shown[1] :])
        self._shown = (self._shown[0] + len(said.reasoning), self._shown[1] + len(said.text))
        return said

    def _start(self, tools: Tools) -> None:
        # Other fields are streamed as text, so all that they need is their bounds. Then only a call can fail.
        fields = {
            name: field if name == "tool_calls" else {key: field[key] for key in _BOUNDS if key in field}
            for name, field in self._described["fields"].items()
            if tools or name != "tool_calls"
        }
        self._parser = self._tokenizer.get_response_parser(
            {**self._described, "fields": fields},
            prefix=self._turn.prompt,
            tools=[{"name": name, "parameters": schema} for name, schema in tools.items()],
        )
        begun = {event["field"] for event in self._parser.initial_events if event.get("text", "").strip()}
        self._reasoning = _Trimmer()
        self._text = _Trimmer(begun="content" in begun)
        self._held: list[dict[str, Any]] = []

    def _read(self, text: str, last: bool, ending: str) -> TextDelta:
        # Llama's calls are closed by the end token.
        self._held += self._parser.feed(text + ending) + (self._parser.finalize()[1] if last else [])
        fields = (event["field"] for event in self._held)
        ready = None if last else next((at for at, field in enumerate(fields) if field == "tool_calls"), None)
        events = self._held[:ready]
        del self._held[:ready]
        chunks = [event for event in events if event["type"] == "region_chunk"]
        reasoning = "".join(event["text"] for event in chunks if event["field"] in REASONING_FIELDS)
        answer = "".join(event["text"] for event in chunks if event["field"] == "content")
        values = [e["value"] for e in events if e["type"] == "region_close" and e["field"] == "tool_calls"]
        self.calls = [_described_call(c) for v in values for c in (v if isinstance(v, list) else [v])]
        return TextDelta(
            self._reasoning.push(reasoning.removesuffix(ending)), self._text.push(answer.removesuffix(ending))
        )


def _described_call(value: Any) -> ToolCall:
    function = dict(value).get("function", value)
    if not isinstance(function["name"], str):
        raise TypeError("A call has no name.")
    return tool_call(function["name"], function.get("arguments") or {})
