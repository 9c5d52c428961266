"""What an app's stopping criteria and stop strings say of each new column of ids."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from lazyengine.errors import InvalidRequest
from lazyengine.validation import as_list, wrong_value

# From all ids so far, [rows, width], to the rows that should stop.
Criterion = Callable[[np.ndarray], list[int]]
# Tokens before a stop string's own, since a text's first token may decode without its space.
_LEAD_IN = 4
# Of a character in UTF-8.
_PARTIAL_BYTES = 3


def read_criteria(given: list[Any], stop_strings: Any, tokenizer: Any, device: Any) -> list[Criterion]:
    if not all(map(callable, given)):
        raise wrong_value("stopping_criteria", given, "Pass a StoppingCriteriaList.")
    criteria: list[Criterion] = [_AppCriterion(criterion, device) for criterion in given]
    if strings := as_list(stop_strings or []):
        if not all(isinstance(string, str) and string for string in strings):
            raise wrong_value("stop_strings", stop_strings, "Pass strings that are not empty.")
        if tokenizer is None:
            raise InvalidRequest("stop_strings needs the text. Pass tokenizer= too.", field="tokenizer")
        criteria.append(partial(_find_strings, strings, tokenizer))
    return criteria


class _AppCriterion:
    """It may compare the ids with tensors of its own, so they go to the device that the inputs came from.

    Only copies reach that device: a fresh worker pays tens of milliseconds for each first torch op on it.
    """

    def __init__(self, criterion: Any, device: torch.device) -> None:
        self._criterion = criterion
        self._device = device

    def __call__(self, ids: np.ndarray) -> list[int]:
        try:
            verdict = self._ask(ids)
        except RuntimeError as error:
            # Inputs that followed `model.device` are on the CPU, while the app's tensors may be on the GPU.
            if self._device.type != "cpu" or "cuda" not in str(error):
                raise
            self._device = torch.device("cuda")
            verdict = self._ask(ids)
        return np.flatnonzero(np.broadcast_to(np.ravel(verdict), len(ids))).tolist()

    def _ask(self, ids: np.ndarray) -> Any:
        verdict = self._criterion(torch.from_numpy(ids.copy()).to(self._device), None)
        return verdict.tolist() if isinstance(verdict, torch.Tensor) else verdict


def _find_strings(strings: list[str], tokenizer: Any, ids: np.ndarray) -> list[int]:
    """The rows whose last token completes a string.

    transformers' own criterion would first index the vocabulary, which takes seconds of each cold lease.
    """
    window = max(len(string.encode()) for string in strings) + _LEAD_IN + 2 * _PARTIAL_BYTES
    decode = partial(tokenizer.decode, skip_special_tokens=False, clean_up_tokenization_spaces=False)
    texts = (_before_and_after(decode, tail) for tail in ids[:, -window:].tolist())
    return [
        row
        for row, (before, after) in enumerate(texts)
        if any(after.rfind(string) > before.rfind(string) for string in strings)
    ]


def _before_and_after(decode: Callable[[list[int]], str], tail: list[int]) -> tuple[str, str]:
    """The text without the last token's character, and with it.

    With byte fallback, a part of a character garbles all the bytes beside it. So both cuts avoid one.
    """
    cuts = range(min(_PARTIAL_BYTES + 1, len(tail)))
    tail = next((tail[cut:] for cut in cuts if not decode(tail[cut:]).startswith("\ufffd")), tail)
    befores = (decode(tail[: -1 - cut]) for cut in cuts)
    before = next((text for text in befores if not text.endswith("\ufffd")), None)
    return decode(tail[:-1]) if before is None else before, decode(tail)
