"""A transformers model in two parts: weights for the arena, and modules that hold none."""

from __future__ import annotations

import contextlib
import copy
import math
import tempfile
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from lazyengine.backends.fallback.merge import merge
from lazyengine.backends.fallback.spec import FallbackSpec
from lazyengine.backends.weightless import drop_values, named_tensors
from lazyengine.errors import InvalidRequest
from lazyengine.internals.state_dict import LazyTensor
from lazyengine.internals.transformers import build_uninitialized, rescale_rwkv_layers
from lazyengine.weights.checkpoint import ADAPTER_CONFIG, WRAPPERS, ModelSource, fetch_weights, read_json
from lazyengine.weights.layout import WeightSpec
from lazyengine.weights.lora import Adapter
from lazyengine.weights.quant.widen import list_fp8_tensors, widen

# All of a generation config that decides a model's inputs. Sampling and stopping are the engine's.
_INPUT_TOKENS = ("bos_token_id", "pad_token_id", "decoder_start_token_id")
# Dummy weights repeat a block of this many random values.
_NOISE = 1_000_003


def load_modules(spec: FallbackSpec, dtype: torch.dtype, dummy: bool, adapter: Adapter | None) -> Any:
    """The model on the CPU. With ``dummy`` its parameters are left unwritten, and so take no memory."""
    if dummy:
        module = build_uninitialized(spec.model_class, copy.deepcopy(spec.config), dtype)
        module.tie_weights()
    else:
        module = _read(spec, dtype)
    if adapter is not None:
        merge(module, adapter)
    module.eval().requires_grad_(False)
    rescale_rwkv_layers(module)  # now, or every worker's first pass would divide the shared weights again
    if spec.pooling is not None:
        module.config.get_text_config().use_cache = False
        return module
    tokens = {name: getattr(module.generation_config, name, None) for name in _INPUT_TOKENS}
    module.generation_config = transformers.GenerationConfig(**tokens, use_cache=True)
    return module


def _read(spec: FallbackSpec, dtype: torch.dtype) -> Any:
    with _checkpoint(spec, dtype) as (name, options):
        module, report = spec.model_class.from_pretrained(
            name,
            config=spec.config,
            dtype=dtype,
            key_mapping=dict.fromkeys(WRAPPERS, ""),
            use_kernels=False,  # they would be fetched and compiled in a lease
            output_loading_info=True,
            **options,
        )
    # BERT's pooler serves only its classifiers.
    unused = ("pooler.",) if spec.pooling is not None and spec.pooling.modes else ()
    # transformers would leave these random.
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith(unused)):
        raise InvalidRequest(
            f"The checkpoint lacks {missing[0]}, which its config.json calls for. Pass a complete one."
        )
    return module


@contextlib.contextmanager
def _checkpoint(spec: FallbackSpec, dtype: torch.dtype) -> Iterator[tuple[str | None, dict[str, Any]]]:
    """The name and the keywords with which ``from_pretrained`` gets plain weights, and no adapter."""
    source = spec.source
    if spec.fp8 is not None:
        tensors = list_fp8_tensors(source, spec.fp8)
        state = {name: LazyTensor(partial(widen, tensor, dtype)) for name, tensor in tensors.items()}
        yield None, {"state_dict": state, "generation_config": _input_tokens(source)}
        return
    if not source.find(ADAPTER_CONFIG):
        yield source.name, spec.hub_options
        return
    # transformers would add the adapter beside the weights, if PEFT is installed.
    fetch_weights(source)
    with tempfile.TemporaryDirectory() as links:
        for path in source.describe().iterdir():
            if path.name != ADAPTER_CONFIG:
                Path(links, path.name).symlink_to(path.absolute())
        yield links, spec.hub_options | {"subfolder": ""}


def _input_tokens(source: ModelSource) -> Any:
    """As a generation config. transformers reads the file only for a model that it loads by name."""
    if (path := source.find("generation_config.json")) is None:
        return None
    saved = read_json(path)
    return transformers.GenerationConfig(**{name: saved.get(name) for name in _INPUT_TOKENS})


def list_weights(module: Any, dummy: bool) -> list[WeightSpec]:
    """Each tensor once, flattened. When all of one has been copied to the arena, the module frees it."""
    weights = []
    for name, tensor in named_tensors(module):
        if not tensor.numel():
            continue
        is_random = dummy and isinstance(tensor, nn.Parameter)
        fill = partial(_randomize, name, tensor.ndim) if is_random else partial(_move, tensor, [])
        weights.append(WeightSpec(name, (tensor.numel(),), tensor.dtype, compute=fill))
        tensor.data = tensor.data.contiguous()
        if is_random:
            drop_values(tensor)
    return weights


def _move(tensor: Tensor, moved: list[int], out: Tensor, first: int) -> None:
    out.copy_(tensor.data.view(-1)[first : first + len(out)])
    moved.append(len(out))
    if sum(moved) == math.prod(tensor.shape):
        drop_values(tensor)


@cache
def _noise(dtype: torch.dtype) -> Tensor:
    return (torch.randn(_NOISE, generator=torch.Generator().manual_seed(0)) * 0.02).to(dtype)


def _randomize(name: str, dimensions: int, out: Tensor, first: int) -> None:
    if dimensions < 2:
        out.fill_(0 if name.endswith("bias") else 1)
    else:
        for part in out.split(_NOISE):
            part.copy_(_noise(out.dtype)[: len(part)])
