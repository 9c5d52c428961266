"""PEFT's ``PeftModel``, over the engine's adapters."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from lazyengine.transformers._loading import PLACEMENT
from lazyengine.transformers._model import EngineModel, engine_of
from lazyengine.validation import OtherKeywords
from lazyengine.weights.checkpoint import ModelSource
from lazyengine.weights.lora import Adapter

# The model's methods that return the model.
_CHAINING = ("to", "cuda", "cpu", "eval", "bfloat16", "half", "float")
_KNOWN = ("revision", "subfolder", "token", "use_auth_token")
_OTHERS = OtherKeywords(
    unknown="PeftModel of lazyengine.transformers has no argument {name!r}.",
    refused="PeftModel of lazyengine.transformers cannot honour {name}={value}.",
    ignored=PLACEMENT
    | {"autocast_adapter_dtype", "ephemeral_gpu_offload", "torch_device", "device"}
    | {"dtype", "torch_dtype", "trust_remote_code"},  # as in PEFT
    unsupported={"is_trainable": (False,), "force_download": (False,), "config": (), "key_mapping": ()},
    remedies={"is_trainable": "To train, import the model from transformers and PeftModel from peft."},
    likeness=0.8,
)


class PeftModel:
    """A model with LoRA adapters. As in PEFT, the model that it was given now answers with them too.

    Whatever it lacks, such as ``generate``, is that model's.
    """

    def __init__(self, model: EngineModel) -> None:
        self._model = model
        self._engine = engine_of(model)

    @classmethod
    def from_pretrained(
        cls, model: Any, model_id: str | os.PathLike[str], adapter_name: str = "default", **arguments: Any
    ) -> Any:
        """A model of transformers' own gets PEFT's own class."""
        if isinstance(model, PeftModel):
            model = model.get_base_model()
        if not isinstance(model, EngineModel):
            import peft

            return peft.PeftModel.from_pretrained(model, model_id, adapter_name, **arguments)
        adapted = cls(model)
        adapted.load_adapter(model_id, adapter_name, **arguments)
        adapted.set_adapter(adapter_name)
        return adapted

    @property
    def active_adapter(self) -> str | None:
        return self._engine.active_adapter

    def load_adapter(self, model_id: str | os.PathLike[str], adapter_name: str, **arguments: Any) -> None:
        """Add an adapter, which ``set_adapter`` can then choose."""
        for key, value in arguments.items():
            if key not in _KNOWN:
                _OTHERS.check(key, value, _KNOWN)
        token = arguments.get("token", arguments.get("use_auth_token"))
        source = ModelSource.of(
            model_id, arguments.get("revision"), token, "model_id", arguments.get("subfolder")
        )
        self._engine.add_adapter(adapter_name, Adapter(source))

    def set_adapter(self, adapter_name: str) -> None:
        self._engine.choose_adapter(adapter_name)

    @contextlib.contextmanager
    def disable_adapter(self) -> Iterator[None]:
        """Calls that start during the block, in any thread, get the base model's answers."""
        engine = self._engine
        engine.require_switchable("switch its adapter off")
        were_enabled = engine.adapters_enabled
        engine.adapters_enabled = False
        try:
            yield
        finally:
            engine.adapters_enabled = were_enabled

    def merge_and_unload(self, progressbar: bool = False, safe_merge: bool = False) -> Any:
        """The base model, with the active adapter as a part of it."""
        self._engine.merge_adapter()
        return self._model

    def get_base_model(self) -> Any:
        return self._model

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._model, name)
        if name not in _CHAINING:
            return found

        def chained(*inputs: Any, **arguments: Any) -> PeftModel:
            found(*inputs, **arguments)
            return self

        return chained

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("config", "generation_config"):
            setattr(self._model, name, value)
        else:
            super().__setattr__(name, value)

    def __reduce__(self) -> Any:
        return self._model.__reduce__()

    def __call__(self, *inputs: Any, **arguments: Any) -> Any:
        return self._model(*inputs, **arguments)
