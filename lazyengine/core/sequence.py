"""A request while a worker runs it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from lazyengine.core.request import Finish, Request, TokenLogprobs, Update
from lazyengine.core.speculation import PromptLookup


class Guide(Protocol):
    """Decides which tokens may come next, from those that came before."""

    @property
    def active(self) -> bool:
        """Whether a mask may ever be needed again. Until then the sequence does not run ahead of the host."""

    @property
    def stuck(self) -> bool:
        """Whether the answer ended because no token could follow, and not because it was complete."""

    def mask(self) -> bytes | None:
        """Token t is allowed if bit t % 8 of byte t // 8 is there and set. None allows all."""

    def advance(self, token: int) -> bool:
        """Take a drawn token, and say whether the answer is now complete."""


class Sequence:
    """There is no prefill or decode phase: ``num_scheduled`` chases ``length``.

    Steps run ahead of the host, so ``num_scheduled`` and ``length`` count what has been planned, while
    ``num_committed`` and ``tokens`` hold what has come back.

    Attributes:
        stamp: Blocks with higher stamps displace others from the host store.
        find_stop: Is told each token of the answer, and returns the stop string that it completes.
        pending: Tokens drawn by steps in flight. The device feeds the last of them back by itself.
        flights: How many steps in flight hold a span of it.
        slot: Its place in the device's per-sequence tables while it runs.
        shift: What to add to its positions to find their rows in rope's table.
        cached: How many prompt tokens needed no prefill when it first ran.
        drafted: How many of its drafts have come back, of which ``accepted`` were right.
    """

    def __init__(
        self,
        request: Request,
        priority: int = 0,
        find_stop: Callable[[int], str | None] | None = None,
        guide: Guide | None = None,
    ) -> None:
        self.request = request
        self.priority = priority
        self.find_stop = find_stop
        self.guide = guide
        self.tokens = list(request.tokens)
        self.num_pending_tokens = 0
        self.num_steps_in_flight = 0
        self.num_scheduled = 0
        self.num_committed = 0
        self.scored = request.scored
        self.slot: int | None = None
        self.shift = 0
        self.cached: int | None = None
        self.finish: Finish | None = None
        self.ended = False  # finished or withdrawn
        self.lookup: PromptLookup | None = None
        self.drafted = self.accepted = 0
        self._reported = len(self.tokens)
        self._finish_reported = False
        self._logprobs: list[TokenLogprobs] = []
        self._prompt_logprobs: list[TokenLogprobs] = []

    @property
    def length(self) -> int:
        return len(self.tokens) + self.num_pending_tokens

    @property
    def wants_prompt_logprobs(self) -> bool:
        return self.request.prompt_logprobs is not None and self.scored < self.request.prompt_length - 1

    @property
    def reusable(self) -> int:
        """How many tokens may come from a cache: those whose logits nobody needs."""
        return self.scored if self.wants_prompt_logprobs else len(self.tokens) - 1

    def add_prompt_logprobs(self, first: int, logprobs: list[TokenLogprobs]) -> None:
        """Take the scores that the logits of positions ``first`` onward gave."""
        fresh = logprobs[self.scored - first :]
        self._prompt_logprobs += fresh
        self.scored += len(fresh)

    def append(self, token: int, logprobs: TokenLogprobs | None) -> Finish | None:
        """Take a drawn token, and say whether it ends the answer."""
        self.tokens.append(token)
        if logprobs is not None:
            self._logprobs.append(logprobs)
        stops = self.request.stops
        if token in stops.eos_token_ids:
            return Finish("stop")
        if token in stops.tokens:
            return Finish("stop", token)
        if self.find_stop is not None and (found := self.find_stop(token)) is not None:
            return Finish("stop", found)
        if self.guide is not None and self.guide.advance(token):
            return Finish("length", "grammar") if self.guide.stuck else Finish("stop")
        return Finish("length") if len(self.tokens) >= stops.max_length else None

    def take_update(self) -> Update | None:
        """What has happened since the last update, if anything has."""
        tokens = self.tokens[self._reported :]
        if not tokens and not self._prompt_logprobs and (self.finish is None or self._finish_reported):
            return None
        update = Update(
            self.request.id, tokens, self._logprobs, self._prompt_logprobs, self.cached or 0, self.finish
        )
        self._reported, self._finish_reported = len(self.tokens), self.finish is not None
        self._logprobs, self._prompt_logprobs = [], []
        return update
