"""Continuous batching with chunked prefill. A step is planned, run elsewhere, and committed."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from lazyengine.core.kv_cache import BlockLoad, KvCache
from lazyengine.core.request import Finish, TokenLogprobs
from lazyengine.core.sequence import Sequence
from lazyengine.core.speculation import LONG_MATCH, Drafter, PromptLookup, Proposal


class Span(NamedTuple):
    """Tokens ``start`` to ``stop`` of a sequence. It ``samples`` the next token if they are its last."""

    sequence: Sequence
    start: int
    stop: int
    samples: bool


@dataclass
class Step:
    """One pass through the model. Spans of a single token come first.

    In speculative decoding, a draft is one more span of a single token. It comes right after the span whose
    sample it guesses. Its own sample is accepted if every draft up to it was right. A step whose first span
    is itself a draft continues the drafts of the step before it.
    """

    spans: list[Span] = field(default_factory=list)
    admitted: list[Sequence] = field(default_factory=list)
    loads: list[BlockLoad] = field(default_factory=list)
    drafts: dict[int, int] = field(default_factory=dict)  # their tokens, by index of span

    @cached_property
    def is_decode(self) -> bool:
        return all(samples and stop - start == 1 for _, start, stop, samples in self.spans)


@dataclass(frozen=True)
class StepOutput:
    """A token for each span that samples. Log-probabilities are by index of span, where asked for."""

    tokens: list[int]
    logprobs: dict[int, TokenLogprobs] = field(default_factory=dict)
    prompt_logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)


class Scheduler:
    """First come, first served. When pages run out, the youngest sequence gives up its own and waits.

    Steps may be planned before earlier ones are committed, as long as they run and commit in order.

    Attributes:
        max_step_tokens: The most tokens in a step.
        splits_prompts: Whether a long prompt is prefilled in chunks, so that no step takes long.
    """

    splits_prompts = True

    def __init__(
        self, cache: KvCache, slots: int, max_step_tokens: int, drafter: Drafter | None = None
    ) -> None:
        self.cache = cache
        self.max_step_tokens = max_step_tokens
        self.drafter = drafter
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, None] = {}
        self._free_slots = list(reversed(range(slots)))
        # Steps in flight that verify drafts. Until they end, the lengths of their sequences are not known.
        self._verifying = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def end(self, sequence: Sequence, finish: Finish | None = None) -> None:
        """Finish a sequence, or withdraw it. What steps in flight compute for it is ignored."""
        if not sequence.ended:
            sequence.ended = True
            sequence.finish = finish
            self.waiting.pop(sequence, None)
            if sequence in self.running:
                self._stop_running(sequence)

    def plan(self, budget: int | None = None) -> Step | None:
        """The next step, of at most ``budget`` tokens, or None if all must wait for a commit or a save."""
        allowed = min(self.max_step_tokens, budget or self.max_step_tokens)
        step = self._plan_past_drafts(allowed) if self._verifying else self._plan(allowed)
        self._verifying += bool(step.drafts)
        return step if step.spans else None

    def _plan(self, allowed: int) -> Step:
        step = Step()
        left = allowed
        crowded = False  # a running sequence found no page
        for sequence in list(self.running):
            length = sequence.length
            if sequence.slot is None or length >= sequence.request.stops.max_length or not left:
                continue
            # Its mask needs the pending token, and then takes time.
            if sequence.is_guided and (sequence.num_pending_tokens or sequence.waits_for_guide):
                continue
            if self.cache.is_stale(sequence, length):
                self._preempt(sequence)
                continue
            stop = min(length, sequence.num_scheduled + left)
            if stop - sequence.num_scheduled > 1:
                stop = self.cache.limit(sequence, stop)
            while not (fits := self.cache.extend(sequence, stop)):
                crowded = True
                if not self._preempt_for(sequence):
                    break
            if fits:
                left -= self._add_span(step, sequence, stop, stop == length)
        while left and not crowded and (newcomer := self._admit(step)) is not None:
            stop = self.cache.limit(newcomer, min(newcomer.length, newcomer.num_scheduled + left))
            fits = self.cache.extend(newcomer, stop)
            assert fits, "opening a sequence makes room for its first chunk"
            left -= self._add_span(step, newcomer, stop, stop == newcomer.length)
        if allowed - left > len(step.spans):  # some span is a prefill
            step.spans.sort(key=lambda span: span.stop - span.start > 1)
        elif self.drafter is not None and not crowded:
            self._draft(self.drafter, step, left)
        return step

    def commit(self, step: Step, output: StepOutput) -> None:
        """Give the oldest step's tokens to its sequences, and end those that have finished."""
        self._verifying -= bool(step.drafts)
        self.cache.loaded(step.loads)
        tokens = iter(output.tokens)
        size = self.cache.block_size
        for index, (sequence, start, stop, samples) in enumerate(step.spans):
            token = next(tokens) if samples else None
            sequence.num_pending_tokens -= samples
            sequence.num_steps_in_flight -= 1
            if sequence.ended:
                continue
            if index in step.drafts and not self._accept(step, index):
                continue
            if index in output.prompt_logprobs:
                sequence.add_prompt_logprobs(start, output.prompt_logprobs[index])
            if sequence.slot is not None:
                before, sequence.num_committed = sequence.num_committed, stop
                if stop // size > before // size:
                    self.cache.publish_full_blocks(sequence)
            if token is not None and (finish := sequence.append(token, output.logprobs.get(index))):
                self.end(sequence, finish)

    def _draft(self, drafter: Drafter, step: Step, left: int) -> None:
        """Add drafts to a step that only decodes. They take what is spare, and preempt nobody."""
        plain = step.spans
        if not 0 < len(plain) <= drafter.rows // 2 or not all(span.samples for span in plain):
            return
        proposals = [self._propose(drafter, span.sequence, drafter.speculation.drafts) for span in plain]
        if not any(proposals):
            return
        chosen = drafter.choose(
            [span.stop for span in plain], proposals, min(left, drafter.rows - len(plain))
        )
        step.spans = []
        for span, drafts in zip(plain, chosen, strict=True):
            step.spans.append(span)
            self._add_drafts(step, span.sequence, drafts)

    def _plan_past_drafts(self, allowed: int) -> Step:
        """The step after one that is still verifying drafts. Usually there is none until that has ended.

        But if the only running sequence has matched its context for ``LONG_MATCH`` tokens, the drafts in
        flight are assumed to be right. The device then need not wait for the host. If one was wrong after
        all, the whole step is discarded.
        """
        step = Step()
        drafter = self.drafter
        if drafter is None or self.waiting or len(self.running) != 1:
            return step
        (sequence,) = self.running
        # A rejected draft sets ``num_scheduled`` back. Penalties would count a discarded step's tokens.
        if sequence.num_scheduled >= len(sequence.tokens) and not sequence.request.sampling.needs_history:
            proposals = self._propose(drafter, sequence, min(allowed, 1 + drafter.speculation.drafts))
            if len(proposals) > 1 and sequence.lookup is not None and sequence.lookup.matched >= LONG_MATCH:
                self._add_drafts(step, sequence, [proposal.token for proposal in proposals])
        return step

    def _add_drafts(self, step: Step, sequence: Sequence, drafts: list[int]) -> None:
        if drafts and self.cache.extend(sequence, sequence.num_scheduled + len(drafts)):
            for token in drafts:
                step.drafts[len(step.spans)] = token
                self._add_span(step, sequence, sequence.num_scheduled + 1, samples=True)

    def _propose(self, drafter: Drafter, sequence: Sequence, most: int) -> list[Proposal]:
        """What may follow the tokens that are planned. Those still in flight are guessed too, and skipped."""
        tokens = sequence.tokens
        # A lease's first token waits for no search, and a mask needs the token before it.
        if len(tokens) == len(sequence.request.tokens) or sequence.is_guided:
            return []
        if sequence.lookup is None:
            sequence.lookup = PromptLookup(drafter.speculation)
        unseen = sequence.num_scheduled - len(tokens)
        count = min(most, self.cache.reach(sequence) - sequence.num_scheduled)
        return sequence.lookup.propose(tokens, unseen + count)[unseen:]

    def _accept(self, step: Step, index: int) -> bool:
        """Whether a draft was right. If not, its sequence is set back, and later tokens overwrite its KV."""
        sequence, position, _, _ = step.spans[index]
        right = sequence.tokens[position:] == [step.drafts[index]]
        if index:  # a first span saves no step
            sequence.drafted += 1
            sequence.accepted += right
        if not right:
            sequence.num_scheduled = sequence.num_committed
        return right

    def _add_span(self, step: Step, sequence: Sequence, stop: int, samples: bool) -> int:
        """Add a sequence's tokens up to ``stop`` to a step, and say how many those are."""
        start = sequence.num_scheduled
        sequence.num_scheduled = stop
        step.spans.append(Span(sequence, start, stop, samples))
        sequence.num_pending_tokens += samples
        sequence.num_steps_in_flight += 1
        return stop - start

    def next_waiting(self) -> Sequence | None:
        return next((sequence for sequence in self.waiting if not sequence.waits_for_guide), None)

    def _admit(self, step: Step) -> Sequence | None:
        sequence = self.next_waiting() if self._free_slots else None
        # One that was preempted must first learn the tokens that are still on their way.
        if sequence is None or sequence.num_steps_in_flight:
            return None
        loads = self.cache.open(sequence, self.max_step_tokens)
        if loads is None:
            return None
        del self.waiting[sequence]
        self.running[sequence] = None
        sequence.slot = self._free_slots.pop()
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = min(sequence.num_scheduled, sequence.request.prompt_length)
        step.admitted.append(sequence)
        step.loads += loads
        return sequence

    def _preempt_for(self, sequence: Sequence) -> bool:
        youngest = next(reversed(self.running))
        # Pages that are on their way to the host come back in a moment, and are worth waiting for.
        if youngest is sequence or self.cache.saving:
            return False
        self._preempt(youngest)
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._stop_running(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)

    def _stop_running(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        del self.running[sequence]
        self._free_slots.append(sequence.slot)
        sequence.slot = None
        self.cache.close(sequence)
