"""Sequences inside a transformers model, one pass at a time.

``generate`` prepares their inputs and their cache, as it would for its own loop, and then hands them over.
So whatever a model does to its positions, masks and state is done by its own code.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lazyengine.core.request import Media
from lazyengine.core.sequence import Sequence

# cuDNN plans anew for each length of the cache, which takes longer than the step.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Batch:
    """The rows of one cohort. ``prefill`` comes first. Logits are [rows, tokens kept, vocabulary]."""

    def __init__(self, module: Any, device: str) -> None:
        self._module, self._device = module, device
        self._inputs: dict[str, Any] = {}

    def prefill(self, sequences: list[Sequence], every_token: bool) -> Tensor:
        given = self._for_encoder(sequences) if self._has_encoder else self._padded(sequences)
        if (media := sequences[0].request.media) is not None:
            given |= _media_inputs(media, len(sequences[0].tokens) - sequences[0].request.prompt_length)
        given = {name: tensor.to(self._device) for name, tensor in given.items()}
        with sdpa_kernel(_ATTENTION):
            self._ids, self._inputs = type(self._module).generate(
                self._module, **given, max_new_tokens=1, custom_generate=_hand_over
            )
            whole = {"logits_to_keep": 0} if every_token and "logits_to_keep" in self._inputs else {}
            return self._pass(is_first_iteration=True, **whole)

    def decode(self, tokens: list[int]) -> Tensor:
        self._ids = torch.cat([self._ids, torch.tensor(tokens, device=self._device)[:, None]], dim=1)
        with sdpa_kernel(_ATTENTION):
            return self._pass(next_sequence_length=1)

    @property
    def _has_encoder(self) -> bool:
        return self._module.config.is_encoder_decoder

    def _pass(self, **options: Any) -> Tensor:
        module = self._module
        inputs = module.prepare_inputs_for_generation(self._ids, **self._inputs | options)
        outputs = module(**inputs, return_dict=True)
        self._inputs = module._update_model_kwargs_for_generation(
            outputs, self._inputs, is_encoder_decoder=self._has_encoder
        )
        return outputs.logits

    def _padded(self, sequences: list[Sequence]) -> dict[str, Tensor]:
        return _pad([sequence.tokens for sequence in sequences], left=True)

    def _for_encoder(self, sequences: list[Sequence]) -> dict[str, Tensor]:
        """The prompts go to the encoder, and the answers so far to the decoder."""
        tokens = self._module.generation_config
        start = (
            tokens.bos_token_id if tokens.decoder_start_token_id is None else tokens.decoder_start_token_id
        )
        opening = [start] if tokens.forced_bos_token_id is None else [start, tokens.forced_bos_token_id]
        answers = [opening + s.tokens[s.request.prompt_length :] for s in sequences]
        prompts = _pad([s.tokens[: s.request.prompt_length] for s in sequences], left=False)
        return {**prompts, "decoder_input_ids": torch.tensor(answers)}


def _hand_over(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> tuple[Tensor, dict[str, Any]]:
    return input_ids, model_kwargs


def _pad(rows: list[list[int]], left: bool) -> dict[str, Tensor]:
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
    for name, dtype, shape, data in media.arrays:
        tensor = torch.frombuffer(bytearray(data), dtype=getattr(torch, dtype)).view(shape)
        if name.endswith("token_type_ids"):  # 0 is text
            tensor = torch.nn.functional.pad(tensor, (0, generated))
        elif name in ("cross_attention_mask", "image_attention_mask"):  # they see what the last token saw
            tensor = torch.cat([tensor, *[tensor[:, -1:]] * generated], dim=1)
        inputs[name] = tensor
    return inputs


def warm_up(dtype: torch.dtype, device: str) -> None:
    """Start the libraries that every model uses, while the weights are still on their way."""
    x = torch.ones(1, 2, 16, 64, dtype=dtype, device=device)
    with sdpa_kernel(_ATTENTION):
        x = torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
    x = torch.nn.functional.silu(torch.nn.functional.linear(x, x[0, 0])).float()
    torch.cat([x, x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1)])
