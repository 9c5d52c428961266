"""A request while a worker runs it.

Four things about a token are kept apart. Its id is what the model reads, and is in ``tokens``. Its key is
what the prefix cache compares (``cache_keys``). Its position is what rope rotates it by (``rope_positions``).
Its cache slot is where its KV is stored, which follows from its index and the block table.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from lazyengine.core.request import Finish, Request, TokenLogprobs, Update
from lazyengine.core.speculation import Proposer


class Guide(Protocol):
    """Guided decoding: decides which tokens may come next, from those that came before."""

    @property
    def active(self) -> bool:
        """Whether a mask may ever be needed again. While it may, each step waits for the one before."""

    @property
    def pending(self) -> bool:
        """Whether it is still working on the tokens so far. Until it is done, it has no mask or verdict."""

    @property
    def complete(self) -> bool:
        """Whether the answer ends here."""

    @property
    def stop_reason(self) -> str | None:
        """Once it is ``complete``: what left no token that could follow, or None if the answer is whole."""

    def mask(self) -> bytes | None:
        """Token t is allowed if bit t % 8 of byte t // 8 is there and set. None allows all."""

    def advance(self, token: int) -> None:
        """Take a sampled token."""

    def look_ahead(self, drafts: list[int], most: int) -> None:
        """Work out ``ahead``. It may be asked only right after ``advance``."""

    @property
    def ahead(self) -> list[tuple[int, bytes | None]]:
        """The leading drafts that it allows, or tokens that it forces, each with the mask that follows."""


