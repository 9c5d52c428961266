"""The content blocks of a request's messages, and the chat messages that they make."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from lazyengine.serve.api.json_body import Json
from lazyengine.serve.api.translation import NEEDS_STATE, WireObject, as_parts, chat_call


def _text(text: str) -> list[Json]:
    return [{"type": "text", "text": text}]


class _TextBlock(WireObject):
    type: Literal["text"]
    text: str

    def parts(self) -> list[Json]:
        return _text(self.text)


class _InlineSource(WireObject):
    data: str

    @model_validator(mode="before")
    @classmethod
    def _is_inline(cls, sent: Any) -> Any:
        kind = sent.get("type") if isinstance(sent, dict) else None
        if kind == "file":
            raise ValueError(f"a file_id {NEEDS_STATE}. Send the data itself")
        if kind == "url":
            raise ValueError("URLs are never fetched. Send the data itself")
        return sent


class _Base64Source(_InlineSource):
    type: Literal["base64"]
    media_type: str = Field("", pattern=r"^[\w.+/-]{0,100}$")


class _ImageBlock(WireObject):
    type: Literal["image"]
    source: _Base64Source

    def parts(self) -> list[Json]:
        data = self.source.data
        url = data if data.startswith("data:") else f"data:{self.source.media_type};base64,{data}"
        return [{"type": "image_url", "image_url": {"url": url}}]


class _TextSource(_InlineSource):
    @model_validator(mode="before")
    @classmethod
    def _is_text(cls, sent: Any) -> Any:
        if isinstance(sent, dict) and sent.get("type") in ("base64", "content"):
            raise ValueError("only a source of the type text is supported. Send a PDF as text or as images")
        return sent


class _DocumentBlock(WireObject):
    type: Literal["document"]
    source: _TextSource
    title: str = ""
    context: str = ""

    def parts(self) -> list[Json]:
        return _text("\n\n".join(filter(None, (self.title, self.context, self.source.data))))


_Shown = _TextBlock | _ImageBlock | _DocumentBlock
_ShownBlocks = Annotated[
    list[Annotated[_Shown, Field(discriminator="type")]], Field(fail_fast=True), BeforeValidator(as_parts)
]
SystemBlocks = Annotated[list[_TextBlock], Field(fail_fast=True), BeforeValidator(as_parts)]


def as_content(blocks: _ShownBlocks | SystemBlocks) -> list[Json]:
    """Each block of text is a paragraph, whereas a chat joins its parts with nothing between them."""
    content: list[Json] = []
    for part in (part for block in blocks for part in block.parts() if part.get("text") != ""):
        if content and "text" in content[-1] and "text" in part:
            content += _text("\n\n")
        content.append(part)
    return content


class _ThinkingBlock(WireObject):
    """Only Anthropic can read a redacted one."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUseBlock(WireObject):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json = Field({})


class _ToolResultBlock(WireObject):
    type: Literal["tool_result"]
    tool_use_id: str
    content: _ShownBlocks = Field([])
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def in_chat(self) -> Json:
        # A chat has no such flag, and the model must not take the error for the result.
        warning = _text("Error: ") if self.is_error or self.status == "failed" else []
        content = [*warning, *as_content(self.content)]
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


_AnyBlock = Annotated[_Shown | _ThinkingBlock | _ToolUseBlock | _ToolResultBlock, Field(discriminator="type")]
_ROLE_OF = {"thinking": "assistant", "tool_use": "assistant", "tool_result": "user"}


class BlockMessage(WireObject):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_AnyBlock], Field(fail_fast=True), BeforeValidator(as_parts)]

    @model_validator(mode="after")
    def _blocks_suit_the_role(self) -> BlockMessage:
        for block in self.content:
            if (role := _ROLE_OF.get(block.type, self.role)) != self.role:
                raise ValueError(f"a {block.type} block belongs in a message with the role {role}")
        return self

    def in_chat(self) -> list[Json]:
        """Each tool's result is a message of its own, and they come first, next to their calls."""
        blocks = self.content
        results = [block.in_chat() for block in blocks if isinstance(block, _ToolResultBlock)]
        content = as_content([block for block in blocks if isinstance(block, _Shown)])
        message: Json = {"role": self.role, "content": content}
        if thoughts := [block.thinking for block in blocks if isinstance(block, _ThinkingBlock)]:
            message["reasoning"] = "\n\n".join(filter(None, thoughts))
        if uses := [block for block in blocks if isinstance(block, _ToolUseBlock)]:
            message["tool_calls"] = [chat_call(use.id, use.name, use.input) for use in uses]
        return results if results and not content else [*results, message]
