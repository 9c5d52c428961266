"""transformers' own pipelines, around a model of ours."""

from __future__ import annotations

import os
from typing import Any

import transformers

from lazyengine.errors import InvalidRequest
from lazyengine.transformers._classes import AutoModelForCausalLM, AutoModelForImageTextToText
from lazyengine.transformers._model import EngineModel
from lazyengine.transformers._peft import PeftModel
from lazyengine.weights.checkpoint import ModelSource
from lazyengine.weights.lora import find_adapter, find_tokenizer

# For each task, what loads its model, and the name and the class of what prepares its inputs.
_TASKS = {
    "text-generation": (AutoModelForCausalLM, "tokenizer", "AutoTokenizer"),
    "image-text-to-text": (AutoModelForImageTextToText, "processor", "AutoProcessor"),
}
_FOR_THE_MODEL = ("config", "revision", "token", "trust_remote_code", "dtype", "torch_dtype", "device_map")


def pipeline(task: str | None = None, model: Any = None, **arguments: Any) -> Any:
    """For "text-generation" and "image-text-to-text", the model runs on lazyengine.

    Any other task, and a model that transformers has loaded, get transformers' pipeline as it is.
    """
    if isinstance(model, PeftModel):
        model = model.get_base_model()
    if task is None and isinstance(model, str):
        task = transformers.pipelines.get_task(model, arguments.get("token"))
    is_ours = isinstance(model, EngineModel)
    if not is_ours and not (task in _TASKS and isinstance(model, str | os.PathLike | None)):
        return transformers.pipeline(task, model, **arguments)
    if task not in _TASKS or model is None:
        raise InvalidRequest(
            f"A pipeline on lazyengine needs a model, and {' or '.join(map(repr, _TASKS))} as its task. For "
            "another task, import the model's class from transformers.",
            field="task" if is_ours else "model",
        )
    if not is_ours:
        model, arguments = _load(task, model, arguments)
    # On its own device, a pipeline would start CUDA only to hold the prompt.
    return transformers.pipeline(task, model, **arguments | {"device": model.device, "device_map": None})


def _load(task: str, name: Any, arguments: dict[str, Any]) -> tuple[EngineModel, dict[str, Any]]:
    """The model, and the arguments that are left for the pipeline."""
    loader, part, part_class = _TASKS[task]
    rest = dict(arguments)
    options = {key: rest.pop(key) for key in _FOR_THE_MODEL if key in rest}
    options |= rest.pop("model_kwargs", None) or {}
    trust = bool(options.get("trust_remote_code"))
    if rest.get(part) is None:
        named = ModelSource.of(name, options.get("revision"), options.get("token"))
        home = find_tokenizer(*find_adapter(named, None, options.get("subfolder")))
        rest[part] = getattr(transformers, part_class).from_pretrained(home.name, **home.hub_options(trust))
    model = loader.from_pretrained(name, **options)
    return model, rest | {"token": options.get("token"), "trust_remote_code": trust}
