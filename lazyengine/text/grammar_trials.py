"""Tries a stranger's grammar in a sandbox, before any process that others depend on compiles it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import NamedTuple

from lazyengine import limits
from lazyengine.host.cancel_scope import raise_if_cancelled
from lazyengine.host.sandbox import NICENESS, OverBudget, Sandbox, can_fork
from lazyengine.host.turns import Turns

# llguidance compiles by recursion, and a chain of 1,000 `$ref`s overflows a thread's usual 8 MiB. The
# deepest grammars within MAX_GRAMMAR_BYTES take under a third of this.
DEEP_STACK_BYTES = 512 * 2**20

# The budget of the first trial. What passes it is safe to compile on any thread of a worker.
_QUICK_S = 0.1
_QUICK_BYTES = 48 * 2**20
_QUICK_STACK_BYTES = 2**20
_QUICK_TURNS = 2

# How long a sandbox waits for a batch's next grammar. It keeps alive all memory that it was forked with.
_IDLE_S = 1.0
_REMEMBERED = 16


class Verdict(NamedTuple):
    """A grammar, which a batch's requests share, or what is wrong with it."""

    grammar: str = ""
    error: str = ""


class GrammarTrials:
    """Each grammar first gets a small budget, and queues for the whole one only if that was not enough.

    So an ordinary schema never waits for a costly one to finish, and the memory of all trials is bounded.
    Any thread of the process that built this may use it.
    """

    def __init__(self, attempt: Callable[[str, bool], Verdict]) -> None:
        """``attempt`` is given a grammar's source, and whether the small budget was too little for it."""
        self._attempt = attempt
        self._quick_turns = Turns(_QUICK_TURNS)
        self._full_turn = Turns(1)
        self._idle: dict[Sandbox[Verdict], threading.Timer] = {}
        self._lock = threading.Lock()
        self._verdicts: dict[str, Verdict] = {}

    def verdict(self, source: str) -> Verdict:
        """Raises ``Cancelled`` soon after the present cancel scope is."""
        if (known := self._verdicts.get(source)) is not None:
            return self._remember(source, known)
        with contextlib.suppress(OverBudget), self._quick_turns.take():
            return self._remember(source, self._verdicts.get(source) or self._try_quickly(source))
        with self._full_turn.take():
            return self._remember(source, self._verdicts.get(source) or self._try_fully(source))

    def _try_quickly(self, source: str) -> Verdict:
        if not can_fork():
            raise OverBudget  # nothing would keep it to a small budget
        try:
            sandbox, timer = self._idle.popitem()
            timer.cancel()
        except KeyError:
            sandbox = Sandbox(self._attempt, _QUICK_BYTES, _QUICK_STACK_BYTES)
        verdict = sandbox.call((source, False), _QUICK_S, raise_if_cancelled)
        timer = threading.Timer(_IDLE_S, self._retire, [sandbox])
        timer.daemon = True
        self._idle[sandbox] = timer
        timer.start()
        return verdict

    def _retire(self, sandbox: Sandbox[Verdict]) -> None:
        if self._idle.pop(sandbox, None) is not None:
            sandbox.close()

    def _try_fully(self, source: str) -> Verdict:
        seconds, memory = limits.MAX_COMPILE_SECONDS, limits.MAX_COMPILE_BYTES
        try:
            with contextlib.closing(Sandbox(self._attempt, memory, DEEP_STACK_BYTES, NICENESS)) as sandbox:
                return sandbox.call((source, True), seconds, raise_if_cancelled)
        except OverBudget:
            return Verdict(error=f"compiling it takes over {seconds:g} s of CPU time or {memory >> 20} MiB")

    def _remember(self, source: str, verdict: Verdict) -> Verdict:
        with self._lock:
            self._verdicts.pop(source, None)
            self._verdicts[source] = verdict
            if len(self._verdicts) > _REMEMBERED:
                del self._verdicts[next(iter(self._verdicts))]
        return verdict
