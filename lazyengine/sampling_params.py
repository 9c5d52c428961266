"""How to sample an answer's tokens, and when to stop."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

from lazyengine import limits
from lazyengine.errors import InvalidRequest
from lazyengine.structured_outputs import StructuredOutputsParams, as_structured_outputs
from lazyengine.validation import OtherKeywords, as_bool, as_float, as_int, brief, wrong_value

_INT32_MAX = 2**31 - 1

_REMEDIES = {
    # For vLLM's arguments that we lack.
    "best_of": "Ask for n answers with logprobs=0 and keep the best cumulative_logprob.",
    "guided_decoding": "Use structured_outputs.",
    "include_stop_str_in_output": "Append the answer's stop_reason to its text.",
    "logits_processors": "Use logit_bias or the penalties.",
    "repetition_detection": "Use max_tokens or the penalties.",
    "spaces_between_special_tokens": "Leave it out: special tokens are decoded with no spaces.",
    "use_beam_search": "Sample n answers instead.",
    # For what transformers and OpenAI call things.
    "bad_words_ids": "Use bad_words, which takes lists of token ids too.",
    "do_sample": "Use temperature=0 for greedy decoding, and a temperature above 0 to sample.",
    "eos_token_id": "Use stop_token_ids.",
    "max_completion_tokens": "Use max_tokens.",
    "max_length": "Use max_tokens, which does not count the prompt.",
    "max_new_tokens": "Use max_tokens.",
    "min_length": "Use min_tokens, which does not count the prompt.",
    "min_new_tokens": "Use min_tokens.",
    "num_beams": "There is no beam search: sample n answers instead.",
    "num_return_sequences": "Use n.",
    "pad_token_id": "Leave it out: nothing is padded.",
    "response_format": "Use structured_outputs.",
    "stop_sequences": "Use stop.",
    "stop_strings": "Use stop.",
    "top_logprobs": "Use logprobs.",
}
_OTHERS = OtherKeywords(
    unknown="SamplingParams has no argument {name!r}.",
    refused="SamplingParams does not support {name}.",
    ignored={"flat_logprobs", "output_kind", "skip_clone", "skip_reading_prefix_cache"},
    unsupported={
        **dict.fromkeys(("guided_decoding", "repetition_detection"), ()),
        **dict.fromkeys(("include_stop_str_in_output", "spaces_between_special_tokens"), (False,)),
        "best_of": (1,),
        "extra_args": ({},),
        "logits_processors": ([],),
        "use_beam_search": (False,),
    },
    remedies=_REMEDIES,
    lists_known=True,
)


@dataclass(kw_only=True, init=False)
class SamplingParams:
    """The settings of one request, with vLLM's names and meanings.

    Values are checked and made plain on construction, and again by ``dataclasses.replace``; a wrong one
    raises `InvalidRequest`. The seven fields from `temperature` to `frequency_penalty`, and
    `no_repeat_ngram_size`, take the model's ``generation_config.json`` when left at None.

    Attributes:
        n: How many answers to each prompt.
        temperature: 0 is greedy.
        top_p: Keep the likeliest tokens that together reach this probability. 1 is off.
        top_k: Keep this many tokens. 0 is off, and so is -1, which is stored as 0.
        min_p: Keep tokens at least this likely, relative to the likeliest. 0 is off.
        repetition_penalty: Above 1, discourages the tokens of the prompt and the answer.
        presence_penalty: Subtracted from the logit of each token already in the answer.
        frequency_penalty: The same, once for each time that it appeared.
        seed: Makes the samples repeatable. None or -1 takes fresh entropy.
        max_tokens: None goes on until the answer ends or the context is full.
        min_tokens: Nothing ends the answer before it has this many tokens.
        stop: A string or several. The text ends before the first that appears.
        stop_token_ids: Tokens that end the answer, besides the model's own.
        ignore_eos: Go on past the model's end tokens.
        logit_bias: What to add to the logit of each token id, clamped to 100 either way.
        logprobs: Report each token's log-probability, and this many alternatives.
        prompt_logprobs: The same for the prompt.
        skip_special_tokens: Leave special tokens out of the text.
        detokenize: False gives token ids and no text.
        truncate_prompt_tokens: Keep only this many of the prompt's last tokens. -1 is the model's limit.
        structured_outputs: A schema, regex, choice or grammar that the answer follows after its reasoning.
        thinking_token_budget: The reasoning is closed after this many tokens. None or -1 is no bound.
        max_time: Seconds from the engine's start on the GPU, after which the answer ends.
        no_repeat_ngram_size: No token completes an n-gram that the prompt or the answer has had. 0 is off.
        bad_words: Strings, or lists of token ids, whose last token may not follow their others.
        allowed_token_ids: Only these are sampled.
    """

    n: int = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int = 0
    stop: list[str] = field(default_factory=list)
    stop_token_ids: list[int] = field(default_factory=list)
    ignore_eos: bool = False
    logit_bias: dict[int, float] | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool = True
    detokenize: bool = True
    truncate_prompt_tokens: int | None = None
    structured_outputs: StructuredOutputsParams | None = None
    thinking_token_budget: int | None = None
    max_time: float | None = None
    no_repeat_ngram_size: int | None = None
    bad_words: list[str | list[int]] = field(default_factory=list)
    allowed_token_ids: list[int] | None = None

    # Written out because it takes wider types than the fields hold, and names that are no fields.
    def __init__(
        self,
        *,
        n: int = 1,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        seed: int | None = None,
        max_tokens: int | None = None,
        min_tokens: int = 0,
        stop: str | Collection[str] | None = None,
        stop_token_ids: int | Collection[int] | None = None,
        ignore_eos: bool = False,
        logit_bias: Mapping[int, float] | Mapping[str, float] | None = None,
        logprobs: int | None = None,
        prompt_logprobs: int | None = None,
        skip_special_tokens: bool = True,
        detokenize: bool = True,
        truncate_prompt_tokens: int | None = None,
        structured_outputs: StructuredOutputsParams | Mapping[str, Any] | None = None,
        thinking_token_budget: int | None = None,
        max_time: float | None = None,
        no_repeat_ngram_size: int | None = None,
        bad_words: str | Collection[str | Collection[int]] | None = None,
        allowed_token_ids: int | Collection[int] | None = None,
        **others: Any,
    ) -> None:
        given = locals()
        for name, value in others.items():
            _OTHERS.check(name, value, known=_CHECKS)
            warnings.warn(f"SamplingParams ignores {name}: it has no effect in lazyengine.", stacklevel=2)
        for spec in fields(self):
            value = given[spec.name]
            if value is None:
                value = getattr(SamplingParams, spec.name, None)
            unset = value is None and spec.default is None
            setattr(self, spec.name, None if unset else _CHECKS[spec.name](spec.name, value))
        self._check_together()

    def clone(self) -> SamplingParams:
        """A checked copy that shares nothing with this one."""
        return replace(self)

    def _check_together(self) -> None:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidRequest(
                f"min_tokens ({brief(self.min_tokens)}) is above max_tokens ({brief(self.max_tokens)}). "
                "Lower min_tokens or raise max_tokens.",
                field="min_tokens",
            )
        if self.structured_outputs is not None and self.min_tokens:
            raise InvalidRequest(
                "min_tokens cannot lengthen an answer that structured_outputs has completed. "
                "Put the least length in the schema or the pattern.",
                field="min_tokens",
            )
        if self.stop and not self.detokenize:
            raise InvalidRequest(
                "stop needs the answer's text, but detokenize is False. "
                "Set detokenize=True, or use stop_token_ids.",
                field="stop",
            )


def _positive(name: str, value: object, high: float | None = None) -> float:
    number = as_float(name, value)
    if number <= 0 or (high is not None and number > high):
        bound = "" if high is None else f" and at most {high}"
        raise wrong_value(name, value, f"Pass a number above 0{bound}.")
    return number


def _none_if_minus_one(name: str, value: object, low: int | None = None) -> int | None:
    number = as_int(name, value, low)
    return None if number == -1 else number


def _truncation(name: str, value: object) -> int:
    count = as_int(name, value)
    if count < 1 and count != -1:
        raise wrong_value(name, value, "Pass at least 1, or -1 for the model's limit.")
    return count


def _several(name: str, value: object, limit: int, what: str | None = None) -> list[Any]:
    """One value or a collection of them, as a list. ``what`` says which part of the argument it is."""
    if value is None:
        return []
    if isinstance(value, str | bytes | Mapping) or getattr(value, "ndim", None) == 0:
        return [value]
    if not isinstance(value, Collection):
        return [value]
    if isinstance(value, range) and value[limit:]:  # its length may be more than `len` can return
        raise wrong_value(name, value, f"Pass at most {limit} entries.", what)
    if len(value) > limit:
        raise InvalidRequest(f"{what or name} has {len(value)} entries. Pass at most {limit}.", field=name)
    return value.tolist() if hasattr(value, "tolist") else list(value)


def _stop(name: str, value: object) -> list[str]:
    strings = _several(name, value, limits.MAX_STOP_STRINGS)
    for string in strings:
        if not isinstance(string, str):
            raise InvalidRequest(
                f"{name} holds {brief(string)}. Pass strings; ids go in stop_token_ids.", field=name
            )
        if not string:
            raise InvalidRequest(
                f"{name} holds an empty string, which would match at once. Leave it out.", field=name
            )
        if len(string) > limits.MAX_STOP_LENGTH:
            raise InvalidRequest(
                f"{name} holds a string of {len(string)} characters. "
                f"Shorten it to {limits.MAX_STOP_LENGTH} at most.",
                field=name,
            )
    return [str(string) for string in strings]


def _token_ids(name: str, value: object, limit: int, what: str | None = None) -> list[int]:
    ids = _several(name, value, limit, what)
    if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) <= _INT32_MAX:  # the usual case, quickly
        return ids
    return [as_int(name, token_id, 0, _INT32_MAX, what=f"An entry of {name}") for token_id in ids]


def _allowed_token_ids(name: str, value: object) -> list[int]:
    if not (ids := _token_ids(name, value, limits.MAX_ALLOWED_TOKEN_IDS)):
        raise wrong_value(name, value, "Pass at least one token id, or None to allow all.")
    return ids


def _bad_words(name: str, value: object) -> list[str | list[int]]:
    return [_bad_word(name, word) for word in _several(name, value, limits.MAX_BAD_WORDS)]


def _bad_word(name: str, word: Any) -> str | list[int]:
    if isinstance(word, str) and 0 < len(word) <= limits.MAX_BAD_WORD_LENGTH:
        return str(word)
    is_ids = isinstance(word, Collection) and not isinstance(word, str) and getattr(word, "ndim", 1) == 1
    if is_ids and (ids := _token_ids(name, word, limits.MAX_BAD_WORD_TOKENS, what=f"A word in {name}")):
        return ids
    raise InvalidRequest(
        f"{name} holds {brief(word)}. Pass each word as a string of 1 to {limits.MAX_BAD_WORD_LENGTH} "
        f"characters, or as a list of 1 to {limits.MAX_BAD_WORD_TOKENS} token ids.",
        field=name,
    )


def _logit_bias(name: str, value: object) -> dict[int, float] | None:
    if not isinstance(value, Mapping):
        raise wrong_value(name, value, "Pass a dict from token id to bias.")
    if len(value) > limits.MAX_LOGIT_BIAS:
        raise InvalidRequest(
            f"{name} has {len(value)} entries. Pass at most {limits.MAX_LOGIT_BIAS}.", field=name
        )
    biases = {}
    for key, bias in value.items():
        from_json = isinstance(key, str) and key.isdecimal() and len(key) <= 10
        token_id = as_int(name, int(key) if from_json else key, 0, _INT32_MAX, what=f"A token id in {name}")
        biases[token_id] = max(-100.0, min(100.0, as_float(name, bias, what=f"{name}[{token_id}]")))
    return biases or None


_CHECKS: dict[str, Callable[[str, object], object]] = {
    "n": partial(as_int, low=1, high=limits.MAX_N),
    "temperature": partial(as_float, low=0),
    "top_p": partial(_positive, high=1),
    "top_k": lambda name, value: max(0, min(as_int(name, value, -1), _INT32_MAX)),
    "min_p": partial(as_float, low=0, high=1),
    "repetition_penalty": _positive,
    "presence_penalty": partial(as_float, low=-2, high=2),
    "frequency_penalty": partial(as_float, low=-2, high=2),
    "seed": _none_if_minus_one,
    "max_tokens": partial(as_int, low=1),
    "min_tokens": partial(as_int, low=0),
    "stop": _stop,
    "stop_token_ids": partial(_token_ids, limit=limits.MAX_STOP_TOKEN_IDS),
    "ignore_eos": as_bool,
    "logit_bias": _logit_bias,
    "logprobs": partial(as_int, low=0, high=limits.MAX_LOGPROBS),
    "prompt_logprobs": partial(as_int, low=0, high=limits.MAX_LOGPROBS),
    "skip_special_tokens": as_bool,
    "detokenize": as_bool,
    "truncate_prompt_tokens": _truncation,
    "structured_outputs": as_structured_outputs,
    "thinking_token_budget": partial(_none_if_minus_one, low=-1),
    "max_time": _positive,
    "no_repeat_ngram_size": partial(as_int, low=0, high=limits.MAX_NGRAM_SIZE),
    "bad_words": _bad_words,
    "allowed_token_ids": _allowed_token_ids,
}
