"""Turns what a caller passes into requests, refusing all that is wrong before a lease is asked for."""

from __future__ import annotations

import hashlib
import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from lazyengine import limits
from lazyengine.backends.native.sizes import Model
from lazyengine.core.request import Guidance, Media, Request, SamplingSettings, StopCriteria
from lazyengine.errors import InvalidRequest
from lazyengine.media.images import replace_images
from lazyengine.media.processor import VisionPrompter
from lazyengine.sampling_params import SamplingParams
from lazyengine.text.grammars import Vocabulary
from lazyengine.text.prompts import Prompter
from lazyengine.text.turns import Turn, guidance_for
from lazyengine.validation import as_int, brief

logger = logging.getLogger("lazyengine")

_NEUTRAL: dict[str, Any] = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
# What a generation_config.json can ask for that we lack, with the value at which each does nothing.
_LACKING: dict[str, object] = {
    **dict.fromkeys(("bad_words_ids", "sequence_bias", "exponential_decay_length_penalty"), None),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "stop_strings"), None),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("guidance_scale", "num_beams", "typical_p"), 1),
}
_FOREVER = 2**31 - 1
# Why an engine without a processor takes no images, by its model_impl.
NO_IMAGES = {
    "native": 'the native decoder reads only text. If the model sees images, pass model_impl="transformers".',
    "transformers": "this model reads only text. Send text alone, or use a model that sees images.",
}


@dataclass(frozen=True)
class Prompt:
    text: str | None
    tokens: list[int]
    turn: Turn | None = None  # only a chat's reply is parsed
    salt: object = None
    media: Media | None = None


@dataclass(frozen=True)
class RequestGroup:
    """A prompt, and a request for each of its answers."""

    text: str | None
    params: SamplingParams
    requests: list[Request]
    turn: Turn | None


@dataclass(frozen=True)
class GenerationDefaults:
    """What a model's generation_config.json asks for."""

    sampling: dict[str, Any]
    end_tokens: frozenset[int]
    suppressed: frozenset[int]
    suppressed_first: frozenset[int]

    @classmethod
    def read(
        cls, generation: dict[str, Any], config: dict[str, Any], tokenizer: Any, vocabulary: int
    ) -> GenerationDefaults:
        def tokens(*values: Any) -> frozenset[int]:
            flat = [token for value in values for token in (value if isinstance(value, list) else [value])]
            return frozenset(token for token in flat if isinstance(token, int) and 0 <= token < vocabulary)

        if lacking := [name for name, idle in _LACKING.items() if generation.get(name) not in (None, idle)]:
            logger.warning("lazyengine does not apply %s of the generation_config.json.", ", ".join(lacking))
        given = {name: generation[name] for name in _NEUTRAL if generation.get(name) is not None}
        if generation.get("do_sample") is False:
            given["temperature"] = 0.0
        try:
            checked = SamplingParams(**_NEUTRAL | given)
        except InvalidRequest as error:
            raise InvalidRequest(f"In the model's generation_config.json, {error}") from error
        ends = (
            generation.get("eos_token_id"),
            config.get("eos_token_id"),
            (config.get("text_config") or {}).get("eos_token_id"),
            getattr(tokenizer, "eos_token_id", None),
        )
        return cls(
            {name: getattr(checked, name) for name in _NEUTRAL},
            tokens(*ends),
            tokens(generation.get("suppress_tokens")),
            tokens(generation.get("begin_suppress_tokens")),
        )


def raw_prompts(prompts: object) -> list[Any]:
    """The items of a batch of raw prompts, or a list of the one."""
    if isinstance(prompts, str | Mapping):
        return [prompts]
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    if not isinstance(prompts, list | tuple):
        raise InvalidRequest(f"prompts is {brief(prompts)}. Pass a string, a dict, or a list of them.")
    return [prompts] if prompts and isinstance(prompts[0], Integral) else list(prompts)


def read_prompt(item: Any, prompter: Prompter | None, salt: object) -> Prompt:
    if not isinstance(item, Mapping):
        is_ids = isinstance(item, list | tuple) or getattr(item, "ndim", 0) > 0
        item = {"prompt_token_ids" if is_ids else "prompt": item}
    if "role" in item:
        raise InvalidRequest("generate() takes raw prompts, and this is a message. Call chat() instead.")
    unknown = set(item) - {"prompt", "prompt_token_ids", "cache_salt"}
    if unknown or not {"prompt", "prompt_token_ids"} & set(item):
        raise InvalidRequest(
            f"A prompt has the keys {brief(list(item))}. Use prompt or prompt_token_ids, and cache_salt."
        )
    text, ids = item.get("prompt"), item.get("prompt_token_ids")
    salt = salt if item.get("cache_salt") is None else item["cache_salt"]
    if ids is None:
        return Prompt(text, require(prompter, "A text prompt").encode(text), salt=salt)
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    if not isinstance(ids, list | tuple) or len(ids) > limits.MAX_PROMPT_BYTES:
        raise InvalidRequest(
            f"prompt_token_ids is {brief(ids)}. Pass a list of token ids that fits the context."
        )
    return Prompt(text, [t if type(t) is int else as_int("A token id", t) for t in ids], salt=salt)