class Sequence:
    """There is no prefill or decode phase: ``num_scheduled`` chases ``length``.

    A step is scheduled before the previous one has come back. So ``num_scheduled`` and ``length`` count steps
    in flight too, while ``num_committed`` and ``num_tokens`` count only what the host has seen.

    Attributes:
        job: Equal for the sequences of one job, which have one share of the engine between them.
        since: The scheduler's count of steps when it last began to wait or to run.
        priority: Blocks with a higher one displace others from the host store.
        answer: The tokens after the prompt, those of earlier leases included.
        tokens: The prompt and the answer, while it runs.
        find_stop: Is told each token of the answer, and returns the stop string that it completes.
        num_scheduled: How many tokens have their KV cached, or will once the steps in flight end.
        num_committed: How many of those are from steps that have ended.
        num_pending_tokens: Tokens that steps in flight sample. The device feeds the last back by itself.
        num_prompt_logprobs: For how many prompt tokens log-probabilities have been computed.
        num_cached_tokens: How many prompt tokens needed no prefill when it first ran.
        slot: Its row in the device's per-sequence tables, while it runs.
        rope_offset: Where its positions start in rope's table. Longrope has a second set of rows.
        images_end: Where the tokens of its last image stop, or 0.
        num_unverified: Its drafts in flight. The counts above take them all to be accepted.
        drafted: How many of its drafts have been verified, of which ``accepted`` were right.
    """

    def __init__(
        self,
        request: Request,
        priority: int = 0,
        find_stop: Callable[[int], str | None] | None = None,
        guide: Guide | None = None,
        job: int = 0,
    ) -> None:
        self.request = request
        self.job = job
        self.since = 0
        self.length_at_start = 0  # when it last began to run
        self.priority = priority
        self.find_stop = find_stop
        self.guide = guide
        self.answer = list(request.answer)
        self.tokens: list[int] = []
        self.num_tokens = request.length
        self.num_scheduled = 0
        self.num_committed = 0
        self.num_pending_tokens = 0
        self.num_steps_in_flight = 0
        self.num_prompt_logprobs = request.num_prompt_logprobs
        self.num_cached_tokens: int | None = None
        self.slot: int | None = None
        self.rope_offset = 0
        self.images_end = 0 if request.media is None else request.media.end
        self.pooled = b""
        self.finish: Finish | None = None
        self.ended = False  # finished or withdrawn
        self.proposer: Proposer | None = None
        self.num_unverified = 0
        self.drafted = self.accepted = 0
        self._num_reported = len(self.answer)
        self._finish_reported = False
        self._logprobs: list[TokenLogprobs] = []
        self._prompt_logprobs: list[TokenLogprobs] = []

    def load_tokens(self) -> None:
        """Thousands may wait with one prompt, so it is copied only to run."""
        self.tokens = self.tokens or [*self.request.prompt, *self.answer]

    def drop_tokens(self) -> None:
        self.tokens = []

    @property
    def length(self) -> int:
        return self.num_tokens + self.num_pending_tokens

    @property
    def has_run(self) -> bool:
        return self.num_cached_tokens is not None

    @property
    def is_prefilling(self) -> bool:
        return self.num_tokens - self.num_scheduled > 1

    @property
    def is_guided(self) -> bool:
        return self.guide is not None and self.guide.active

    @property
    def waits_for_guide(self) -> bool:
        return self.guide is not None and self.guide.pending

    @property
    def can_step(self) -> bool:
        """Whether it may need another token, and has any mask for that. A mask needs the token before."""
        if self.length >= self.request.stops.max_length:
            return False
        return not (self.is_guided and (self.num_pending_tokens or self.waits_for_guide))

    @property
    def wants_prompt_logprobs(self) -> bool:
        request = self.request
        return request.prompt_logprobs is not None and self.num_prompt_logprobs < request.prompt_length - 1

    @property
    def num_reusable(self) -> int:
        """How many tokens may come from the prefix cache: those whose logits nobody needs."""
        return self.num_prompt_logprobs if self.wants_prompt_logprobs else self.num_tokens - 1

    def cache_keys(self, start: int, stop: int) -> list[int]:
        """What the prefix cache knows these tokens by, in 64 bits each. A text token's key is its id."""
        keys = self.tokens[start:stop]
        if self.request.media is not None:
            self.request.media.replace_keys(keys, start)
        return keys

    def rope_positions(self, start: int, stop: int) -> range:
        """The rows of rope's table for these tokens, if they are all text."""
        media = self.request.media
        offset = self.rope_offset if media is None else self.rope_offset + media.rope_shift(start)
        return range(offset + start, offset + stop)

    def add_prompt_logprobs(self, first: int, logprobs: list[TokenLogprobs]) -> None:
        """Take those that the logits of tokens ``first`` onward gave. After a preemption, some are known."""
        fresh = logprobs[self.num_prompt_logprobs - first :]
        self._prompt_logprobs += fresh
        self.num_prompt_logprobs += len(fresh)

    def append(self, token: int, logprobs: TokenLogprobs | None) -> Finish | None:
        """Take a sampled token, and say whether it is known to end the answer."""
        if self.tokens:  # unless it was preempted with this token in flight
            self.tokens.append(token)
        self.answer.append(token)
        self.num_tokens += 1
        if logprobs is not None:
            self._logprobs.append(logprobs)
        stops = self.request.stops
        if token in stops.eos_token_ids:
            return Finish("stop")
        if token in stops.tokens:
            return Finish("stop", token)
        if self.find_stop is not None and (found := self.find_stop(token)) is not None:
            return Finish("stop", found)
        if self.guide is not None:
            self.guide.advance(token)
            if self.guide.pending:
                return None
        return self.verdict()

    def verdict(self) -> Finish | None:
        """Whether its guide, which is not pending, or its length ends the answer here."""
        if self.guide is not None and self.guide.complete:
            reason = self.guide.stop_reason
            return Finish("stop") if reason is None else Finish("length", reason)
        return Finish("length") if self.num_tokens >= self.request.stops.max_length else None

    def take_update(self) -> Update | None:
        """What has happened since the last update, if anything has."""
        if self.finish is None and self.num_tokens >= self.request.stops.max_length:
            return None  # until its guide's verdict: a request with no room left could not be resumed
        tokens = self.answer[self._num_reported :]
        if not tokens and not self._prompt_logprobs and (self.finish is None or self._finish_reported):
            return None
        cached = self.num_cached_tokens or 0
        update = Update(
            self.request.id, tokens, self._logprobs, self._prompt_logprobs, cached, self.finish, self.pooled
        )
        self._num_reported = len(self.answer)
        self._finish_reported = self.finish is not None
        self._logprobs, self._prompt_logprobs = [], []
        self.pooled = b""
        return update
