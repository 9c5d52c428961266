"""What ``LLM(model)`` would be and would need, from the model's small files. It reads no weights."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace
from typing import Any

from lazyengine.backends.selection import choose_backend
from lazyengine.engine.config import EngineConfig
from lazyengine.errors import InvalidRequest
from lazyengine.frontend import engine_args, speculative_args
from lazyengine.frontend.model_setup import read_text_side, require_zerogpu_fit
from lazyengine.host.gpu import expected_capability
from lazyengine.text.prompts import Prompter
from lazyengine.weights.checkpoint import MTP_PREFIXES, ModelSource, fetch_weights, read_json
from lazyengine.weights.lora import find_adapter, find_tokenizer
from lazyengine.weights.pooling_spec import read_pooling
from lazyengine.weights.tensors import read_tensors

_SHARD_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class ModelFacts:
    """What a page needs to know of a model in order to lay out its controls."""

    max_length: int
    sampling_defaults: dict[str, Any]
    sees_images: bool
    reasons: bool

    @classmethod
    def of(cls, max_length: int, sampling_defaults: dict[str, Any], prompter: Prompter | None) -> ModelFacts:
        if prompter is None:
            return cls(max_length, sampling_defaults, sees_images=False, reasons=False)
        return cls(max_length, sampling_defaults, prompter.sees_images, prompter.dialect().reasons)


@dataclass(frozen=True)
class ModelPreview:
    """``source`` has the weights: for an adapter, it is the base model."""

    facts: ModelFacts
    source: ModelSource
    weight_bytes: int

    @classmethod
    def of(cls, model: ModelSource) -> ModelPreview:
        """Raises what ``LLM`` would raise before it fetches the weights, or if the model cannot generate."""
        capability = expected_capability()
        source, lora = find_adapter(model, None)
        hf_config = source.read_config()
        pooling = read_pooling(source, lora)
        if pooling is not None and not pooling.generates:
            raise InvalidRequest(
                f"{model.name} can {pooling.task}, and cannot generate. Use a model that generates text.",
                field="model",
            )
        backend = choose_backend("auto", source, hf_config, lora, False, max_model_len=None, pooling=pooling)
        speculation = speculative_args.read_config("auto", False)
        config = EngineConfig(
            engine_args.choose_dtype("auto", hf_config, capability),
            backend.traits.max_positions,
            capability,
            target=None,
            speculation=speculation and backend.speculate(speculation),
        )
        config = require_zerogpu_fit(backend, config)
        _, prompter, defaults = read_text_side(backend, config, find_tokenizer(source, lora))
        facts = ModelFacts.of(config.max_length, defaults.sampling, prompter)
        return cls(facts, source, backend.footprint(config).weight_bytes)


class WeightsDownload:
    """Brings a model's weights to the disk, while other threads may ask how far it has come.

    Attributes:
        total_bytes: None unless the model has an index that states it.
    """

    def __init__(self, source: ModelSource) -> None:
        self._source = replace(source)  # asks the Hub anew, which may have given no answer before
        self._folder = self._source.describe()
        self.total_bytes: int | None = None
        match read_json(index) if (index := self._source.find(_SHARD_INDEX)) else None:
            case {"metadata": {"total_size": int(size) | float(size)}} if size > 0:
                self.total_bytes = int(size)

    def run(self) -> None:
        """Raises ``InvalidRequest`` if a file cannot be had, or is not whole. It skips an MTP head."""
        for file in fetch_weights(self._source, needless=MTP_PREFIXES)[0]:
            if file.suffix == ".safetensors":  # a pickle can be checked only by loading it
                read_tensors(file)

    def done_bytes(self) -> int:
        """The Hub's client has no callback for this, so it is read from the cache's folders."""
        files = [*self._folder.glob("*.safetensors"), *self._folder.glob("*.bin")]
        if not self._source.is_local:
            files += self._folder.parent.parent.glob("blobs/*.incomplete")
        done = 0
        for file in files:
            with contextlib.suppress(OSError):  # it has been finished and moved
                done += file.stat().st_size
        return min(done, self.total_bytes or done)
