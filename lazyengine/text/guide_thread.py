"""Follows one job's grammars away from the device thread: in a thread, or in a sandbox if they are costly."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

from llguidance import LLMatcher

from lazyengine import limits
from lazyengine.core.request import Guidance
from lazyengine.host.cancel_scope import Cancelled
from lazyengine.host.sandbox import NICENESS, OverBudget, Sandbox
from lazyengine.text.grammar_trials import DEEP_STACK_BYTES
from lazyengine.text.grammars import Vocabulary, is_costly
from lazyengine.text.guide import AnswerGuide

# A job moves to a sandbox once its tokens are this far behind a pace that ordinary schemas keep with ease.
_PACE_S = 0.002
_BEHIND_S = 0.05
# It also does after so much CPU time in all, which bounds the memory that it takes in the worker.
_IN_PROCESS_S = 1.0


class Answer(NamedTuple):
    """One of a job's answers, with the tokens that have been sampled for it, and any ``Guide.look_ahead``."""

    id: int
    guidance: Guidance
    tokens: list[int]
    look_ahead: tuple[list[int], int] | None = None


class GuideState(NamedTuple):
    """What an ``AnswerGuide`` says after those tokens."""

    mask: bytes | None
    complete: bool
    stuck: bool
    ahead: Sequence[tuple[int, bytes | None]] = ()


_GIVEN_UP = GuideState(None, complete=True, stuck=True)


class _Order(NamedTuple):
    """The next work on an answer's guide, which is built first if there is ``guidance``."""

    id: int
    guidance: Guidance | None
    tokens: list[int]
    wants_state: bool
    ended: list[int]  # the answers whose guides can go
    look_ahead: tuple[list[int], int] | None


