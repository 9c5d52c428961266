"""Reads ``speculative_config``, in vLLM's terms, and refuses it for a model that cannot take a token back."""

from __future__ import annotations

import ast
import contextlib
import difflib
import json
from collections.abc import Mapping
from typing import Any

from lazyengine.core.speculation import Speculation
from lazyengine.errors import InvalidRequest
from lazyengine.models.spec import ModelSpec
from lazyengine.validation import as_int, brief
from lazyengine_kernels.sampling.count_accepted import MAX_DRAFTS

_MAX_MATCH = 64
# The most that each number may be.
_NUMBERS = {
    "num_speculative_tokens": MAX_DRAFTS,
    "prompt_lookup_min": _MAX_MATCH,
    "prompt_lookup_max": _MAX_MATCH,
}
_EXAMPLE = '{"method": "ngram"}'


def read_config(config: object) -> Speculation | None:
    if (given := _parse(config)) is None:
        return None
    # Older scripts for vLLM name the method as the draft model.
    names = {key: given.pop(key) for key in ("method", "model") if key in given}
    if not names:
        raise InvalidRequest(f"speculative_config names no method. Pass {_EXAMPLE}.")
    for key, name in names.items():
        if str(name).strip().lower() not in ("ngram", "[ngram]"):
            raise InvalidRequest(
                f"speculative_config has {key}={brief(name)}, but lazyengine speculates only by prompt "
                f"lookup, with no draft model. Pass {_EXAMPLE}."
            )
    for key in given:
        if key not in _NUMBERS:
            near = difflib.get_close_matches(str(key), _NUMBERS, cutoff=0.8)
            remedy = f"Did you mean {near[0]}?" if near else f"It takes method, {', '.join(_NUMBERS)}."
            raise InvalidRequest(f"speculative_config has no key {brief(key)}. {remedy}")
    numbers = {key: as_int(key, value, low=1, high=_NUMBERS[key]) for key, value in given.items()}
    longest = numbers.get("prompt_lookup_max", max(Speculation.longest, numbers.get("prompt_lookup_min", 0)))
    shortest = numbers.get("prompt_lookup_min", Speculation.shortest)
    if shortest > longest:
        raise InvalidRequest(
            f"prompt_lookup_min is {shortest}, which is more than prompt_lookup_max, {longest}. Lower it."
        )
    return Speculation(numbers.get("num_speculative_tokens", Speculation.drafts), shortest, longest)


def check_model(name: str, spec: object) -> None:
    if not isinstance(spec, ModelSpec):
        reason = "runs on transformers' modules, which keep their own cache"
    elif spec.groups[-1].recurrent:
        reason = "has recurrent layers, whose state cannot forget a wrong draft"
    else:
        return
    raise InvalidRequest(f"{name} cannot speculate: it {reason}. Leave speculative_config out.")


def _parse(config: object) -> dict[Any, Any] | None:
    """The keys that are set. A string is JSON, or a dict as Python prints it."""
    parsed = config
    if isinstance(config, str):
        text = config.lstrip("\ufeff").strip() or "null"
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                parsed = parse(text)
                break
    if parsed is None:
        return None
    if not isinstance(parsed, Mapping):
        raise InvalidRequest(
            f"speculative_config is {brief(config)}. Pass a dict or a JSON object, such as {_EXAMPLE}."
        )
    return {key: value for key, value in parsed.items() if value is not None}
