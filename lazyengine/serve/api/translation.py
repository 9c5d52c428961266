"""What the APIs share that are translated into a chat: how requests become one, and replies are cut up."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping
from operator import itemgetter
from typing import Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, model_validator

from lazyengine.errors import InvalidRequest
from lazyengine.outputs import Chunk
from lazyengine.serve.api import routes
from lazyengine.serve.api.body import parse, validate
from lazyengine.serve.api.errors import HttpError
from lazyengine.serve.api.fields import Fields, UnknownFields
from lazyengine.serve.api.json_body import Json, limit_parts
from lazyengine.serve.api.requests import ChatRequest

T = TypeVar("T", bound="TranslatedRequest")
PassageKind = Literal["reasoning", "text"]

NEEDS_STATE = "needs stored state, and this server stores nothing"


class WireObject(BaseModel):
    """A null is the same as no field, since clients send our replies back with all that they leave unset."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, sent: Any) -> Any:
        # Being Python, this also lets other threads run while a large body is validated.
        if isinstance(sent, dict):
            return {name: value for name, value in sent.items() if value is not None}
        return sent


class TranslatedRequest(WireObject):
    """The fields in which an API differs from a chat's. Any other field means what it does in a chat.

    Attributes:
        stateful: Fields that need stored state unless they are false or empty, each with a remedy.
        error_codes: For those of them that a client does without, once it gets that code.
        ignored: Fields that are known not to matter.
    """

    stateful: ClassVar[Mapping[str, str]]
    error_codes: ClassVar[Mapping[str, str]] = {}
    ignored: ClassVar[Collection[str]]

    def chat_fields(self) -> Fields:
        """None stands for a field that this request does not set."""
        raise NotImplementedError

    def sent_as(self) -> Mapping[str, str]:
        """This API's names for those of the ``chat_fields`` that it calls otherwise."""
        raise NotImplementedError

    @classmethod
    def read(cls: type[T], sent: Fields, unknown_fields: UnknownFields) -> tuple[T, ChatRequest]:
        """The request as an instance of this class, and as the chat that it asks for."""
        limit_parts(sent)
        for name, remedy in cls.stateful.items():
            if sent.get(name):
                raise HttpError(
                    400, f"{name} {NEEDS_STATE}. {remedy}", param=name, code=cls.error_codes.get(name)
                )
        request = validate(cls, sent, {})
        ours = {name: value for name, value in request.chat_fields().items() if value is not None}
        taken = {*cls.model_fields, *cls.stateful, *cls.ignored}
        others = {name: value for name, value in sent.items() if name not in taken}
        sent_as = {name: theirs for name, theirs in request.sent_as().items() if name in ours}
        for name, theirs in sent_as.items():
            if others.get(name) is not None:
                raise HttpError(400, f"{name} and {theirs} are both set. Send {theirs} alone.", param=name)
        chat = parse(ChatRequest, others | ours, unknown_fields, sent_as)
        _refuse_what_has_no_place(chat)
        return request, chat


def _refuse_what_has_no_place(chat: ChatRequest) -> None:
    """These replies hold one answer, and no log-probabilities."""
    asked = {
        "n": chat.sampling.get("n", 1) != 1,
        "top_logprobs": chat.top_logprobs,
        "logprobs": chat.logprobs,
        "prompt_logprobs": "prompt_logprobs" in chat.sampling,
    }
    for name, is_asked in asked.items():
        if is_asked:
            message = f"{name} is not supported on this route. Post to {routes.CHAT}."
            raise chat.blame(InvalidRequest(message, field=name))


def as_parts(content: object) -> object:
    """A string stands for one part of text, alone or among others."""
    parts = [content] if isinstance(content, str) else content
    if not isinstance(parts, list):
        return content
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


def chat_tool(name: str, description: str | None, parameters: Json | None, strict: bool) -> Json:
    """The chat template shows all of it to the model, so it holds only what is set."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: item for key, item in function.items() if item is not None}}


def chat_call(call_id: str, name: str, arguments: str | Json) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def begun(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    """Waits for the first chunk. Nothing is sent before it, so that an error can still set the status."""
    return itertools.chain(list(itertools.islice(chunks, 1)), chunks)


def passages(chunks: Iterator[Chunk], chat: ChatRequest) -> Iterator[tuple[PassageKind, Iterator[str]]]:
    """Each stretch of reasoning or of text, with its pieces as they arrive."""

    def pieces() -> Iterator[tuple[PassageKind, str]]:
        for chunk in chunks:
            if chunk.reasoning and chat.include_reasoning:
                yield "reasoning", chunk.reasoning
            if chunk.text:
                yield "text", chunk.text

    for kind, run in itertools.groupby(pieces(), itemgetter(0)):
        yield kind, map(itemgetter(1), run)
