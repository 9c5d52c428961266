"""Random arrivals, lengths, budgets and withdrawals, with each batch's invariants checked at every step."""

import random

import pytest

from lazyengine.core.blocks import CacheGroup, PagePool
from lazyengine.core.kv_cache import KvCache
from lazyengine.core.padded_scheduler import SLACK, Batching, BatchLimits, PaddedScheduler
from lazyengine.core.request import Request, StopCriteria
from lazyengine.core.sequence import Sequence
from lazyengine.core.step import StepOutput

BLOCK, PAGES, CONTEXT = 4, 60, 100


def build(batching, slots=8):
    pool = PagePool(lambda n: list(range(pool.capacity, pool.capacity + n)) * (pool.capacity + n <= PAGES))
    cache = KvCache([CacheGroup(pool)], BLOCK, None, reuse=False)
    return PaddedScheduler(cache, slots, BatchLimits(batching, CONTEXT, step_tokens=128, pass_tokens=20))


def sequence(prompt, answer, job=0):
    return Sequence(
        Request(0, (1,) * prompt, StopCriteria(min(CONTEXT, prompt + answer)), encoder_length=prompt), job=job
    )


@pytest.mark.parametrize("batching", Batching)
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("jobs", [1, 3, 30])
def test_each_row_has_read_exactly_its_sequence(batching, seed, jobs):
    rng, scheduler = random.Random(seed), build(batching)
    coming = [sequence(rng.choice((3, 3, 20, 90)), rng.randint(1, 99), i % jobs) for i in range(30)]
    everyone, withdrawn = list(coming), set()
    while coming or scheduler.running or scheduler.queue.waiting:
        while coming and rng.random() < 0.2:
            scheduler.add(coming.pop())
        if scheduler.running and rng.random() < 0.01:
            withdrawn.add(leaver := rng.choice(list(scheduler.running)))
            scheduler.end(leaver)
        if (step := scheduler.plan(rng.choice((None, 30)))) is None:
            assert not scheduler.running and not scheduler.queue.waiting
            continue
        rows = [row for batch in scheduler.batches for row in batch.rows if row]
        assert [span.sequence for span in step.spans] == rows and set(rows) == set(scheduler.running)
        assert all(span.samples for span in step.spans)
        for batch in scheduler.batches:
            if batch.state is None:
                batch.state = [len(row.tokens) for row in batch.rows]
                answers = {len(row.tokens) - row.request.prompt_length for row in batch.rows}
                assert batching is not Batching.SAME_ANSWER_LENGTH or len(answers) == 1
                assert batching is not Batching.SAME_LENGTH or len(set(batch.state)) == 1
                assert batching is not Batching.NONE or len(batch.rows) == 1
            else:
                batch.state = [read + 1 for read in batch.state]
            assert batch.width == max(batch.state) < CONTEXT
            assert all(not r or len(r.tokens) == n for r, n in zip(batch.rows, batch.state, strict=True))
        kept = [batch for batch in scheduler.batches if not set(batch.rows) & set(step.admitted)]
        assert sum(len(batch.rows) * (batch.width - 1) for batch in kept) <= SLACK * PAGES * BLOCK
        scheduler.commit(step, StepOutput([2] * len(rows)))
        scheduler.cache.check()
    assert all(s.num_tokens == s.request.stops.max_length for s in everyone if s not in withdrawn)


def test_a_trickle_of_callers_comes_to_share_one_pass():
    scheduler, passes = build(Batching.ANY_LENGTH), []
    for number in range(30):
        if number < 5:
            scheduler.add(sequence(3, 40))
        step = scheduler.plan()
        passes.append(len(scheduler.batches))
        scheduler.commit(step, StepOutput([2] * len(step.spans)))
    assert passes[1] == 2 and passes[10:] == [1] * 20
