"""Checks the arguments of ``LLM`` and settles what they leave open."""

from __future__ import annotations

import difflib
import inspect
import logging
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch

from lazyengine.coerce import as_float, as_int, brief
from lazyengine.errors import InvalidRequest
from lazyengine.lease.detect import on_zerogpu
from lazyengine.lease.leases import Terms
from lazyengine_kernels.language import HAVE_TRITON
from lazyengine_kernels.launcher import Target

logger = logging.getLogger("lazyengine")

_DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16", "half"), torch.float16),
    **dict.fromkeys(("float32", "fp32", "float"), torch.float32),
}
# vLLM's arguments that tune its own machinery. No value of theirs changes an answer.
_IGNORED = frozenset(
    {"async_scheduling", "attention_backend", "block_size", "compilation_config", "cpu_offload_gb"}
    | {
        "disable_custom_all_reduce",
        "disable_log_stats",
        "distributed_executor_backend",
        "enable_chunked_prefill",
    }
    | {"enable_sleep_mode", "max_logprobs", "max_num_batched_tokens", "max_seq_len_to_capture", "swap_space"}
    | {"tokenizer_mode", "use_tqdm_on_load", "kv_offloading_backend", "limit_mm_per_prompt", "download_dir"}
)
# Arguments of features that we lack, with the values that ask for nothing.
_LACKING: dict[str, tuple[object, ...]] = {
    "quantization": (None,),
    "speculative_config": (None,),
    "model_impl": ("auto", "native"),
    "tensor_parallel_size": (1,),
    "pipeline_parallel_size": (1,),
    "data_parallel_size": (1,),
    "kv_cache_dtype": ("auto",),
    "enable_lora": (False,),
    "generation_config": ("auto",),
}
_RENAMED = {"torch_dtype": "dtype", "token": "hf_token", "max_length": "max_model_len"}


def check_others(others: dict[str, Any], function: Callable[..., Any]) -> None:
    """Warn about the keywords that ``function`` does not name and can do without, and refuse the rest."""
    for name, value in others.items():
        if name in _IGNORED:
            warnings.warn(f"LLM ignores vLLM's argument {name}, which means nothing here.", stacklevel=3)
        elif name not in _LACKING:
            near = (
                [_RENAMED[name]]
                if name in _RENAMED
                else difflib.get_close_matches(name, inspect.signature(function).parameters)
            )
            raise InvalidRequest(
                f"LLM has no argument {name!r}. " + (f"Use {near[0]}." if near else "Leave it out.")
            )
        elif value not in _LACKING[name]:
            raise InvalidRequest(f"lazyengine does not offer {name}={brief(value)}. Leave it out.")


def one_of(name: str, value: Any, *choices: Any) -> Any:
    if value not in choices:
        raise InvalidRequest(f"{name} is {brief(value)}. Pass one of {', '.join(map(repr, choices))}.")
    return value


def choose_dtype(dtype: object, config: dict[str, Any], gpu: int | None) -> torch.dtype:
    name = one_of("dtype", str(dtype or "auto").strip().lower().removeprefix("torch."), "auto", *_DTYPES)
    if name != "auto":
        return _DTYPES[name]
    if gpu is None:
        return torch.float32
    saved = config.get("dtype") or config.get("torch_dtype")
    return torch.float16 if gpu < 80 or saved == "float16" else torch.bfloat16


def choose_target(gpu: int | None, dtype: torch.dtype) -> Target | None:
    """What to compile kernels for, or None for the torch references."""
    kernels = one_of(
        "LAZYENGINE_KERNELS", os.environ.get("LAZYENGINE_KERNELS", ""), "", "torch", "portable", "interpret"
    )
    if gpu is None:
        return Target(90) if kernels == "interpret" else None
    obstacles = {
        "LAZYENGINE_KERNELS=torch": kernels == "torch",
        "Triton is not installed": not HAVE_TRITON,
        f"the GPU is sm_{gpu}, and the kernels need sm_80": gpu < 80,
        "the kernels need a 16-bit dtype": dtype == torch.float32,
    }
    if reason := next((reason for reason, holds in obstacles.items() if holds), None):
        logger.warning("Running plain torch ops on the GPU, which is much slower: %s.", reason)
        return None
    return Target(gpu, portable=kernels == "portable")


def choose_length(max_model_len: object, limit: int, name: str) -> int:
    if max_model_len is None or max_model_len == -1:
        return limit
    length = as_int("max_model_len", max_model_len, low=2)
    if length > limit:
        raise InvalidRequest(
            f"max_model_len is {length:,}, but {name} takes at most {limit:,} tokens. Lower it."
        )
    return length


def choose_terms(lease: object, max_duration: object, max_leases: object, size: object) -> Terms:
    kind = one_of("lease", lease, "auto", "zerogpu", "inline")
    return Terms(
        # Off ZeroGPU `spaces.GPU` runs its function in place, and so do we: a Space runs anywhere unchanged.
        kind="zerogpu" if kind != "inline" and on_zerogpu() else "inline",
        max_duration=as_float("max_duration", max_duration, low=2, high=86_000),
        max_leases=as_int("max_leases", max_leases, low=1),
        size=one_of("size", size, None, "large", "xlarge"),
    )
