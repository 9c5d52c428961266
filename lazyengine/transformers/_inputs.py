"""A tokenizer's or a processor's padded batch, on any device, as the engine's prompts."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lazyengine.errors import InvalidRequest
from lazyengine.frontend.engine_client import EngineClient
from lazyengine.frontend.prompt_reader import Prompt
from lazyengine.media.batches import is_per_token, split_batch
from lazyengine.transformers._loading import sees_images
from lazyengine.transformers._settings import HONOURED, OTHERS, GenerateSettings
from lazyengine.validation import wrong_value

# The names under which processors describe images.
_OF_IMAGES = re.compile(r"(?!.*video).*(pixel|image|patch|aspect_ratio|spatial_shapes).*")


@dataclass(frozen=True)
class PaddedInputs:
    """``ids`` and ``mask`` are [rows, width]. ``arrays`` are the rest of a processor's outputs."""

    ids: np.ndarray
    mask: np.ndarray
    arrays: dict[str, np.ndarray]
    image_token: int | None
    device: Any

    @classmethod
    def read(
        cls, inputs: Any, named: dict[str, Any], settings: GenerateSettings, config: Any
    ) -> PaddedInputs:
        """``inputs`` is ``generate``'s first argument, and ``named`` its keywords that are no settings."""
        named = {name: value for name, value in named.items() if value is not None}
        input_ids = named.pop("input_ids", None)
        attention_mask = named.pop("attention_mask", None)
        arrays = {}
        for name, value in named.items():
            if np.isscalar(value) or not (_OF_IMAGES.fullmatch(name) or is_per_token(name)):
                OTHERS.check(name, value, HONOURED)
            elif sees_images(config):
                arrays[name] = _on_host(value)
            else:
                raise InvalidRequest(
                    f"{name} is set, but this model reads only text. Leave it out.", field=name
                )
        given = _choose_ids(inputs, input_ids, settings.config.bos_token_id)
        ids = _on_host(given)
        mask = _read_mask(attention_mask, ids, settings)
        return cls(ids, mask, arrays, getattr(config, "image_token_id", None), given.device)

    def prompts(self, client: EngineClient) -> Iterator[Prompt]:
        """Each row without its padding."""
        rows = split_batch(self.ids, self.mask, self.arrays, self.image_token)
        for tokens, arrays in rows:
            yield Prompt(None, tokens, media=client.adopt_images(tokens, arrays) if arrays else None)


def _choose_ids(inputs: Any, input_ids: Any, bos: int | None) -> torch.Tensor:
    if inputs is not None and input_ids is not None:
        raise InvalidRequest("generate() was given both inputs and input_ids. Pass one.", field="inputs")
    given = input_ids if inputs is None else inputs
    if given is None and bos is not None:
        return torch.tensor([[bos]], device="cpu")
    if (
        not isinstance(given, torch.Tensor)
        or given.ndim != 2
        or given.is_floating_point()
        or not given.numel()
    ):
        raise wrong_value(
            "input_ids",
            given,
            'Pass a [batch, length] tensor, as in generate(**tokenizer(text, return_tensors="pt")).',
        )
    return given


def _read_mask(given: Any, ids: np.ndarray, settings: GenerateSettings) -> np.ndarray:
    """Without one, the pad token is masked, unless it is also an end token."""
    if given is not None:
        mask = _on_host(given) != 0
    elif settings.pad is None or settings.pad in settings.ends:
        mask = np.ones(ids.shape, bool)
    else:
        mask = ids != settings.pad
    if mask.shape != ids.shape:
        raise InvalidRequest(
            f"attention_mask has the shape {mask.shape}, and input_ids {ids.shape}. Pass the two that belong "
            "together.",
            field="attention_mask",
        )
    if not mask[:, -1].all():
        raise InvalidRequest(
            'A prompt ends in padding, which its answer would continue. Set tokenizer.padding_side = "left". '
            "If its last token is no padding, pass attention_mask.",
            field="attention_mask",
        )
    return mask


def _on_host(values: Any) -> np.ndarray:
    """The copy comes first, since a cast on the GPU would be a fresh worker's first use of that op."""
    if not isinstance(values, torch.Tensor):
        return np.asarray(values)
    tensor = values.detach().cpu()
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy()
