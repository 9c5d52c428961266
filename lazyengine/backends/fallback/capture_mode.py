"""The torch calls that are made in another way while a model's step is captured."""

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
        if function is scaled_dot_product_attention:
            return self._attention(*args, **kwargs)
        if function is torch.tensor and len(args) == 1 and isinstance(args[0], int | float):
            return torch.full((), args[0], **kwargs)  # a graph cannot copy the number from the host
        return function(*args, **kwargs)

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        *more: Any,
        **named: Any,
    ) -> Tensor:
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = self._as_additive(attn_mask, query.dtype)
        return scaled_dot_product_attention(query, key, value, attn_mask, *more, **named)

    def _as_additive(self, mask: Tensor, dtype: torch.dtype) -> Tensor:
        """torch would convert the same mask again in every layer, with three kernels."""
        for earlier, additive in self._additive:
            if earlier.is_set_to(mask) and additive.dtype == dtype:
                return additive
        additive = torch.full(mask.shape, -torch.inf, dtype=dtype, device=mask.device).masked_fill_(mask, 0)
        self._additive.append((mask, additive))
        return additive
