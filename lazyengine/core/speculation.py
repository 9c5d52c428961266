"""Speculative decoding by prompt lookup: proposes what followed the last n-gram earlier in the sequence.

A proposal can be compared with the token that comes, whether or not a device verified it as a draft. So a
sequence's acceptance rate is known at no cost, and one whose proposals are wrong never sends any.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import NamedTuple

from lazyengine.core.cost_model import CostModel

# The most rows of a step with drafts. Up to here, a matmul takes little longer than for one.
MAX_SPECULATIVE_ROWS = 64
# After a match of so many tokens, its steps have waited for the host about as long as one step takes.
LONG_MATCH = 64
# The weight of the latest proposal in the acceptance rate. Of 0.1 to 0.5, it did best on SmolLM2's answers.
_RECENCY = 0.2


@dataclass(frozen=True)
class Speculation:
    """Up to ``drafts`` tokens a step, after a match of ``shortest`` to ``longest`` tokens."""

    drafts: int = 4
    shortest: int = 1
    longest: int = 5


class Proposal(NamedTuple):
    """A token, and the chance that it and every proposal before it are right."""

    token: int
    chance: float


class PromptLookup:
    """Follows one sequence, whose tokens only grow.

    It keeps no index. The tokens are the characters of a string, and one search of that takes far less
    time than a device needs to read their keys.
    """

    def __init__(self, speculation: Speculation) -> None:
        self._shortest, self._longest = speculation.shortest, speculation.longest
        self._text = ""
        self._source = 0  # the token after the match, or 0 without one
        self.matched = 0  # how many of the last tokens stand before the source too
        self._acceptance = 0.0  # of recent proposals

    def propose(self, tokens: list[int], count: int) -> list[Proposal]:
        """The next ``count`` tokens, or none if nothing matches."""
        if len(tokens) > len(self._text):
            self._follow(tokens)
        if not (source := self._source):
            return []
        period = len(tokens) - source  # a copy that reaches the end goes on with what it has copied
        return [Proposal(tokens[source + i % period], self._acceptance ** (i + 1)) for i in range(count)]

    def _follow(self, tokens: list[int]) -> None:
        fresh = tokens[len(self._text) :]
        for token in fresh:
            if not self._source:
                break
            right = tokens[self._source] == token
            self._acceptance += _RECENCY * (right - self._acceptance)
            self._source, self.matched = (self._source + 1, self.matched + 1) if right else (0, 0)
        self._text += "".join([chr(token % sys.maxunicode) for token in fresh])
        self._search()

    def _search(self) -> None:
        """Move to the latest of the longest matches, unless the present one is as long."""
        text = self._text
        end = len(text) - 1
        for size in range(max(self._shortest, self.matched + 1), min(self._longest, end) + 1):
            if (start := text.rfind(text[-size:], 0, end)) < 0:
                break
            end = self._source = start + size  # no longer match can end later
            self.matched = size


@dataclass(frozen=True)
class Drafter:
    """Weighs the tokens that drafts may save against what their rows add to a step."""

    speculation: Speculation
    cost: CostModel
    rows: int

    def choose(self, lengths: list[int], proposals: list[list[Proposal]], room: int) -> list[list[int]]:
        """The drafts of each sequence of a step, ``room`` at most in all."""
        count = len(lengths)
        context = sum(lengths)
        plain = self.cost.steps(1, count, context)
        offers = []
        for index, (length, own) in enumerate(zip(lengths, proposals, strict=True)):
            if own:
                # A lone sequence's keys are read once for all its rows.
                reread = length if count > 1 else 0
                price = self.cost.steps(1, count + 1, context + reread) / plain - 1
                # A token saves its own sequence a step, which is a share of the batch's.
                offers += [(proposal.chance / count - price, index, proposal.token) for proposal in own]
        # The sort is stable and chances fall, so each sequence's drafts stay in order, with none missing.
        taken = sorted((offer for offer in offers if offer[0] > 0), key=lambda offer: -offer[0])[:room]
        drafts: list[list[int]] = [[] for _ in lengths]
        if sum(gain for gain, _, _ in taken) > self.cost.hardware.draft_overhead:
            for _, index, token in taken:
                drafts[index].append(token)
        return drafts
