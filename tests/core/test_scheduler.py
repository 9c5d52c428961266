"""The scheduler, cache and pools against a device that remembers whose keys lie in every page."""

import hashlib
import itertools
import mmap
import random
import sys
import zlib
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from lazyengine.core import cost_model, fairness, recurrent_state
from lazyengine.core.adapters import FileHandle, LiveAdapter
from lazyengine.core.blocks import CacheGroup, PagePool
from lazyengine.core.drafter import Drafter
from lazyengine.core.kv_cache import KvCache, pages_needed
from lazyengine.core.media import Crop, Media, find_runs
from lazyengine.core.request import Finish, PoolingInput, Request, StopCriteria
from lazyengine.core.scheduler import Scheduler
from lazyengine.core.sequence import Sequence
from lazyengine.core.speculation import PromptLookup, Proposal, Speculation
from lazyengine.core.step import Span, StepOutput
from lazyengine.host.kv_store import BlockStore, StoreClient

LONGEST = 24
END = 0
RECURRENT = -1  # in place of a window
WRONG = ("the keys of a wrong draft, or of one after it",)
IMAGE = 9  # the token that stands for an image's
LONGEST_IMAGE = 6
ADAPTERS = [None, *(LiveAdapter(FileHandle(0, 0, (0, 0), 0), name, sites=1) for name in (b"a", b"b", b"c"))]


@pytest.fixture(autouse=True)
def snapshots_and_turns_within_reach(monkeypatch):
    monkeypatch.setattr(recurrent_state, "_PROMPT_TAIL", 2)
    monkeypatch.setattr(recurrent_state, "_STRIDE", 3)
    monkeypatch.setattr(fairness, "TURN_STEPS", 5)
    monkeypatch.setattr(fairness, "NEWCOMER_STEPS", 1)


def sample(seed, key):
    return zlib.crc32(repr((seed, key)).encode()) % 8


def logprobs_at(key):
    return ((key[-1], float(sample(0, key)), len(key)),)


def pool(key):
    return repr(key).encode()


def with_images(content, bidirectional):
    """The prompt and its media, if each run of 1s or 2s from the third token on is an image of that kind."""
    prompt, crops = list(content[:2]), []
    for kind, run in itertools.groupby(content[2:]):
        count = len(list(run))
        is_image = kind in (1, 2) and 1 < count <= LONGEST_IMAGE
        prompt += [IMAGE if is_image else kind] * count
        if is_image:
            crops.append(Crop(hashlib.sha256(bytes([kind, count])).digest(), (), count, cost=kind))
    runs = find_runs([index for index, token in enumerate(prompt) if token == IMAGE], crops)
    return tuple(prompt), Media(0, runs=runs, bidirectional=bidirectional) if runs else None


@dataclass
class Call:
    """A request, the tokens that it would get alone if nothing ended it, and what its caller has."""

    request: Request
    content: tuple = ()  # the prompt before `with_images`
    tokens: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    pooled: bytes = b""
    finish: Finish | None = None
    cancelled: bool = False

    def __post_init__(self):
        self.alone = list(self.request.prompt)
        if self.request.media is not None:
            self.request.media.replace_keys(self.alone, 0)
        while len(self.alone) < self.request.stops.max_length:
            self.alone.append(sample(self.request.seed, self.key(len(self.alone) - 1)))

    def key(self, position):
        """Stands for the keys and values at a position, and holds all that decides them."""
        return (self.request.salt, *self.alone[: position + 1])

    def guess(self, position, salt):
        """Three in four are right."""
        position = min(position, len(self.alone) - 1)
        return self.alone[position] + (sample(salt, self.key(position)) < 2)

    def check(self):
        request, answer = self.request, self.alone[self.request.prompt_length :]
        if request.pooling is not None:
            expected = pool(self.key(request.prompt_length - 1))
            assert (self.tokens, self.pooled, self.finish) == ([], expected, Finish("stop"))
            return
        stopped = bool(request.stops.eos_token_ids) and END in answer
        answer = answer[: answer.index(END) + 1] if stopped else answer
        count = 0 if request.prompt_logprobs is None else request.prompt_length - 1
        logprobs = [logprobs_at(self.key(position)) for position in range(count)]
        assert self.tokens == answer[: len(self.tokens)]
        assert self.prompt_logprobs == logprobs[: len(self.prompt_logprobs)]
        if self.finish is not None:
            assert (self.tokens, self.prompt_logprobs) == (answer, logprobs)
            assert self.finish == Finish("stop" if stopped else "length")


