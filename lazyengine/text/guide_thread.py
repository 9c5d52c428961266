"""Follows one job's grammars away from the device thread: in a thread, or in a sandbox if they are costly."""

from __future__ import annotations

import queue
import threading
import time
from concurrent.futures import Future
from typing import NamedTuple

from llguidance import LLMatcher

from lazyengine import limits
from lazyengine.core.request import Guidance
from lazyengine.host.sandbox import Cancelled, OverBudget, Sandbox, own_bytes
from lazyengine.text.grammar_trials import DEEP_STACK_BYTES
from lazyengine.text.grammars import Vocabulary, is_costly
from lazyengine.text.guide import AnswerGuide

# A job moves to a sandbox once it is this far behind a pace that ordinary schemas keep ten times over,
_PACE_S = 0.001
_BEHIND_S = 0.05
# or once the process has grown by this much, for whatever reason. That is looked at after so much CPU time.
_GROWTH_BYTES = 64 * 2**20
_LOOK_S = 0.05


class Answer(NamedTuple):
    """One of a job's answers, with all the tokens that have been sampled for it."""

    id: int
    guidance: Guidance
    tokens: list[int]


class GuideState(NamedTuple):
    """What an ``AnswerGuide`` says after those tokens."""

    mask: bytes | None = None
    complete: bool = False
    stuck: bool = False


_Round = tuple[list[Answer], list[int], Future[list[GuideState]]]
_Order = tuple[int, Guidance | None, list[int], list[int]]


class _Guides:
    """A job's guides, which a fork takes along as they stand. The answers to one grammar share its lexer."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._guides: dict[int, AnswerGuide] = {}
        self._compiled: dict[int, tuple[str, LLMatcher]] = {}

    def follow(self, id: int, guidance: Guidance | None, tokens: list[int], ended: list[int]) -> GuideState:
        """An answer comes first with its ``guidance`` and all its tokens, and then with each new token."""
        if guidance is not None:
            assert guidance.grammar is not None
            _, matcher = self._compiled[id] = self._compile(guidance.grammar)
            self._guides[id] = AnswerGuide(
                guidance, self._vocabulary.index(), matcher.deep_copy(), tokens[:-1]
            )
        for other in ended:
            del self._guides[other], self._compiled[other]
        guide = self._guides[id]
        complete = bool(tokens) and guide.advance(tokens[-1])
        return GuideState(guide.mask(), complete or guide.stuck, guide.stuck)

    def _compile(self, grammar: str) -> tuple[str, LLMatcher]:
        known = (compiled for compiled in self._compiled.values() if compiled[0] == grammar)
        return next(known, None) or (grammar, self._vocabulary.matcher(grammar))


class GuideThread:
    """Where a guide runs never changes what it allows. Only a sandbox's budget can end an answer."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._rounds: queue.SimpleQueue[_Round | None] = queue.SimpleQueue()
        self._closed = False
        self._guides = _Guides(vocabulary)
        self._sandbox: Sandbox[GuideState] | None = None
        self._known: set[int] = set()  # the answers that have a guide
        self._ended: list[int] = []  # those whose guide has yet to be dropped
        self._given_up: set[str | None] = set()  # grammars
        self._costly = False
        self._behind_s = 0.0
        self._since_look_s = 0.0
        self._resident: int | None = None
        threading.Thread(target=self._serve, name="lazyengine-guide", daemon=True).start()

    def submit(self, answers: list[Answer], ended: list[int]) -> Future[list[GuideState]]:
        """The state of each of ``answers``, which are new or have grown by one token."""
        states: Future[list[GuideState]] = Future()
        self._rounds.put((answers, ended, states))
        return states

    def close(self) -> None:
        """It returns at once, and a finaliser may call it."""
        self._closed = True
        self._rounds.put(None)

    def _serve(self) -> None:
        while (work := self._rounds.get()) is not None:
            answers, ended, states = work
            self._ended += self._known.intersection(ended)
            self._known.difference_update(ended)
            try:
                states.set_result([self._follow(answer) for answer in answers])
            except BaseException as error:
                states.set_exception(error)
        self._guides = _Guides(self._vocabulary)
        if self._sandbox is not None:
            self._sandbox.close()

    def _follow(self, answer: Answer) -> GuideState:
        if self._closed:
            raise Cancelled
        id, guidance, tokens = answer
        if guidance.grammar in self._given_up:
            return GuideState(complete=True, stuck=True)
        ended, self._ended = self._ended, []
        if id in self._known:
            return self._call((id, None, tokens[-1:], ended), guidance, limits.MAX_MASK_SECONDS)
        self._known.add(id)
        # Taking a token holds the GIL, so replaying an answer here would slow the device thread.
        self._costly |= bool(tokens) or is_costly(guidance.grammar)
        return self._call((id, guidance, tokens, ended), guidance, limits.MAX_RESUME_SECONDS)

    def _call(self, order: _Order, guidance: Guidance, seconds: float) -> GuideState:
        if not self._costly:
            started = time.thread_time()
            state = self._guides.follow(*order)
            self._costly = self._has_outgrown(time.thread_time() - started)
            return state
        if self._sandbox is None:
            self._sandbox = Sandbox(self._guides.follow, limits.MAX_GUIDE_BYTES, DEEP_STACK_BYTES)
            self._guides = _Guides(self._vocabulary)
        try:
            return self._sandbox.call(order, seconds, lambda: self._closed)
        except OverBudget:
            # The answers to the job's other grammars are rebuilt from their tokens.
            self._sandbox = None
            self._known.clear()
            self._given_up.add(guidance.grammar)
            return GuideState(complete=True, stuck=True)

    def _has_outgrown(self, spent_s: float) -> bool:
        """Whether the job should leave this process. A lexer grows for as long as it meets new states."""
        self._behind_s = max(0.0, self._behind_s + spent_s - _PACE_S)
        self._since_look_s += spent_s
        if self._since_look_s > _LOOK_S:
            self._since_look_s = 0.0
            resident = own_bytes("RssAnon") or own_bytes("VmRSS")
            self._resident = min(resident, self._resident or resident)
            if resident - self._resident > _GROWTH_BYTES:
                return True
        return self._behind_s > _BEHIND_S