def read_chat(
    messages: object, prompter: Prompter, salt: object, options: dict[str, Any], impl: str
) -> Prompt:
    if isinstance(prompter, VisionPrompter):
        text, tokens, turn, media = prompter.prepare_with_images(messages, **options)
        return Prompt(text, tokens, turn, salt, media)

    def refuse(source: object) -> str:
        raise InvalidRequest(f"The messages hold an image or a file, but {NO_IMAGES[impl]}")

    options, messages = dict(options), replace_images(messages, refuse)
    if options.pop("mm_processor_kwargs", None):
        raise InvalidRequest(f"mm_processor_kwargs is set, but {NO_IMAGES[impl]}")
    return Prompt(*prompter.prepare_chat(messages, **options), salt)


def require(prompter: Prompter | None, what: str) -> Prompter:
    if prompter is None:
        raise InvalidRequest(f"{what} needs a tokenizer. Build the LLM without skip_tokenizer_init=True.")
    return prompter


def match_params(params: Any, count: int) -> list[SamplingParams]:
    """A checked copy for each of ``count`` prompts."""
    each = params if isinstance(params, list | tuple) else [SamplingParams() if params is None else params]
    if wrong := [item for item in each if not isinstance(item, SamplingParams)]:
        raise InvalidRequest(f"sampling_params holds {brief(wrong[0])}. Pass a lazyengine.SamplingParams.")
    if each is params and len(each) != count:
        raise InvalidRequest(
            f"There are {count} prompts and {len(each)} SamplingParams. Pass one, or one each."
        )
    matched = [replace(item) for item in each] * (1 if each is params else count)
    if (total := sum(item.n for item in matched)) > limits.MAX_SEQUENCES:
        raise InvalidRequest(
            f"The call asks for {total:,} answers, and the limit is {limits.MAX_SEQUENCES:,}. Split it."
        )
    return matched


