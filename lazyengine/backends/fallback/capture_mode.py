"""The torch calls that are made in another way while a model's decode step is captured."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode


class CaptureMode(TorchFunctionMode):
    """For one step. It holds only in the thread that enters it."""

    def __init__(self) -> None:
        super().__init__()
        self._additive: list[tuple[Tensor, Tensor]] = []  # each boolean mask, and what it became

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is scaled_dot_product_attention and _is_plain_and_masked(args, kwargs):
            return self._attend(*args, mask=kwargs["attn_mask"], scale=kwargs.get("scale"))
        if function is torch.tensor and len(args) == 1 and isinstance(args[0], int | float):
            return torch.full((), args[0], **kwargs)  # a graph cannot copy the number from the host
        return function(*args, **kwargs)

    def _attend(self, *inputs: Tensor, mask: Tensor, scale: float | None) -> Tensor:
        """By two matmuls. With a mask, torch's kernel reads all of a head's keys on one multiprocessor.

        On an H100 that took OLMo 2 1B from 128 tokens/s to 294 after 8,000 tokens.
        """
        query, key, value = (each.flatten(0, 1) for each in inputs)
        rows_and_heads = inputs[0].shape[:2]
        if query.dtype == torch.float32:
            scores = torch.bmm(query, key.mT)
        else:
            scores = torch.bmm(query, key.mT, out_dtype=torch.float32)
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        scores = torch.add(self._as_additive(mask), scores.unflatten(0, rows_and_heads), alpha=scale)
        weights = scores.softmax(-1).to(value.dtype).flatten(0, 1)
        return torch.bmm(weights, value).unflatten(0, rows_and_heads)

    def _as_additive(self, mask: Tensor) -> Tensor:
        """Most layers have the same."""
        if mask.dtype != torch.bool:
            return mask
        for earlier, additive in self._additive:
            if earlier.is_set_to(mask):
                return additive
        additive = torch.full_like(mask, -torch.inf, dtype=torch.float32).masked_fill_(mask, 0)
        self._additive.append((mask, additive))
        return additive


def _is_plain_and_masked(args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> bool:
    if (
        len(args) != 3
        or kwargs.get("attn_mask") is None
        or kwargs.get("dropout_p")
        or kwargs.get("is_causal")
    ):
        return False
    return all(each.ndim == 4 and each.shape[:2] == args[0].shape[:2] for each in args)
