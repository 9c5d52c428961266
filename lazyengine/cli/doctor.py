"""What this machine offers and what a model would need of it. It starts no CUDA, and reads no weights."""

from __future__ import annotations

import platform
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from lazyengine.backends.base import Backend
from lazyengine.backends.loading import place_on_host
from lazyengine.cli.model_needs import default_engine, find_source, fit_on_zerogpu
from lazyengine.engine.config import EngineConfig
from lazyengine.errors import LazyEngineError
from lazyengine.frontend import engine_args
from lazyengine.frontend.zerogpu_fit import SIZE_BYTES
from lazyengine.host.arena import HUGE_PAGE, Arena
from lazyengine.host.gpu import Card, expected_capability, probe_card
from lazyengine.host.memory import available_bytes, usable_cores
from lazyengine.host.zerogpu import on_zerogpu
from lazyengine.internals.names import version
from lazyengine.weights.checkpoint import ModelSource, quantization_settings

_PACKAGES = ("lazyengine", "torch", "triton", "transformers", "spaces", "gradio")

Rows = Iterator[tuple[str, str]]


def report(model: str | None, quantization: str | None = None, size: str | None = None) -> str:
    """A table for a bug report. What fails is a row of it too.

    With a ``size``, and always on ZeroGPU, the model is judged for ZeroGPU's GPU and not for this machine's.
    """
    rows = list(_versions())
    try:
        card = _card()
        rows += _machine(card)
        # Row by row, so that an error keeps the earlier ones.
        if model is not None and (size or on_zerogpu()):
            rows.extend(_model_on_zerogpu(find_source(model), quantization, size or "large"))
        elif model is not None:
            rows.extend(_model_here(find_source(model), quantization, card))
    except LazyEngineError as error:
        rows.append(("Problem", str(error)))
    return as_table(rows)


def as_table(rows: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"{label:<14}{text}" for label, text in rows)


def _versions() -> Rows:
    yield "System", f"{platform.platform()}, Python {platform.python_version()}"
    for name in _PACKAGES:
        yield name, version(name, "not installed as a package")


def _card() -> Card | None:
    if (capability := expected_capability()) is None:
        return None
    if on_zerogpu():
        return Card("ZeroGPU", capability, 0, SIZE_BYTES["large"], SIZE_BYTES["large"])
    return probe_card(measure_free=True)


def _machine(card: Card | None) -> Rows:
    free = available_bytes()
    huge = Arena(HUGE_PAGE).prefault(0, HUGE_PAGE)
    memory = "memory unknown" if free is None else f"{_gib(free)} available"
    yield "Host", f"{usable_cores()} cores, {memory}, {'' if huge else 'no '}huge pages for shared memory"
    if card is None:
        build = (
            " that the CUDA driver could start"
            if torch.version.cuda
            else "; this torch is built without CUDA"
        )
        yield "GPU", f"none{build}"
    else:
        cuda = card.cuda_version
        driver = f", driver for CUDA {cuda // 1000}.{cuda % 1000 // 10}" if cuda else ""
        memory = f"{_gib(card.free_bytes)} free of {_gib(card.total_bytes)}"
        yield "GPU", f"{card.name}, sm_{card.capability}, {memory}{driver}"
    capability = card.capability if card else None
    yield "Lease", engine_args.choose_lease("auto", capability)
    yield "Kernels", _kernels(capability, torch.bfloat16)


def _kernels(capability: int | None, dtype: torch.dtype) -> str:
    if capability is None:
        return "torch ops on the CPU"
    reason = engine_args.obstacle_to_kernels(capability, dtype)
    return f"torch ops on the GPU: {reason}" if reason else f"Triton, compiled for sm_{capability}"


def _model_on_zerogpu(source: ModelSource, quantization: str | None, size: str) -> Rows:
    fit = fit_on_zerogpu(source, quantization, size)
    yield "Model", _describe(fit.backend, fit.config, quantization)
    if tokens := fit.tokens():
        yield "Fits", f"yes, on ZeroGPU's {size} GPU, {_context(tokens, fit.config)}"
    else:
        yield "Fits", f"no: {fit.shortfall()}"
        yield "Remedy", fit.advice()


def _model_here(source: ModelSource, quantization: str | None, card: Card | None) -> Rows:
    backend, config = default_engine(source, card.capability if card else None, quantization)
    if backend.traits.runs_kernels:
        config = replace(config, target=engine_args.choose_target(config.capability, config.dtype))
    footprint = backend.footprint(config)
    size = footprint.weight_bytes
    yield "Model", _describe(backend, config, quantization)
    folder, store = place_on_host(size, None if footprint.saves_blocks else 0)
    home = "in memory" if folder is None else f"in a file under {folder}, which is slower"
    yield "On the host", f"weights {home}; {_gib(store)} for KV blocks"
    if card is None:
        room = config.memory_limit((available_bytes() or 8 << 30) // 2)
    else:
        room = min(config.memory_limit(card.total_bytes), card.free_bytes) - size
    if tokens := footprint.longest_sequence(room):
        yield "Fits", f"yes, {_context(tokens, config)}"
    else:
        hint = ". Try --quantization fp8, int4 or nvfp4" if footprint.can_quantize else ""
        yield "Fits", f"no: the default cap and what is free leave {_gib(room)} beside the weights{hint}"


def _describe(backend: Backend, config: EngineConfig, quantization: str | None) -> str:
    hf_config = backend.source.read_config()
    dtype = str(config.dtype).removeprefix("torch.")
    precision = quantization or dtype
    if quantization_settings(hf_config):
        kept = "its quantised form, going by its config"
        precision = kept if backend.name == "native" else f"{dtype}, widened from FP8"
    size = backend.footprint(config).weight_bytes
    return f"{backend.source.name}: {hf_config['model_type']}, {_gib(size)} in {precision}"


def _context(tokens: int, config: EngineConfig) -> str:
    return f"with {tokens:,} of its {config.max_length:,} tokens of context"


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
