"""Runs a model's processor on a whole prompt, as transformers' modules expect."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers

from lazyengine.core.media import Media
from lazyengine.errors import InvalidRequest
from lazyengine.media.plain_arrays import count_patches, pack
from lazyengine.media.processor import ImageProcessor, ImagePrompt

# A processor tokenises all of a text at once, in memory that grows with it. Beside images, a text is refused
# far past this many tokens, or the context if that is more, even if its tokens are only to be counted.
_MAX_COUNTED_TOKENS = 524_288


class WholeProcessor(ImageProcessor):
    """``patch_tokens`` is how many tokens of a prompt cost as much as a patch of an image.

    ``placeholder`` is the token that embeddings take the place of, if the model has one that it can generate.
    """

    def __init__(
        self,
        name: str,
        hub_options: dict[str, Any],
        dtype: torch.dtype,
        patch_tokens: float,
        placeholder: int | None,
    ) -> None:
        super().__init__(name, hub_options, partial(_load, name, hub_options))
        self._dtype = dtype
        self._patch_tokens = patch_tokens
        self._placeholders = frozenset(() if placeholder is None else [placeholder])
        self._markers: set[str] = set()
        tokenizer = getattr(self._processor, "tokenizer", None)
        if (token := getattr(tokenizer, "added_tokens_decoder", {}).get(placeholder)) is not None:
            self._markers = {str(token), self.marker or str(token)}  # Gemma 3's differ

    def process(self, given: ImagePrompt) -> tuple[list[int], Media]:
        self.require()
        if not isinstance(given.prompt, str):
            raise InvalidRequest(
                "On transformers' modules, images cannot go with prompt_token_ids. Pass the prompt's text.",
                field=given.field,
            )
        text = given.encoder.defuse(given.prompt)  # the processor tokenises it, and knows nothing of masks
        if (room := given.room) is not None:
            most = room.context if room.keep is None else max(room.context, _MAX_COUNTED_TOKENS)
            if given.encoder.surely_exceeds(text, most):
                raise room.refusal()
        self._check_markers(given, text)
        with self._turn_for(given, given.images):
            return self._process(given, text)

    def adopt(self, tokens: list[int], arrays: Mapping[str, np.ndarray]) -> Media:
        packed = tuple(pack(name, each, self._dtype) for name, each in arrays.items() if each is not None)
        cost = int(count_patches(packed) * self._patch_tokens)
        return Media(cost, packed, placeholders=self._placeholders)

    def _check_markers(self, given: ImagePrompt, text: str) -> None:
        """Not every processor minds one too many, and the model would fail on it in the lease."""
        if (count := sum(map(text.count, self._markers))) > len(given.images):
            raise InvalidRequest(
                f"The prompt holds {count} image tokens, for {len(given.images)} images in {given.field}. "
                f"Keep {' and '.join(sorted(self._markers))} out of system and assistant messages.",
                field=given.field,
            )

    def _process(self, given: ImagePrompt, text: str) -> tuple[list[int], Media]:
        processor = self.require()
        images = [image.open() for image in given.images]
        options = given.options
        if (bos := processor.tokenizer.bos_token) and text.startswith(bos):
            options = {**options, "add_special_tokens": False}
        try:
            inputs = processor(text=[text], images=[images], return_tensors="pt", **options)
            tokens = inputs.pop("input_ids")[0].tolist()
            inputs.pop("attention_mask", None)
            return tokens, self.adopt(tokens, inputs)
        except Exception as error:
            raise given.failure(error) from error


def _load(name: str, hub_options: dict[str, Any]) -> Any:
    processor = transformers.AutoProcessor.from_pretrained(name, **hub_options)
    if not hasattr(processor, "image_processor"):
        raise FileNotFoundError("the model's files hold none")
    return processor
