"""What an embedder or a reranker needs of the native backend. The device gives its last hidden state."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from lazyengine.errors import InvalidRequest
from lazyengine.models.hf_config import UnsupportedModel
from lazyengine.models.spec import ModelSpec
from lazyengine.models.weight_map import CLASSIFIER, EMBEDDING, HEAD
from lazyengine.weights.layout import check_shape
from lazyengine.weights.pooling_spec import PoolingSpec
from lazyengine.weights.tensors import TensorOnDisk


def as_language_model(name: str, hf_config: dict[str, Any], pooling: PoolingSpec) -> dict[str, Any]:
    """The config of the language model that it was made from, which has the same layers."""
    if not pooling.needs_last_token_only:
        raise UnsupportedModel(f"{name} pools more than its last token")
    suffix = "ForSequenceClassification" if pooling.classifies else "Model"
    architectures = [
        each.removesuffix(suffix).removesuffix("Text") + "ForCausalLM" if each.endswith(suffix) else each
        for each in hf_config.get("architectures") or ()
    ]
    return hf_config | {"architectures": architectures}


def with_pad_token(pooling: PoolingSpec, hf_config: dict[str, Any]) -> PoolingSpec:
    """transformers' classifiers read the last token that is no padding, even in a text of its own."""
    text = hf_config.get("text_config") or hf_config
    return replace(pooling, pad_token=text.get("pad_token_id")) if pooling.classifies else pooling


def score_logits(
    pooling: PoolingSpec, spec: ModelSpec, tensors: dict[str, TensorOnDisk] | None
) -> Callable[[np.ndarray], np.ndarray] | None:
    """From hidden states to the one or two logits that a score needs. It is None for an embedder."""
    if pooling.modes:
        return None
    if max(pooling.score_tokens, default=0) >= spec.vocabulary:
        raise InvalidRequest("The model's LogitScore names a token that it lacks. Save the model again.")
    if tensors is None:
        rows = torch.full((len(pooling.score_tokens) or 1, spec.hidden), 1 / spec.hidden)
    elif pooling.classifies:
        rows = check_shape(tensors, CLASSIFIER, (1, spec.hidden)).read()
    else:
        table = check_shape(tensors, EMBEDDING if spec.tied else HEAD, (spec.vocabulary, spec.hidden))
        rows = torch.cat([table.read_rows(range(t, t + 1), torch.float32) for t in pooling.score_tokens])
    weight = rows.float().numpy().T
    cap = spec.logit_softcap if pooling.score_tokens else 0
    return lambda hidden: cap * np.tanh(hidden @ weight / cap) if cap else hidden @ weight
