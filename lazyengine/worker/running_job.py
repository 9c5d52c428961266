"""One job inside a worker: its sequences, its clocks, and the way back to its caller."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from lazyengine.core.cost_model import RESERVE_S, Timing
from lazyengine.core.request import Request
from lazyengine.core.sequence import Sequence
from lazyengine.engine.engine import Engine
from lazyengine.host.heartbeat import LEASE_PHASES
from lazyengine.outputs import LeaseReport
from lazyengine.text.bans import BanGuide, PromptBans
from lazyengine.text.detokenizer import Detokenizer
from lazyengine.text.grammars import Vocabulary
from lazyengine.text.guide import AnswerGuide
from lazyengine.worker.job_guides import JobGuides
from lazyengine.worker.protocol import Done, Job, Message


class RunningJob:
    """Times are ``time.monotonic()``. Once it is prepared, only ``cancel`` is for other threads.

    Attributes:
        number: Tells it from the worker's other jobs. It is positive.
        probation: While it is not 0, the job must run alone.
        send: Passes a message to the caller, without blocking.
        granted: When the lease began.
        heard_from: Whether the caller has been sent any update. The first is sent without delay.
        deadline: When the last step must be over.
        guides: None unless a request has a grammar.
        saves: Once every sequence has ended, how many saves must finish before the job has.
    """

    def __init__(self, number: int, job: Job, granted: float, send: Callable[[Message], None]) -> None:
        self.number = number
        self.speed = job.speed
        self.granted = granted
        self.send = send
        self.deadline = float("inf") if job.seconds is None else granted + job.seconds - RESERVE_S
        self.probation = job.probation
        self.cancelled = False
        self.heard_from = False
        self.saves: int | None = None
        self.sequences: list[Sequence] = []
        self.guides: JobGuides | None = None
        self._job = job

    def prepare(self, vocabulary: Vocabulary, beat: Callable[[], None]) -> None:
        """Make the sequences. It calls ``beat`` after each."""
        now = time.monotonic()
        priority = time.monotonic_ns()
        for request in self._job.requests:
            if self.cancelled:
                break
            find_stop = _stop_finder(request, vocabulary.tokenizer)
            guide = _guide(request, vocabulary)
            self.sequences.append(Sequence(request, priority, find_stop, guide, self.number))
            beat()
        if guided := [s for s in self.sequences if s.request.guidance and s.request.guidance.grammar]:
            self.guides = JobGuides(guided, vocabulary)
        self._add_bans(beat)
        self._live = list(self.sequences)
        timed = [(now + t, s) for s in self.sequences if (t := s.request.stops.max_time) is not None]
        self._expiries = sorted(timed, key=lambda pair: -pair[0])

    def _add_bans(self, beat: Callable[[], None]) -> None:
        shared: dict[tuple[int, int], PromptBans] = {}
        for sequence in self.sequences:
            request = sequence.request
            if request.bans is None or self.cancelled:
                continue
            if (key := (id(request.prompt), id(request.sampling))) not in shared:
                shared[key] = PromptBans(request)
            sequence.guide = BanGuide(shared[key], request.answer, sequence.guide)
            beat()

    def cancel(self) -> None:
        self.cancelled = True

    def review_probation(self, slots: int) -> None:
        """End it once those sequences that could have been running at the failure have got past it."""
        started = [s for s in self.sequences[:slots] if s.slot is not None or s.ended]
        passed = (s.ended or s.num_tokens - s.request.length >= self.probation for s in started)
        if self.ended or (started and all(passed)):
            self.probation = 0

    @property
    def ended(self) -> bool:
        while self._live and self._live[-1].ended:
            self._live.pop()
        return not self._live

    @property
    def waits_for_guides(self) -> bool:
        return self.guides is not None and self.guides.round is not None and not self.ended

    def close(self) -> None:
        if self.guides is not None:
            self.guides.close()

    @property
    def next_stop(self) -> float:
        """The deadline, or the next time at which a sequence's ``max_time`` runs out."""
        return min(self.deadline, self._expiries[-1][0]) if self._expiries else self.deadline

    def take_expired(self, now: float) -> list[Sequence]:
        """The sequences whose ``max_time`` has run out."""
        expired = []
        while self._expiries and self._expiries[-1][0] <= now:
            expired.append(self._expiries.pop()[1])
        return expired

    def begin(self, engine: Engine, cold: bool) -> None:
        """Note the engine's running totals, which other jobs add to as well."""
        self._cold = cold
        self._attach_s = time.monotonic() - self.granted
        self._seconds_before = dict(engine.seconds)
        self._timings_before = dict(engine.timings)

    def done(self, engine: Engine) -> Done:
        phases = {phase: engine.seconds[phase] - self._seconds_before.get(phase, 0) for phase in LEASE_PHASES}
        phases["attach"] = self._attach_s
        accepted = sum(sequence.accepted for sequence in self.sequences)
        tokens = sum(len(sequence.answer) - len(sequence.request.answer) for sequence in self.sequences)
        report = LeaseReport(
            cold=self._cold,
            requested_s=self._job.seconds,
            held_s=time.monotonic() - self.granted,
            phases=phases,
            gpu_bytes=engine.device.allocated if engine.device.name == "cuda" else 0,
            draft_tokens=sum(sequence.drafted for sequence in self.sequences),
            accepted_tokens=accepted,
            tokens_per_step=tokens / (tokens - accepted) if accepted else 1.0,
        )
        ready_s = phases["attach"] + phases["upload"] if self._cold else None
        return Done(report, ready_s, self._timing(engine, "prefill"), self._timing(engine, "decode"))

    def _timing(self, engine: Engine, phase: str) -> Timing:
        now, before = engine.timings[phase], self._timings_before[phase]
        return Timing(now.nominal - before.nominal, now.real - before.real)


def _guide(request: Request, vocabulary: Vocabulary) -> AnswerGuide | None:
    """For a thinking budget alone, which costs next to nothing."""
    if (guidance := request.guidance) is None or guidance.grammar is not None:
        return None
    return AnswerGuide(guidance, vocabulary.index(), None, request.answer)


def _stop_finder(request: Request, tokenizer: Any) -> Callable[[int], str | None] | None:
    """The caller cuts the text itself. The worker reads it too, so as to spend no time past a stop string."""
    if not request.stops.strings:
        return None
    text = Detokenizer.of(request, tokenizer)

    def find(token: int) -> str | None:
        text.push(token)
        return text.stopped

    for token in request.answer:
        find(token)
    return find
