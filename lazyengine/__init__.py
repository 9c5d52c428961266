"""An LLM inference engine for GPUs that come and go.

The public surface is ``__all__``, ``lazyengine.transformers``, ``lazyengine.testing`` and the command line.
The rest is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from lazyengine.host.zerogpu import announce as _announce

if TYPE_CHECKING:
    from lazyengine.errors import InvalidRequest, LazyEngineError, LeaseLost, LeaseRefused, OutOfMemory
    from lazyengine.llm import LLM
    from lazyengine.lora_request import LoRARequest
    from lazyengine.outputs import Chunk, CompletionOutput, LeaseReport, Logprob, RequestOutput
    from lazyengine.sampling_params import SamplingParams
    from lazyengine.serve.chat import chat_fn, chat_interface
    from lazyengine.serve.launch import launch
    from lazyengine.structured_outputs import StructuredOutputsParams

__all__ = [
    "LLM",
    "Chunk",
    "CompletionOutput",
    "InvalidRequest",
    "LazyEngineError",
    "LeaseLost",
    "LeaseRefused",
    "LeaseReport",
    "LoRARequest",
    "Logprob",
    "OutOfMemory",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "chat_fn",
    "chat_interface",
    "launch",
]

# Names resolve on first use, because `spaces` decides on import whether it is on ZeroGPU, and
# `lazyengine.testing` has to be importable before that.
_HOMES = {
    "errors": ("InvalidRequest", "LazyEngineError", "LeaseLost", "LeaseRefused", "OutOfMemory"),
    "llm": ("LLM",),
    "lora_request": ("LoRARequest",),
    "outputs": ("Chunk", "CompletionOutput", "LeaseReport", "Logprob", "RequestOutput"),
    "sampling_params": ("SamplingParams",),
    "serve.chat": ("chat_fn", "chat_interface"),
    "serve.launch": ("launch",),
    "structured_outputs": ("StructuredOutputsParams",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)


_announce()
