"""The plain data that crosses to a worker, and the plain data that comes back."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lazyengine.core.adapters import LiveAdapter
from lazyengine.core.media import Media

FOREVER = 2**31 - 1  # as the position until which a token is banned

# For one place in a text, (token, log-probability, rank): first of the token there, then of the likeliest.
TokenLogprobs = tuple[tuple[int, float, int], ...]
# The last tokens of bad words, as int32: by how many tokens come before them, and then by those tokens.
WordEndings = dict[int, dict[tuple[int, ...], bytes]]


class TimedBan(NamedTuple):
    """Tokens that may not be sampled before the position ``until``."""

    tokens: frozenset[int]
    until: int


@dataclass(frozen=True)
class SamplingSettings:
    """The sampling half of a ``SamplingParams``, with nothing left unset.

    ``logprobs`` is how many of the likeliest tokens to report beside the sampled one. ``allowed`` is a mask
    as a ``Guide`` gives them, which holds for the whole answer. None of the ``timed_bans`` is empty.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    bias: tuple[tuple[int, float], ...] = ()
    timed_bans: tuple[TimedBan, ...] = ()
    logprobs: int | None = None
    allowed: bytes | None = field(default=None, repr=False)

    @property
    def needs_history(self) -> bool:
        """Whether the sampler must keep a table over the vocabulary for this request."""
        penalised = self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty
        return bool(penalised or self.bias or self.timed_bans or self.allowed)

    @property
    def banned_until(self) -> list[tuple[int, int]]:
        """Each token of the timed bans, with its position. It is not kept, since that would not be shared."""
        return [(token, until) for tokens, until in self.timed_bans for token in tokens]


@dataclass(frozen=True)
class StopCriteria:
    """What ends an answer. ``tokens`` are the caller's stop tokens, and ``eos_token_ids`` the model's own."""

    max_length: int  # prompt included
    tokens: frozenset[int] = frozenset()
    eos_token_ids: frozenset[int] = frozenset()
    strings: tuple[str, ...] = field(default=(), repr=False)
    min_tokens: int = 0
    skip_special_tokens: bool = True
    max_time: float | None = None
    markers: frozenset[int] = frozenset()  # special tokens that are never skipped
    new_message: bool = False  # the answer's text does not go on from the prompt's


@dataclass(frozen=True)
class ReasoningMarkers:
    """The markers around a model's reasoning. ``gap`` follows it, and a prompt may have ``begun`` it."""

    opening: str
    closing: str
    gap: str = ""
    begun: bool = False


@dataclass(frozen=True)
class Guidance:
    """An answer may reason for ``budget`` tokens, if ``thinking`` is set. Then it follows ``grammar``."""

    grammar: str | None = field(repr=False)
    thinking: ReasoningMarkers | None = None
    budget: int | None = None
    turn_end: frozenset[int] = frozenset()  # tokens that end this answer, beside the vocabulary's own


@dataclass(frozen=True)
class Bans:
    """What an answer may not hold. The requests of one ``SamplingParams`` share it, also after pickling.

    Attributes:
        allowed: A mask of the ``num_allowed`` tokens that are not banned everywhere.
        ngram_size: No n-gram of this size may come twice. 0 is off.
        words: Bad words that count only if they lie wholly in the answer.
        words_ids: Those that were given as ids. They may begin in the prompt.
    """

    allowed: bytes = field(repr=False)
    num_allowed: int
    ngram_size: int
    words: WordEndings = field(repr=False, hash=False)
    words_ids: WordEndings = field(repr=False, hash=False)


class PoolingInput(NamedTuple):
    """A request with this gets one vector for its prompt, in place of an answer.

    Attributes:
        token_types: Which of a pair of texts each token is of, for a model that is told. Empty if all are 0.
        num_skipped: How many leading tokens are left out of the pooling.
    """

    token_types: bytes = b""
    num_skipped: int = 0


class Finish(NamedTuple):
    reason: str
    detail: int | str | None = None


class Update(NamedTuple):
    """What is new for one request. It arrives whole or not at all."""

    id: int
    tokens: list[int]
    logprobs: list[TokenLogprobs]
    prompt_logprobs: list[TokenLogprobs]
    num_cached_tokens: int
    finish: Finish | None
    pooled: bytes = b""  # fp32


@dataclass(frozen=True)
class Request:
    """All that is needed to produce the rest of one answer, in any worker.

    Attributes:
        prompt: One tuple for all the answers to it, also after pickling.
        answer: The tokens that have been delivered.
        seed: 63 bits that decide every sample, together with its position.
        salt: Only requests with equal salts share blocks.
        prompt_logprobs: Like ``SamplingSettings.logprobs``, for each prompt token after the first.
        num_prompt_logprobs: For how many prompt tokens those have been delivered.
        encoder_length: How many of the prompt's tokens an encoder reads. The decoder reads the rest.
        decoder_start: What an encoder-decoder itself puts before those. It counts in no length.
        bans: Set if a guide has to apply them.
    """

    id: int
    prompt: tuple[int, ...] = field(repr=False)
    stops: StopCriteria
    sampling: SamplingSettings = SamplingSettings()
    seed: int = 0
    salt: bytes = field(default=b"", repr=False)
    prompt_logprobs: int | None = None
    num_prompt_logprobs: int = 0
    guidance: Guidance | None = None
    media: Media | None = None
    encoder_length: int = 0
    decoder_start: tuple[int, ...] = ()
    answer: tuple[int, ...] = field(default=(), repr=False)
    adapter: LiveAdapter | None = None
    pooling: PoolingInput | None = field(default=None, repr=False)
    bans: Bans | None = None

    @property
    def prompt_length(self) -> int:
        return len(self.prompt)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.answer)

    @property
    def input_ids(self) -> tuple[int, ...]:
        """The prompt without any decoder prompt: what transformers passes by this name."""
        return self.prompt[: self.encoder_length or None]

    @property
    def decoder_prompt(self) -> tuple[int, ...]:
        """The part of the prompt whose text the answer continues."""
        return self.prompt[self.encoder_length :]

    @property
    def context(self) -> tuple[int, ...]:
        """All that the decoder reads before the answer."""
        return self.decoder_start + self.decoder_prompt

    def resumed(self, generated: list[int], num_prompt_logprobs: int, elapsed: float) -> Request:
        """This request after ``generated`` was delivered, in ``elapsed`` seconds on a device."""
        stops = self.stops
        if stops.max_time is not None:
            stops = replace(stops, max_time=stops.max_time - elapsed)
        return replace(
            self, answer=(*self.answer, *generated), num_prompt_logprobs=num_prompt_logprobs, stops=stops
        )
