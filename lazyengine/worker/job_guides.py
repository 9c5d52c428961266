"""The device thread's side of a job's grammars. A sequence sits out the steps that its mask is late for."""

from __future__ import annotations

import concurrent.futures
import time
import weakref
from collections import deque

from lazyengine.core.sequence import Sequence
from lazyengine.text.grammars import Vocabulary
from lazyengine.text.guide_thread import Answer, GuideState, GuideThread

# How many answers are made ready before their first token, so that a batch's grammars are not all held.
_AHEAD = 64


class _DeferredGuide:
    """A ``Guide`` that only notes tokens. It is pending until ``JobGuides`` gives it their state."""

    active = True

    def __init__(self, sequence: Sequence) -> None:
        request = sequence.request
        assert request.guidance is not None
        self.answer = Answer(request.id, request.guidance, sequence.tokens[request.prompt_length :])
        self.state: GuideState | None = None
        self.begun = False

    @property
    def pending(self) -> bool:
        return self.state is None

    @property
    def complete(self) -> bool:
        return self.state is not None and self.state.complete

    @property
    def stuck(self) -> bool:
        return self.state is not None and self.state.stuck

    def mask(self) -> bytes | None:
        assert self.state is not None, "a sequence is not scheduled while its guide is pending"
        return self.state.mask

    def advance(self, token: int) -> bool:
        self.answer.tokens.append(token)
        self.state = None
        self.begun = True
        return False


class JobGuides:
    """Gives a guide to each sequence with a grammar, and has all that are pending worked out in one round.

    Building it compiles nothing and starts nothing.
    """

    def __init__(self, sequences: list[Sequence], vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._unopened: deque[tuple[Sequence, _DeferredGuide]] = deque()
        for sequence in sequences:
            if (guidance := sequence.request.guidance) is not None and guidance.grammar is not None:
                sequence.guide = guide = _DeferredGuide(sequence)
                self._unopened.append((sequence, guide))
        self._open: dict[Sequence, _DeferredGuide] = {}
        self._thread: GuideThread | None = None
        self._round: list[Sequence] = []
        self._states: concurrent.futures.Future[tuple[list[GuideState], float]] | None = None
        self._started = 0.0
        self._last_round_s = 0.0

    @property
    def busy(self) -> bool:
        return self._states is not None

    def start(self) -> None:
        """Start a round, if one is needed and none is under way."""
        if self.busy or not (self._open or self._unopened):
            return
        ended = self._turn_over()
        self._round = [sequence for sequence, guide in self._open.items() if guide.pending]
        if not self._round and not ended:
            return
        if self._thread is None:
            self._thread = GuideThread(self._vocabulary)
            weakref.finalize(self, self._thread.close).atexit = False
        self._states = self._thread.submit([self._open[sequence].answer for sequence in self._round], ended)
        self._started = time.perf_counter()

    def collect(self, patience_s: float, at_least_s: float = 0.0) -> list[Sequence]:
        """The sequences that have ceased to be pending. It raises what their guides raised.

        It waits for ``at_least_s``, or until the round is ``patience_s`` old if that was enough for the last.
        """
        if self._states is None:
            return []
        left_s = self._started + patience_s - time.perf_counter() if self._last_round_s <= patience_s else 0
        try:
            states, self._last_round_s = self._states.result(max(at_least_s, left_s))
        except concurrent.futures.TimeoutError:
            return []
        self._states = None
        for sequence, state in zip(self._round, states, strict=True):
            self._open[sequence].state = state
        return self._round

    def close(self) -> None:
        """Stop whatever is being compiled or computed, without waiting."""
        if self._thread is not None:
            self._thread.close()

    def _turn_over(self) -> list[int]:
        """Open the next guides, and drop those of the sequences that have ended, whose ids it returns."""
        ended = [self._open.pop(sequence).answer.id for sequence in list(self._open) if sequence.ended]
        ahead = sum(not guide.begun for guide in self._open.values())
        while self._unopened and ahead < _AHEAD:
            sequence, guide = self._unopened.popleft()
            if not sequence.ended:
                self._open[sequence] = guide
                ahead += 1
        return ended
