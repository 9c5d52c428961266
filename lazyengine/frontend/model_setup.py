"""The steps that come before a model's weights are read, for ``LLM`` and for a preview of one."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any, NamedTuple

from lazyengine.backends.base import Backend
from lazyengine.engine.config import EngineConfig
from lazyengine.frontend import engine_args, zerogpu_fit
from lazyengine.frontend.generation_config import GenerationDefaults, read_decoder_start
from lazyengine.host.zerogpu import on_zerogpu
from lazyengine.text.prompts import Prompter, load_tokenizer
from lazyengine.weights.checkpoint import ModelSource, read_json

logger = logging.getLogger("lazyengine")


class TextSide(NamedTuple):
    """An engine without a tokenizer has no prompter either."""

    tokenizer: Any
    prompter: Prompter | None
    defaults: GenerationDefaults


def require_zerogpu_fit(
    backend: Backend, config: EngineConfig, dtype: object = "auto", size: str | None = None
) -> EngineConfig:
    """On ZeroGPU, refuse a model that is too big for its GPU. ``dtype`` and ``size`` are ``LLM``'s.

    It returns the config to go on with, which lacks the default draft head if that has no room.
    """
    if not on_zerogpu() or config.capability not in (zerogpu_fit.CAPABILITY, None):  # None if simulated
        return config
    hf_config = backend.source.read_config()
    there = engine_args.choose_dtype(dtype, hf_config, zerogpu_fit.CAPABILITY, backend.traits.runs_kernels)
    wanted = zerogpu_fit.ZeroGpuFit.of(backend, config, there, size or zerogpu_fit.size_in_app())
    fit = wanted.settled()
    if fit is not wanted:
        logger.warning(
            "With its MTP head, %s has room for only %s tokens of context on ZeroGPU's %s GPU. It goes on "
            "without drafts; speculative_config=None says so in advance.",
            backend.source.name,
            f"{wanted.tokens():,}",
            fit.size,
        )
    fit.require()
    return replace(config, speculation=fit.config.speculation)


def read_text_side(
    backend: Backend,
    config: EngineConfig,
    home: ModelSource | None,
    trust_remote_code: bool = False,
    chat_template: str | None = None,
    mm_processor_kwargs: object = None,
) -> TextSide:
    """``home`` has the tokenizer, unless it is None."""
    tokenizer = prompter = None
    if home is not None:
        tokenizer = load_tokenizer(
            home.name,
            revision=home.revision,
            subfolder=home.subfolder,
            token=home.token,
            trust_remote_code=trust_remote_code,
        )
        prompter = backend.prompter(config, tokenizer, chat_template, mm_processor_kwargs)
    source = backend.source
    traits = backend.traits
    path = source.describe() / "generation_config.json"
    saved = read_json(path) if path.exists() else {}
    hf_config = source.read_config()
    defaults = GenerationDefaults.read(
        backend.generation_config(saved), hf_config, tokenizer, traits.vocabulary
    )
    if traits.has_encoder and traits.generates:
        defaults = replace(defaults, decoder_start=read_decoder_start(saved, hf_config))
    return TextSide(tokenizer, prompter, defaults)