class InputProcessor:
    def __init__(
        self,
        model: Model,
        defaults: GenerationDefaults,
        seed: int | None,
        prompter: Prompter | None,
        vocabulary: Vocabulary,
    ) -> None:
        self._prompter, self._vocabulary = prompter, vocabulary
        self._plan, self._shared, self._defaults, self._seed = model.plan, model.shared, defaults, seed
        self._origin = model.origin
        self._encoder_decoder = getattr(model.plan.spec, "has_encoder", False)

    def orders(self, prompts: Iterable[Prompt], params: list[SamplingParams]) -> list[RequestGroup]:
        """Takes one prompt at a time, so that none is tokenised after the first that is refused."""
        orders, count, media_bytes = [], 0, 0
        for prompt, settings in zip(prompts, params, strict=True):
            media_bytes += sum(len(array.data) for array in prompt.media.arrays) if prompt.media else 0
            if media_bytes > limits.MAX_MEDIA_BYTES:
                raise InvalidRequest(
                    f"The call's images take over {limits.MAX_MEDIA_BYTES:,} bytes once processed. Split it."
                )
            first, seed = self._request(prompt, settings), self._base_seed(settings)
            requests = [
                # Only the first answer scores the prompt.
                replace(
                    first,
                    id=count + i,
                    seed=_seed(seed, i),
                    prompt_logprobs=None if i else first.prompt_logprobs,
                )
                for i in range(settings.n)
            ]
            orders.append(RequestGroup(prompt.text, settings, requests, prompt.turn))
            count += settings.n
        return orders

    def _request(self, prompt: Prompt, params: SamplingParams) -> Request:
        tokens, limit = self._fit(prompt.tokens, params), self._plan.max_length
        self._check_tokens("The prompt", tokens)
        if prompt.media is not None and len(tokens) < len(prompt.tokens):
            raise InvalidRequest("truncate_prompt_tokens would cut a prompt that holds images. Send less.")
        if params.prompt_logprobs is not None and not getattr(self._plan.spec, "scores_prompts", True):
            raise InvalidRequest(
                "prompt_logprobs has no meaning for a model that reads its prompt all at once. Leave it out."
            )
        self._check_tokens("stop_token_ids", params.stop_token_ids)
        self._check_tokens("logit_bias", list(params.logit_bias or ()))
        if not isinstance(prompt.salt, str | None):
            raise InvalidRequest(f"cache_salt is {brief(prompt.salt)}. Pass a string.")
        stops = StopCriteria(
            max_length=min(limit, len(tokens) + (params.max_tokens or limit)),
            tokens=frozenset(params.stop_token_ids),
            eos_token_ids=frozenset() if params.ignore_eos else self._defaults.end_tokens,
            strings=tuple(params.stop),
            min_tokens=params.min_tokens,
            skip_special_tokens=params.skip_special_tokens,
            max_time=params.max_time,
            markers=prompt.turn.dialect.markers if prompt.turn else frozenset(),
        )
        salt = hashlib.sha256(ascii((self._origin, self._shared.epoch, prompt.salt)).encode()).digest()
        sampling = self._sampling(params, stops, len(tokens))
        scores, guidance = self._at_most(params.prompt_logprobs), self._guidance(prompt.turn, tokens, params)
        more: dict[str, Any] = {"guidance": guidance, "media": prompt.media, "encoder_decoder": self._encoder_decoder}
        return Request(0, tuple(tokens), len(tokens), stops, sampling, 0, salt, scores, **more)

    def _guidance(self, turn: Turn | None, tokens: list[int], params: SamplingParams) -> Guidance | None:
        shape, budget = params.structured_outputs, params.thinking_token_budget
        if turn is None:
            if shape is None and budget is None:
                return None
            turn = require(self._prompter, "structured_outputs or thinking_token_budget").raw_turn(tokens)
            # Nothing takes the reasoning out of a raw answer, so it comes first only where it is expected.
            if budget is None and not (turn.thinking and turn.thinking.begun):
                turn = replace(turn, thinking=None)
        return guidance_for(turn, shape, budget, self._vocabulary)

    def _fit(self, tokens: list[int], params: SamplingParams) -> list[int]:
        limit, keep = self._plan.max_length, params.truncate_prompt_tokens
        if keep is not None:
            tokens = tokens[-(limit - 1 if keep == -1 else keep) :]
        if not tokens:
            raise InvalidRequest("The prompt has no tokens. Pass some text.")
        if len(tokens) >= limit:
            raise InvalidRequest(
                f"The prompt has {len(tokens):,} tokens, and max_model_len is {limit:,} with the answer. "
                "Shorten the prompt, set truncate_prompt_tokens, or raise max_model_len if the model allows."
            )
        return tokens

    def _check_tokens(self, what: str, tokens: list[int]) -> None:
        size = self._plan.spec.vocabulary
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            wrong = next(token for token in tokens if not 0 <= token < size)
            raise InvalidRequest(f"{what} holds the token id {brief(wrong)}. Use ids from 0 to {size - 1}.")

    def _sampling(self, params: SamplingParams, stops: StopCriteria, length: int) -> SamplingSettings:
        defaults = self._defaults
        values = {n: d if (v := getattr(params, n)) is None else v for n, d in defaults.sampling.items()}
        if values["temperature"] < 1e-5 or values["top_k"] == 1:
            values.update(temperature=0.0, top_k=0, top_p=1.0, min_p=0.0)
        if values["top_k"] >= self._plan.spec.vocabulary:
            values["top_k"] = 0
        banned_until = [(t, _FOREVER) for t in defaults.suppressed] + [
            (t, length + 1) for t in defaults.suppressed_first
        ]
        if params.min_tokens:
            until = min(length + params.min_tokens, _FOREVER)
            banned_until += [(t, until) for t in stops.tokens | defaults.end_tokens]
        bias = tuple((params.logit_bias or {}).items())
        return SamplingSettings(
            **values, bias=bias, banned_until=tuple(banned_until), logprobs=self._at_most(params.logprobs)
        )

    def _at_most(self, logprobs: int | None) -> int | None:
        return logprobs and min(logprobs, self._plan.spec.vocabulary)

    def _base_seed(self, params: SamplingParams) -> object:
        if params.seed is not None:
            return params.seed
        # Python's and torch's generators would repeat themselves in every fresh worker.
        return os.urandom(16) if self._seed is None else (self._seed, self._shared.next_request())


def _seed(base: object, answer: int) -> int:
    return int.from_bytes(hashlib.sha256(repr((base, answer)).encode()).digest()[:8], "little") >> 1
