"""The public class. It loads a model, and its methods are views of an ``EngineClient``'s token stream."""

from __future__ import annotations

import contextlib
import os
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

import torch

from lazyengine.backends.selection import choose_backend
from lazyengine.engine.config import EngineConfig
from lazyengine.errors import InvalidRequest
from lazyengine.frontend import adapters, engine_args, speculative_args
from lazyengine.frontend.async_stream import in_thread
from lazyengine.frontend.engine_client import EngineClient, Params, TokenStream
from lazyengine.frontend.input_processor import InputProcessor
from lazyengine.frontend.model_setup import read_text_side, require_zerogpu_fit
from lazyengine.frontend.pooler import Pooler, PoolingOptions
from lazyengine.frontend.pooling_head import PoolingHead
from lazyengine.frontend.progress import with_progress
from lazyengine.host.gpu import expected_capability
from lazyengine.host.zerogpu import in_zerogpu_worker
from lazyengine.internals.transformers import forks_keep_default_dtype
from lazyengine.lease.manager import LeaseManager
from lazyengine.lora_request import LoRARequest
from lazyengine.outputs import Chunk, EmbeddingRequestOutput, RequestOutput, ScoringRequestOutput
from lazyengine.text.grammars import Vocabulary
from lazyengine.validation import as_bool, as_float, as_int, one_of
from lazyengine.weights.checkpoint import ModelSource
from lazyengine.weights.lora import find_adapter, find_tokenizer
from lazyengine.weights.pooling_spec import read_pooling

