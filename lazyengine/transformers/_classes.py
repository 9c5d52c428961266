"""The classes that take the place of transformers' own. Whichever is asked, the checkpoint decides."""

from __future__ import annotations

import functools
import os
from typing import Any

from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from lazyengine.errors import InvalidRequest
from lazyengine.transformers._loading import load
from lazyengine.transformers._model import EngineModel

# The engine runs none of these, and apps keep them beside a language model.
_CAPTIONERS = {"BlipForConditionalGeneration", "Blip2ForConditionalGeneration", "VisionEncoderDecoderModel"}
REPLACED = (
    frozenset(
        {*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(), *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values()}
    )
    - _CAPTIONERS
)


class _Pretrained:
    def __init_subclass__(cls) -> None:
        if not cls.__module__.startswith(__package__):
            raise InvalidRequest(
                f"{cls.__name__} extends a model of lazyengine.transformers, which would run none of its "
                "code. Import its base class from transformers."
            )

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], **arguments: Any) -> Any:
        """Load a model into host memory, with transformers' arguments. It starts no CUDA."""
        engine, config, generation_config = load(pretrained_model_name_or_path, arguments)
        name = cls.__name__ if cls.__name__ in REPLACED else cls._class_name(config)
        text = config.get_text_config()
        is_text_class = name == MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(text.model_type)
        return model_class(name)(engine, text if is_text_class else config, generation_config)

    @classmethod
    def _class_name(cls, config: Any) -> str:
        names = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES | MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        return str(names.get(config.model_type) or (config.architectures or [EngineModel.__name__])[0])


class AutoModelForCausalLM(_Pretrained):
    """Loads a model that generates text."""


class AutoModelForImageTextToText(_Pretrained):
    """Loads a model that also reads its processor's images."""

    @classmethod
    def _class_name(cls, config: Any) -> str:
        return MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type) or super()._class_name(
            config
        )


@functools.cache
def model_class(name: str) -> type:
    """A pipeline knows what a model can do by the name of its class."""
    return type(name, (_Pretrained, EngineModel), {"__module__": __package__})
