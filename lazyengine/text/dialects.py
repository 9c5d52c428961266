"""How a model marks its reasoning and its tool calls, as its chat template shows."""

from __future__ import annotations

import itertools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jinja2

from lazyengine.core.request import ReasoningMarkers
from lazyengine.text.tool_parser import (
    GEMMA,
    HERMES,
    LLAMA,
    MISTRAL,
    MISTRAL_LIST,
    MISTRAL_SPACED_LIST,
    QWEN_TAGS,
    CallFormat,
)

REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")

_THINKING = (
    ReasoningMarkers("<think>", "</think>", "\n\n"),
    ReasoningMarkers("<|channel>thought", "<channel|>"),
    ReasoningMarkers("[THINK]", "[/THINK]"),
    ReasoningMarkers("<seed:think>", "</seed:think>"),
)


@dataclass(frozen=True)
class Dialect:
    """What is known of a model's replies.

    Attributes:
        reasons: Whether the template knows `thinking`. Some models write the usual markers unannounced.
        calls: None for a format that is not known here.
        takes_tools: Whether the template shows tools to the model.
        response_template: The tokenizer's description for transformers' parser.
        markers: The special tokens that a parser must see.
    """

    thinking: ReasoningMarkers
    reasons: bool
    calls: CallFormat | None
    takes_tools: bool
    response_template: Mapping[str, Any] | None
    markers: frozenset[int]


def read_dialect(template: str, response_template: object, special: Mapping[int, str]) -> Dialect:
    """The dialect of a chat template's source. `special` holds the tokenizer's special tokens by id."""
    described = response_template if isinstance(response_template, Mapping) else None
    known = template + (json.dumps(described, ensure_ascii=False).replace("\\", "") if described else "")
    thinking = next((t for t in _THINKING if t.opening in known or t.closing in known), None)
    reasons = thinking is not None
    thinking = thinking or _described_thinking(described) or _THINKING[0]
    takes_tools = _reads_tools(template)
    calls = _call_format(template) if takes_tools else HERMES
    written = [thinking.opening, thinking.closing, known[len(template) :]]
    written += [calls.opening, calls.closing, calls.inner] if calls else []
    joined = " ".join(written)
    markers = frozenset(token for token, content in special.items() if content in joined)
    return Dialect(thinking, reasons or thinking not in _THINKING, calls, takes_tools, described, markers)


def _reads_tools(template: str) -> bool:
    """The word alone proves nothing: Phi-4's template reads a message's `tools`, and others print it."""
    # Parsing would need the tags that transformers adds to Jinja.
    words = ((kind, text) for _, kind, text in jinja2.Environment().lex(template) if kind != "whitespace")
    try:
        return any(
            word == ("name", "tools") and before[1] != "." for before, word in itertools.pairwise(words)
        )
    except jinja2.TemplateSyntaxError:  # rendering reports it
        return False


def _call_format(template: str) -> CallFormat | None:
    if GEMMA.opening in template:
        return GEMMA
    if MISTRAL.opening in template:
        if "[ARGS]" in template:
            return MISTRAL
        return MISTRAL_SPACED_LIST if f"{MISTRAL.opening} [" in template else MISTRAL_LIST
    if HERMES.opening in template and "<arg_key>" not in template:
        return QWEN_TAGS if "<parameter=" in template else HERMES
    if "<|start_header_id|>" in template and '"parameters": ' in template:
        return LLAMA
    return None


def _described_thinking(described: Mapping[str, Any] | None) -> ReasoningMarkers | None:
    fields = described.get("fields", {}) if described else {}
    for field in (fields[name] for name in REASONING_FIELDS if name in fields):
        if isinstance(field.get("open"), str) and isinstance(field.get("close"), str):
            return ReasoningMarkers(field["open"].strip(), field["close"].strip())
    return None
