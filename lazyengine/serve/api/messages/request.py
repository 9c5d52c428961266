"""A request to /v1/messages, and the chat that it asks for."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from operator import attrgetter
from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator, model_validator

from lazyengine import limits
from lazyengine.serve.api.errors import THREAD_UNSUPPORTED
from lazyengine.serve.api.fields import Fields
from lazyengine.serve.api.json_body import Json
from lazyengine.serve.api.messages.blocks import BlockMessage, SystemBlocks, as_content
from lazyengine.serve.api.translation import TranslatedRequest, WireObject, chat_tool

_ONLY_OWN_TOOLS = "only tools with an input_schema are supported, which the client runs itself"


class _CustomTool(WireObject):
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool = False

    @model_validator(mode="before")
    @classmethod
    def _is_custom(cls, sent: Any) -> Any:
        if isinstance(sent, dict) and sent.get("type") not in (None, "custom"):
            raise ValueError(_ONLY_OWN_TOOLS)
        return sent


class _ToolChoice(WireObject):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _names_its_tool(self) -> _ToolChoice:
        if self.type == "tool" and self.name is None:
            raise ValueError("the type tool needs a name")
        return self

    def in_chat(self) -> str | Json:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class _Thinking(WireObject):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=0)
    display: str | None = None


class _OutputFormat(WireObject):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")

    def in_chat(self) -> Json:
        return {"type": self.type, "json_schema": {"schema": self.schema_, "strict": True}}


class _OutputConfig(WireObject):
    effort: str | None = None
    format: _OutputFormat | None = None


class _Metadata(WireObject):
    user_id: str | None = None


class MessagesRequest(TranslatedRequest):
    """``stop_sequences`` is among the spellings that a chat knows."""

    stateful: ClassVar[Mapping[str, str]] = {
        "container": "Leave it out.",
        "thread": "Send the whole conversation as messages.",
    }
    error_codes: ClassVar[Mapping[str, str]] = {"thread": THREAD_UNSUPPORTED}
    ignored: ClassVar[Collection[str]] = ("cache_control", "context_management", "inference_geo", "speed")

    messages: list[BlockMessage] = Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)
    system: SystemBlocks = Field([])
    tools: list[_CustomTool] = Field([], max_length=limits.MAX_TOOLS, fail_fast=True)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking = _Thinking(type="disabled")
    enable_thinking: bool = False  # as in a chat
    output_config: _OutputConfig = _OutputConfig()
    output_format: _OutputFormat | None = None  # where older clients put it
    metadata: _Metadata = _Metadata()
    mcp_servers: object = None

    @field_validator("tool_choice", "thinking", mode="before")
    @classmethod
    def _a_word_is_the_type(cls, sent: object) -> object:
        return {"type": sent} if isinstance(sent, str) else sent

    @field_validator("mcp_servers")
    @classmethod
    def _has_no_servers(cls, servers: object) -> None:
        if servers:
            raise ValueError(_ONLY_OWN_TOOLS)

    def chat_fields(self) -> Fields:
        shape = self.output_config.format or self.output_format
        return {
            **self._conversation(),
            "tools": [chat_tool(t.name, t.description, t.input_schema, t.strict) for t in self.tools],
            "tool_choice": self.tool_choice.in_chat(),
            "parallel_tool_calls": False if self.tool_choice.disable_parallel_tool_use else None,
            "enable_thinking": self.enable_thinking or self.thinking.type != "disabled",
            "thinking_token_budget": self.thinking.budget_tokens,
            "include_reasoning": False if self.thinking.display == "omitted" else None,
            "reasoning_effort": self.output_config.effort,
            "response_format": shape and shape.in_chat(),
            "user": self.metadata.user_id,
        }

    def sent_as(self) -> Mapping[str, str]:
        return {
            "continue_final_message": "messages",
            "thinking_token_budget": "thinking.budget_tokens",
            "reasoning_effort": "output_config.effort",
            "response_format": "output_config.format" if self.output_config.format else "output_format",
        }

    def _conversation(self) -> Fields:
        """The answer goes on from the text of a last message that is the assistant's."""
        has_system = any(block.text for block in self.system)
        messages: list[Json] = [{"role": "system", "content": as_content(self.system)}] if has_system else []
        for role, run in itertools.groupby(self.messages, attrgetter("role")):  # which is one turn
            blocks = [block for message in run for block in message.content]
            messages += BlockMessage.model_construct(role=role, content=blocks).in_chat()
        last = messages[-1]
        if last["role"] != "assistant" or "tool_calls" in last:
            return {"messages": messages}
        if not last["content"]:
            return {"messages": messages[:-1]}
        return {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
