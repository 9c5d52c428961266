"""The device thread's side of a job's grammars. A sequence sits out the steps that its mask is late for."""

from __future__ import annotations

from collections import deque
from concurrent.futures import Future

from lazyengine.core.sequence import Sequence
from lazyengine.host.zerogpu import in_zerogpu_worker
from lazyengine.text.grammars import Vocabulary
from lazyengine.text.guide_thread import Answer, GuideState, GuideThread

# How many answers are made ready before their first token, so that a batch's grammars are not all held.
_AHEAD = 256


class _DeferredGuide:
    """A ``Guide`` that only notes tokens. It is pending until ``JobGuides`` gives it their state."""

    active = True

    def __init__(self, sequence: Sequence) -> None:
        request = sequence.request
        assert request.guidance is not None
        self.answer = Answer(request.id, request.guidance, list(request.answer))
        self.state: GuideState | None = None

    @property
    def pending(self) -> bool:
        return self.state is None

    @property
    def complete(self) -> bool:
        return self.state is not None and self.state.complete

    @property
    def stop_reason(self) -> str | None:
        return "grammar" if self.state is not None and self.state.stuck else None

    def mask(self) -> bytes | None:
        assert self.state is not None, "a sequence is not scheduled while its guide is pending"
        return self.state.mask

    def advance(self, token: int) -> None:
        self.answer.tokens.append(token)
        self.answer = self.answer._replace(look_ahead=None)
        self.state = None

    def look_ahead(self, drafts: list[int], most: int) -> None:
        self.answer = self.answer._replace(look_ahead=(drafts, most))

    @property
    def ahead(self) -> list[tuple[int, bytes | None]]:
        return [] if self.state is None else list(self.state.ahead)


class JobGuides:
    """Gives each of ``sequences`` a guide, and has all that are pending worked out in one round.

    Attributes:
        round: The one that is under way, or has yet to be collected.
    """

    def __init__(self, sequences: list[Sequence], vocabulary: Vocabulary) -> None:
        self.round: Future[list[GuideState]] | None = None
        self._unopened: deque[tuple[Sequence, _DeferredGuide]] = deque()
        for sequence in sequences:
            sequence.guide = guide = _DeferredGuide(sequence)
            self._unopened.append((sequence, guide))
        self._open: dict[Sequence, _DeferredGuide] = {}
        self._in_round: list[Sequence] = []
        num_grammars = len({guide.answer.guidance.grammar for _, guide in self._unopened})
        self._thread = GuideThread(vocabulary, num_grammars, may_block=in_zerogpu_worker())

    def start(self) -> bool:
        """Start a round if one is needed and none is under way, and say whether a running sequence waits."""
        if self.round is not None:
            return False
        ended = [self._open.pop(sequence).answer.id for sequence in list(self._open) if sequence.ended]
        self._open_next()
        self._in_round = [sequence for sequence, guide in self._open.items() if guide.pending]
        if self._in_round or ended:
            self.round = self._thread.submit([self._open[each].answer for each in self._in_round], ended)
        return any(sequence.slot is not None for sequence in self._in_round)

    def collect(self) -> list[Sequence]:
        """The sequences that have ceased to be pending. It raises what their guides raised."""
        if self.round is None or not self.round.done():
            return []
        for sequence, state in zip(self._in_round, self.round.result(), strict=True):
            self._open[sequence].state = state
        self.round = None
        return self._in_round

    def close(self) -> None:
        """Stop whatever is being compiled or computed, without waiting."""
        self._thread.close()

    def _open_next(self) -> None:
        ahead = sum(not sequence.has_run for sequence in self._open)
        while self._unopened and ahead < _AHEAD:
            sequence, guide = self._unopened.popleft()
            if not sequence.ended:
                self._open[sequence] = guide
                ahead += 1
