"""Follows one job's grammars away from the device thread: in a thread, or in a sandbox if they are costly."""

from __future__ import annotations

import os
import queue
import threading
import time
from concurrent.futures import Future
from typing import NamedTuple

from llguidance import LLMatcher

from lazyengine import limits
from lazyengine.core.request import Guidance
from lazyengine.host.cancel_scope import Cancelled
from lazyengine.host.sandbox import POLL_S, OverBudget, Sandbox, private_bytes
from lazyengine.text.grammar_trials import DEEP_STACK_BYTES, NICENESS
from lazyengine.text.grammars import Vocabulary, is_costly
from lazyengine.text.guide import AnswerGuide

# A job moves to a sandbox once it is this far behind a pace that ordinary schemas beat tenfold.
_PACE_S = 0.001
_BEHIND_S = 0.05
# It also does once the process has grown by this much, which is looked at after so much of its CPU time.
_GROWTH_BYTES = 64 * 2**20
_LOOK_S = 0.05

# By process, how much each job's sandbox has grown.
_GROWN: dict[int, dict[GuideThread, int]] = {}


class Answer(NamedTuple):
    """One of a job's answers, with the tokens that have been sampled for it."""

    id: int
    guidance: Guidance
    tokens: list[int]


class GuideState(NamedTuple):
    """What an ``AnswerGuide`` says after those tokens."""

    mask: bytes | None
    complete: bool
    stuck: bool


_GIVEN_UP = GuideState(None, complete=True, stuck=True)
_Round = tuple[list[Answer], list[int], Future[tuple[list[GuideState], float]]]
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
            index = self._vocabulary.index()
            self._guides[id] = AnswerGuide(guidance, index, matcher.deep_copy(), tokens[:-1])
        for other in ended:
            del self._guides[other], self._compiled[other]
        guide = self._guides[id]
        complete = bool(tokens) and guide.advance(tokens[-1])
        return GuideState(guide.mask(), complete or guide.stuck, guide.stuck)

    def _compile(self, grammar: str) -> tuple[str, LLMatcher]:
        known = (compiled for compiled in self._compiled.values() if compiled[0] == grammar)
        return next(known, None) or (grammar, self._vocabulary.matcher(grammar))


class GuideThread:
    """Where a guide runs never changes what it allows, so a clock may decide that."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._rounds: queue.SimpleQueue[_Round | None] = queue.SimpleQueue()
        self._closed = False
        self._guides = _Guides(vocabulary)
        self._known: set[int] = set()  # the answers that have a guide
        self._ended: list[int] = []  # those whose guide has yet to be dropped
        self._given_up: set[str | None] = set()  # grammars
        self._costly = False
        self._behind_s = 0.0
        self._since_look_s = 0.0
        self._least_bytes = float("inf")
        self._sandbox: Sandbox[GuideState] | None = None
        self._grown = _GROWN.setdefault(os.getpid(), {})
        self._weighed = 0.0
        threading.Thread(target=self._serve, name="lazyengine-guide", daemon=True).start()

    def submit(self, answers: list[Answer], ended: list[int]) -> Future[tuple[list[GuideState], float]]:
        """The state of each of ``answers``, which are new or have grown by a token, and the seconds taken."""
        result: Future[tuple[list[GuideState], float]] = Future()
        self._rounds.put((answers, ended, result))
        return result

    def close(self) -> None:
        """It returns at once, and a finaliser may call it."""
        self._closed = True
        self._rounds.put(None)

    def _serve(self) -> None:
        while (work := self._rounds.get()) is not None:
            answers, ended, result = work
            started = time.perf_counter()
            self._ended += self._known.intersection(ended)
            self._known.difference_update(ended)
            try:
                result.set_result(
                    ([self._follow(answer) for answer in answers], time.perf_counter() - started)
                )
            except BaseException as error:
                result.set_exception(error)
        self._forget()

    def _follow(self, answer: Answer) -> GuideState:
        id, guidance, tokens = answer
        if self._closed or guidance.grammar in self._given_up:
            return _GIVEN_UP
        ended, self._ended = self._ended, []
        try:
            if id in self._known:
                return self._call((id, None, tokens[-1:], ended), limits.MAX_MASK_SECONDS)
            self._known.add(id)
            # Taking a token holds the GIL, so replaying an answer here would slow the device thread.
            self._costly |= bool(tokens) or is_costly(guidance.grammar)
            return self._call((id, guidance, tokens, ended), limits.MAX_RESUME_SECONDS)
        except OverBudget:
            self._given_up.add(guidance.grammar)
            self._forget()  # the answers to other grammars are then rebuilt from their tokens
            return _GIVEN_UP

    def _call(self, order: _Order, seconds: float) -> GuideState:
        if not self._costly:
            started = time.thread_time()
            state = self._guides.follow(*order)
            self._costly = self._has_outgrown_process(time.thread_time() - started)
            return state
        if self._sandbox is None:
            self._grown[self] = 0
            # Together they take little more of the CPU than one does.
            niceness = NICENESS + 3 * (len(self._grown) - 1)
            self._sandbox = Sandbox(self._guides.follow, limits.MAX_GUIDE_BYTES, DEEP_STACK_BYTES, niceness)
            self._guides = _Guides(self._vocabulary)
        return self._sandbox.call(order, seconds, self._check)

    def _has_outgrown_process(self, spent_s: float) -> bool:
        self._behind_s = max(0.0, self._behind_s + spent_s - _PACE_S)
        self._since_look_s += spent_s
        if self._since_look_s > _LOOK_S:  # a lexer grows for as long as it meets new states, however cheaply
            self._since_look_s = 0.0
            size = private_bytes()
            self._least_bytes = min(size, self._least_bytes)
            if size - self._least_bytes > _GROWTH_BYTES:
                return True
        return self._behind_s > _BEHIND_S

    def _check(self) -> None:
        if self._closed:
            raise Cancelled
        if self._sandbox is not None and (now := time.perf_counter()) - self._weighed > POLL_S:
            self._weighed = now
            own = self._grown[self] = self._sandbox.grown_bytes
            sizes = list(self._grown.values())
            share = max(limits.ASSURED_GUIDE_BYTES, limits.MAX_GUIDE_BYTES / len(sizes))
            if sum(sizes) > limits.MAX_GUIDE_BYTES and own > share:
                raise OverBudget

    def _forget(self) -> None:
        self._guides = _Guides(self._vocabulary)
        self._known.clear()
        self._grown.pop(self, None)
        if self._sandbox is not None:
            self._sandbox.close()
            self._sandbox = None
