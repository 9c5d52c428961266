"""Turns prompts and their ``SamplingParams`` into requests, refusing all that is wrong before any lease."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lazyengine import limits
from lazyengine.backends.base import HostAdapter, ModelTraits, PreparedModel
from lazyengine.core.adapters import LiveAdapter
from lazyengine.core.request import (
    FOREVER,
    Bans,
    Guidance,
    ReasoningMarkers,
    Request,
    SamplingSettings,
    StopCriteria,
    TimedBan,
)
from lazyengine.errors import InvalidRequest
from lazyengine.frontend.ban_reader import read_bans, with_bans
from lazyengine.frontend.generation_config import GenerationDefaults
from lazyengine.frontend.prompt_reader import Prompt, require
from lazyengine.host.cancel_scope import raise_if_cancelled
from lazyengine.sampling_params import SamplingParams
from lazyengine.text.grammars import Vocabulary
from lazyengine.text.prompts import Prompter
from lazyengine.text.turns import Turn, guidance_for
from lazyengine.validation import brief

# The sampler computes in fp32. Past this factor, a temperature or a penalty would turn logits into
# infinities, which a mask cannot be told from. Up to it, they already do all that they can.
_LARGEST_FACTOR = 1e9
# Python writes no integer of more digits in decimal.
_HUGE = 10**4300


@dataclass(frozen=True)
class RequestGroup:
    """A prompt, and a request for each of its ``n`` answers. It keeps their ``adapter`` loaded."""

    text: str | None
    params: SamplingParams
    requests: list[Request]
    turn: Turn | None
    adapter: HostAdapter | None = None


class _Shared(NamedTuple):
    """The parts of a request that are made once for all the prompts of a ``SamplingParams``.

    Thousands of prompts may share thousands of biases. Pickling keeps them shared.
    """

    params: SamplingParams
    stop_tokens: frozenset[int]
    stop_strings: tuple[str, ...]
    sampling: SamplingSettings
    bans: Bans | None
    raw_guidance: dict[ReasoningMarkers | None, Guidance | None]  # by where a raw prompt leaves the reasoning


def match_params(params: Any, count: int) -> list[SamplingParams]:
    """A checked copy for each of ``count`` prompts."""
    one_each = isinstance(params, list | tuple)
    given = params if one_each else [SamplingParams() if params is None else params]
    if wrong := [item for item in given if not isinstance(item, SamplingParams)]:
        raise InvalidRequest(
            f"sampling_params holds {brief(wrong[0])}. Pass a lazyengine.SamplingParams.",
            field="sampling_params",
        )
    if one_each and len(given) != count:
        raise InvalidRequest(
            f"There are {count} prompts and {len(given)} SamplingParams. Pass one, or one each."
        )
    distinct = {id(item): item for item in given}
    copies = {key: replace(item) for key, item in distinct.items()}
    matched = [copies[id(item)] for item in given]
    if not one_each:
        matched *= count
    if (total := sum(item.n for item in matched)) > limits.MAX_SEQUENCES:
        raise InvalidRequest(
            f"The call asks for {total:,} answers, and the limit is {limits.MAX_SEQUENCES:,}. Split it."
        )
    return matched


@dataclass(frozen=True)
class InputProcessor:
    model: PreparedModel
    traits: ModelTraits
    defaults: GenerationDefaults
    seed: int | None
    prompter: Prompter | None
    vocabulary: Vocabulary

    def process(
        self, prompts: Iterable[Prompt], params: list[SamplingParams], adapters: list[HostAdapter | None]
    ) -> list[RequestGroup]:
        """Takes one prompt at a time, so that none is tokenised after the first that is refused."""
        groups = []
        count = media_bytes = 0
        shared_of: dict[int, _Shared] = {}  # by the id of the params
        for prompt, settings, adapter in zip(prompts, params, adapters, strict=True):
            raise_if_cancelled()
            media_bytes += prompt.media.size if prompt.media else 0
            if media_bytes > limits.MAX_MEDIA_BYTES:
                raise InvalidRequest(
                    f"The call's images take over {limits.MAX_MEDIA_BYTES:,} bytes once processed. Split it."
                )
            if id(settings) not in shared_of:
                shared_of[id(settings)] = self._share(settings)
            live = None if adapter is None else adapter.live
            first = self._request(prompt, shared_of[id(settings)], live)
            seed = self._base_seed(settings)
            requests = [
                # Only the first answer computes the prompt's log-probabilities.
                replace(
                    first,
                    id=count + i,
                    seed=_seed(seed, i),
                    prompt_logprobs=None if i else first.prompt_logprobs,
                )
                for i in range(settings.n)
            ]
            groups.append(RequestGroup(prompt.text, settings, requests, prompt.turn, adapter))
            count += settings.n
        return groups

    def check_tokens(self, field: str, tokens: list[int], what: str | None = None) -> None:
        size = self.traits.vocabulary
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            wrong = next(token for token in tokens if not 0 <= token < size)
            raise InvalidRequest(
                f"{what or field} holds the token id {brief(wrong)}. Use ids from 0 to {size - 1}.",
                field=field,
            )

    def _share(self, params: SamplingParams) -> _Shared:
        self.check_tokens("stop_token_ids", params.stop_token_ids)
        self.check_tokens("logit_bias", list(params.logit_bias or ()))
        ngram_size = self.defaults.no_repeat_ngram_size
        return _Shared(
            params,
            stop_tokens=frozenset(params.stop_token_ids),
            stop_strings=tuple(params.stop),
            sampling=self._sampling(params),
            bans=read_bans(params, ngram_size, self.traits.vocabulary, self.prompter, self.check_tokens),
            raw_guidance={},
        )

    def _request(self, prompt: Prompt, shared: _Shared, adapter: LiveAdapter | None) -> Request:
        params = shared.params
        decoder_start, decoder_prompt = self._decoder_side(prompt.decoder_tokens)
        input_ids = self._fit(prompt.tokens, params, len(decoder_prompt))
        self._check(prompt, input_ids, params, adapter)
        tokens = input_ids + decoder_prompt
        limit = self.model.config.max_length
        ends = self.defaults.end_tokens(prompt.turn_end)
        stops = StopCriteria(
            max_length=min(limit, len(tokens) + (params.max_tokens or limit)),
            tokens=shared.stop_tokens,
            eos_token_ids=frozenset() if params.ignore_eos else ends,
            strings=shared.stop_strings,
            min_tokens=params.min_tokens,
            skip_special_tokens=params.skip_special_tokens,
            max_time=params.max_time,
            markers=prompt.turn.dialect.markers if prompt.turn else frozenset(),
            new_message=prompt.turn is not None and not prompt.turn.continued,
        )
        guidance = self._guidance(prompt.turn, tokens, shared)
        turn_end = stops.eos_token_ids - self.defaults.eos_token_ids
        request = Request(
            id=0,
            prompt=tuple(tokens),
            stops=stops,
            sampling=replace(shared.sampling, timed_bans=self._timed_bans(prompt, shared, ends, len(tokens))),
            salt=self.model.block_salt(prompt.salt, adapter),
            prompt_logprobs=self._at_most(params.prompt_logprobs),
            guidance=guidance and replace(guidance, turn_end=turn_end),
            media=prompt.media,
            encoder_length=len(input_ids) if self.traits.has_encoder else 0,
            decoder_start=decoder_start,
            adapter=adapter,
        )
        return request if shared.bans is None else with_bans(request, shared.bans, params)

    def _decoder_side(self, given: list[int] | None) -> tuple[tuple[int, ...], list[int]]:
        """The model's own first tokens, and the caller's. Those take the place of a forced one."""
        start = self.defaults.decoder_start
        if given is None:
            return start, []
        if not self.traits.has_encoder:
            raise InvalidRequest(
                "encoder_prompt and decoder_prompt are for encoder-decoders, and this model is a decoder "
                "alone. Pass one prompt, which its answer continues.",
                field="decoder_prompt",
            )
        self.check_tokens("decoder_prompt", given)
        tokens = given[1:] if given[:1] == [start[0]] else given
        if len(tokens) + 2 > (limit := self.model.config.max_length):
            raise InvalidRequest(
                f"decoder_prompt has {len(tokens):,} tokens, and max_model_len is {limit:,} with the "
                "encoder's prompt and the answer. Shorten it.",
                field="decoder_prompt",
            )
        return start[:1] if tokens else start, tokens

    def _check(
        self, prompt: Prompt, tokens: list[int], params: SamplingParams, adapter: LiveAdapter | None
    ) -> None:
        self.check_tokens("prompt", tokens, what="The prompt")
        if prompt.media is not None and len(tokens) < len(prompt.tokens):
            raise InvalidRequest(
                "truncate_prompt_tokens would cut a prompt that holds images. Send less.",
                field="truncate_prompt_tokens",
            )
        if params.prompt_logprobs is not None and not self.traits.has_prompt_logprobs:
            raise InvalidRequest(
                "prompt_logprobs has no meaning for a model that reads its prompt all at once. Leave it out.",
                field="prompt_logprobs",
            )
        if adapter is not None and adapter.changes_tower and prompt.media is not None:
            raise InvalidRequest(
                "The prompt holds an image, and its adapter changes the vision tower, which cannot be done "
                "live. Send text alone, or merge the adapter as the model loads, with adapter=.",
                field="lora_request",
            )

    def _guidance(self, turn: Turn | None, tokens: list[int], shared: _Shared) -> Guidance | None:
        shape = shared.params.structured_outputs
        budget = shared.params.thinking_token_budget
        if turn is not None:
            return guidance_for(turn, shape, budget, self.vocabulary)
        if shape is None and budget is None:
            return None
        field = "thinking_token_budget" if shape is None else "structured_outputs"
        turn = require(self.prompter, "structured_outputs or thinking_token_budget", field).raw_turn(tokens)
        # Nothing takes the reasoning out of a raw answer, so it comes first only where it is expected.
        if budget is None and not (turn.thinking and turn.thinking.begun):
            turn = replace(turn, thinking=None)
        if turn.thinking not in shared.raw_guidance:
            shared.raw_guidance[turn.thinking] = guidance_for(turn, shape, budget, self.vocabulary)
        return shared.raw_guidance[turn.thinking]

    def _fit(self, tokens: list[int], params: SamplingParams, reserved: int) -> list[int]:
        """``reserved`` tokens of the context are a decoder prompt's."""
        limit = self.model.config.max_length
        if (keep := params.truncate_prompt_tokens) is not None:
            tokens = tokens[-(limit - reserved - 1 if keep == -1 else keep) :]
        if not tokens:
            raise InvalidRequest("The prompt has no tokens. Pass some text.", field="prompt")
        if (length := len(tokens) + reserved) >= limit:
            raise InvalidRequest(
                f"The prompt has {length:,} tokens, and max_model_len is {limit:,} with the answer. "
                "Shorten the prompt, set truncate_prompt_tokens, or raise max_model_len if the model allows.",
                field="prompt",
            )
        return tokens

    def _sampling(self, params: SamplingParams) -> SamplingSettings:
        defaults = self.defaults
        given = {name: getattr(params, name) for name in defaults.sampling}
        values = defaults.sampling | {name: value for name, value in given.items() if value is not None}
        if values["temperature"] < 1e-5 or values["top_k"] == 1:
            values.update(temperature=0.0, top_k=0, top_p=1.0, min_p=0.0)
        values["temperature"] = min(values["temperature"], _LARGEST_FACTOR)
        penalty = values["repetition_penalty"]
        values["repetition_penalty"] = min(max(penalty, 1 / _LARGEST_FACTOR), _LARGEST_FACTOR)
        if values["top_k"] >= self.traits.vocabulary:
            values["top_k"] = 0
        bias = tuple((params.logit_bias or {}).items())
        return SamplingSettings(**values, bias=bias, logprobs=self._at_most(params.logprobs))

    def _timed_bans(
        self, prompt: Prompt, shared: _Shared, ends: frozenset[int], length: int
    ) -> tuple[TimedBan, ...]:
        bans = [
            TimedBan(self.defaults.suppressed, FOREVER),
            TimedBan(self.defaults.suppressed_first, length + 1),
        ]
        if prompt.media is not None:
            bans.append(TimedBan(prompt.media.placeholders, FOREVER))
        if shared.params.min_tokens:
            until = min(length + shared.params.min_tokens, FOREVER)
            bans += [TimedBan(shared.stop_tokens, until), TimedBan(ends, until)]
        return tuple(ban for ban in bans if ban.tokens)

    def _at_most(self, logprobs: int | None) -> int | None:
        return logprobs and min(logprobs, self.traits.vocabulary)

    def _base_seed(self, params: SamplingParams) -> object:
        if params.seed is not None:
            return _printable(params.seed)
        # Python's and torch's generators would repeat themselves in every fresh worker.
        if self.seed is None:
            return os.urandom(16)
        return _printable(self.seed), self.model.counters.next_request()


def _printable(seed: int) -> int | str:
    return seed if abs(seed) < _HUGE else hex(seed)


def _seed(base: object, answer: int) -> int:
    return int.from_bytes(hashlib.sha256(repr((base, answer)).encode()).digest()[:8], "little") >> 1
