"""How long one job waits for others, counted in steps."""

import pytest

from lazyengine.core.adapters import FileHandle, LiveAdapter
from lazyengine.core.blocks import CacheGroup, PagePool
from lazyengine.core.fairness import NEWCOMER_STEPS, TURN_STEPS
from lazyengine.core.kv_cache import KvCache
from lazyengine.core.padded_scheduler import Batching, BatchLimits, PaddedScheduler
from lazyengine.core.request import Request, StopCriteria
from lazyengine.core.scheduler import Scheduler
from lazyengine.core.sequence import Sequence
from lazyengine.core.step import StepOutput

BLOCK, STEP_TOKENS, ENDLESS = 4, 64, 10**6
both_schedulers = pytest.mark.parametrize("padded", [False, True], ids=["native", "padded"])


class Bench:
    def __init__(self, slots=8, pages=10**6, padded=False, max_adapters=0):
        pool = PagePool(
            lambda n: list(range(pool.capacity, pool.capacity + n)) * (pool.capacity + n <= pages)
        )
        cache = KvCache([CacheGroup(pool)], BLOCK, None, reuse=False)
        limits = BatchLimits(Batching.ANY_LENGTH, 2 * ENDLESS, STEP_TOKENS, pass_tokens=20)
        self.scheduler = (
            PaddedScheduler(cache, slots, limits)
            if padded
            else Scheduler(cache, slots, STEP_TOKENS, None, max_adapters)
        )
        self.jobs = 0

    def submit(self, count=1, prompt=3, answer=ENDLESS, adapter=None, same_job=False):
        self.jobs += not same_job
        live = adapter and LiveAdapter(FileHandle(0, 0, (0, 0), 0), adapter.encode(), sites=1)
        request = Request(0, (1,) * prompt, StopCriteria(prompt + answer), adapter=live)
        sequences = [Sequence(request, job=self.jobs) for _ in range(count)]
        for sequence in sequences:
            self.scheduler.add(sequence)
        return sequences

    def run(self, steps):
        for _ in range(steps):
            step = self.scheduler.plan()
            self.scheduler.commit(step, StepOutput([2] * sum(span.samples for span in step.spans)))
            self.scheduler.cache.check()
        return step

    def steps_to_finish(self, sequence, most=1000):
        return next(steps for steps in range(1, most) if self.run(1) and sequence.ended)


def running(sequences):
    return sum(sequence.slot is not None for sequence in sequences)


@both_schedulers
@pytest.mark.parametrize("limits", [{"slots": 8}, {"slots": 64, "pages": 64}], ids=["slots", "pages"])
def test_a_newcomer_starts_at_once_beside_a_batch(padded, limits):
    bench = Bench(padded=padded, **limits)
    bench.submit(256)
    bench.run(20)
    (newcomer,) = bench.submit(answer=1)
    assert bench.steps_to_finish(newcomer) == 1


@both_schedulers
@pytest.mark.parametrize("slots", [1, 8])
def test_a_newcomer_gets_a_turn_when_every_slot_is_another_callers(padded, slots):
    bench = Bench(slots, padded=padded)
    for _ in range(3 * slots):
        bench.submit()
    bench.run(40)
    (newcomer,) = bench.submit(answer=1)
    assert bench.steps_to_finish(newcomer) == NEWCOMER_STEPS + 1


@both_schedulers
def test_endless_answers_take_long_turns(padded):
    bench = Bench(slots=1, padded=padded)
    sequences = [bench.submit()[0] for _ in range(3)]
    starts = sum(len(bench.run(1).admitted) for _ in range(7 * TURN_STEPS))
    assert all(len(sequence.answer) >= 2 * TURN_STEPS for sequence in sequences)
    assert starts <= 3 + 7


@both_schedulers
def test_batches_get_equal_shares_and_one_alone_gets_all(padded):
    bench = Bench(slots=12, padded=padded)
    first = bench.submit(100)
    bench.run(5)
    assert running(first) == 12
    others = [bench.submit(100) for _ in range(2)]
    bench.run(30)
    assert [running(batch) for batch in (first, *others)] == [4, 4, 4]
    for sequence in (*first, *others[0]):
        bench.scheduler.end(sequence)
    bench.run(30)
    assert running(others[1]) == 12


def test_a_short_prompt_passes_long_ones_and_the_first_of_those_is_not_starved():
    bench = Bench()
    (first,) = bench.submit(prompt=20 * STEP_TOKENS, answer=1)
    bench.submit(prompt=10 * STEP_TOKENS, answer=1)
    bench.run(2)
    for _ in range(19):
        assert not first.ended
        (short,) = bench.submit(prompt=STEP_TOKENS, answer=1)
        assert bench.steps_to_finish(short) == 2
    assert bench.steps_to_finish(first) == 1


def test_decoding_goes_on_beside_a_long_prompt_that_came_first():
    bench = Bench()
    bench.submit(prompt=100 * STEP_TOKENS)
    bench.run(1)
    (bystander,) = bench.submit(answer=20)
    assert bench.steps_to_finish(bystander) == 20