# One for all prompts, or one each. None is the base model, and a string a name in `lora_modules`.
Lora = LoRARequest | str | Sequence[LoRARequest | str | None] | None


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
        subfolder: str | os.PathLike[str] | None = None,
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
        speculative_config: Mapping[str, Any] | str | None = "auto",
        model_impl: str = "auto",
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        language_model_only: bool = False,
        lease: str = "auto",
        max_duration: float = 80,
        max_leases: int = 3,
        size: str | None = None,
        idle_timeout: float | None = 60,
        adapter: str | os.PathLike[str] | None = None,
        enable_lora: bool = False,
        max_lora_rank: int = 64,
        max_loras: int = 8,
        lora_modules: Mapping[str, str | os.PathLike[str]] | None = None,
        **others: Any,
    ) -> None:
        if in_zerogpu_worker():
            raise InvalidRequest(
                "An LLM built inside @spaces.GPU would load on the visitor's quota and die with the worker. "
                "Build it at import, or in a handler that is not decorated."
            )
        engine_args.check_others(others, LLM)
        capability = expected_capability()
        lease_config = engine_args.choose_lease_config(
            lease, max_duration, max_leases, size, idle_timeout, capability
        )
        dummy = one_of("load_format", load_format, "auto", "safetensors", "dummy") == "dummy"
        seed = _optional(as_int, "seed", seed)
        store_gib = _optional(as_float, "kv_offloading_size", kv_offloading_size, low=0)
        speculation = speculative_args.read_config(speculative_config, dummy)
        lora_limits = adapters.read_limits(enable_lora, max_lora_rank, max_loras, lora_modules)
        modules = adapters.find_modules(lora_modules, hf_token)

        # The model's small files decide the backend, and what the arguments leave open.
        named = ModelSource.of(model, revision, hf_token)
        source, lora = find_adapter(named, adapter, subfolder)
        hf_config = source.read_config()
        backend = choose_backend(
            model_impl,
            source,
            hf_config,
            None if dummy else lora,
            bool(trust_remote_code),
            max_model_len,
            as_bool("language_model_only", language_model_only),
            read_pooling(source, lora, engine_args.choose_runner(others)),
        )
        traits = backend.traits
        if not traits.generates:
            engine_args.refuse_for_pooling(named.name, speculation, lora_limits)
            speculation = None
            store_gib = store_gib or 0  # a text seldom comes again, and saving its blocks takes time
        if lora_limits is not None:
            backend.enable_lora()
        speculation = speculation and backend.speculate(speculation)
        if quantization is not None:
            backend.quantize(quantization)
        chosen_dtype = engine_args.choose_dtype(dtype, hf_config, capability, traits.runs_kernels)
        max_length = engine_args.choose_length(max_model_len, traits.max_positions, source.name)
        max_text_length = max_length if max_model_len else min(max_length, traits.usual_length)
        config = EngineConfig(
            chosen_dtype,
            max_length=max_length if traits.generates else max_text_length,
            capability=capability,
            target=engine_args.choose_target(capability, chosen_dtype) if traits.runs_kernels else None,
            slots=as_int("max_num_seqs", max_num_seqs, low=1, high=1024),
            disabled=engine_args.choose_disabled(as_bool("enforce_eager", enforce_eager)),
            reuse_blocks=as_bool("enable_prefix_caching", enable_prefix_caching),
            memory_share=engine_args.choose_share(gpu_memory_utilization),
            cache_bytes=_optional(as_int, "kv_cache_memory_bytes", kv_cache_memory_bytes, low=1),
            speculation=speculation,
            lora=lora_limits,
        )
        config = require_zerogpu_fit(backend, config, dtype, lease_config.size)
        home = None
        if not as_bool("skip_tokenizer_init", skip_tokenizer_init):
            home = (
                find_tokenizer(source, lora)
                if tokenizer is None
                else ModelSource(os.fspath(tokenizer), token=hf_token)
            )
        hf_tokenizer, prompter, defaults = read_text_side(
            backend, config, home, trust_remote_code, chat_template, mm_processor_kwargs
        )
        head = None if traits.pooling is None else PoolingHead(traits.pooling, traits.pooled_size)

        # Only now are the weights downloaded and read, and the kernels compiled.
        with forks_keep_default_dtype():
            prepared = backend.load(config, dummy, None if store_gib is None else int(store_gib * 2**30))
        vocabulary = Vocabulary(hf_tokenizer, defaults.eos_token_ids)
        inputs = InputProcessor(prepared, traits, defaults, seed, prompter, vocabulary)
        registry = adapters.AdapterRegistry(prepared.pack_adapter, modules, hf_token)
        leases = LeaseManager(prepared, vocabulary, lease_config)
        pooler = None if head is None else Pooler(head, max_text_length, inputs, leases)
        self._client = EngineClient(
            named.name, traits, prompter, defaults.sampling, inputs, registry, pooler, leases
        )
        self.max_model_len = config.max_length
        self.model_impl = backend.name

    def generate(
        self,
        prompts: Any,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Lora = None,
        **others: Any,
    ) -> list[RequestOutput]:
        """Answer raw prompts, the whole batch in one lease.

        A prompt is a string, or a dict of ``prompt`` or ``prompt_token_ids``. The dict may also have
        ``cache_salt``, and images as ``multi_modal_data`` with their ``mm_processor_kwargs``.
        """
        engine_args.check_others(others, LLM.generate)
        return _collect(self._client.open_prompts(prompts, sampling_params, None, lora_request), use_tqdm)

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
        lora_request: Lora = None,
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
        stream = self._client.open_chat(messages, sampling_params, cache_salt, template, lora_request)
        return _collect(stream, use_tqdm)

    def stream(
        self,
        prompts_or_messages: Any,
        sampling_params: Params = None,
        *,
        cache_salt: str | None = None,
        lora_request: Lora = None,
        **template: Any,
    ) -> Generator[Chunk, None, None]:
        """Like ``generate`` or ``chat``, with the latter's keywords, but yield each answer as it grows.

        Input is checked now, and the lease is asked for at the first ``next``. Closing the generator
        cancels the work, and returns at once.
        """
        return self._client.open(
            prompts_or_messages, sampling_params, cache_salt, template, lora_request
        ).chunks

    def astream(
        self,
        prompts_or_messages: Any,
        sampling_params: Params = None,
        *,
        cache_salt: str | None = None,
        lora_request: Lora = None,
        **template: Any,
    ) -> AsyncGenerator[Chunk, None]:
        """``stream`` for asyncio. It never blocks the event loop, so input is checked at the first ``anext``.

        Cancelling its reader or closing it cancels the work, also in ZeroGPU's queue.
        """
        return in_thread(
            lambda: (
                self._client.open(
                    prompts_or_messages, sampling_params, cache_salt, template, lora_request
                ).chunks
            )
        )

    def embed(
        self,
        prompts: Any,
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate_prompt_tokens: int | None = None,
        cache_salt: str | None = None,
        use_tqdm: bool = True,
    ) -> list[EmbeddingRequestOutput]:
        """A vector for each text, the whole batch in one lease. ``docs/embeddings.md`` has the arguments."""
        options = PoolingOptions(prompt_name, truncate_prompt_tokens, cache_salt, use_tqdm)
        return self._client.embed(prompts, options, dimensions)

    def score(
        self,
        text_1: str | Sequence[str],
        text_2: str | Sequence[str],
        *,
        prompt_name: str | None = None,
        truncate_prompt_tokens: int | None = None,
        cache_salt: str | None = None,
        use_tqdm: bool = True,
    ) -> list[ScoringRequestOutput]:
        """How well each document of ``text_2`` answers a query: the one in ``text_1``, or its own there."""
        options = PoolingOptions(prompt_name, truncate_prompt_tokens, cache_salt, use_tqdm)
        return self._client.score(text_1, text_2, options)

    @contextlib.contextmanager
    def lease(self, duration: float | None = None) -> Iterator[None]:
        """Have the block's calls share one stay on the GPU. ``docs/leases.md`` says what that means where.

        On ZeroGPU, ``duration`` is the seconds to ask for in place of an estimate.
        """
        with self._client.leases.hold(_optional(as_float, "duration", duration, low=1)):
            yield

    def close(self) -> None:
        """Refuse new calls, and give back all memory once the running ones have finished.

        The engine belongs to the process that built it. In a worker, this frees only that worker's device.
        """
        self._client.leases.close()

    def get_tokenizer(self) -> Any:
        return self._client.get_tokenizer()

    def reset_prefix_cache(self) -> bool:
        """Forget every cached block, in every worker."""
        self._client.leases.check_open()
        self._client.leases.model.reset_prefix_cache()
        return True


def client_of(llm: LLM) -> EngineClient:
    """An engine's internal interface, for its other views. It is not public."""
    return llm._client


def _optional(check: Callable[..., Any], name: str, value: object, **bounds: float) -> Any:
    return None if value is None else check(name, value, **bounds)


def _collect(stream: TokenStream, use_tqdm: bool) -> list[RequestOutput]:
    with contextlib.closing(stream.chunks):
        finished = (chunk for chunk in stream.chunks if chunk.output is not None)
        for _ in with_progress(finished, len(stream.outputs), "Answering", use_tqdm):
            pass
    return stream.outputs
