"""One job inside a worker: its sequences, its clocks, and the way back to its caller."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any

from llguidance import LLMatcher

from lazyengine.core.cost_model import RESERVE_S, Timing
from lazyengine.core.request import Request
from lazyengine.core.sequence import Sequence
from lazyengine.engine.engine import Engine
from lazyengine.outputs import LeaseReport
from lazyengine.text.detokenizer import Detokenizer
from lazyengine.text.grammars import Vocabulary
from lazyengine.text.guide import AnswerGuide
from lazyengine.worker.protocol import Done, Job, Message

PHASES = ("upload", "restore", "prefill", "decode", "save")


class RunningJob:
    """Times are ``time.monotonic()``. Only ``cancelled`` is touched by the caller's thread.

    Attributes:
        send: Passes a message to the caller, without blocking.
        deadline: When the last step must be over.
        saves: Once every sequence has ended, how many saves must finish before the job has.
    """

    def __init__(
        self,
        job: Job,
        granted: float,
        send: Callable[[Message], None],
        vocabulary: Vocabulary,
        took_one: Callable[[], None],
    ) -> None:
        now, priority = time.monotonic(), time.monotonic_ns()
        self.job, self.granted, self.send = job, granted, send
        self.deadline = float("inf") if job.seconds is None else granted + job.seconds - RESERVE_S
        self.cancelled = False
        self.heard_from = False
        self.saves: int | None = None
        compiled = functools.cache(vocabulary.matcher)
        self.sequences: list[Sequence] = []
        for r in job.requests:
            finder, guide = _stop_finder(r, vocabulary.tokenizer), _guide(r, vocabulary, compiled)
            self.sequences.append(Sequence(r, priority, finder, guide))
            took_one()
        self._live = list(self.sequences)
        timed = [(now + t, s) for s in self.sequences if (t := s.request.stops.max_time) is not None]
        self._expiries = sorted(timed, key=lambda pair: -pair[0])

    @property
    def ended(self) -> bool:
        while self._live and self._live[-1].ended:
            self._live.pop()
        return not self._live

    @property
    def next_stop(self) -> float:
        return min(self.deadline, self._expiries[-1][0]) if self._expiries else self.deadline

    def take_expired(self, now: float) -> list[Sequence]:
        """The sequences whose ``max_time`` has run out."""
        expired = []
        while self._expiries and self._expiries[-1][0] <= now:
            expired.append(self._expiries.pop()[1])
        return expired

    def begin(self, engine: Engine, cold: bool) -> None:
        self._cold, self._attach_s = cold, time.monotonic() - self.granted
        self._seconds, self._timings = dict(engine.seconds), list(engine.timings)

    def done(self, engine: Engine) -> Done:
        phases = {
            "attach": self._attach_s,
            **{p: engine.seconds[p] - self._seconds.get(p, 0) for p in PHASES},
        }
        gpu_bytes = engine.device.allocated if engine.device.name == "cuda" else 0
        drafts = sum(s.drafted for s in self.sequences), sum(s.accepted for s in self.sequences)
        held_s = time.monotonic() - self.granted
        report = LeaseReport(self._cold, self.job.seconds, held_s, phases, gpu_bytes, *drafts)
        prefill, decode = (
            Timing(now.nominal - then.nominal, now.real - then.real)
            for now, then in zip(engine.timings, self._timings, strict=True)
        )
        return Done(report, phases["attach"] + phases["upload"] if self._cold else None, prefill, decode)


def _guide(
    request: Request, vocabulary: Vocabulary, compiled: Callable[[str], LLMatcher]
) -> AnswerGuide | None:
    if (guidance := request.guidance) is None:
        return None
    matcher = None if guidance.grammar is None else compiled(guidance.grammar).deep_copy()
    return AnswerGuide(guidance, vocabulary.index(), matcher, request.tokens[request.prompt_length :])


def _stop_finder(request: Request, tokenizer: Any) -> Callable[[int], str | None] | None:
    """The caller cuts the text itself. The worker reads it too, so as to spend no time past a stop string."""
    stops = request.stops
    if not stops.strings:
        return None
    text = Detokenizer(
        tokenizer,
        request.context,
        stop=stops.strings,
        min_tokens=stops.min_tokens,
        skip_special_tokens=stops.skip_special_tokens,
        markers=stops.markers,
    )

    def find(token: int) -> str | None:
        text.push(token)
        return text.stopped

    for token in request.tokens[request.prompt_length :]:
        find(token)
    return find
