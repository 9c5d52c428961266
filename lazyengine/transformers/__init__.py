"""transformers' names, with its models that generate text running on lazyengine. See ``docs/migrating.md``.

Beside ``__all__``, the classes that the two auto classes stand for are replaced, such as
``LlamaForCausalLM``. Every other name is transformers' own, so the modules here have private names.
"""

from typing import Any

import transformers as _transformers

from lazyengine.transformers import _classes
from lazyengine.transformers._classes import AutoModelForCausalLM, AutoModelForImageTextToText
from lazyengine.transformers._peft import PeftModel
from lazyengine.transformers._pipeline import pipeline

__all__ = ["AutoModelForCausalLM", "AutoModelForImageTextToText", "PeftModel", "pipeline"]


def __getattr__(name: str) -> Any:
    if name in _classes.REPLACED:
        return _classes.model_class(name)
    return getattr(_transformers, name)


def __dir__() -> list[str]:
    return sorted({*__all__, *dir(_transformers)})
