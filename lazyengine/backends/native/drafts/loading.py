"""Finds a draft head: its description, how it is quantised, and its tensors."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch

from lazyengine.core.speculation import Speculation
from lazyengine.engine.config import EngineConfig
from lazyengine.errors import InvalidRequest
from lazyengine.models.draft.spec import DraftHeadSpec, describe_assistant, describe_mtp, why_no_mtp
from lazyengine.models.draft.weight_map import ORDERING, PART_PREFIX, list_head_weights
from lazyengine.models.quantization import as_stored, by_preset, with_small_head
from lazyengine.models.spec import ModelSpec
from lazyengine.models.weight_map import EMBEDDING, HEAD, standardise
from lazyengine.weights.checkpoint import (
    MTP_PREFIXES,
    ModelSource,
    fetch_weights,
    list_tensors,
    quantization_settings,
)
from lazyengine.weights.layout import WeightLayout, check_tensors
from lazyengine.weights.quant.assemble import CheckpointFormat
from lazyengine.weights.quant.qweight import QuantizedTensor
from lazyengine.weights.tensors import TensorInMemory, TensorOnDisk, read_tensors

Tensors = dict[str, TensorOnDisk]


@dataclass(frozen=True)
class HeadSource:
    """A head as its config describes it. An ``assistant`` has files of its own."""

    spec: DraftHeadSpec
    assistant: ModelSource | None = None

    @classmethod
    def of(
        cls, speculation: Speculation, source: ModelSource, settings: dict[str, Any], target: ModelSpec
    ) -> HeadSource:
        """For an MTP head, it raises ``InvalidRequest`` with the bare reason."""
        if speculation.model is None:
            if (reason := why_no_mtp(settings)) is not None:
                raise InvalidRequest(reason)
            return cls(describe_mtp(target))
        assistant = ModelSource.of(
            speculation.model, speculation.revision, source.token, "speculative_config"
        )
        own = assistant.read_config()
        if quantization_settings(own):
            raise InvalidRequest(
                f"The draft model {assistant.name} is quantised. Name the original, which suits a quantised "
                "model too.",
                field="speculative_config",
            )
        return cls(
            describe_assistant(assistant.name, own, source.name, settings["model_type"], target), assistant
        )

    def quantized(self, config: EngineConfig, preset: str | None, may_copy: bool = True) -> DraftHeadSpec:
        """Most of a draft's bytes are the output head, so kernels in 16 bits get a copy in 4.

        That can only change which drafts are made. ``may_copy`` is false if the original is not at hand.
        """
        spec = self.spec
        model = spec.model
        if preset is not None and spec.is_mtp:
            model = by_preset(model, preset)
        if may_copy and config.target is not None and config.dtype != torch.float32 and not spec.centroids:
            model = with_small_head(model)
            if "head" in model.packings:
                return replace(spec, model=model, shares_output=False)
        return replace(spec, model=model)

    def load(
        self,
        config: EngineConfig,
        preset: str | None,
        target: ModelSpec,
        of_target: Tensors,
        source: ModelSource,
        quantized: CheckpointFormat | None,
    ) -> tuple[DraftHeadSpec, Tensors]:
        """``of_target`` are the decoder's tensors, which are from ``source``."""
        if self.assistant is not None:
            tensors = standardise(self.spec.model, _assistant_tensors(self.assistant))
            spec = self.quantized(config, preset)
        else:
            tensors = standardise(self.spec.model, _mtp_tensors(list_tensors(source), quantized))
            output = of_target[HEAD if HEAD in of_target else EMBEDDING]
            found = (
                self.spec
                if quantized is None
                else replace(self.spec, model=as_stored(self.spec.model, tensors))
            )
            spec = HeadSource(found).quantized(
                config, preset, may_copy=not isinstance(output, QuantizedTensor)
            )
            tensors[HEAD] = output
        tensors = {PART_PREFIX + name: tensor for name, tensor in tensors.items()}
        check_tensors(WeightLayout(list_head_weights(spec, target, config.dtype)), tensors)
        return spec, tensors


def _mtp_tensors(stored: Tensors, quantized: CheckpointFormat | None) -> Tensors:
    """Under the names of a model with that one layer."""
    own = {
        "model." + name.partition("mtp.")[2]: tensor
        for name, tensor in stored.items()
        if name.startswith(MTP_PREFIXES)
    }
    if not own:
        raise InvalidRequest("its checkpoint lacks the tensors, as a fine-tune that transformers saved does")
    return own if quantized is None else quantized.assemble(own, runs=lambda module: True)


def _assistant_tensors(source: ModelSource) -> Tensors:
    tensors = list_tensors(source)
    if EMBEDDING in tensors:
        tensors.setdefault(HEAD, tensors[EMBEDDING])
    for file in fetch_weights(source)[0]:
        if (ordering := read_tensors(file).get(ORDERING)) is None:
            continue
        tokens = ordering.read().long()
        if not torch.equal(tokens.sort().values, torch.arange(len(tokens))):
            raise InvalidRequest(
                f"{ORDERING} of {source.name} does not list each token once. Download it again."
            )
        tensors[ORDERING] = TensorInMemory.of(tokens)
    return tensors
