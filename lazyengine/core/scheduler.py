"""Continuous batching with chunked prefill. A step is planned, run elsewhere, and committed."""

from __future__ import annotations

from lazyengine.core.drafter import Drafter
from lazyengine.core.fairness import FairQueue, share_prefill
from lazyengine.core.kv_cache import KvCache
from lazyengine.core.request import Finish
from lazyengine.core.sequence import Sequence
from lazyengine.core.step import Step, StepOutput


class Scheduler:
    """Jobs share it fairly. When pages run out, the youngest sequence of the job that runs most waits.

    Steps may be planned before earlier ones are committed, as long as they run and commit in order.

    Attributes:
        max_step_tokens: The most tokens in a step. Several jobs need at least four.
        splits_prompts: Whether a long prompt is prefilled in chunks, so that no step takes long.
    """

    splits_prompts = True

    def __init__(
        self,
        cache: KvCache,
        slots: int,
        max_step_tokens: int,
        drafter: Drafter | None = None,
        max_adapters: int = 0,
    ) -> None:
        self.cache = cache
        self.slots = slots
        self.max_step_tokens = max_step_tokens
        self.drafter = drafter
        self.queue = FairQueue(max_adapters)
        self._free_slots = list(reversed(range(slots)))
        # Steps in flight that verify drafts. Until they end, the lengths of their sequences are not known.
        self._verifying = 0
        # For the sequences whose images cannot be split: by how many tokens one may overrun a step.
        self._overruns: dict[Sequence, int] = {}

    @property
    def running(self) -> dict[Sequence, None]:
        return self.queue.running

    @property
    def waits_for_guides(self) -> bool:
        return any(sequence.waits_for_guide for sequence in self.running)

    def add(self, sequence: Sequence) -> None:
        self.queue.add(sequence)
        if (media := sequence.request.media) is not None and media.bidirectional:
            self._overruns[sequence] = media.longest_whole_run

    def remove(self, sequence: Sequence) -> None:
        """Take a sequence out until it is added again. It still gets the tokens that are in flight."""
        if sequence.slot is not None:
            self._stop_running(sequence)
        self.queue.remove(sequence)
        self._overruns.pop(sequence, None)

    def end(self, sequence: Sequence, finish: Finish | None = None) -> None:
        """Finish a sequence, or withdraw it. What steps in flight compute for it is ignored."""
        if not sequence.ended:
            sequence.ended = True
            sequence.finish = finish
            self.remove(sequence)

    def plan(self, budget: int | None = None) -> Step | None:
        """The next step, of at most ``budget`` tokens, or None if all await a commit, save or mask.

        One image that cannot be split may overrun the budget, but never ``max_step_tokens``.
        """
        allowed = self.max_step_tokens - max(self._overruns.values(), default=0)
        allowed = min(allowed, budget or allowed)
        step = self._plan_drafts(allowed) or (Step() if self._verifying else self._plan(allowed))
        if self.drafter is not None:
            self.drafter.planned(step)
        self._verifying += bool(step.drafts)
        # A turn runs out also while its sequence waits for a mask, or a slow one would keep its slot.
        self.queue.steps += bool(step.spans) or self.waits_for_guides
        return step if step.spans else None

    def _plan(self, allowed: int) -> Step:
        step = Step()
        if (turn := self.queue.adapter_turn()) is not None:
            claimant, victims = turn
            for victim in reversed(victims):
                self._preempt(victim, favoured=False)
            self.queue.favour(claimant)
        self.queue.rank()
        ranked = list(self.running)
        left = allowed
        shares: dict[Sequence, int] = {}
        if self.queue.is_shared:
            spent, shares = self._share(step, ranked, allowed)
            left -= spent + sum(shares.values())
        crowded = False  # a running sequence found no page
        may_go_stale = self.cache.has_longrope
        for sequence in ranked:
            if shares and sequence in shares:
                most = shares.pop(sequence)
                left += most
            else:
                most = left
            length = sequence.length
            if sequence.slot is None or not most or not sequence.can_step:
                continue
            if may_go_stale and self.cache.is_stale(sequence, length):
                self._preempt(sequence)
                continue
            start = sequence.num_scheduled
            stop = start + 1
            charge = 1
            if length > stop or start < sequence.images_end:
                stop, charge = self._chunk(step, sequence, most)
                if stop == start:
                    continue
            while not (fits := self.cache.extend(sequence, stop)):
                crowded = True
                # Pages that are on their way to the host come back in a moment, and are worth waiting for.
                if ranked[-1] is sequence or self.cache.saving:
                    break
                self._preempt(ranked.pop())
            if fits:
                step.add_span(sequence, stop, stop == length)
                left -= charge
        while left and not crowded and (head := self.queue.head()) is not None:
            if not self._may_join(step, head) or not self._admit(step, head):
                break
            left -= self._add_first_span(step, head, left)
        # Decodes go first, and the longest first, so that attention ends with its shortest programs.
        step.spans.sort(key=lambda span: -span.stop if span.stop - span.start == 1 else 0)
        return step

    def _share(self, step: Step, ranked: list[Sequence], allowed: int) -> tuple[int, dict[Sequence, int]]:
        """Start the sequences of underserved jobs, and deal out the rest of the step's prefill tokens.

        It returns how many tokens the former took, and the most that each running prefill may take.
        Whoever has to make way is taken out of ``ranked``.
        """
        prefilling = [sequence for sequence in ranked if sequence.is_prefilling]
        # A full batch of decodes must not leave a newcomer's prompt a token a step.
        tokens = max(allowed - len(ranked) + len(prefilling), allowed // 4)
        reserved = (tokens + 1) // 2 if prefilling else 0
        spent = 0
        for choose in (self.queue.head, self.queue.shortest_newcomer):
            while spent < tokens - reserved and (sequence := choose()) is not None:
                if not self.queue.is_underserved(sequence, ranked) or not self._claim(step, sequence, ranked):
                    break
                spent += self._add_first_span(step, sequence, tokens - reserved - spent)
        still_running = [sequence for sequence in prefilling if sequence.slot is not None]
        return spent, share_prefill(still_running, tokens - spent, reserved)

    def _claim(self, step: Step, sequence: Sequence, ranked: list[Sequence]) -> bool:
        """Admit a sequence, if need be in the place of others."""
        if not self._may_join(step, sequence):
            return False
        freed = 0
        while not self._admit(step, sequence):
            victim = self.queue.victim(sequence, ranked, for_pages=bool(self._free_slots))
            # Some of a victim's pages come back only once they are saved, so enough may have been freed.
            if victim is None or freed >= sequence.num_tokens:
                return False
            freed += victim.num_scheduled
            ranked.remove(victim)
            self._preempt(victim, favoured=False)
            self.queue.favour(sequence)
        return True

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
            if index in step.drafts:
                sequence.num_unverified -= 1
                if not sequence.ended:
                    self._judge(sequence, index, output.rejected)
            if sequence.ended or index in output.rejected:
                continue
            if samples:  # the step may have been planned beyond drafts that were then rejected
                stop = sequence.num_tokens
            if index in output.prompt_logprobs:
                sequence.add_prompt_logprobs(start, output.prompt_logprobs[index])
            if sequence.slot is not None:
                before, sequence.num_committed = sequence.num_committed, stop
                if stop // size > before // size or stop == sequence.images_end:
                    self.cache.publish_full_blocks(sequence)
            if index in output.pooled:
                sequence.pooled = output.pooled[index]
                self.end(sequence, Finish("stop"))
            elif token is not None and (finish := sequence.append(token, output.logprobs.get(index))):
                self.end(sequence, finish)
        if self.drafter is not None:
            self.drafter.committed(step, output.next_drafts)

    def _plan_drafts(self, allowed: int) -> Step | None:
        """Drafts take what is spare. They preempt nobody, and keep nobody waiting who could start."""
        queue = self.queue
        if self.drafter is None or (queue.has_waiting and (self._free_slots or queue.is_shared)):
            return None
        return self.drafter.plan(list(self.running), self.cache, allowed, self._verifying > 0)

    def _judge(self, sequence: Sequence, index: int, rejected: set[int]) -> None:
        """Note the verdict on a draft. After a wrong one, later tokens overwrite its KV."""
        sequence.drafted += 1
        sequence.accepted += index not in rejected
        if index - 1 not in rejected and sequence.proposer is not None:
            sequence.proposer.observe(index not in rejected)
        if index in rejected and sequence.slot is not None:
            sequence.num_scheduled -= 1

    def _chunk(self, step: Step, sequence: Sequence, most: int) -> tuple[int, int]:
        """Where a sequence's next span stops, and how many of its ``most`` tokens that is charged for.

        The tower's work counts too. The span is empty if it would be the second to overrun the step.
        """
        start = sequence.num_scheduled
        stop = min(sequence.length, start + most)
        cost = 0
        if (media := sequence.request.media) is not None:
            stop, cost = media.fit_span(start, stop, most)
        if stop - start > most:
            if step.overruns:
                return start, most
            step.overruns = True
        stop = self.cache.limit(sequence, stop)
        return stop, min(most, stop - start + cost)

    def _add_first_span(self, step: Step, sequence: Sequence, most: int) -> int:
        stop, charge = self._chunk(step, sequence, most)
        if stop > sequence.num_scheduled:
            fits = self.cache.extend(sequence, stop)
            assert fits, "opening a sequence makes room for its first chunk"
            step.add_span(sequence, stop, stop == sequence.length)
        return charge

    def _may_join(self, step: Step, sequence: Sequence) -> bool:
        """Whether a waiting sequence could start in this step, given a slot and pages."""
        # One that was preempted must first learn the tokens that are still on their way.
        return not sequence.num_steps_in_flight

    def _admit(self, step: Step, sequence: Sequence) -> bool:
        loads = self.cache.open(sequence, self.max_step_tokens) if self._free_slots else None
        if loads is None:
            return False
        self.queue.start(sequence)
        sequence.slot = self._free_slots.pop()
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = min(sequence.num_scheduled, sequence.request.prompt_length)
        step.admitted.append(sequence)
        step.loads += loads
        return True

    def _preempt(self, sequence: Sequence, favoured: bool = True) -> None:
        """Have a running sequence wait. Unless it made way for another job, its own stays ``favoured``."""
        self._stop_running(sequence)
        self.queue.add(sequence, first=True)
        if favoured:
            self.queue.favour(sequence)

    def _stop_running(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self.queue.remove(sequence)
        self._free_slots.append(sequence.slot)
        sequence.slot = None
        self.cache.close(sequence)
