"""What ``from_pretrained`` returns: as much of a transformers model as an app needs in order to generate."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from lazyengine.errors import InvalidRequest
from lazyengine.internals.transformers import PreparesGenerationConfig
from lazyengine.transformers._engine import ModelEngine
from lazyengine.transformers._generate import generate

_NO_MODULES = "For a model's own modules and weights, import its class from transformers."
_USE_PEFT = "For adapters, use PeftModel from lazyengine.transformers."
_ON_PEFT = "Call it on the PeftModel, and not on its base or a pipeline's model."
_REMEDIES = {
    **dict.fromkeys(("disable_adapters", "enable_adapters"), _USE_PEFT),
    **dict.fromkeys(("load_adapter", "set_adapter", "disable_adapter"), f"{_USE_PEFT} {_ON_PEFT}"),
    **dict.fromkeys(
        ("unload", "delete_adapter", "disable_adapter_layers"), "Use PeftModel's disable_adapter."
    ),
    **dict.fromkeys(("requires_grad_", "train", "tie_weights"), "Leave it out, unless you train the model."),
    # The first that PEFT's own classes ask for.
    **dict.fromkeys(("named_modules", "modules", "named_parameters"), f"{_USE_PEFT} {_NO_MODULES}"),
    "peft_config": "Read an adapter's config with PeftConfig from peft.",
    "resize_token_embeddings": "Leave it out: an adapter that adds tokens brings their rows with it.",
}


class EngineModel(PreparesGenerationConfig):
    """It is no ``torch.nn.Module``, and holds no tensor that ``spaces`` would pack.

    Attributes:
        generation_config: The defaults of ``generate``. An app may change them.
    """

    def __init__(self, engine: ModelEngine, config: Any = None, generation_config: Any = None) -> None:
        if not isinstance(engine, ModelEngine):
            raise InvalidRequest(f"A model of lazyengine comes only from from_pretrained(). {_NO_MODULES}")
        self._engine = engine
        self.config = config
        config.dtype = self.dtype
        self.generation_config = generation_config
        self.name_or_path = engine.client.name

    def generate(self, inputs: Any = None, generation_config: Any = None, **arguments: Any) -> Any:
        """Continue a batch of prompts, with the defaults, the meanings and the result of transformers'."""
        return generate(self, self._engine, inputs, generation_config, arguments)

    def can_generate(self) -> bool:
        return True

    def forward(self, *inputs: Any, **arguments: Any) -> Any:
        raise InvalidRequest(
            "A model of lazyengine.transformers only generates, and has no forward pass to call. For "
            "log-probabilities use lazyengine.LLM, or else import this model's class from transformers."
        )

    __call__ = forward

    @property
    def device(self) -> torch.device:
        """Where inputs are best kept. The engine reads them on the host, whatever it computes on."""
        return torch.device("cpu")

    @property
    def dtype(self) -> torch.dtype:
        return self._engine.client.config.dtype

    def parameters(self) -> Iterator[torch.Tensor]:
        """One empty tensor, since apps ask the first parameter for its device or dtype."""
        yield torch.empty(0, dtype=self.dtype, device=self.device)

    def to(self, *targets: Any, device: Any = None, dtype: Any = None, non_blocking: bool = False) -> Any:
        """A device has no effect, since each lease finds its own. Another dtype loads the weights again."""
        for target in (*targets, dtype):
            if isinstance(target, torch.dtype):
                self._engine.cast(target)
        return self

    def cuda(self, device: Any = None) -> Any:
        return self

    def cpu(self) -> Any:
        return self

    def eval(self) -> Any:
        return self

    def bfloat16(self) -> Any:
        return self.to(torch.bfloat16)

    def half(self) -> Any:
        return self.to(torch.float16)

    def float(self) -> Any:
        return self.to(torch.float32)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_torchdynamo"):  # torch.compile would return a function that cannot generate
            raise InvalidRequest("A model of lazyengine.transformers needs no torch.compile. Leave it out.")
        raise AttributeError(
            f"{type(self).__name__} of lazyengine.transformers only generates, and has no {name!r}. "
            + _REMEDIES.get(name, _NO_MODULES)
        )

    def __reduce__(self) -> Any:
        raise InvalidRequest(
            "A model of lazyengine.transformers cannot be copied, or be an argument of a @spaces.GPU "
            "function. Keep it in a global variable, which every worker inherits."
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name_or_path!r}, on lazyengine)"


def engine_of(model: EngineModel) -> ModelEngine:
    return model._engine
