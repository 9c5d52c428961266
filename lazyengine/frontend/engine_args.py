"""Checks the arguments of ``LLM`` and settles what they leave open."""

from __future__ import annotations

import contextlib
import inspect
import logging
import math
import os
import re
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch

from lazyengine.core.adapters import LoraLimits
from lazyengine.core.speculation import Speculation
from lazyengine.engine.config import OPTIONAL_FEATURES, EngineConfig
from lazyengine.errors import InvalidRequest
from lazyengine.host.ray_share import ray_gpu_share
from lazyengine.host.zerogpu import on_zerogpu
from lazyengine.lease.manager import LeaseConfig
from lazyengine.validation import OtherKeywords, as_float, as_int, one_of
from lazyengine_kernels.runtime.language import HAVE_TRITON
from lazyengine_kernels.runtime.launcher import Target

logger = logging.getLogger("lazyengine")

# Families whose activations overflow fp16, by the start of their model_type.
_TOO_WIDE_FOR_HALF = ("gemma2", "gemma3", "gemma4", "glm4", "plamo")
_DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16", "half"), torch.float16),
    **dict.fromkeys(("float32", "fp32", "float"), torch.float32),
}
# vLLM's arguments that tune its own machinery. No value of theirs changes an answer.
_IGNORED = frozenset(
    {"async_scheduling", "attention_backend", "block_size", "compilation_config", "cpu_offload_gb"}
    | {"disable_custom_all_reduce", "disable_log_stats", "distributed_executor_backend", "download_dir"}
    | {"enable_chunked_prefill", "enable_sleep_mode", "kv_offloading_backend", "limit_mm_per_prompt"}
    | {"max_logprobs", "max_num_batched_tokens", "max_seq_len_to_capture", "served_model_name"}
    | {"swap_space", "use_tqdm_on_load", "allowed_local_media_path", "priority"}
    | {"max_cpu_loras", "fully_sharded_loras"}
)
# Arguments of features that we lack, with the values besides None that ask for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("tokenizer_revision", "lora_request"), ()),
    **dict.fromkeys(("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"), (1,)),
    **dict.fromkeys(("hf_overrides", "override_generation_config", "rope_scaling"), ({},)),
    **dict.fromkeys(("generation_config", "kv_cache_dtype"), ("auto",)),
    "runner": ("auto", "generate", "pooling"),
    "task": ("auto", "generate", "embed", "score"),
    "chat_template_content_format": ("auto", "string"),
    "enable_lora": (False,),
    "logits_processors": ([],),
    "logprobs_mode": ("raw_logprobs",),
    "tokenization_kwargs": ({},),
    "tokenizer_mode": ("auto", "hf"),
}
_REMEDIES = {
    "torch_dtype": "Use dtype.",
    "token": "Use hf_token.",
    "lora_request": "Pass it to generate, chat or stream.",
    "enable_lora": "Pass it to LLM.",
    **dict.fromkeys(
        ("load_in_4bit", "load_in_8bit", "quantization_config"), 'Use quantization="int4" or "fp8".'
    ),
    "prompt_token_ids": 'Pass each prompt as {"prompt_token_ids": ids}.',
    **dict.fromkeys(("device", "device_map"), "Leave it out: each lease finds its device."),
    **dict.fromkeys(
        ("do_sample", "max_new_tokens", "max_tokens", "stop", "temperature", "top_k", "top_p"),
        "Sampling options go in SamplingParams.",
    ),
}
_OTHERS = OtherKeywords(
    unknown="{owner} has no argument {name!r}.",
    refused="lazyengine does not offer {name}={value}.",
    ignored=_IGNORED,
    unsupported=_UNSUPPORTED,
    remedies=_REMEDIES,
)


def check_others(others: dict[str, Any], function: Callable[..., Any]) -> None:
    """Warn about the keywords that ``function`` does not name and can do without, and refuse the rest."""
    owner = function.__qualname__
    for name, value in others.items():
        _OTHERS.check(name, value, inspect.signature(function).parameters, owner)
        if name in _IGNORED and value is not None:
            warnings.warn(f"{owner} ignores vLLM's argument {name}, which means nothing here.", stacklevel=3)


def choose_runner(others: dict[str, Any]) -> str:
    """vLLM's ``runner``, or the ``task`` that it had before. ``check_others`` has passed both."""
    given = [value for name in ("runner", "task") if (value := others.get(name)) not in (None, "auto")]
    return "auto" if not given else "generate" if given[0] == "generate" else "pooling"


