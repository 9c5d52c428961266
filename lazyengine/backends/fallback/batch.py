"""Sequences inside a transformers model, one pass at a time.

``generate`` prepares their inputs and their cache, as it would for its own loop, and then hands them over.
So whatever a model does to its positions, masks and state is done by its own code.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lazyengine.core.media import Media
from lazyengine.core.sequence import Sequence
from lazyengine.internals.transformers import next_inputs
from lazyengine.media.plain_arrays import as_tensor

Rows = list[list[int]]

# cuDNN plans anew for each length of the cache, which takes longer than the step.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def fast_attention() -> AbstractContextManager[None]:
    return sdpa_kernel(_ATTENTION)


class ModuleBatch:
    """The rows of one padded batch. ``prefill`` comes first. Logits are [rows, tokens kept, vocabulary].

    Attributes:
        decoded: [rows, vocabulary], from the latest ``decode`` if there was one.
        changing_inputs: The names of those that the latest pass replaced for the next.
    """

    _ids: Tensor

    def __init__(self, module: Any, device: str, replays: bool) -> None:
        self.module = module
        self._device = device
        self._replays = replays
        self._has_encoder = module.config.is_encoder_decoder
        self._inputs: dict[str, Any] = {}
        self.decoded: Tensor | None = None
        self.changing_inputs: set[str] = set()

    @property
    def length(self) -> int:
        """How many tokens of each row the decoder has read, padding included."""
        return self._ids.shape[1]

    def prefill(self, sequences: list[Sequence], every_token: bool) -> Tensor:
        prompts = [list(s.request.input_ids) for s in sequences]
        answers = [[*s.request.context, *s.answer] if self._has_encoder else s.answer for s in sequences]
        media = sequences[0].request.media
        if not self._replays:
            return self._start(prompts, answers, media, every_token)
        first = 1 if self._has_encoder else 0  # a decoder cannot start from nothing
        logits = self._start(prompts, [answers[0][:first]], media, every_token)
        for token in answers[0][first:]:
            logits = self.decode([token])
        return logits

    def decode(self, tokens: list[int]) -> Tensor:
        self._ids = torch.cat([self._ids, torch.tensor(tokens, device=self._device)[:, None]], dim=1)
        with fast_attention():
            logits = self._forward(next_sequence_length=1)
        self.decoded = logits[:, -1]
        return logits

    def prepare_decode(self) -> dict[str, Any]:
        """The model's arguments for one more ``decode``, whose tokens only hold a place."""
        ids = torch.cat([self._ids, self._ids[:, -1:]], dim=1)
        return dict(self.module.prepare_inputs_for_generation(ids, **self._inputs, next_sequence_length=1))

    def _start(self, prompts: Rows, answers: Rows, media: Media | None, every_token: bool) -> Tensor:
        if self._has_encoder:
            given = _pad(prompts, left=False)
            given["decoder_input_ids"] = torch.tensor(answers)
        else:
            given = _pad(
                [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)], left=True
            )
        if media is not None:
            given |= _media_inputs(media, 0 if self._has_encoder else len(answers[0]))
        given = {name: tensor.to(self._device) for name, tensor in given.items()}
        with fast_attention():
            self._ids, self._inputs = type(self.module).generate(
                self.module, **given, max_new_tokens=1, custom_generate=_hand_over
            )
            return self._forward(every_token, is_first_iteration=True)

    def _forward(self, every_token: bool = False, **options: Any) -> Tensor:
        module = self.module
        inputs = module.prepare_inputs_for_generation(self._ids, **self._inputs | options)
        if every_token and "logits_to_keep" in inputs:
            inputs["logits_to_keep"] = 0
        outputs = module(**inputs, return_dict=True)
        used = self._inputs
        self._inputs = next_inputs(module, outputs, dict(used), self._has_encoder)
        self.changing_inputs = {name for name, value in self._inputs.items() if value is not used.get(name)}
        return outputs.logits


def _hand_over(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> tuple[Tensor, dict[str, Any]]:
    """Takes the place of the decode loop in ``generate``, and returns the inputs that were prepared."""
    return input_ids, model_kwargs


def _pad(rows: Rows, left: bool) -> dict[str, Tensor]:
    width = max(map(len, rows))

    def pad(row: list[int]) -> list[int]:
        zeros = [0] * (width - len(row))
        return zeros + row if left else row + zeros

    return {
        "input_ids": torch.tensor([pad(row) for row in rows]),
        "attention_mask": torch.tensor([pad([1] * len(row)) for row in rows]),
    }


def _media_inputs(media: Media, generated: int) -> dict[str, Tensor]:
    """What the processor made of a prompt, continued for the tokens that have been ``generated`` since."""
    inputs = {}
    for array in media.arrays:
        name = array.name
        tensor = as_tensor(array)
        if name.endswith("token_type_ids"):  # 0 is text
            tensor = torch.nn.functional.pad(tensor, (0, generated))
        elif name in ("cross_attention_mask", "image_attention_mask"):  # repeat the last token's row
            tensor = torch.cat([tensor, *[tensor[:, -1:]] * generated], dim=1)
        inputs[name] = tensor
    return inputs


def warm_up(dtype: torch.dtype, device: str) -> None:
    """Start the libraries that every model uses, while the weights are still on their way."""
    x = torch.ones(1, 2, 16, 64, dtype=dtype, device=device)
    with fast_attention():
        x = torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
    x = torch.nn.functional.silu(torch.nn.functional.linear(x, x[0, 0])).float()
    torch.cat([x, x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1)])