class _Guides:
    """A job's guides, which a fork takes along as they stand. The answers to a grammar compile it once."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._guides: dict[int, AnswerGuide] = {}
        self._compiled: dict[int, tuple[str, LLMatcher]] = {}

    def obey(self, order: _Order) -> GuideState | None:
        if order.guidance is not None:
            assert order.guidance.grammar is not None
            _, matcher = self._compiled[order.id] = self._compile(order.guidance.grammar)
            self._guides[order.id] = AnswerGuide(
                order.guidance, self._vocabulary.index(), matcher.deep_copy()
            )
        for other in order.ended:
            del self._guides[other], self._compiled[other]
        guide = self._guides[order.id]
        for token in order.tokens:
            guide.advance(token)
        if not order.wants_state:
            return None
        mask = guide.mask()
        if order.look_ahead is not None:
            guide.look_ahead(*order.look_ahead)
        return GuideState(
            mask, guide.stuck or (bool(order.tokens) and guide.complete), guide.stuck, guide.ahead
        )

    def _compile(self, grammar: str) -> tuple[str, LLMatcher]:
        known = (compiled for compiled in self._compiled.values() if compiled[0] == grammar)
        return next(known, None) or (grammar, self._vocabulary.matcher(grammar))


class GuideThread:
    """Only a sandbox can stop llguidance, but a fork costs a lease more than an ordinary schema does.

    So a job stays in the worker until it proves costly. Where a guide runs never changes what it allows.

    Waking the thread costs more than an ordinary mask does. With ``may_block``, which is for a worker that
    serves one visitor, ``submit`` itself computes the next mask of a lone answer.
    """

    def __init__(self, vocabulary: Vocabulary, num_grammars: int, may_block: bool) -> None:
        self._vocabulary = vocabulary
        self._may_block = may_block
        self._memory = num_grammars * limits.MAX_GUIDE_BYTES
        self._rounds: queue.SimpleQueue[tuple[list[Answer], list[int], Future[list[GuideState]]] | None]
        self._rounds = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="lazyengine-guide", daemon=True)
        self._closed = False
        self._guides = _Guides(vocabulary)
        self._sandbox: Sandbox[GuideState | None] | None = None
        self._known: dict[int, int] = {}  # the answers that have a guide, and how many tokens it has had
        self._ended: list[int] = []  # those whose guide has yet to be dropped
        self._given_up: set[str | None] = set()  # grammars
        self._costly = False
        self._behind_s = 0.0
        self._spent_s = 0.0  # of CPU time in this process

    def submit(self, answers: list[Answer], ended: list[int]) -> Future[list[GuideState]]:
        """The state of each of ``answers``, which are new or have grown. The last round must be over."""
        result: Future[list[GuideState]] = Future()
        if self._may_block and not self._costly and len(answers) == 1 and answers[0].id in self._known:
            self._run_round(answers, ended, result)
            return result
        self._rounds.put((answers, ended, result))
        if self._thread.ident is None:
            try:
                self._thread.start()
            except RuntimeError as error:
                result.set_exception(error)
        return result

    def close(self) -> None:
        """It returns at once."""
        self._closed = True
        self._rounds.put(None)

    def _serve(self) -> None:
        while (work := self._rounds.get()) is not None:
            self._run_round(*work)
        self._forget()

    def _run_round(self, answers: list[Answer], ended: list[int], result: Future[list[GuideState]]) -> None:
        self._ended += [id for id in ended if self._known.pop(id, None) is not None]
        try:
            result.set_result([self._state(answer) for answer in answers])
        except Exception as error:
            result.set_exception(error)
        except BaseException as panic:  # Rust's, which would end every job
            result.set_exception(RuntimeError(panic))

    def _state(self, answer: Answer) -> GuideState:
        if answer.guidance.grammar in self._given_up:
            return _GIVEN_UP
        try:
            if answer.id not in self._known:
                self._open(answer)
            state = self._follow(answer.id, answer.tokens[self._known[answer.id] :], True, answer.look_ahead)
            self._known[answer.id] = len(answer.tokens)
        except OverBudget:
            self._given_up.add(answer.guidance.grammar)
            self._forget()  # the answers to other grammars are then rebuilt from their tokens
            return _GIVEN_UP
        assert state is not None
        return state

    def _open(self, answer: Answer) -> None:
        """Build an answer's guide, and give it all its tokens but the last."""
        self._known[answer.id] = len(answer.tokens[:-1])
        self._costly |= is_costly(answer.guidance.grammar)
        # It has compiled within the budget once, and a slower run must not end it now.
        self._call(answer.id, answer.guidance, [], False, 2 * limits.MAX_COMPILE_SECONDS)
        for index, token in enumerate(answer.tokens[:-1]):
            if self._costly:
                self._follow(answer.id, answer.tokens[index:-1], wants_state=False)
                break
            self._follow(answer.id, [token], wants_state=False)

    def _follow(
        self, id: int, tokens: list[int], wants_state: bool, look_ahead: tuple[list[int], int] | None = None
    ) -> GuideState | None:
        spent_before = self._spent_s
        # The first mask belongs to compiling.
        masks = len(tokens) + (0 if look_ahead is None else look_ahead[1])
        seconds = masks * limits.MAX_MASK_SECONDS or 2 * limits.MAX_COMPILE_SECONDS
        state = self._call(id, None, tokens, wants_state, seconds, look_ahead)
        took_s = self._spent_s - spent_before
        self._behind_s = max(0.0, self._behind_s + took_s - _PACE_S)
        self._costly |= self._behind_s > _BEHIND_S or self._spent_s > _IN_PROCESS_S
        if took_s > seconds:
            raise OverBudget
        return state

    def _call(
        self,
        id: int,
        guidance: Guidance | None,
        tokens: list[int],
        wants_state: bool,
        seconds: float,
        look_ahead: tuple[list[int], int] | None = None,
    ) -> GuideState | None:
        self._raise_if_closed()
        order = _Order(id, guidance, tokens, wants_state, self._ended, look_ahead)
        self._ended = []
        if not self._costly:
            started = time.thread_time()
            state = self._guides.obey(order)
            self._spent_s += time.thread_time() - started
            return state
        if self._sandbox is None:
            self._sandbox = Sandbox(self._guides.obey, self._memory, DEEP_STACK_BYTES, NICENESS)
            self._guides = _Guides(self._vocabulary)
        return self._sandbox.call((order,), seconds, self._raise_if_closed)

    def _raise_if_closed(self) -> None:
        if self._closed:
            raise Cancelled

    def _forget(self) -> None:
        self._guides = _Guides(self._vocabulary)
        self._known.clear()
        self._ended = []
        if self._sandbox is not None:
            self._sandbox.close()
            self._sandbox = None
