"""Conversations with images, through a model's processor. All of it happens before the lease."""

from __future__ import annotations

import functools
import itertools
import logging
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from lazyengine.core.request import Array, Media
from lazyengine.errors import InvalidRequest
from lazyengine.internals.transformers import image_options
from lazyengine.media.images import open_images, replace_images
from lazyengine.text.messages import Message
from lazyengine.text.prompts import Prompter, PromptRoom
from lazyengine.text.turns import Turn
from lazyengine.validation import brief, wrong_value

logger = logging.getLogger("lazyengine")

# The numbers in a patch of 14 by 14 pixels, which is what most vision encoders take for a token.
_PATCH_VALUES = 3 * 14 * 14

# A processor tokenises all of a text at once, in memory that grows with it. Beside images, a text is refused
# far past this many tokens, or the context if that is more, even if its tokens are only to be counted.
_MAX_COUNTED_TOKENS = 65_536


class MultimodalProcessor:
    """A model's processor, or the reason why it cannot be loaded. Text works without one.

    ``patch_tokens`` is how many tokens of a prompt cost as much as a patch of an image.
    """

    def __init__(
        self, name: str, hub_options: dict[str, Any], dtype: torch.dtype, patch_tokens: float, options: object
    ) -> None:
        self._dtype = dtype
        self._patch_tokens = patch_tokens
        self._processor = None
        self._lack = None
        self._options = {}
        try:
            self._processor = transformers.AutoProcessor.from_pretrained(name, **hub_options)
            if not hasattr(self._processor, "image_processor"):
                self._lack = "the model's files hold none"
        except Exception as error:  # a processor's code can raise anything
            self._lack = _cause(error)
        self.chat_template = getattr(self._processor, "chat_template", None) or _template(name, hub_options)
        if self._lack is not None:
            logger.warning(
                "%s will take text only: its image processor cannot be loaded (%s).", name, self._lack
            )
        self._options = self.check(options)

    @property
    def works(self) -> bool:
        return self._lack is None

    def check(self, options: object) -> dict[str, Any]:
        """The engine's ``mm_processor_kwargs`` with these on top. A processor would ignore a misspelt one."""
        if options is not None and not isinstance(options, Mapping):
            raise wrong_value("mm_processor_kwargs", options, "Pass a dict.")
        for name in options or ():
            known = image_options(self._require()) - {"return_tensors", "device"}
            if name not in known:
                raise InvalidRequest(
                    f"mm_processor_kwargs holds {brief(name)}, which this model's image processor lacks. "
                    f"It takes {', '.join(sorted(known))}.",
                    field="mm_processor_kwargs",
                )
        return {**self._options, **(options or {})}

    def process(self, text: str, sources: list[object], options: dict[str, Any]) -> tuple[list[int], Media]:
        """The ids of ``text`` with each image's place filled out, and all else that the model needs."""
        processor = self._require()
        images = open_images(sources)
        if (bos := processor.tokenizer.bos_token) and text.startswith(bos):
            options = {**options, "add_special_tokens": False}
        try:
            inputs = processor(text=[text], images=[images], return_tensors="pt", **options)
            tensors = {name: torch.as_tensor(value) for name, value in inputs.items() if value is not None}
        except Exception as error:
            raise InvalidRequest(
                f"The model's processor failed on these messages ({_cause(error)}). Change the images or "
                "mm_processor_kwargs, and keep its image token out of system and assistant messages.",
                field="messages",
            ) from error
        tokens = tensors.pop("input_ids")[0].tolist()
        tensors.pop("attention_mask", None)
        patches = sum(t.numel() for t in tensors.values() if t.is_floating_point()) / _PATCH_VALUES
        arrays = tuple(self._pack(name, tensor) for name, tensor in tensors.items())
        return tokens, Media(arrays, int(patches * self._patch_tokens))

    def _require(self) -> Any:
        if self._lack is not None:
            raise InvalidRequest(
                f"Images need the model's image processor, which cannot be loaded ({self._lack}). "
                "Install what it needs, or send text alone."
            )
        return self._processor

    def _pack(self, name: str, tensor: torch.Tensor) -> Array:
        tensor = tensor.to(self._dtype) if tensor.is_floating_point() else tensor
        data = tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        return Array(name, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), data)


class VisionPrompter(Prompter):
    """An image goes through ``prepare_chat`` as a secret word, which becomes a part just before rendering."""

    def __init__(self, tokenizer: Any, chat_template: str | None, processor: MultimodalProcessor) -> None:
        if processor.chat_template:  # it knows images, where the tokenizer's may not
            tokenizer.chat_template = processor.chat_template
        super().__init__(tokenizer, chat_template)
        self.processor = processor
        self.sees_images = processor.works
        self._file_tokens = functools.lru_cache(maxsize=1024)(self._count)
        self._word = secrets.token_hex(16)
        # As a processor does, where the template leaves the first token to the tokenizer.
        self._opening = [token for token in self._encoder.encode("")[:1] if token == tokenizer.bos_token_id]

    def prepare_with_images(
        self,
        messages: object,
        room: PromptRoom | None = None,
        mm_processor_kwargs: object = None,
        **template: Any,
    ) -> tuple[str, list[int], Turn, Media | None]:
        sources: list[object] = []

        def note(source: object) -> str:
            sources.append(source)
            return self._word

        options = self.processor.check(mm_processor_kwargs)
        messages = replace_images(messages, note)
        if not sources:
            text, tokens, turn = self.prepare_chat(messages, room, **template)
            return text, (tokens if tokens[:1] == self._opening else self._opening + tokens), turn, None
        turn = self._render_chat(messages, **template)[1]
        if room is not None:
            most = room.context if room.keep is None else max(room.context, _MAX_COUNTED_TOKENS)
            if self._encoder.surely_exceeds(turn.prompt, most):
                raise room.refusal()
        tokens, media = self.processor.process(turn.prompt, sources, options)
        return turn.prompt, tokens, turn, media

    def image_tokens(self, source: object) -> int:
        """What one image adds to a prompt. A chat asks again at every turn, so a file's count is kept."""
        if isinstance(source, Path) and os.path.isfile(source):
            return self._file_tokens(source, source.stat().st_mtime_ns)
        return self._count(source)

    def _count(self, source: object, version: object = None) -> int:
        contents = ([{"type": "image", "image": source}, "?"], "?")
        seen, blind = (self.prepare_with_images([{"role": "user", "content": c}])[1] for c in contents)
        return max(1, len(seen) - len(blind))

    def _render(self, conversation: list[Message], options: dict[str, Any]) -> str:
        has_images = [self._word in message["content"] for message in conversation]
        shaped = [
            self._with_image_parts(message) if has_image else message
            for message, has_image in zip(conversation, has_images, strict=True)
        ]
        rendered = super()._render(shaped, options)
        # The processor tokenises the text itself, and knows nothing of masks.
        return self._encoder.defuse(rendered) if any(has_images) else rendered

    def _with_image_parts(self, message: Message) -> Message:
        texts = [
            [{"type": "text", "text": text}] if text else [] for text in message["content"].split(self._word)
        ]
        rest = itertools.chain.from_iterable([{"type": "image"}, *parts] for parts in texts[1:])
        return {**message, "content": [*texts[0], *rest]}


def _template(name: str, hub_options: dict[str, Any]) -> Any:
    """The chat template of a processor that cannot be loaded."""
    try:
        return transformers.ProcessorMixin.get_processor_dict(name, **hub_options)[0].get("chat_template")
    except Exception:
        return None


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
