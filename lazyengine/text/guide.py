"""Which tokens may come next in one answer: reasoning within its budget, then what a grammar allows."""

from __future__ import annotations

import copy
import enum
from collections.abc import Iterable

from llguidance import LLMatcher, LLTokenizer

from lazyengine.core.request import Guidance, ReasoningMarkers


class _Stage(enum.Enum):
    UNDECIDED = enum.auto()  # the model may still open its reasoning
    REASONING = enum.auto()
    ANSWER = enum.auto()


class AnswerGuide:
    """Its state is a function of the tokens sampled, so any worker can rebuild it from them.

    Attributes:
        stuck: The grammar allowed no way on, or was too costly to follow.
        ahead: As in ``Guide``.
    """

    pending = False

    def __init__(
        self, guidance: Guidance, index: LLTokenizer, matcher: LLMatcher | None, sampled: Iterable[int] = ()
    ) -> None:
        self._index = index
        self._matcher = matcher
        self._left = guidance.budget
        self._turn_end = guidance.turn_end
        self._thinking = thinking = guidance.thinking or ReasoningMarkers("", "")
        self._stage = _Stage.UNDECIDED if guidance.thinking else _Stage.ANSWER
        self._opening, self._closing = thinking.opening.encode(), thinking.closing.encode()
        self._seen = b""
        self._forced: list[int] = []
        self._allowed: bytes | None = None
        self.ahead: list[tuple[int, bytes | None]] = []
        if thinking.begun:
            self._begin_reasoning()
        for token in sampled:
            self.advance(token)

    @property
    def active(self) -> bool:
        return self._stage is not _Stage.ANSWER or self._matcher is not None or bool(self._forced)

    @property
    def complete(self) -> bool:
        if self._matcher is None or self._stage is not _Stage.ANSWER or self._forced:
            return False
        # A dead end shows only in the next mask, and would then pass for the model's own end.
        self.mask()
        return self._matcher.is_stopped()

    @property
    def stuck(self) -> bool:
        return self._matcher is not None and self._matcher.is_error()

    @property
    def stop_reason(self) -> str | None:
        return "grammar" if self.stuck else None

    def mask(self) -> bytes | None:
        if self._forced:
            return _bytes(1 << self._forced[0])
        if self._matcher is None:
            return None
        if self._stage is _Stage.REASONING:
            # An end here would leave the grammar without its answer.
            ends = sum(1 << token for token in {*self._index.eos_tokens, *self._turn_end})
            return _bytes((1 << self._index.vocab_size) - 1 - ends)
        if self._allowed is None:
            self._allowed = self._matcher.compute_bitmask()
            if self._turn_end and self._matcher.is_accepting():
                ends = sum(1 << token for token in self._turn_end)
                self._allowed = _bytes(int.from_bytes(self._allowed, "little") | ends)
        if self._stage is _Stage.UNDECIDED:
            first = self._spell(self._thinking.opening)[0]
            return _bytes(int.from_bytes(self._allowed, "little") | 1 << first)
        return self._allowed

    def look_ahead(self, drafts: list[int], most: int) -> None:
        """A token that would end the answer is never a draft, so a step's last token alone can."""
        ends = {*self._index.eos_tokens, *self._turn_end}
        guide = self
        mask = self.mask()
        ahead: list[tuple[int, bytes | None]] = []
        while len(ahead) < most and not guide.complete:
            draft = drafts[len(ahead)] if len(ahead) < len(drafts) else None
            token = _next_draft(mask, draft)
            if token is None or token in ends:
                break
            if token != draft:  # the later ones followed another
                drafts = []
            if guide is self:
                guide = self._fork()
            guide.advance(token)
            mask = guide.mask()
            if not guide.complete and not guide.stuck:
                ahead.append((token, mask))
            elif guide.stuck:
                break
        self.ahead = ahead

    def _fork(self) -> AnswerGuide:
        fork = copy.copy(self)
        fork._forced = list(self._forced)  # noqa: SLF001 (its own class's)
        fork._matcher = self._matcher and self._matcher.deep_copy()  # noqa: SLF001
        return fork

    def advance(self, token: int) -> None:
        self.ahead = []
        if self._forced:
            del self._forced[0]
        elif self._stage is _Stage.REASONING:
            self._reason(token)
        elif self._matcher is not None:
            self._follow(self._matcher, token)
        elif self._stage is _Stage.UNDECIDED:
            self._seen = (self._seen + self._index.decode_bytes([token])).lstrip()
            if self._seen.startswith(self._opening):
                self._begin_reasoning()
            elif not self._opening.startswith(self._seen):
                self._stage = _Stage.ANSWER

    def _follow(self, matcher: LLMatcher, token: int) -> None:
        if self._stage is _Stage.UNDECIDED and not matcher.validate_tokens([token]):
            self._forced = self._spell(self._thinking.opening)[1:]
            self._begin_reasoning()
        else:
            self._stage = _Stage.ANSWER
            self._allowed = None
            matcher.consume_token(token)

    def _begin_reasoning(self) -> None:
        self._stage = _Stage.REASONING
        self._seen = b""
        if self._left == 0:
            self._cut_reasoning()

    def _reason(self, token: int) -> None:
        self._seen = self._seen[-len(self._closing) :] + self._index.decode_bytes([token])
        if self._left is not None:
            self._left -= 1
        if self._closing in self._seen:
            self._stage = _Stage.ANSWER
            if self._matcher is not None:
                self._end_reasoning("")
        elif self._seen.endswith(self._closing[:-1]):
            # A marker of several tokens: its last could run on into the answer, unseen by the grammar.
            self._end_reasoning(self._thinking.closing[-1])
        elif self._left == 0:
            self._cut_reasoning()

    def _cut_reasoning(self) -> None:
        # Models learnt the marker on a line of its own, and Gemma 4's parser needs the break after "thought".
        self._end_reasoning(("" if self._seen.endswith(b"\n") else "\n") + self._thinking.closing)

    def _end_reasoning(self, marker: str) -> None:
        self._stage = _Stage.ANSWER
        self._forced += self._spell(marker + self._thinking.gap)

    def _spell(self, text: str) -> list[int]:
        return self._index.tokenize_str(text, parse_special=True)


def allows(mask: bytes | None, token: int) -> bool:
    return mask is None or (token // 8 < len(mask) and bool(mask[token // 8] >> token % 8 & 1))


def _next_draft(mask: bytes | None, draft: int | None) -> int | None:
    """The draft if the mask allows it, or else the only token that it does, if there is just one."""
    if mask is None:
        return draft
    if draft is not None and allows(mask, draft):
        return draft
    used = mask.strip(b"\0")
    if len(used) != 1 or used[0].bit_count() != 1:
        return None
    return 8 * mask.index(used) + used[0].bit_length() - 1


def _bytes(bits: int) -> bytes:
    return bits.to_bytes((bits.bit_length() + 7) // 8, "little")
