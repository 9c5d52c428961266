"""Sorts a reply's text, as it arrives, into reasoning, answer and tool calls."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from lazyengine import limits
from lazyengine.core.request import Guidance, ReasoningMarkers
from lazyengine.errors import InvalidRequest
from lazyengine.text.argument_types import argument_type
from lazyengine.text.detokenizer import unfinished_match
from lazyengine.text.dialects import REASONING_FIELDS
from lazyengine.text.tool_parser import (
    QWEN_TAGS,
    CallFormat,
    Function,
    ToolCall,
    Tools,
    as_function,
    read_calls,
    tool_calls,
)
from lazyengine.text.turns import Turn

_PARSER_ERRORS = (ValueError, LookupError, TypeError, RecursionError)
_BOUNDS = ("open", "open_pattern", "close", "close_pattern")


class TextDelta(NamedTuple):
    reasoning: str
    text: str


class Reply(Protocol):
    """What it returns does not depend on how the text was cut. `calls` is filled by the last push."""

    calls: list[ToolCall]

    def push(self, text: str, last: bool, ending: str = "", cut: bool = False) -> TextDelta:
        """What is now sure to be reasoning or answer.

        With the last text, `ending` spells the token that ended the reply, and `cut` says that a limit did.
        """


def open_reply(turn: Turn, guidance: Guidance | None, tokenizer: Any, n: int = 1) -> Reply:
    """The reply to one of the ``n`` answers that a turn gets."""
    if guidance is not None and guidance.grammar is not None:
        return _MarkedReply(turn, guidance.thinking, exact=True)
    described = turn.dialect.response_template
    reply = _free_reply(turn, described, tokenizer)
    if isinstance(reply, _DescribedReply) and n * reply.inherited > limits.MAX_OPEN_BYTES:
        raise InvalidRequest(
            f"n is {n}, and each answer goes on with a message that takes {reply.inherited:,} bytes. "
            f"Together they may take {limits.MAX_OPEN_BYTES:,}. Ask for fewer.",
            field="n",
        )
    if not turn.tools or turn.thinking is None:
        return reply
    as_answer = _free_reply(replace(turn, thinking=None, prompt=""), _calls_only(described), tokenizer)
    return _CallsInReasoning(reply, as_answer, turn.thinking.closing)


def _calls_only(described: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """A description by which all but the calls is answer."""
    if described is None or "tool_calls" not in described.get("fields", ()):
        return None
    return {**described, "fields": {"tool_calls": described["fields"]["tool_calls"], "content": {}}}


def _free_reply(turn: Turn, described: Mapping[str, Any] | None, tokenizer: Any) -> Reply:
    # A description finds values in tags by a pattern, which runs past a missing tag and reports nothing.
    if described is not None and turn.calls is not QWEN_TAGS:
        # It may be for a newer transformers, or the prompt may end in a broken call that is to be continued.
        with contextlib.suppress(*_PARSER_ERRORS):
            return _DescribedReply(turn, described, tokenizer)
    return _MarkedReply(turn, turn.thinking, exact=False)


class _CallsInReasoning:
    """Finds the calls of a model that ends its turn without closing its reasoning.

    `as_answer` reads the reasoning as if it were an answer, and so holds back what follows the start of a
    call. If the reasoning is then closed or cut off, that call was a draft, and is let through as it is.
    """

    def __init__(self, reply: Reply, as_answer: Reply, closing: str) -> None:
        self.calls: list[ToolCall] = []
        self._reply = reply
        self._as_answer = as_answer
        self._closing = closing
        self._open = True
        self._recent = ""
        self._held = ""

    def push(self, text: str, last: bool, ending: str = "", cut: bool = False) -> TextDelta:
        reasoning, answer = self._reply.push(text, last, ending, cut)
        self.calls = self._reply.calls
        self._held += reasoning
        self._recent = self._recent[-len(self._closing) :] + text
        if cut or answer or self.calls or self._closing in self._recent:
            self._open = False
        shown = self._held
        if self._open:
            around = self._as_answer.push(reasoning, last, ending).text
            self.calls = self._as_answer.calls
            if self.calls or not last:
                shown = around
        self._held = self._held[len(shown) :]
        return TextDelta(shown, answer)


class _MarkedReply:
    """With `exact` a grammar wrote the answer, which must keep every character and may quote any marker."""

    def __init__(self, turn: Turn, thinking: ReasoningMarkers | None, exact: bool) -> None:
        self.calls: list[ToolCall] = []
        self._reasoning = _ReasoningSplitter(thinking, exact)
        self._catcher = None if turn.calls is None else _CallCatcher(turn.calls, turn.tools, exact)

    def push(self, text: str, last: bool, ending: str = "", cut: bool = False) -> TextDelta:
        reasoning, text = self._reasoning.push(text, last)
        if self._catcher is not None:
            text, self.calls = self._catcher.push(text, last)
        return TextDelta(reasoning, text)


class _ReasoningSplitter:
    """Reasoning can only open a reply. A marker further on is something that the answer talks about."""

    def __init__(self, thinking: ReasoningMarkers | None, exact: bool) -> None:
        self._markers = thinking or ReasoningMarkers("", "")
        self._undecided = thinking is not None and not thinking.begun
        self._inside = thinking is not None and thinking.begun
        self._trimmer = _Trimmer()
        # What may follow the closing marker and is no part of the answer. SentencePiece puts a space first.
        self._gap = list(("" if exact else " ") + self._markers.gap)
        self._closed = False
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
                self._closed = True
            elif not last:
                cut = unfinished_match(reasoning, closing)
                reasoning, self._held = reasoning[:cut], reasoning[cut:]
        while self._closed and self._gap and text:
            text = text.removeprefix(self._gap.pop(0))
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

    That gives up at a broken call. The reply is then read again as if there were no tools, which leaves its
    calls in the answer. There we look for those of a format that we know. What follows the start of a call
    is held back until the end, since it may yet move.

    Attributes:
        inherited: The bytes of memory that the prompt's part of the message takes.
    """

    def __init__(self, turn: Turn, described: Mapping[str, Any], tokenizer: Any) -> None:
        self.calls: list[ToolCall] = []
        self._turn = turn
        self._described = described
        self._tokenizer = tokenizer
        self._heard: list[str] = []
        self._shown = (0, 0)  # characters of reasoning and of text
        self._start(turn.tools)
        self.inherited = sum(sys.getsizeof(event.get("text", "")) for event in self._parser.initial_events)

    def push(self, text: str, last: bool, ending: str = "", cut: bool = False) -> TextDelta:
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
        form = self._turn.calls
        self._catcher = None if form is None else _CallCatcher(form, self._turn.tools, only_first=False)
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
        functions = [self._function(c) for v in values for c in (v if isinstance(v, list) else [v])]
        self.calls = tool_calls(functions, self._turn.calls)
        answer = self._text.push(answer.removesuffix(ending))
        if self._catcher is not None:
            answer, caught = self._catcher.push(answer, last)
            self.calls += caught
        return TextDelta(self._reasoning.push(reasoning.removesuffix(ending)), answer)

    def _function(self, value: Any) -> Function:
        function = dict(value).get("function", value)
        name, arguments = function["name"], function.get("arguments") or {}
        if not isinstance(name, str):
            raise TypeError("A call has no name.")
        if self._described["fields"]["tool_calls"].get("content") != "xml-inline":
            return as_function(name, arguments)
        # transformers leaves as text a blank, and a value whose type is behind a reference.
        typed: dict[str, Any] = {}
        for key, argument in dict(arguments).items():
            if isinstance(argument, str):
                argument_type(self._turn.tools.get(name, {}), key).put(typed, key, argument)
            else:
                typed[key] = argument
        return as_function(name, typed)
