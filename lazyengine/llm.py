"""The facade. ``generate`` and ``chat`` are views of the one stream."""

from __future__ import annotations

import contextlib
import contextvars
import os
import warnings
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

import torch
from tqdm.auto import tqdm

from lazyengine.backends import selection as implementation
from lazyengine.errors import InvalidRequest, LeaseLost
from lazyengine.frontend import engine_args, input_processor, speculative_args
from lazyengine.frontend.async_stream import in_thread
from lazyengine.frontend.input_processor import GenerationDefaults, InputProcessor, RequestGroup
from lazyengine.frontend.output_processor import OutputProcessor
from lazyengine.host.gpu import expected_gpu, in_zerogpu_worker
from lazyengine.lease.cancel_scope import is_abandoned
from lazyengine.lease.manager import LeaseManager
from lazyengine.outputs import Chunk, RequestOutput
from lazyengine.sampling_params import SamplingParams
from lazyengine.text.grammars import Vocabulary
from lazyengine.text.messages import is_conversation
from lazyengine.text.prompts import load_tokenizer
from lazyengine.validation import as_bool, as_float, as_int
from lazyengine.weights.checkpoint import ModelSource, read_json
from lazyengine.weights.lora import find_adapter

Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model in host memory, ready to run on whatever GPU each call is given. Building it starts no CUDA.

    Any number of threads may call it at once. ``docs/api.md`` describes each argument.

    Attributes:
        max_model_len: The most tokens of a prompt and its answer together.
        model_impl: "native" for lazyengine's own decoder, or "transformers" for that library's modules.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        tokenizer: str | os.PathLike[str] | None = None,
        revision: str | None = None,
        hf_token: str | bool | None = None,
        trust_remote_code: bool = False,
        dtype: str | torch.dtype = "auto",
        max_model_len: int | None = None,
        chat_template: str | None = None,
        seed: int | None = None,
        load_format: str = "auto",
        skip_tokenizer_init: bool = False,
        enforce_eager: bool = False,
        max_num_seqs: int = 256,
        enable_prefix_caching: bool = True,
        kv_offloading_size: float | None = None,
        gpu_memory_utilization: float | None = None,
        kv_cache_memory_bytes: int | None = None,
        quantization: str | None = None,
        speculative_config: Mapping[str, Any] | str | None = None,
        model_impl: str = "auto",
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        lease: str = "auto",
        max_duration: float = 80,
        max_leases: int = 3,
        size: str | None = None,
        idle_timeout: float | None = 60,
        adapter: str | os.PathLike[str] | None = None,
        **others: Any,
    ) -> None:
        if in_zerogpu_worker():
            raise InvalidRequest(
                "An LLM built inside @spaces.GPU would load on the visitor's quota and die with the worker. "
                "Build it at import, or in a handler that is not decorated."
            )
        engine_args.check_others(others, LLM)
        gpu = expected_gpu()
        lease_config = engine_args.choose_lease_config(
            lease, max_duration, max_leases, size, idle_timeout, gpu
        )
        dummy = engine_args.one_of("load_format", load_format, "auto", "safetensors", "dummy") == "dummy"
        seed = _optional(as_int, "seed", seed)
        store_gib = _optional(as_float, "kv_offloading_size", kv_offloading_size, low=0)
        speculation = speculative_args.read_config(speculative_config)
        named = ModelSource.of(model, revision, hf_token)
        source, lora = find_adapter(named, adapter)
        folder = source.describe()
        config = read_json(folder / "config.json")
        impl = implementation.choose(model_impl, source, config, bool(trust_remote_code), max_model_len)
        if speculation is not None:
            speculative_args.check_model(source.name, impl.spec)
        impl.quantize(quantization)
        spec = impl.spec
        chosen = engine_args.choose_dtype(dtype, config, gpu)
        plan = impl.plan_type(
            spec,
            chosen,
            max_length=engine_args.choose_length(max_model_len, spec.max_positions, source.name),
            gpu=gpu,
            target=engine_args.choose_target(gpu, chosen),
            slots=as_int("max_num_seqs", max_num_seqs, low=1, high=1024),
            graphs=not as_bool("enforce_eager", enforce_eager),
            reuse_blocks=as_bool("enable_prefix_caching", enable_prefix_caching),
            memory_share=engine_args.choose_share(gpu_memory_utilization),
            cache_bytes=_optional(as_int, "kv_cache_memory_bytes", kv_cache_memory_bytes, low=1),
            speculation=speculation,
        )
        self._tokenizer, self._prompter = None, None
        if not as_bool("skip_tokenizer_init", skip_tokenizer_init):
            home = lora.source if lora is not None and lora.has_tokenizer else source
            name, at = (home.name, home.revision) if tokenizer is None else (tokenizer, None)
            self._tokenizer = load_tokenizer(
                name, revision=at, token=hf_token, trust_remote_code=trust_remote_code
            )
            self._prompter = impl.prompter(plan, self._tokenizer, chat_template, mm_processor_kwargs)
        generation = folder / "generation_config.json"
        settings = impl.unapplied(read_json(generation) if generation.exists() else {})
        defaults = GenerationDefaults.read(settings, config, self._tokenizer, spec.vocabulary)
        prepared = impl.prepare(plan, dummy, None if store_gib is None else int(store_gib * 2**30), lora)

        self.max_model_len = plan.max_length
        self.model_impl = impl.name
        self._model_name = named.name
        self._sampling_defaults = {**defaults.sampling, "max_tokens": None}
        vocabulary = Vocabulary(self._tokenizer, defaults.end_tokens)
        self._intake = InputProcessor(prepared, defaults, seed, self._prompter, vocabulary)
        self._leases = LeaseManager(prepared, vocabulary, lease_config)
        weakref.finalize(self, self._leases.lifetime.close).atexit = False

    def generate(
        self, prompts: Any, sampling_params: Params = None, *, use_tqdm: bool = True, **others: Any
    ) -> list[RequestOutput]:
        """Answer raw prompts, the whole batch in one lease.

        A prompt is a string, or a dict of ``prompt`` or ``prompt_token_ids``, and ``cache_salt``.
        """
        engine_args.check_others(others, LLM.generate)
        return _collect(*self._start(self._raw_orders(prompts, sampling_params, None)), use_tqdm)

    def chat(
        self,
        messages: Any,
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Any] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
        **others: Any,
    ) -> list[RequestOutput]:
        """Answer a conversation, or a list of them, through the model's chat template."""
        engine_args.check_others(others, LLM.chat)
        template = {
            "chat_template": chat_template,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "tool_choice": tool_choice,
            "chat_template_kwargs": chat_template_kwargs,
            "mm_processor_kwargs": mm_processor_kwargs,
        }
        orders = self._chat_orders(messages, sampling_params, cache_salt, template)
        return _collect(*self._start(orders), use_tqdm)

    def stream(
        self,
        prompts_or_messages: Any,
        sampling_params: Params = None,
        *,
        cache_salt: str | None = None,
        **template: Any,
    ) -> Generator[Chunk, None, None]:
        """Like ``generate`` or ``chat``, with the latter's keywords, but yield each answer as it grows.

        Input is checked now, and the lease is asked for at the first ``next``. Closing the generator
        cancels the work, and returns at once.
        """
        return self._open(prompts_or_messages, sampling_params, cache_salt, template)[1]

    def astream(
        self,
        prompts_or_messages: Any,
        sampling_params: Params = None,
        *,
        cache_salt: str | None = None,
        **template: Any,
    ) -> AsyncGenerator[Chunk, None]:
        """``stream`` for asyncio. It never blocks the event loop, so input is checked at the first ``anext``.

        Cancelling its reader or closing it cancels the work, also in ZeroGPU's queue.
        """
        return in_thread(lambda: self._open(prompts_or_messages, sampling_params, cache_salt, template)[1])

    def _open(
        self, given: Any, sampling_params: Params, cache_salt: str | None, template: dict[str, Any]
    ) -> tuple[OutputProcessor, Generator[Chunk, None, None]]:
        if unknown := set(template) - _TEMPLATE_OPTIONS:
            raise InvalidRequest(
                f"stream() has no argument {min(unknown)!r}. Sampling options go in SamplingParams."
            )
        if is_conversation(given) or (
            isinstance(given, list | tuple) and given and is_conversation(given[0])
        ):
            return self._start(self._chat_orders(given, sampling_params, cache_salt, template))
        if template:
            raise InvalidRequest(
                f"{min(template)} applies to messages, and this is a raw prompt. Pass messages."
            )
        return self._start(self._raw_orders(given, sampling_params, cache_salt))

    @contextlib.contextmanager
    def lease(self) -> Iterator[None]:
        """Attach to the device now. On exit, save the blocks and free all device memory."""
        with self._open_leases().hold():
            yield

    def close(self) -> None:
        """Refuse new calls, and give back all memory once the running ones have finished.

        The engine belongs to the process that built it. In a worker, this frees only that worker's device.
        """
        if self._leases.lifetime.owned:
            self._leases.lifetime.close()
        else:
            self._leases.detach()

    def get_tokenizer(self) -> Any:
        input_processor.require(self._prompter, "get_tokenizer()")
        return self._tokenizer

    def reset_prefix_cache(self) -> bool:
        """Forget every cached block, in every worker."""
        model = self._open_leases().model
        model.shared.next_epoch()
        if model.store is not None:
            model.store.clear()
        return True

    def _open_leases(self) -> LeaseManager:
        self._leases.lifetime.check_open()
        if not self._leases.model.shared.epoch:  # an idle worker outlives the engine that it knew
            raise InvalidRequest("This engine has been closed in the main process. Build a new LLM there.")
        return self._leases

    def _raw_orders(self, prompts: Any, params: Params, salt: str | None) -> list[RequestGroup]:
        items = input_processor.raw_prompts(prompts)
        matched = input_processor.match_params(params, len(items))
        return self._intake.orders(
            (input_processor.read_prompt(item, self._prompter, salt) for item in items), matched
        )

    def _chat_orders(
        self, messages: Any, params: Params, salt: str | None, template: dict[str, Any]
    ) -> list[RequestGroup]:
        prompter = input_processor.require(self._prompter, "A chat")
        is_batch = isinstance(messages, list | tuple) and messages and is_conversation(messages[0])
        conversations = messages if is_batch and not is_conversation(messages) else [messages]
        matched = input_processor.match_params(params, len(conversations))
        prompts = (
            input_processor.read_chat(each, prompter, salt, template, self.model_impl)
            for each in conversations
        )
        return self._intake.orders(prompts, matched)

    def _start(self, orders: list[RequestGroup]) -> tuple[OutputProcessor, Generator[Chunk, None, None]]:
        leases = self._open_leases()
        leases.check_callable()
        for params in (order.params for order in orders):
            if params.stop:
                input_processor.require(self._prompter, "A stop string")
        if in_zerogpu_worker() and any(
            o.params.max_time is None and o.params.max_tokens is None for o in orders
        ):
            warnings.warn(
                "This answer has no bound, and inside your own @spaces.GPU function the engine cannot see "
                "the deadline or renew the lease. Set max_time a few seconds under the function's duration.",
                stacklevel=3,
            )
        answers, user = OutputProcessor(orders, self._tokenizer), leases.lifetime.retain()
        # The visitor's token is in the context, and whoever iterates may have another.
        chunks = _stream(leases, orders, answers, contextvars.copy_context(), user)
        # A generator that never starts runs no `finally`.
        weakref.finalize(chunks, leases.lifetime.release, user).atexit = False
        return answers, chunks


