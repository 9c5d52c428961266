"""Reads ``speculative_config``, in vLLM's terms."""

from __future__ import annotations

import ast
import contextlib
import json
from collections.abc import Mapping
from typing import Any

from lazyengine.core.speculation import Speculation
from lazyengine.errors import InvalidRequest
from lazyengine.validation import OtherKeywords, as_int, brief, wrong_value
from lazyengine_kernels.sampling.count_accepted import MAX_DRAFTS

_MAX_MATCH = 64
# The most that each number may be.
_NUMBERS = {
    "num_speculative_tokens": MAX_DRAFTS,
    "prompt_lookup_min": _MAX_MATCH,
    "prompt_lookup_max": _MAX_MATCH,
}
_EXAMPLE = '{"method": "ngram"}'
_OTHERS = OtherKeywords(unknown="speculative_config has no key {name!r}.", likeness=0.8, lists_known=True)


def read_config(config: object) -> Speculation | None:
    if (given := _parse(config)) is None:
        return None
    # Older scripts for vLLM name the method as the draft model.
    names = {key: given.pop(key) for key in ("method", "model") if key in given}
    if not names:
        raise InvalidRequest(
            f"speculative_config names no method. Pass {_EXAMPLE}.", field="speculative_config"
        )
    for key, name in names.items():
        if str(name).strip().lower() not in ("ngram", "[ngram]"):
            raise InvalidRequest(
                f"speculative_config has {key}={brief(name)}, but lazyengine speculates only by prompt "
                f"lookup, with no draft model. Pass {_EXAMPLE}.",
                field="speculative_config",
            )
    for key, value in given.items():
        if key not in _NUMBERS:
            _OTHERS.check(key, value, known=["method", *_NUMBERS])
    numbers = {key: as_int(key, value, low=1, high=_NUMBERS[key]) for key, value in given.items()}
    longest = numbers.get("prompt_lookup_max", max(Speculation.longest, numbers.get("prompt_lookup_min", 0)))
    shortest = numbers.get("prompt_lookup_min", Speculation.shortest)
    if shortest > longest:
        raise InvalidRequest(
            f"prompt_lookup_min is {shortest}, which is more than prompt_lookup_max, {longest}. Lower it.",
            field="prompt_lookup_min",
        )
    return Speculation(numbers.get("num_speculative_tokens", Speculation.drafts), shortest, longest)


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
        raise wrong_value("speculative_config", config, f"Pass a dict or a JSON object, such as {_EXAMPLE}.")
    return {key: value for key, value in parsed.items() if value is not None}
