"""Reads ``allowed_token_ids``, ``bad_words`` and ``no_repeat_ngram_size`` into what a worker applies."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lazyengine import limits
from lazyengine.core.request import Bans, Request, WordEndings
from lazyengine.errors import InvalidRequest
from lazyengine.frontend.prompt_reader import require
from lazyengine.sampling_params import SamplingParams
from lazyengine.text.bans import AnswerBans, PromptBans
from lazyengine.text.prompts import Prompter
from lazyengine.validation import brief


def read_bans(
    params: SamplingParams,
    ngram_size: int,
    vocabulary: int,
    prompter: Prompter | None,
    check_tokens: Callable[[str, list[int]], None],
) -> Bans | None:
    """``ngram_size`` is the model's default."""
    if params.no_repeat_ngram_size is not None:
        ngram_size = params.no_repeat_ngram_size
    if not ngram_size and not params.bad_words and params.allowed_token_ids is None:
        return None
    spelt = [ids for word in params.bad_words if isinstance(word, str) for ids in _spellings(word, prompter)]
    given = [word for word in params.bad_words if not isinstance(word, str)]
    check_tokens("bad_words", [token for word in spelt + given for token in word])
    allowed = np.full(vocabulary, params.allowed_token_ids is None)
    if params.allowed_token_ids is not None:
        check_tokens("allowed_token_ids", params.allowed_token_ids)
        allowed[params.allowed_token_ids] = True
    allowed[[word[0] for word in spelt + given if len(word) == 1]] = False
    mask = np.packbits(allowed, bitorder="little").tobytes()
    return Bans(mask, int(allowed.sum()), ngram_size, _endings(spelt), _endings(given))


def with_bans(request: Request, bans: Bans, params: SamplingParams) -> Request:
    """Bans that never change go in the sampler's table, which keeps no step waiting for the host.

    Beside a grammar or a thinking budget they may have to give way, so there they need a guide as well.
    """
    guided = replace(request, bans=bans)
    timed = sum(len(ban.tokens) for ban in request.sampling.timed_bans)
    most_banned = len(request.context) + 2 * len(params.bad_words) + timed
    if most_banned >= bans.num_allowed and AnswerBans(PromptBans(guided)).leave_nothing:
        given = (name for name in ("allowed_token_ids", "bad_words") if getattr(params, name))
        field = next(given, "no_repeat_ngram_size")
        raise InvalidRequest(
            f"{field} leaves no token to start the answer with, once other bans, min_tokens and the model's "
            "suppressed tokens apply. Allow more.",
            field=field,
        )
    if bans.ngram_size or bans.words or bans.words_ids or request.guidance is not None:
        return guided
    return replace(request, sampling=replace(request.sampling, allowed=bans.allowed))


def _spellings(word: str, prompter: Prompter | None) -> list[list[int]]:
    """A word's tokens at the start of a text, and after a space."""
    encode = require(prompter, "A string in bad_words", "bad_words").encode
    bare = word.lstrip(" ")
    spellings = [encode(text, add_special_tokens=False) for text in ((bare, " " + bare) if bare else (word,))]
    if not 0 < (length := max(map(len, spellings))) <= limits.MAX_BAD_WORD_TOKENS:
        raise InvalidRequest(
            f"bad_words holds {brief(word)}, which has {length} tokens. "
            f"Pass words of 1 to {limits.MAX_BAD_WORD_TOKENS}.",
            field="bad_words",
        )
    return [tokens for tokens in spellings if tokens]


def _endings(words: list[list[int]]) -> WordEndings:
    endings: WordEndings = {}
    for *prefix, last in words:
        if prefix:
            by_prefix = endings.setdefault(len(prefix), {})
            by_prefix[tuple(prefix)] = by_prefix.get(tuple(prefix), b"") + np.int32(last).tobytes()
    return endings
