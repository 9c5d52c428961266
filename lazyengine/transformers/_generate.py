"""transformers' ``generate``, as a view of the engine's token stream.

All of it runs in the caller's thread, behind the engine. So no streamer or criterion holds up a step.
"""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import torch
from transformers.generation import GenerateDecoderOnlyOutput

from lazyengine.transformers._engine import ModelEngine
from lazyengine.transformers._inputs import PaddedInputs
from lazyengine.transformers._sequences import SequenceTable
from lazyengine.transformers._settings import GenerateSettings
from lazyengine.transformers._stopping import read_criteria
from lazyengine.validation import as_list


def generate(
    model: Any, engine: ModelEngine, inputs: Any, generation_config: Any, arguments: dict[str, Any]
) -> Any:
    streamer = arguments.pop("streamer", None)
    try:
        return _run(model, engine, inputs, generation_config, streamer, arguments)
    finally:
        # Also after an error, or its reader would wait for the rest of the lease.
        if streamer is not None:
            streamer.end()


def _run(
    model: Any,
    engine: ModelEngine,
    inputs: Any,
    generation_config: Any,
    streamer: Any,
    arguments: dict[str, Any],
) -> Any:
    given_criteria = as_list(arguments.pop("stopping_criteria", None) or [])
    tokenizer = arguments.pop("tokenizer", None)
    settings, model_inputs = GenerateSettings.read(model, generation_config, given_criteria, arguments)
    batch = PaddedInputs.read(inputs, model_inputs, settings, model.config)
    criteria = read_criteria(given_criteria, settings.config.stop_strings, tokenizer, batch.device)
    width = batch.ids.shape[1]
    params = settings.sampling_params(*batch.ids.shape)
    client = engine.client
    stream = client.open_tokens(batch.prompts(client), params, settings.fixed_tokens, engine.lora_request)
    table = SequenceTable(
        np.repeat(batch.ids, params[0].n, axis=0),
        room=min(settings.max_new_tokens(width), client.config.max_length),
        ends=settings.ends,
        pad=settings.pad,
        criteria=criteria,
        streamer=streamer,
    )
    with contextlib.closing(stream.chunks):
        for chunk in stream.chunks:
            table.add(chunk.index * params[0].n + chunk.completion_index, chunk.token_ids)
            if table.is_cut_short:
                break
    sequences = torch.from_numpy(table.finish()).to(batch.device)
    return GenerateDecoderOnlyOutput(sequences) if settings.config.return_dict_in_generate else sequences