class Lookup(PromptLookup):
    """It is sure of itself, and in a long match."""

    runs_ahead = True

    def __init__(self, call):
        self.call = call

    def propose(self, tokens, count):
        return [Proposal(self.call.guess(len(tokens) + i, len(tokens)), 1.0) for i in range(count)]


@dataclass
class Place:
    """Where a sequence's keys are, which rope they had, and the pages of its state before and after."""

    tables: list
    long_rope: bool
    source: int | None = None
    target: int | None = None
    spare: tuple | None = None


class Row(NamedTuple):
    span: Span
    call: Call
    place: Place
    known: list
    slot: int
    wants_logprobs: bool


class Device:
    """Runs a step some time after it was queued, from what the host knew when it queued it."""

    def __init__(self, cache, host_keys, longrope_threshold):
        self.longrope_threshold = longrope_threshold
        self.cache, self.host_keys, self.size = cache, host_keys, cache.block_size
        self.pages = defaultdict(lambda: [None] * self.size)
        self.latest, self.committed, self.drafts = {}, {}, {}
        self.queued, self.finished = deque(), deque()

    def launch(self, step, calls):
        rows = []
        for index, span in enumerate(step.spans):
            sequence = span.sequence
            tables = [dict(enumerate(table.pages, table.first)) for table in self.cache.tables(sequence)]
            known = (
                [step.drafts[index]] if index in step.drafts else sequence.cache_keys(span.start, span.stop)
            )
            state_pages = self.cache.groups[-1].recurrent and self.cache.state_pages(sequence)
            states = (state_pages.source, state_pages.page, state_pages.spare) if state_pages else ()
            place = Place(tables, bool(sequence.rope_offset), *states)
            rows.append(
                Row(span, calls[sequence], place, known, sequence.slot, sequence.wants_prompt_logprobs)
            )
        assert len({row.slot for row in rows}) == len(rows) - len(step.drafts)
        self.queued.append((step, rows))

    def run_one(self):
        step, rows = self.queued.popleft()
        for group, slot, page in step.loads:
            self.pages[group, page] = list(self.host_keys[group, slot])
        rows, wrong = self.locate(step, rows)
        for index, ((_, start, stop, _), call, place, *_) in enumerate(rows):
            for position in range(start, stop):
                self.write(
                    place, position, WRONG if index in wrong else (place.long_rope, *call.key(position))
                )
        if self.cache.groups[-1].recurrent:
            self.recur([row for index, row in enumerate(rows) if index not in wrong], step.verifies)
        outcome = StepOutput([], rejected=wrong)
        for index, ((_, start, stop, samples), call, place, _, slot, wants_logprobs) in enumerate(rows):
            if index in wrong:
                outcome.tokens.append(END)
                continue
            keys = [self.attend(call, place, position) for position in range(start, stop)]
            if wants_logprobs and start < call.request.prompt_length - 1:
                in_prompt = keys[: call.request.prompt_length - 1 - start]
                outcome.prompt_logprobs[index] = [*map(logprobs_at, in_prompt)]
            self.committed[slot] = stop if step.verifies else None
            if samples:
                assert place.long_rope == (0 < self.longrope_threshold < stop)
                self.latest[slot] = sample(call.request.seed, keys[-1])
                outcome.tokens.append(self.latest[slot])
                if call.request.pooling is not None and not step.verifies:
                    outcome.pooled[index] = pool(keys[-1])
        for row in {row.slot: row for row in rows}.values():
            self.draft(row, step.draft_depth)
        self.finished.append((step, outcome))

    def locate(self, step, rows):
        """The rows where they truly lie, and those that follow a wrong draft."""
        placed, wrong = [], set()
        for index, row in enumerate(rows):
            if index not in step.drafts:
                shift = row.span.start - self.committed[row.slot] if index in step.inexact else 0
                number = 0
            start, stop = row.span.start - shift, row.span.stop - shift
            if index not in step.drafts:
                assert (row.known or [self.latest[row.slot]]) == row.call.alone[start:stop]
            else:
                token = self.drafts[row.slot][number] if row.known == [None] else row.known[0]
                number += 1
                if index - 1 in wrong or token != row.call.alone[start]:
                    wrong.add(index)
            placed.append(row._replace(span=row.span._replace(start=start, stop=stop)))
        return placed, wrong

    def draft(self, row, depth):
        """As a head does, it writes keys beyond the accepted ones."""
        call, self.drafts[row.slot] = row.call, []
        for number in range(depth):
            position = min(self.committed[row.slot] + number, call.request.stops.max_length - 1)
            self.write(row.place, position, WRONG)
            self.drafts[row.slot].append(call.guess(position + 1, number))

    def write(self, place, position, key):
        for group, table in enumerate(place.tables):
            self.pages[group, table[position // self.size]][position % self.size] = key

    def recur(self, rows, verifies):
        """Sequences run side by side, so none may write a state that another reads or writes."""
        group, begun = len(self.cache.groups) - 1, set()
        for (_, start, stop, _), call, place, _, slot, _ in rows:
            others = [row.place for row in rows if row.slot != slot]
            pages = [place.target, *([place.spare.page] if verifies and place.spare else [])]
            assert not any(page in (other.source, other.target) for other in others for page in pages)
            assert not start or slot in begun or self.pages[group, place.source][-1] == call.key(start - 1)
            begun.add(slot)
            for page in pages if place.spare and place.spare.position == stop else pages[:1]:
                self.pages[group, page] = [call.key(position) for position in range(stop)][-self.size :]

    def attend(self, call, place, position):
        for index, (group, table) in enumerate(zip(self.cache.groups, place.tables, strict=False)):
            for seen in range(max(0, position + 1 - group.window) if group.window else 0, position + 1):
                key = self.pages[index, table[seen // self.size]][seen % self.size]
                assert key == (place.long_rope, *call.key(seen))
        return key[1:]


class Engine(RuleBasedStateMachine):
    @initialize(
        size=st.integers(2, 4),
        windows=st.sampled_from([(0,), (0, 5), (3,), (6, 0), (1, 0, 4), (0, RECURRENT), (0, RECURRENT)]),
        max_step_tokens=st.integers(1, 12),
        slots=st.sampled_from([4, 3, 2, 1]),
        depth=st.sampled_from([2, 1, 3]),
        spare=st.sampled_from([0, 1, 3, 12]),
        host_slots=st.sampled_from([40, 8, 3, 0]),
        reuse=st.sampled_from([True, True, True, False]),
        longrope_threshold=st.sampled_from([0, 0, 9]),
        drafts=st.sampled_from([0, 2, 5]),
        has_head=st.booleans(),
        jobs=st.sampled_from([1, 3, 3]),
        images=st.sampled_from([None, "causal", "bidirectional"]),
        max_adapters=st.sampled_from([0, 0, 1, 2]),
        pools=st.booleans(),
    )
    def build(
        self,
        size,
        windows,
        max_step_tokens,
        slots,
        depth,
        spare,
        host_slots,
        reuse,
        longrope_threshold=0,
        drafts=0,
        has_head=False,
        jobs=1,
        images=None,
        max_adapters=0,
        pools=False,
    ):
        self.max_adapters, self.pools = max_adapters, pools
        self.jobs = jobs if max_step_tokens >= 4 else 1
        self.images = images
        self.overrun = LONGEST_IMAGE if images == "bidirectional" and RECURRENT not in windows else 0
        max_step_tokens += self.overrun
        cost = cost_model.CostModel(cost_model.GPU, 10**9, 10**9, 1, 1)
        self.drafter = Drafter(Speculation(drafts, has_head=has_head), cost, 8) if drafts else None
        self.has_head = has_head
        self.longrope_threshold = 0 if RECURRENT in windows else longrope_threshold
        self.size, self.windows, self.max_step_tokens, self.slots = size, windows, max_step_tokens, slots
        self.depth, self.spare, self.reuse = depth, spare, reuse
        store = BlockStore(host_slots * mmap.PAGESIZE * len(windows), [1] * len(windows), size)
        self.client = StoreClient(store) if host_slots else None
        self.host_keys, self.history, self.clock = {}, [], itertools.count(1000, 1000)
        self.refusing = False
        self.attach()

    def attach(self):
        groups = [
            CacheGroup(PagePool(partial(self.grow, i)), max(0, window), window == RECURRENT)
            for i, window in enumerate(self.windows)
        ]
        self.cache = KvCache(groups, self.size, self.client, self.reuse, self.longrope_threshold)
        self.scheduler = Scheduler(
            self.cache, self.slots, self.max_step_tokens, self.drafter, self.max_adapters
        )
        self.device = Device(self.cache, self.host_keys, self.longrope_threshold)
        self.calls, self.saves = {}, deque()

    def grow(self, index, lacking):
        """A pool holds the longest sequence and little more."""
        group = self.cache.groups[index]
        limit = pages_needed(LONGEST, group.window, self.max_step_tokens, self.cache.block_size) + self.spare
        limit = recurrent_state.STATE_PAGES + self.spare if group.recurrent else limit
        if self.refusing or group.pool.capacity + lacking > limit:
            return []
        return list(range(group.pool.capacity, min(limit, group.pool.capacity + lacking + 1)))

    def submit(self, call):
        request = call.request.resumed(call.tokens, len(call.prompt_logprobs), 0)
        sequence = Sequence(request, next(self.clock), job=request.prompt_length % self.jobs)
        self.calls[sequence] = call
        sequence.proposer = None if self.has_head else Lookup(call)
        self.scheduler.add(sequence)

    @property
    def in_flight(self):
        return [step for step, _ in (*self.device.finished, *self.device.queued)]

    @rule(
        earlier=st.integers(0, 7),
        shared=st.integers(0, LONGEST),
        own=st.lists(st.integers(1, 2), min_size=1, max_size=12),
        answer=st.integers(1, LONGEST),
        salt=st.sampled_from([b"", b"", b"", b"salt"]),
        can_end=st.booleans(),
        prompt_logprobs=st.sampled_from([None, None, None, 0]),
        copies=st.integers(1, 3),
    )
    def add(self, earlier, shared, own, answer, salt, can_end, prompt_logprobs, copies):
        call = self.history[-1 - earlier % len(self.history)] if self.history else None
        prefix = [*call.content, *call.alone[len(call.content) :]][:shared] if call else []
        content = tuple(prefix + own)[: LONGEST - 1]
        prompt, media = with_images(content, self.overrun > 0) if self.images else (content, None)
        stops = StopCriteria(
            min(LONGEST, len(prompt) + answer), eos_token_ids=frozenset([END] if can_end else [])
        )
        for seed in range(copies):
            request = Request(
                0, prompt, stops, seed=seed, salt=salt, prompt_logprobs=prompt_logprobs, media=media
            )
            choice = sample(len(self.history), prompt)
            if self.pools and choice % 3 == 0:
                request = replace(
                    request, stops=StopCriteria(len(prompt) + 1), prompt_logprobs=None, pooling=PoolingInput()
                )
            elif self.max_adapters and (adapter := ADAPTERS[choice % len(ADAPTERS)]):
                request = replace(request, adapter=adapter, salt=salt + adapter.digest)
            self.history.append(Call(request, content))
            self.submit(self.history[-1])

    @precondition(lambda self: len(self.in_flight) < self.depth)
    @rule(budget=st.none() | st.integers(1, 6))
    def plan(self, budget=None):
        if (step := self.scheduler.plan(budget)) is not None:
            counts = [span.stop - span.start for span in step.spans]
            assert min(counts) > 0 and sum(counts) <= min(
                self.max_step_tokens, (budget or self.max_step_tokens) + self.overrun
            )
            for sequence, _, stop, _ in step.spans if self.overrun else ():
                runs = sequence.request.media.runs if sequence.request.media else ()
                assert not any(run.start < stop < run.stop for run in runs)
            assert len({span.sequence.request.adapter for span in step.spans} - {None}) <= self.max_adapters
            assert set(counts[: counts.count(1)]) <= {1}
            assert not step.drafts or (step.is_decode and len(counts) <= self.drafter.rows)
            assert all(span.stop < span.sequence.request.stops.max_length for span in step.spans)
            assert self.reuse or not any(sequence.num_cached_tokens for sequence in step.admitted)
            self.device.launch(step, self.calls)

    @precondition(lambda self: self.device.queued)
    @rule()
    def compute(self):
        self.device.run_one()

    @precondition(lambda self: self.in_flight)
    @rule()
    def commit(self):
        if not self.device.finished:
            self.device.run_one()
        step, outcome = self.device.finished.popleft()
        self.scheduler.commit(step, outcome)
        for span in step.spans:
            if (update := span.sequence.take_update()) is not None:
                call = self.calls[span.sequence]
                assert call.finish is None and not call.cancelled
                call.tokens += update.tokens
                call.prompt_logprobs += update.prompt_logprobs
                call.pooled = update.pooled
                call.finish = update.finish
                call.check()

    @rule(count=st.integers(1, 30), drop=st.sampled_from([False, False, True]))
    def save(self, count, drop=False):
        """Copies run beside the steps, and wait for none of them."""
        self.saves += self.cache.take_saves()
        for _ in range(min(count, len(self.saves))):
            block, page = save = self.saves.popleft()
            keys = list(self.device.pages[block.group, page])
            # A state stands for the keys that lead up to it.
            own = (
                keys[-len(block.keys) :]
                if self.cache.groups[block.group].recurrent
                else keys[: len(block.keys)]
            )
            assert tuple(key and key[-1] for key in own) == block.keys
            if not drop and (slot := self.client.claim(block)) is not None:
                self.host_keys[block.group, slot] = keys
                self.client.publish(block, slot)
            self.cache.saved([save])

    @rule(turns=st.integers(1, 12), saving=st.booleans())
    def work(self, turns, saving):
        """The order in which the real engine does these things."""
        for _ in range(turns):
            before = len(self.in_flight)
            if before < self.depth:
                self.plan()
            if self.in_flight and len(self.in_flight) in (before, self.depth):
                self.commit()
            if saving:
                self.save(1000)

    @precondition(lambda self: self.scheduler.running)
    @rule(which=st.integers(1, 6))
    def cancel(self, which):
        live = [*self.scheduler.queue.waiting, *self.scheduler.running]
        sequence = live[-which % len(live)]
        self.calls[sequence].cancelled = True
        self.scheduler.end(sequence)

    @precondition(lambda self: self.scheduler.running)
    @rule(which=st.integers(1, 6))
    def take_out_and_add_again(self, which):
        live = [*self.scheduler.queue.waiting, *self.scheduler.running]
        sequence = live[-which % len(live)]
        self.scheduler.remove(sequence)
        self.scheduler.add(sequence)

    @rule(refusing=st.booleans())
    def neighbour_takes_memory(self, refusing):
        self.refusing = refusing

    @precondition(lambda self: self.host_keys)
    @rule()
    def lose_the_lease(self):
        unfinished = [call for call in self.calls.values() if call.finish is None and not call.cancelled]
        self.client.close()
        self.attach()
        for call in unfinished:
            self.submit(call)

    @rule(seed=st.integers(0, 2**32))
    def churn(self, seed):
        """The other rules, many times over: the races that matter are too deep to draw one by one."""
        rng = random.Random(seed)

        def add():
            own = rng.choices([1, 2], k=rng.choice([1, 2, 9]))
            salt, prompt_logprobs = rng.choice([b""] * 5 + [b"salt"]), rng.choice([None] * 5 + [0])
            shared, answer = rng.randrange(LONGEST), rng.randint(1, LONGEST)
            self.add(
                rng.randrange(4),
                shared,
                own,
                answer,
                salt,
                rng.random() < 0.5,
                prompt_logprobs,
                rng.randint(1, 2),
            )

        for _ in range(200):
            moves = [
                (4 * (len(self.scheduler.queue.waiting) < 2), add),
                (16 * (len(self.in_flight) < self.depth), self.plan),
                (3 * bool(self.device.queued), self.compute),
                (10 * bool(self.in_flight), self.commit),
                (10, lambda: self.save(rng.choice([1, 30]), drop=rng.random() < 0.1)),
                (bool(self.scheduler.running), lambda: self.cancel(rng.randint(1, 3))),
                (0.2 + 3 * self.refusing, lambda: self.neighbour_takes_memory(not self.refusing)),
                (0.3 * bool(self.host_keys), self.lose_the_lease),
            ]
            weights, actions = zip(*moves, strict=True)
            rng.choices(actions, weights)[0]()
            self.pages_pins_and_slots_are_accounted_for()

    @invariant()
    def pages_pins_and_slots_are_accounted_for(self):
        self.cache.check()
        pins = Counter((load.group, load.slot) for step in self.in_flight for load in step.loads)
        assert self.client is None or self.client._held == pins
        slots = [sequence.slot for sequence in self.scheduler.running] + self.scheduler._free_slots
        assert sorted(slots) == list(range(self.slots))
        if not self.in_flight:
            for index, group in enumerate(self.cache.groups):
                assert not any(WRONG in self.device.pages[index, page] for page in group.pool._hashes)

    def teardown(self):
        """Once memory can be had, all work finishes and every page comes back."""
        if not hasattr(self, "cache") or sys.exc_info()[0] is not None:
            return
        self.refusing = False
        # Between jobs that take turns, each token may cost a sequence a whole prefill.
        steps_a_token = 4 + (self.jobs > 1) * (LONGEST // 4)
        for _ in range(steps_a_token * LONGEST * len(self.calls) + 4):
            if self.in_flight or self.scheduler.running or self.scheduler.queue.waiting or self.cache.saving:
                self.work(1, saving=True)
        assert all(call.finish or call.cancelled for call in self.history)
        assert not self.in_flight and not self.cache.saving
        assert not any(group.pool.used for group in self.cache.groups)
        self.pages_pins_and_slots_are_accounted_for()


TestEngine = Engine.TestCase
TestEngine.settings = settings(
    max_examples=100,
    stateful_step_count=30,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],  # shrinking takes minutes
    suppress_health_check=list(HealthCheck),
)


def test_a_preempted_sequence_waits_for_its_tokens_in_flight():
    engine = Engine()
    engine.build(2, (0,), max_step_tokens=8, slots=2, depth=3, spare=12, host_slots=0, reuse=False)
    engine.add(0, 0, [1, 2], answer=6, salt=b"", can_end=False, prompt_logprobs=None, copies=2)
    engine.plan()
    engine.neighbour_takes_memory(True)
    engine.plan()
    assert len(engine.scheduler.queue.waiting) == 1
    engine.neighbour_takes_memory(False)
    engine.plan()
    assert len(engine.scheduler.queue.waiting) == 1
    engine.teardown()


@pytest.mark.parametrize("has_head", [False, True])
@pytest.mark.parametrize("windows", [(0,), (3,), (6, 0), (0, RECURRENT)])
def test_drafts_are_accepted_and_rejected_in_a_full_pool(windows, has_head):
    engine, sequences = Engine(), set()
    settings = {"reuse": True, "longrope_threshold": 9, "drafts": 3, "has_head": has_head}
    engine.build(
        3, windows, 12, slots=3, depth=2, spare=12 if RECURRENT in windows else 1, host_slots=8, **settings
    )
    for seed in range(5):
        engine.churn(seed)
        sequences.update(engine.calls)
    engine.teardown()
    assert 0 < sum(s.accepted for s in sequences) < sum(s.drafted for s in sequences)


@pytest.mark.parametrize("depth", [2, 3])
@pytest.mark.parametrize("turns", range(3, 14))
def test_a_lone_sequence_that_drafts_ahead_may_be_cancelled_at_any_step(depth, turns):
    for first in (1, 2, 3, 4):
        engine = Engine()
        engine.build(2, (0,), 12, slots=1, depth=depth, spare=12, host_slots=8, reuse=True, drafts=2)
        engine.add(0, 0, [first, 2], answer=LONGEST, salt=b"", can_end=False, prompt_logprobs=None, copies=1)
        engine.work(turns, saving=True)
        if engine.scheduler.running:
            engine.cancel(1)
        engine.teardown()


@pytest.mark.parametrize("length", range(12, 22))
def test_jobs_that_take_turns_at_the_only_slot_get_a_token_in_each(length):
    """Nothing is cached, so at some lengths a turn runs out with one token of the prefill to go."""
    engine = Engine()
    engine.build(4, (0,), 4, slots=1, depth=2, spare=12, host_slots=0, reuse=False, jobs=3)
    for own in ([1] * length, [2] * (length + 1)):
        engine.add(0, 0, own, answer=LONGEST, salt=b"", can_end=False, prompt_logprobs=None, copies=1)
    engine.teardown()
