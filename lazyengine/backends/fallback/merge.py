"""Merges an adapter into transformers' modules."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lazyengine.models.weight_map import plain_name
from lazyengine.weights.changes import Change
from lazyengine.weights.lora import Adapter
from lazyengine.weights.merge_plan import ModelOutline, plan_merge
from lazyengine.weights.tensors import TensorInMemory


def outline(module: Any) -> ModelOutline:
    """The module may be on the meta device."""
    state = module.state_dict(keep_vars=True)
    plain = {plain_name(name): tensor for name, tensor in state.items()}

    def names_in(part: nn.Module | None) -> tuple[str, ...]:
        own = {id(tensor) for tensor in part.parameters()} if part is not None else set()
        return tuple(name for name, tensor in plain.items() if id(tensor) in own)

    def is_transposed(name: str) -> bool:
        part = module.get_submodule(name.rpartition(".")[0])
        return isinstance(part, Conv1D) or (state[name].ndim == 3 and getattr(part, "is_transposed", False))

    shared = names_in(module.get_input_embeddings())
    tables = tuple(dict.fromkeys(shared + names_in(module.get_output_embeddings())))
    is_tied = getattr(module.config, "tie_word_embeddings", False)
    tied = tuple(name for name in tables if name.endswith("weight")) if is_tied else shared
    return ModelOutline(
        {name: tuple(tensor.shape) for name, tensor in plain.items()},
        plain_name,
        tables,
        tied,
        held_apart=tied != shared,
        transposed=frozenset(plain_name(name) for name in state if is_transposed(name)),
    )


def merge(module: Any, adapter: Adapter) -> None:
    """Each changed tensor is made anew, so that tied tables part ways unless they end up equal."""
    model = outline(module)
    changes, vocabulary = plan_merge(adapter, model)
    if vocabulary is not None:
        module.resize_token_embeddings(vocabulary, mean_resizing=False)
    tables: list[Tensor] = []
    for path in list(module.state_dict()):
        if (name := plain_name(path)) not in changes:
            continue
        owner, _, attribute = path.rpartition(".")
        part = module.get_submodule(owner)
        merged = _merged(getattr(part, attribute), changes[name])
        if name in model.tied:
            merged = next((table for table in tables if torch.equal(table, merged)), merged)
            tables.append(merged)
        setattr(part, attribute, merged)


def _merged(base: Tensor, change: Change) -> Tensor:
    result = change.over(TensorInMemory.of(base))
    values = torch.empty(result.height, *result.row_shape, dtype=base.dtype)
    for rows in result.pieces():
        result.read_into(values[rows.start : rows.stop], rows.start)
    values = values.view(result.shape)
    return nn.Parameter(values, requires_grad=False) if isinstance(base, nn.Parameter) else values
