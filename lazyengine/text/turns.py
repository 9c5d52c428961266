"""What a prompt leads the model to write, and the guidance that holds it to that."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from lazyengine.core.request import Guidance, ReasoningMarkers
from lazyengine.structured_outputs import StructuredOutputsParams, as_schema
from lazyengine.text.dialects import Dialect
from lazyengine.text.grammars import Part, Vocabulary, answer_part, json_part
from lazyengine.text.tool_parser import LLAMA, CallFormat, Tools


@dataclass(frozen=True)
class Turn:
    """The assistant's turn at the end of a prompt.

    Attributes:
        thinking: None once the prompt has gone past the reasoning.
        muted: The caller switched reasoning off, which not every template obeys.
        tools: Those that the model may call.
        choice: "auto", "none", "required" or "named".
        continued: The prompt ends inside the message, so the reply goes on with its text.
    """

    dialect: Dialect
    thinking: ReasoningMarkers | None
    prompt: str = field(default="", repr=False)
    muted: bool = False
    tools: Tools = field(default_factory=dict, repr=False)
    choice: str = "auto"
    continued: bool = False

    @property
    def forced(self) -> bool:
        return self.choice in ("required", "named")

    @property
    def calls(self) -> CallFormat | None:
        """The format in which to look for calls. Where the model's own is unknown, a forced call is JSON."""
        return (self.dialect.calls or (LLAMA if self.forced else None)) if self.tools else None


def thinking_after(prompt: str, markers: ReasoningMarkers, written: str = "") -> ReasoningMarkers | None:
    """Where the reasoning stands after `prompt`, which ends with the `written` part of the message."""
    last = written.rpartition(markers.closing)[2]
    if markers.opening in last or prompt.rstrip().endswith(markers.opening):
        return replace(markers, begun=True)
    return None if written.strip() or prompt.rstrip().endswith(markers.closing) else markers


def guidance_for(
    turn: Turn, shape: StructuredOutputsParams | None, budget: int | None, vocabulary: Vocabulary
) -> Guidance | None:
    grammar = _grammar(turn, shape, vocabulary)
    thinking = turn.thinking
    if budget is not None:
        vocabulary.index("thinking_token_budget")
    if turn.muted and turn.dialect.reasons and vocabulary.can_guide:
        budget = 0
    # Under a grammar, a model that was never taught the marker would only stumble into it.
    if grammar is not None and thinking is not None and not (thinking.begun or turn.dialect.reasons):
        thinking = None
    if grammar is None and (thinking is None or budget is None):
        return None
    return Guidance(grammar, thinking, budget)


def _grammar(turn: Turn, shape: StructuredOutputsParams | None, vocabulary: Vocabulary) -> str | None:
    if turn.forced and turn.calls is not None:
        vocabulary.index("tool_choice")
        return vocabulary.grammar("tools", _call_parts(turn, turn.calls, "calls", vocabulary))
    if shape is None:
        return None
    kind, answer = answer_part(shape)
    alone = vocabulary.grammar("structured_outputs", [answer], what=f"structured_outputs.{kind}")
    if turn.calls is None:
        return alone
    either = _call_parts(turn, turn.calls, "calls | @answer", vocabulary)
    return vocabulary.grammar("tools", [*either, {**answer, "name": "answer"}])


def _call_parts(turn: Turn, form: CallFormat, start: str, vocabulary: Vocabulary) -> list[Part]:
    spell = vocabulary.expression
    options = []
    parts = []
    for number, (name, parameters) in enumerate(as_schema("tools", turn.tools, field="tools").items()):
        options.append(f"{spell(form.head.replace('NAME', name))} @arguments{number}")
        # A function takes no arguments but those that it lists, whatever JSON Schema's default is.
        closed = {"additionalProperties": False} if "properties" in parameters else {}
        parts.append({**json_part({"type": "object", **closed, **parameters}), "name": f"arguments{number}"})
    # A model that was never taught tools repeats its call for as long as it may.
    several = turn.dialect.takes_tools and turn.choice != "named"
    more = f"({spell(form.separator)} call)*" if several and form.separator is not None else ""
    call = f"({' | '.join(options)}) {spell(form.tail)}"
    if form.brackets is None:
        calls = f"call {more}"
        call = f"{spell(form.opening)} {call} {spell(form.closing)}"
    else:
        left, right = form.brackets
        calls = f"{spell(form.opening + left)} call {more} {spell(right + form.closing)}"
    return [{"lark_grammar": f"start: {start}\ncalls: {calls}\ncall: {call}"}, *parts]