_TEMPLATE_OPTIONS = {
    "chat_template",
    "add_generation_prompt",
    "continue_final_message",
    "tools",
    "tool_choice",
    "chat_template_kwargs",
    "mm_processor_kwargs",
}


def _optional(check: Callable[..., Any], name: str, value: object, **bounds: float) -> Any:
    return None if value is None else check(name, value, **bounds)


def _collect(
    answers: OutputProcessor, chunks: Generator[Chunk, None, None], use_tqdm: bool
) -> list[RequestOutput]:
    total = len(answers.outputs)
    # A fork can inherit tqdm's lock while another thread holds it.
    shown = use_tqdm and total > 1 and not in_zerogpu_worker()
    with contextlib.closing(chunks):
        finished = (chunk for chunk in chunks if chunk.output is not None)
        for _ in tqdm(finished, total=total, desc="Answering", unit="prompt") if shown else finished:
            pass
    return answers.outputs


def _stream(
    leases: LeaseManager,
    orders: list[RequestGroup],
    answers: OutputProcessor,
    context: contextvars.Context,
    user: object,
) -> Generator[Chunk, None, None]:
    requests = [request for order in orders for request in order.requests]
    try:
        if requests:
            with contextlib.closing(leases.run(requests, answers.reports, context)) as batches:
                for updates in batches:
                    if is_abandoned(context):
                        return
                    yield from filter(None, [answers.add(update) for update in updates])
    except LeaseLost as lost:
        yield from answers.cut_off()
        lost.outputs = answers.outputs
        raise
    finally:
        leases.lifetime.release(user)
    if answers.last is not None:
        yield answers.last
