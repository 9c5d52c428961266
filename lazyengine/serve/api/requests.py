"""The bodies of chats, completions and the tokenizer's routes, and what each asks of the engine."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from pydantic import AliasChoices, BaseModel, Field, field_validator, model_validator

from lazyengine import limits
from lazyengine.errors import InvalidRequest
from lazyengine.media.images import refuse_files
from lazyengine.outputs import CompletionOutput
from lazyengine.sampling_params import SamplingParams
from lazyengine.serve.api.body import Body
from lazyengine.structured_outputs import as_schema
from lazyengine.text.schemas import as_strict

# Fields that go to SamplingParams as they are. It checks them, and its messages name them.
_SAMPLING = frozenset(
    {"n", "temperature", "top_p", "top_k", "min_p", "seed", "min_tokens", "logit_bias", "ignore_eos"}
    | {"repetition_penalty", "presence_penalty", "frequency_penalty", "stop", "stop_token_ids"}
    | {"prompt_logprobs", "skip_special_tokens", "truncate_prompt_tokens", "max_time"}
    | {"structured_outputs", "thinking_token_budget"}
    | {"no_repeat_ngram_size", "bad_words", "allowed_token_ids"}
)
# What OpenAI's `json_schema` holds beside its schema, which it may lack.
_WRAPPER_KEYS = {"name", "description", "strict"}


class _Templated(Body):
    subject: ClassVar[str] = "messages"
    adds_special_tokens: ClassVar[bool] = False

    # Without fail_fast, pydantic would hold the GIL while it described millions of bad items, and
    # without max_length while it copied them.
    messages: list[dict[str, Any]] = Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)
    tools: list[dict[str, Any]] = Field([], max_length=limits.MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    enable_thinking: bool | None = None
    reasoning_effort: str | None = Field(None, pattern="^[a-z]{1,16}$")
    chat_template_kwargs: dict[str, Any] = Field({})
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
        variables: dict[str, Any] = {}
        if (effort := self.reasoning_effort) is not None:
            variables = {"enable_thinking": effort != "none", "reasoning_effort": effort}
        if self.enable_thinking is not None:
            variables["enable_thinking"] = self.enable_thinking
        names = ("tools", "tool_choice", "add_generation_prompt", "continue_final_message")
        options = {name: getattr(self, name) for name in names}
        return {**options, "chat_template_kwargs": variables | self.chat_template_kwargs}


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class _ResponseFormat(BaseModel):
    """OpenAI's, or that of a server which takes the schema, regex or grammar beside the type."""

    type: Literal["text", "json", "json_object", "json_schema", "regex", "grammar"]
    json_schema: dict[str, Any] | None = None
    value: Any = Field(None, validation_alias=AliasChoices("value", "schema", "regex", "grammar"))
    strict: bool | None = None

    def constraint(self) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        if self.type in ("regex", "grammar"):
            return {self.type: self.value}
        schema = self.value if self.json_schema is None else self.json_schema
        if schema is None and self.type == "json_schema":
            raise InvalidRequest(
                'response_format has no json_schema. Add {"name": ..., "schema": ...}.',
                field="response_format",
            )
        strict = self.strict
        if isinstance(schema, dict) and ("schema" in schema or schema.keys() <= _WRAPPER_KEYS):
            strict = schema.get("strict") is True
            schema = schema.get("schema")
        if schema is None:
            return {"json_object": True}
        schema = as_schema("The schema", schema)
        return {"json": as_strict(schema, "structured_outputs") if strict else schema}


class Generation(Body):
    sampling: dict[str, Any] = Field({})
    max_tokens: int | None = Field(None, ge=0)
    max_completion_tokens: int | None = Field(None, ge=0)
    response_format: _ResponseFormat | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    cache_salt: str | None = Field(None, min_length=1)
    user: str | None = None

    @classmethod
    def known(cls) -> set[str]:
        return {*super().known(), *_SAMPLING} - {"sampling"}

    @model_validator(mode="before")
    @classmethod
    def _gather_sampling(cls, fields: dict[str, Any]) -> dict[str, Any]:
        rest = {name: value for name, value in fields.items() if name not in _SAMPLING}
        return {**rest, "sampling": {name: fields[name] for name in fields.keys() & _SAMPLING}}

    def prompts(self) -> Any:
        raise NotImplementedError

    def template(self) -> dict[str, Any]:
        return {}

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def logprob_fields(self) -> tuple[str, str]:
        """Those that ask for the log-probabilities of an answer, and of a prompt."""
        sent = self._sent()
        of_answer = "top_logprobs" if "top_logprobs" in sent else "logprobs"
        return of_answer, "prompt_logprobs" if "prompt_logprobs" in sent else "logprobs"

    def params(self) -> SamplingParams:
        # The engine gives at least one token, which a reply that asks for none leaves out.
        limit = 1 if self.token_limit == 0 else self.token_limit
        settings = {**self.sampling, "max_tokens": limit, **self._own_settings()}
        if settings.get("top_p") == 0:  # OpenAI's range includes it, and clients send it to mean greedy
            settings |= {"top_p": 1, "top_k": 1}
        if self.stream and "prompt_logprobs" in self.sampling:
            raise InvalidRequest(
                "prompt_logprobs cannot be streamed. Leave out stream.", field="prompt_logprobs"
            )
        constraint = self.response_format and self.response_format.constraint()
        if constraint and "structured_outputs" in settings:
            other = self.sent_as.get("structured_outputs", "structured_outputs")
            raise InvalidRequest(
                f"response_format and {other} are both set. Send one.", field="response_format"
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
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=limits.MAX_LOGPROBS)
    parallel_tool_calls: bool = True
    include_reasoning: bool = True

    @model_validator(mode="before")
    @classmethod
    def _read_count(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Some clients give logprobs a count, as on /v1/completions."""
        count = fields.get("logprobs")
        if type(count) is int and 1 < count <= limits.MAX_LOGPROBS:
            return {"top_logprobs": count, **fields, "logprobs": True}
        return fields

    def prompts(self) -> Any:
        return self.messages

    def calls_of(self, answer: CompletionOutput) -> list[dict[str, Any]]:
        return answer.tool_calls if self.parallel_tool_calls else answer.tool_calls[:1]

    def _own_settings(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs. Set that to true.", field="top_logprobs")
        return {"logprobs": self.top_logprobs if self.logprobs else None}


class CompletionRequest(Generation):
    prompt: Any
    max_tokens: int | None = Field(16, ge=0)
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
        if len(items) > limits.MAX_SEQUENCES:
            raise InvalidRequest(
                f"prompt has {len(items):,} entries, and the limit is {limits.MAX_SEQUENCES:,}. Split it.",
                field="prompt",
            )
        if not all(isinstance(item, str | list) for item in items):
            raise InvalidRequest(
                "prompt must be a string, a list of token ids, or a list of either.", field="prompt"
            )
        return [{"prompt" if isinstance(item, str) else "prompt_token_ids": item} for item in items]

    def _own_settings(self) -> dict[str, Any]:
        if self.echo and self.stream:
            raise InvalidRequest("echo cannot be streamed. Leave out stream.", field="echo")
        scored = {"prompt_logprobs": self.logprobs} if self.echo and self.logprobs is not None else {}
        return {"logprobs": self.logprobs, **scored}


class TokenizeMessages(_Templated):
    pass


class TokenizePrompt(Body):
    prompt: str
    add_special_tokens: bool = True


class Detokenize(Body):
    subject: ClassVar[str] = "tokens"

    tokens: list[int] = Field(max_length=limits.MAX_PROMPT_BYTES, fail_fast=True)