def test_a_step_has_the_longest_decodes_first_and_then_the_prompts():
    bench = Bench()
    short, long, middle = (bench.submit(prompt=length)[0] for length in (3, 20, 9))
    bench.run(2)
    (newcomer,) = bench.submit(prompt=30)
    assert [span.sequence for span in bench.run(1).spans] == [long, middle, short, newcomer]


def test_a_step_full_of_decodes_leaves_a_prompt_a_quarter():
    bench = Bench(slots=STEP_TOKENS)
    bench.submit(256, prompt=1)
    bench.run(3)
    (newcomer,) = bench.submit(prompt=STEP_TOKENS, answer=1)
    assert bench.steps_to_finish(newcomer) == 4


def test_a_batch_that_grows_takes_pages_from_itself():
    bench = Bench(slots=16, pages=48)
    bench.submit(16, answer=100)
    bench.run(3)
    (bystander,) = bench.submit(answer=60)
    assert bench.steps_to_finish(bystander) == 60


def test_a_small_prompt_passes_one_that_waits_for_pages():
    bench = Bench(pages=100)
    bench.submit(prompt=200, answer=150)
    bench.run(10)
    (large,) = bench.submit(prompt=300, answer=1)
    (small,) = bench.submit(answer=1)
    assert bench.steps_to_finish(small) == 1 and not large.has_run
    assert bench.steps_to_finish(large) < 100


def test_only_running_sequences_copy_their_prompt():
    bench = Bench(slots=4)
    sequences = bench.submit(100, prompt=10)
    bench.run(3)
    bench.submit(100, prompt=10)
    bench.run(3)
    assert sum(bool(sequence.tokens) for sequence in sequences) == running(sequences) == 2


def test_callers_take_turns_when_their_adapters_outnumber_the_places():
    bench = Bench(max_adapters=2)
    callers = [bench.submit(2, adapter=name) for name in "abc"]
    for _ in range(4 * TURN_STEPS):
        step = bench.run(1)
        assert len({span.sequence.request.adapter for span in step.spans}) <= 2
    assert all(len(sequence.answer) > TURN_STEPS for caller in callers for sequence in caller)


@pytest.mark.parametrize(("adapter", "most"), [(None, 1), ("a", 1), ("new", NEWCOMER_STEPS + 1)])
def test_a_newcomer_does_not_wait_behind_those_whose_adapters_have_no_place(adapter, most):
    bench = Bench(max_adapters=1)
    for name in "bca":
        bench.submit(adapter=name)
        bench.run(20)
    (newcomer,) = bench.submit(answer=1, adapter=adapter)
    assert bench.steps_to_finish(newcomer) <= most


@pytest.mark.parametrize("traffic", [{"answer": 3}, {"prompt": STEP_TOKENS + 9, "answer": 1}], ids=str)
def test_short_calls_that_overlap_do_not_keep_their_adapters_place_for_ever(traffic):
    bench = Bench(max_adapters=1)
    bench.submit(adapter="busy", **traffic)
    bench.run(1)
    (other,) = bench.submit(answer=20, adapter="other")
    for _ in range(10 * NEWCOMER_STEPS):
        bench.submit(adapter="busy", **traffic)
        bench.run(1)
    assert other.answer


def test_a_long_answer_gets_its_adapters_place_back_from_short_calls():
    bench = Bench(max_adapters=1)
    (long,) = bench.submit(adapter="other")
    for step in range(3 * TURN_STEPS):
        if not step % 10:
            bench.submit(answer=30, adapter="busy")
        bench.run(1)
    assert len(long.answer) >= 3 * NEWCOMER_STEPS


def test_a_batch_that_goes_round_many_adapters_fills_its_slots():
    bench = Bench(slots=16, max_adapters=2)
    batch = [bench.submit(prompt=1, answer=10, adapter=name, same_job=True)[0] for name in "abcd" * 8]
    bench.run(20)
    assert all(sequence.ended for sequence in batch)


def test_prompts_that_are_prefilled_whole_cost_a_bystander_no_more_than_chunks():
    bench = Bench(padded=True)
    bench.submit()
    bench.run(1)
    long = bench.submit(4, prompt=10 * STEP_TOKENS)
    assert [steps for steps in range(40) if set(bench.run(1).admitted) & set(long)] == [0, 10, 20, 30]


def test_a_call_that_is_alone_prefills_its_long_prompts_without_a_rest():
    bench = Bench(padded=True)
    long = bench.submit(4, prompt=10 * STEP_TOKENS)
    bench.run(4)
    assert running(long) == 4


def test_one_calls_long_prompt_does_not_delay_anothers():
    bench = Bench(padded=True)
    bench.submit(4, prompt=10 * STEP_TOKENS)
    bench.run(1)
    newcomer = bench.submit(prompt=10 * STEP_TOKENS)
    bench.run(1)
    assert running(newcomer) == 1
