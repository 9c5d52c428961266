"""The internal interface of an engine. ``LLM`` and every other way to call one are views of it."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import sys
import warnings
import weakref
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lazyengine import limits
from lazyengine.backends.base import ModelTraits
from lazyengine.core.media import Media
from lazyengine.errors import InvalidRequest, LeaseLost
from lazyengine.frontend.adapters import AdapterRegistry
from lazyengine.frontend.generation_config import GenerationDefaults
from lazyengine.frontend.input_processor import InputProcessor, RequestGroup, match_params
from lazyengine.frontend.output_processor import OutputProcessor
from lazyengine.frontend.pooler import Pooler, PoolingOptions
from lazyengine.frontend.prompt_reader import (
    Prompt,
    is_chat_batch,
    read_chat,
    read_prompt_or_pair,
    require,
    room_for,
    split_prompts,
)
from lazyengine.host.cancel_scope import is_cancelled
from lazyengine.host.zerogpu import in_zerogpu_worker
from lazyengine.lease.manager import LeaseManager
from lazyengine.media.prompter import VisionPrompter
from lazyengine.outputs import Chunk, EmbeddingRequestOutput, RequestOutput, ScoringRequestOutput
from lazyengine.sampling_params import SamplingParams
from lazyengine.text.messages import is_conversation
from lazyengine.text.prompts import Prompter, PromptRoom
from lazyengine.weights.lora import Adapter

Params = SamplingParams | Sequence[SamplingParams] | None

# The keywords of `LLM.chat` that go to the chat template and the image processor.
TEMPLATE_OPTIONS = {
    "chat_template",
    "add_generation_prompt",
    "continue_final_message",
    "tools",
    "tool_choice",
    "chat_template_kwargs",
    "mm_processor_kwargs",
}
_DECODED_AT_ONCE = 16_384
_KINDS = {"generate": "a model that generates text", "embed": "an embedding model", "score": "a reranker"}


class TokenStream(NamedTuple):
    """One call. ``outputs`` grows as ``chunks`` is read, and keeps what has arrived if that stops early.

    The first ``next`` asks for a lease, and closing ``chunks`` cancels it.
    """

    outputs: list[RequestOutput]
    chunks: Generator[Chunk, None, None]


class EngineClient:
    """Any number of threads may use it. Each ``open`` method checks its input at once.

    Attributes:
        name: What a server calls the model.
        task: "generate", "embed" or "score".
        generates: True also of a reranker that is a language model.
        prompter: None if the engine has no tokenizer.
        sampling_defaults: The values of the sampling fields that a request leaves unset.
    """

    def __init__(
        self,
        name: str,
        traits: ModelTraits,
        prompter: Prompter | None,
        sampling_defaults: dict[str, Any],
        inputs: InputProcessor,
        adapters: AdapterRegistry,
        pooler: Pooler | None,
        leases: LeaseManager,
    ) -> None:
        self.name = name
        self.task = traits.task
        self.generates = traits.generates
        self.config = leases.model.config
        self.prompter = prompter
        self.sampling_defaults = sampling_defaults
        self.leases = leases
        self._why_no_images = traits.why_no_images
        self._inputs = inputs
        self._adapters = adapters
        self._pooler = pooler
        self._base: EngineClient | None = None  # which a view keeps from being collected
        weakref.finalize(self, leases.lifetime.close).atexit = False

    @property
    def parent(self) -> str | None:
        """In a view of one adapter, the base model's name."""
        return None if self._base is None else self._base.name

    def variants(self) -> list[EngineClient]:
        """The models that a server offers: this one, and a view of it for each of ``lora_modules``."""
        views = [self]
        for name, adapter in self._adapters.named.items() if self._base is None else ():
            views.append(view := copy.copy(self))
            pooler = self._pooler and replace(self._pooler, adapter=adapter.live)
            vars(view).update(name=name, _base=self, _pooler=pooler)
        return views

    def open(
        self, given: Any, params: Params, salt: str | None, template: dict[str, Any], lora: Any = None
    ) -> TokenStream:
        """Answer conversations or raw prompts, whichever is ``given``. ``lora`` is ``lora_request``."""
        if unknown := set(template) - TEMPLATE_OPTIONS:
            name = min(unknown)
            raise InvalidRequest(
                f"stream() has no argument {name!r}. Sampling options go in SamplingParams.", field=name
            )
        if is_conversation(given) or is_chat_batch(given):
            return self.open_chat(given, params, salt, template, lora)
        if template:
            name = min(template)
            raise InvalidRequest(
                f"{name} applies to messages, and this is a raw prompt. Pass messages.", field=name
            )
        return self.open_prompts(given, params, salt, lora)

    def open_prompts(self, given: Any, params: Params, salt: str | None, lora: Any = None) -> TokenStream:
        self.check_task("generate")
        items = split_prompts(given)
        matched = match_params(params, len(items))
        prompts = (
            read_prompt_or_pair(
                item, self.prompter, salt, self._why_no_images, room_for(each, self.config.max_length)
            )
            for item, each in zip(items, matched, strict=True)
        )
        return self._start(prompts, matched, lora)

    def open_chat(
        self, given: Any, params: Params, salt: str | None, template: dict[str, Any], lora: Any = None
    ) -> TokenStream:
        self.check_task("generate")
        prompter = require(self.prompter, "A chat")
        conversations = given if is_chat_batch(given) else [given]
        matched = match_params(params, len(conversations))
        prompts = (
            read_chat(
                chat, prompter, salt, template, self._why_no_images, room_for(each, self.config.max_length)
            )
            for chat, each in zip(conversations, matched, strict=True)
        )
        return self._start(prompts, matched, lora)

    def open_tokens(
        self, prompts: Iterable[Prompt], params: list[SamplingParams], generation: dict[str, Any], lora: Any
    ) -> TokenStream:
        """Answer tokenised prompts, with ``generation`` in place of all the model's own defaults."""
        self.check_task("generate")
        defaults = GenerationDefaults.read(generation, {}, None, self._inputs.traits.vocabulary)
        inputs = replace(self._inputs, defaults=defaults)
        return self._start(prompts, match_params(params, len(params)), lora, inputs)

    def add_adapter(self, name: str, adapter: Adapter) -> None:
        self._adapters.add(name, adapter)

    def adopt_images(self, tokens: list[int], arrays: Mapping[str, np.ndarray]) -> Media:
        """The images of a prompt that the caller's own processor has made."""
        if not isinstance(self.prompter, VisionPrompter):
            name = min(arrays)
            raise InvalidRequest(f"{name} is set, but {self._why_no_images}", field=name)
        return self.prompter.processor.adopt(tokens, arrays)

    def embed(
        self, prompts: Any, options: PoolingOptions, dimensions: int | None
    ) -> list[EmbeddingRequestOutput]:
        return self._pooler_for("embed").embed(prompts, options, dimensions)

    def score(self, queries: Any, documents: Any, options: PoolingOptions) -> list[ScoringRequestOutput]:
        return self._pooler_for("score").score(queries, documents, options)

    def does(self, task: str) -> bool:
        return self.generates if task == "generate" else task == self.task

    def check_task(self, task: str) -> None:
        if not self.does(task):
            raise InvalidRequest(
                f"{self.name} is {_KINDS[self.task]}, and cannot {task}. Use {_KINDS[task]} for that.",
                field="model",
            )

    def _pooler_for(self, task: str) -> Pooler:
        self.check_task(task)
        assert self._pooler is not None
        return self._pooler

    def get_tokenizer(self) -> Any:
        return require(self.prompter, "get_tokenizer()").tokenizer

    def tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        return require(self.prompter, "/tokenize").encode(text, add_special_tokens=add_special_tokens)

    def tokenize_chat(self, messages: Any, template: dict[str, Any], salt: str | None = None) -> list[int]:
        prompter = require(self.prompter, "/tokenize")
        room = PromptRoom(self.config.max_length, keep=sys.maxsize)
        return read_chat(messages, prompter, salt, template, self._why_no_images, room).tokens

    def detokenize(self, tokens: list[int]) -> str:
        self._inputs.check_tokens("tokens", tokens)
        decode = self.get_tokenizer().decode
        text = ""
        length = 0
        for start in range(0, len(tokens), _DECODED_AT_ONCE):
            text = decode(tokens[start : start + _DECODED_AT_ONCE])
            length += len(text)
            if length > limits.MAX_DETOKENIZED_CHARACTERS:
                raise InvalidRequest(
                    f"tokens stands for over {limits.MAX_DETOKENIZED_CHARACTERS:,} characters. Send fewer.",
                    field="tokens",
                )
        # Slices cannot be joined, since a cut may fall within a character.
        return str(text if len(tokens) <= _DECODED_AT_ONCE else decode(tokens))

    def _start(
        self,
        prompts: Iterable[Prompt],
        params: list[SamplingParams],
        lora: Any,
        inputs: InputProcessor | None = None,
    ) -> TokenStream:
        self.leases.check_open()
        self.leases.check_callable()
        adapters = self._adapters.match(lora if self._base is None else self.name, len(params))
        groups = (inputs or self._inputs).process(prompts, params, adapters)
        if any(each.stop for each in params):
            require(self.prompter, "A stop string", "stop")
        if in_zerogpu_worker() and any(each.max_time is None and each.max_tokens is None for each in params):
            warnings.warn(
                "This answer has no bound, and inside your own @spaces.GPU function the engine cannot see "
                "the deadline or renew the lease. Set max_time a few seconds under the function's duration.",
                stacklevel=4,
            )
        processor = OutputProcessor(groups, None if self.prompter is None else self.prompter.tokenizer)
        user = self.leases.lifetime.retain()
        # The visitor's token is in the context, and whoever iterates may have another.
        chunks = _chunks(self.leases, groups, processor, contextvars.copy_context(), user)
        # A generator that never starts runs no `finally`.
        weakref.finalize(chunks, self.leases.lifetime.release, user).atexit = False
        return TokenStream(processor.outputs, chunks)


def _chunks(
    leases: LeaseManager,
    groups: list[RequestGroup],
    processor: OutputProcessor,
    context: contextvars.Context,
    user: object,
) -> Generator[Chunk, None, None]:
    """Not a method, so that a stream does not keep its engine from being collected."""
    requests = [request for group in groups for request in group.requests]
    try:
        if requests:
            with contextlib.closing(leases.run(requests, processor.reports, context)) as batches:
                for updates in batches:
                    if is_cancelled(context):
                        return
                    yield from filter(None, [processor.add(update) for update in updates])
    except LeaseLost as lost:
        yield from processor.cut_off()
        lost.outputs = processor.outputs
        raise
    finally:
        leases.lifetime.release(user)
    if processor.last is not None:
        yield processor.last
