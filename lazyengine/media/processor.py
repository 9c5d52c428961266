"""What each backend's image processor does before the lease, and what they share."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import transformers

from lazyengine import limits
from lazyengine.core.media import Media
from lazyengine.errors import InvalidRequest
from lazyengine.internals.transformers import image_options
from lazyengine.media.images import ImageSource
from lazyengine.media.pixel_work import added_pixels, counted_pixels, turn_for
from lazyengine.text.prompts import PromptRoom
from lazyengine.text.safe_encoder import SafeEncoder
from lazyengine.validation import brief, short_cause, wrong_value

logger = logging.getLogger("lazyengine")


class ImagePrompt(NamedTuple):
    """A prompt with a marker in the place of each image.

    Attributes:
        prompt: Token ids, or text that ``encode`` turns into them. Text may hold ``encoder``'s masks.
        options: Checked ``mm_processor_kwargs``.
        field: The argument that brought the images.
        salt: The caller's ``cache_salt``, not yet checked.
    """

    prompt: str | list[int]
    images: list[ImageSource]
    options: dict[str, Any]
    encoder: SafeEncoder
    encode: Callable[[str], list[int]]
    room: PromptRoom | None
    field: str
    salt: object

    def failure(self, error: Exception) -> InvalidRequest:
        return InvalidRequest(
            f"The model's processor failed on these images ({short_cause(error)}). Change the images or "
            "mm_processor_kwargs, and keep its image token out of system and assistant messages.",
            field=self.field,
        )


class ImageProcessor(ABC):
    """One of transformers' processors, or the reason why the model cannot see. Text works all the same.

    Attributes:
        chat_template: The one that is saved with the processor, or None.
        around: What a template should write before and after the ``marker``.
    """

    around = ("", "")

    def __init__(self, name: str, hub_options: dict[str, Any], load: Callable[[], Any]) -> None:
        self._name = name
        self._processor = None
        self._lack: str | None = None
        self._options: dict[str, Any] = {}
        try:
            self._processor = load()
        except Exception as error:  # a processor's code can raise anything
            self.disable(f"its image processor cannot be loaded ({short_cause(error)})")
        self.chat_template = getattr(self._processor, "chat_template", None) or _template(name, hub_options)

    @property
    def works(self) -> bool:
        return self._lack is None

    @property
    def marker(self) -> str | None:
        """The token that stands for an image until it is processed, if the processor says."""
        marker = getattr(self._processor, "image_token", None)
        return None if marker is None else str(marker)

    def disable(self, reason: str) -> None:
        self._lack = reason
        warn_of_blindness(self._name, reason)

    def set_defaults(self, mm_processor_kwargs: object) -> None:
        self._options = self.check(mm_processor_kwargs)

    def check(self, options: object) -> dict[str, Any]:
        """The engine's ``mm_processor_kwargs`` with these on top. A processor would ignore a misspelt one."""
        if options is not None and not isinstance(options, Mapping):
            raise wrong_value("mm_processor_kwargs", options, "Pass a dict.")
        for name in options or ():
            known = image_options(self.require()) - {"return_tensors", "device"}
            if name not in known:
                raise InvalidRequest(
                    f"mm_processor_kwargs holds {brief(name)}, which this model's image processor lacks. "
                    f"It takes {', '.join(sorted(known))}.",
                    field="mm_processor_kwargs",
                )
        return {**self._options, **(options or {})}

    def require(self) -> Any:
        if self._lack is not None:
            raise InvalidRequest(f"This model takes text only: {self._lack}. Mend that, or send text alone.")
        return self._processor

    def _turn_for(self, given: ImagePrompt, images: list[ImageSource]) -> AbstractContextManager[None]:
        """To be held while those of a prompt's images are open."""
        added = added_pixels(self.require().image_processor, given.options, [each.size for each in images])
        if added > limits.MAX_ADDED_PIXELS:
            sizes = ", ".join("{:,} by {:,}".format(*each.size) for each in images)
            raise InvalidRequest(
                f"The model's processor would add {added:,} pixels to images in {given.field} ({sizes}), and "
                f"the limit is {limits.MAX_ADDED_PIXELS:,}. Crop or pad them to be less thin.",
                field=given.field,
            )
        return turn_for(added + sum(counted_pixels(each.size) for each in images))

    @abstractmethod
    def process(self, given: ImagePrompt) -> tuple[list[int], Media]:
        """The prompt's ids with each image's place filled out, and all else that the model needs."""

    @abstractmethod
    def adopt(self, tokens: list[int], arrays: Mapping[str, np.ndarray]) -> Media:
        """The same for a prompt that a caller's own processor has made, together with its ``arrays``."""


def warn_of_blindness(name: str, reason: str) -> None:
    logger.warning("%s will take text only: %s.", name, reason)


def _template(name: str, hub_options: dict[str, Any]) -> Any:
    """The chat template of a processor that cannot be loaded."""
    try:
        return transformers.ProcessorMixin.get_processor_dict(name, **hub_options)[0].get("chat_template")
    except Exception:
        return None
