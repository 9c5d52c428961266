"""Chooses a model's backend."""

from __future__ import annotations

import logging
from typing import Any

from lazyengine.backends.base import Backend
from lazyengine.backends.fallback.backend import FallbackBackend
from lazyengine.backends.native.backend import NativeBackend
from lazyengine.models.hf_config import UnsupportedModel
from lazyengine.validation import one_of
from lazyengine.weights.checkpoint import ModelSource

logger = logging.getLogger("lazyengine")


def choose_backend(
    model_impl: object, source: ModelSource, hf_config: dict[str, Any], trust: bool, max_model_len: object
) -> Backend:
    """With "auto", the native backend if it can run the model. ``trust`` is ``trust_remote_code``."""
    wanted = one_of("model_impl", model_impl or "auto", "auto", "native", "transformers")
    if wanted == "transformers":
        return FallbackBackend(source, hf_config, trust, max_model_len)
    try:
        return NativeBackend(source, hf_config)
    except UnsupportedModel as unsupported:
        reason = unsupported.reason
        if wanted == "native":
            raise UnsupportedModel(reason, f'{unsupported.remedy} Or pass model_impl="auto".') from None
    backend = FallbackBackend(source, hf_config, trust, max_model_len)
    logger.warning("%s. It runs on transformers' modules, the slower path, with no prefix cache.", reason)
    return backend
