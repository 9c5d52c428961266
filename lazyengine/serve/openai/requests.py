"""The bodies that the HTTP API takes, and what each asks of the engine."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError, field_validator, model_validator

from lazyengine import limits
from lazyengine.errors import InvalidRequest
from lazyengine.media.images import refuse_files
from lazyengine.sampling_params import SamplingParams
from lazyengine.serve.openai.errors import HttpError
from lazyengine.validation import OtherKeywords

# Fields that go to SamplingParams as they are. It checks them, and its messages name them.
_SAMPLING = frozenset(
    {"n", "temperature", "top_p", "top_k", "min_p", "seed", "min_tokens", "logit_bias", "ignore_eos"}
    | {"repetition_penalty", "presence_penalty", "frequency_penalty", "stop", "stop_token_ids"}
    | {"prompt_logprobs", "skip_special_tokens", "truncate_prompt_tokens", "max_time"}
    | {"structured_outputs", "thinking_token_budget"}
)
# Fields that clients send unasked, and that cannot change an answer.
_IGNORED = frozenset(
    {"metadata", "priority", "prompt_cache_key", "request_id", "safety_identifier", "service_tier", "store"}
    | {"prediction", "prompt_cache_options", "prompt_cache_retention"}
)
# Fields of features that we lack, at the value that asks for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("echo", "include_stop_str_in_output", "use_beam_search"), (False,)),
    **dict.fromkeys(("return_token_ids", "return_token_strs"), (False,)),
    **dict.fromkeys(("best_of", "length_penalty"), (1,)),
    **dict.fromkeys(("bad_words", "functions"), ([],)),
    "include_reasoning": (True,),
    "modalities": (["text"],),
    "suffix": ("",),
    "verbosity": ("medium",),
}
# What other servers, and older versions of OpenAI's and vLLM's, call a field.
_RENAMED = {
    **dict.fromkeys(("guided_choice", "guided_grammar", "guided_json", "guided_regex"), "structured_outputs"),
    **dict.fromkeys(("max_new_tokens", "max_output_tokens"), "max_tokens"),
    "enable_thinking": "chat_template_kwargs",
    "function_call": "tool_choice",
    "functions": "tools",
}
_NO_FIELD = "This route has no field {name!r}."
_OTHERS = OtherKeywords(
    unknown=_NO_FIELD, refused=_NO_FIELD, ignored=_IGNORED, unsupported=_UNSUPPORTED, likeness=0.8
)
# The fields that a request may have sent in place of the engine's arguments.
_SENT_AS = {"structured_outputs": "response_format", "max_tokens": "max_completion_tokens"}


class Body(BaseModel):
    # The field that is blamed for an error that names no other.
    subject: ClassVar[str] = "prompt"
    # vLLM's default for add_special_tokens on this route, which is what we do.
    adds_special_tokens: ClassVar[bool] = True

    model: str | None = None

    @classmethod
    def known(cls) -> set[str]:
        return set(cls.model_fields)

    def blame(self, error: InvalidRequest) -> HttpError:
        """A 400 that names this request's field, also in the message if the engine's name differs."""
        sent = self._sent()
        candidates = (_SENT_AS.get(error.field or ""), error.field)
        field = next((name for name in candidates if name in sent), None) or self.subject
        return HttpError(400, str(error) if field == error.field else f"{field}: {error}", param=field)

    def _sent(self) -> set[str]:
        return set(self.model_fields_set)


class _Templated(Body):
    subject: ClassVar[str] = "messages"
    adds_special_tokens: ClassVar[bool] = False

    # Without fail_fast, pydantic would hold the event loop while it described millions of bad items.
    messages: list[dict[str, Any]] = Field(min_length=1, fail_fast=True)
    tools: list[dict[str, Any]] = Field([], fail_fast=True)
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @field_validator("messages")
    @classmethod
    def _have_roles(cls, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if not all("role" in message for message in messages):
            raise ValueError("every message needs a role")
        refuse_files(messages)
        return messages

    @field_validator("chat_template_kwargs")
    @classmethod
    def _hold_no_program(cls, variables: dict[str, Any]) -> dict[str, Any]:
        if "chat_template" in variables:
            raise ValueError("a request cannot bring its own chat_template")
        return variables

    def template(self) -> dict[str, Any]:
        names = ("tools", "chat_template_kwargs", "add_generation_prompt", "continue_final_message")
        return {name: getattr(self, name) for name in names}


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class _JsonSchema(BaseModel):
    value: dict[str, Any] = Field(alias="schema")


class _ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None

    def constraint(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return {"json_object": True} if self.type == "json_object" else None
        if self.json_schema is None:
            raise InvalidRequest(
                'response_format has no json_schema. Add {"name": ..., "schema": ...}.',
                field="response_format",
            )
        return {"json": self.json_schema.value}


class Generation(Body):
    sampling: dict[str, Any] = {}
    max_tokens: int | None = Field(None, ge=1)
    response_format: _ResponseFormat | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    cache_salt: str | None = Field(None, min_length=1)
    user: str | None = None

    @classmethod
    def known(cls) -> set[str]:
        return {*cls.model_fields, *_SAMPLING} - {"sampling"}

    @model_validator(mode="before")
    @classmethod
    def _gather_sampling(cls, fields: dict[str, Any]) -> dict[str, Any]:
        rest = {name: value for name, value in fields.items() if name not in _SAMPLING}
        return {**rest, "sampling": {name: fields[name] for name in fields.keys() & _SAMPLING}}

    def prompts(self) -> Any:
        raise NotImplementedError

    def template(self) -> dict[str, Any]:
        return {}

    def params(self) -> SamplingParams:
        settings = {**self.sampling, **self._own_settings()}
        if settings.get("top_p") == 0:  # OpenAI's range includes it, and clients send it to mean greedy
            settings |= {"top_p": 1, "top_k": 1}
        if self.stream and "prompt_logprobs" in self.sampling:
            raise InvalidRequest(
                "prompt_logprobs cannot be streamed. Leave out stream.", field="prompt_logprobs"
            )
        constraint = self.response_format and self.response_format.constraint()
        if constraint and "structured_outputs" in settings:
            raise InvalidRequest(
                "response_format and structured_outputs are both set. Send one.", field="response_format"
            )
        params = SamplingParams(**settings)
        try:
            return SamplingParams(**settings, structured_outputs=constraint) if constraint else params
        except InvalidRequest as error:  # all else has passed, so response_format is at fault
            raise InvalidRequest(str(error), field="structured_outputs") from None

    def _own_settings(self) -> dict[str, Any]:
        raise NotImplementedError

    def _sent(self) -> set[str]:
        return {*self.model_fields_set, *self.sampling} - {"sampling"}


class ChatRequest(_Templated, Generation):
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=limits.MAX_LOGPROBS)
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = Field(None, pattern="^[a-z]{1,16}$")

    def prompts(self) -> Any:
        return self.messages

    def template(self) -> dict[str, Any]:
        template = super().template()
        if (effort := self.reasoning_effort) is not None:
            thinking = {"enable_thinking": effort != "none", "reasoning_effort": effort}
            template["chat_template_kwargs"] = thinking | self.chat_template_kwargs
        return template if self.tool_choice is None else {**template, "tool_choice": self.tool_choice}

    def _own_settings(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs. Set that to true.", field="top_logprobs")
        return {
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "logprobs": self.top_logprobs if self.logprobs else None,
        }


class CompletionRequest(Generation):
    prompt: Any
    max_tokens: int | None = Field(16, ge=1)
    logprobs: int | None = Field(None, ge=0, le=limits.MAX_LOGPROBS)
    echo: bool = False

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_off(cls, count: object) -> object:
        return None if count is False else count

    def prompts(self) -> Any:
        prompt = self.prompt
        is_batch = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        items = prompt if is_batch else [prompt]
        if not all(isinstance(item, str | list) for item in items):
            raise InvalidRequest(
                "prompt must be a string, a list of token ids, or a list of either.", field="prompt"
            )
        return [{"prompt" if isinstance(item, str) else "prompt_token_ids": item} for item in items]

    def _own_settings(self) -> dict[str, Any]:
        if self.echo and self.stream:
            raise InvalidRequest("echo cannot be streamed. Leave out stream.", field="echo")
        scored = {"prompt_logprobs": self.logprobs} if self.echo and self.logprobs is not None else {}
        return {"max_tokens": self.max_tokens, "logprobs": self.logprobs, **scored}


class TokenizeMessages(_Templated):
    pass


class TokenizePrompt(Body):
    prompt: str
    add_special_tokens: bool = True


class Detokenize(Body):
    subject: ClassVar[str] = "tokens"

    tokens: list[int] = Field(max_length=limits.MAX_PROMPT_BYTES, fail_fast=True)


B = TypeVar("B", bound=Body)


def parse(kind: type[B], fields: dict[str, Any]) -> B:
    asked = {name: value for name, value in fields.items() if not _asks_for_nothing(name, value)}
    if asked.get("add_special_tokens") is kind.adds_special_tokens:
        del asked["add_special_tokens"]
    known = kind.known()
    try:
        for name in sorted(asked.keys() - known):
            remedies = {old: f"Use {new}." for old, new in _RENAMED.items() if new in known}
            replace(_OTHERS, remedies=remedies).check(name, asked[name], known)
        return kind.model_validate(asked)
    except InvalidRequest as refused:
        raise HttpError(400, str(refused), param=refused.field) from None
    except ValidationError as invalid:
        error = invalid.errors(include_url=False, include_input=False)[0]
    field = str(error["loc"][0])
    where = ".".join(map(str, error["loc"]))[:200]
    raise HttpError(400, f"{where}: {error['msg'].removeprefix('Value error, ')}.", param=field)


def _asks_for_nothing(name: str, value: object) -> bool:
    if value is None:
        return name != "max_tokens"  # a null max_tokens lifts the default limit
    return _OTHERS.is_harmless(name, value)