def refuse_for_pooling(name: str, speculation: Speculation | None, lora: LoraLimits | None) -> None:
    """Refuse what only a model that generates has a use for."""
    if speculation is not None and not speculation.is_optional:
        raise InvalidRequest(
            f"{name} generates nothing to draft. Leave speculative_config out.", field="speculative_config"
        )
    if lora is not None:
        raise InvalidRequest(
            f"{name} embeds or scores, which takes no live adapters. Merge one with adapter=.",
            field="enable_lora",
        )


def choose_dtype(
    dtype: object, hf_config: dict[str, Any], capability: int | None, runs_kernels: bool = True
) -> torch.dtype:
    name = one_of("dtype", str(dtype or "auto").strip().lower().removeprefix("torch."), "auto", *_DTYPES)
    if name != "auto":
        return _DTYPES[name]
    if capability is None:
        return torch.float32
    saved = hf_config.get("dtype") or hf_config.get("torch_dtype")
    if not runs_kernels and saved in (None, "float32"):
        return torch.float32
    if str(hf_config.get("model_type")).startswith(_TOO_WIDE_FOR_HALF):
        return torch.float32 if capability < 80 else torch.bfloat16
    return torch.float16 if capability < 80 or saved == "float16" else torch.bfloat16


def choose_target(capability: int | None, dtype: torch.dtype) -> Target | None:
    """What to compile kernels for, or None for the torch references."""
    kernels = one_of(
        "LAZYENGINE_KERNELS", os.environ.get("LAZYENGINE_KERNELS", ""), "", "torch", "portable", "interpret"
    )
    if capability is None:
        return Target(90) if kernels == "interpret" else None
    if reason := obstacle_to_kernels(capability, dtype):
        logger.warning("Running plain torch ops on the GPU, which is much slower: %s.", reason)
        return None
    return Target(capability, portable=kernels == "portable")


def choose_disabled(enforce_eager: bool) -> frozenset[str]:
    """The optional features to do without."""
    names = re.findall(r"[^\s,]+", os.environ.get("LAZYENGINE_DISABLE", "").lower().replace("-", "_"))
    if enforce_eager:
        names.append("graphs")
    return frozenset(one_of("LAZYENGINE_DISABLE", name, *OPTIONAL_FEATURES) for name in names)


def obstacle_to_kernels(capability: int, dtype: torch.dtype) -> str | None:
    obstacles = {
        "LAZYENGINE_KERNELS=torch": os.environ.get("LAZYENGINE_KERNELS") == "torch",
        "Triton is not installed": not HAVE_TRITON,
        f"the GPU is sm_{capability}, and the kernels need sm_80": capability < 80,
        "the kernels need a 16-bit dtype": dtype == torch.float32,
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)


def choose_length(max_model_len: object, limit: int, name: str) -> int:
    if max_model_len in (None, -1, "auto"):
        return limit
    length = as_int("max_model_len", max_model_len, low=2)
    if length > limit:
        raise InvalidRequest(
            f"max_model_len is {length:,}, but {name} takes at most {limit:,} tokens. Lower it.",
            field="max_model_len",
        )
    return length


def choose_share(gpu_memory_utilization: object) -> float:
    if gpu_memory_utilization is None:
        return ray_gpu_share() or EngineConfig.memory_share
    return as_float("gpu_memory_utilization", gpu_memory_utilization, low=0.001, high=1)


def choose_lease(lease: object, capability: int | None) -> str:
    kind = one_of("lease", lease, "auto", "zerogpu", "process", "inline")
    if kind == "process" and sys.platform != "linux":
        raise InvalidRequest('lease="process" needs Linux. Leave it out.', field="lease")
    if kind not in ("auto", "zerogpu"):
        return kind
    # Off ZeroGPU `spaces.GPU` runs its function all the same, and so do we: a Space runs anywhere unchanged.
    return "zerogpu" if on_zerogpu() else "inline" if capability is None else "process"


def choose_lease_config(
    lease: object,
    max_duration: object,
    max_leases: object,
    size: object,
    idle_timeout: object,
    capability: int | None,
) -> LeaseConfig:
    never = idle_timeout is None or idle_timeout == math.inf
    # One step of a large model can take a CPU minutes.
    patience: str | float = os.environ.get("LAZYENGINE_STALL_TIMEOUT") or (600 if capability is None else 60)
    with contextlib.suppress(ValueError):
        patience = float(patience)
    return LeaseConfig(
        kind=choose_lease(lease, capability),
        max_duration=as_float("max_duration", max_duration, low=2, high=86_000),
        max_leases=as_int("max_leases", max_leases, low=1),
        size=one_of("size", size, None, "large", "xlarge"),
        idle_timeout=math.inf if never else as_float("idle_timeout", idle_timeout, low=0),
        patience_s=as_float("LAZYENGINE_STALL_TIMEOUT", patience, low=0.1),
    )
