"""The block store, shared by forked processes that are killed at any line of it."""

import itertools
import mmap
import multiprocessing
import os
import signal
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from lazyengine.core.blocks import Block, block_hash
from lazyengine.host import kv_store
from lazyengine.host.kv_store import FREE, ORPHANED, READY, BlockStore, StoreClient

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

GROUPS, SLOTS, WORKERS = 2, 3, 3
PARENT = block_hash(b"", ())
RUNS = [(1,), (1, 1), (1, 2, 1), (1, 2, 2), (2, 1, 1)]
BLOCKS = [
    Block(group, block_hash(PARENT, tokens), PARENT, tokens, 0) for group in range(GROUPS) for tokens in RUNS
]
GRACE_NS = 10**18  # no test lasts that long, so time passes only when one says so


@pytest.fixture(autouse=True)
def long_grace(monkeypatch):
    monkeypatch.setattr(kv_store, "GRACE_NS", GRACE_NS)


def new_store(slots=SLOTS):
    return BlockStore(slots * GROUPS * mmap.PAGESIZE, [64] * GROUPS, block_size=3)


def memory(store, group, slot):
    return store.arena.bytes[store.offset(group, slot) :][:64]


def contents(group, digest):
    return digest + bytes([group]) * 32


def common(first, second):
    return max(count for count in range(min(len(first), len(second)) + 1) if first[:count] == second[:count])


def die_at_line(count):
    lines = itertools.count(1)

    def trace(frame, event, arg):
        if event == "line" and next(lines) == count:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace if frame.f_code.co_filename == kv_store.__file__ else None

    sys.settrace(trace)


class Worker:
    """A forked client. ``claims`` and ``pins`` are what it has been told that it holds."""

    def __init__(self, store):
        self.claims, self.pins = [], []
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(
            target=self.serve, args=(store, theirs), daemon=True
        )
        self.process.start()
        theirs.close()

    @staticmethod
    def serve(store, pipe):
        client = StoreClient(store)
        while True:
            method, arguments, fatal_line = pipe.recv()
            if fatal_line:
                die_at_line(fatal_line)
            result = getattr(client, method)(*arguments)
            sys.settrace(None)
            pipe.send(result)

    def call(self, method, *arguments, fatal_line=None):
        """Raises EOFError if the worker died."""
        self.pipe.send((method, arguments, fatal_line))
        return self.pipe.recv()

    def kill(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()


def write(store, client, block):
    slot = client.claim(block)
    if slot is not None:
        memory(store, block.group, slot)[:] = np.frombuffer(contents(block.group, block.hash), np.uint8)
        client.publish(block, slot)
    return slot


def outlast_the_dead(store, client):
    """A claim notices dead writers even if it gets no slot, and their grace starts then."""
    for group in range(GROUPS):
        assert client.claim(Block(group, block_hash(b"lowest", ()), b"", (), -2)) is None
    store.rows["priority"][store.rows["state"] == ORPHANED] = -2 * GRACE_NS


workers = st.integers(0, WORKERS - 1)
blocks = st.sampled_from(BLOCKS)
fatal_lines = st.sampled_from([None] * 150 + list(range(1, 51)))


class Store(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.store = new_store()
        self.workers = [Worker(self.store) for _ in range(WORKERS)]
        self.abandoned = set()  # slots that a dead writer's copy may still reach

    def ready(self, group):
        rows = self.store.rows[group]
        return {slot: rows[slot] for slot in range(SLOTS) if rows[slot]["state"] == READY}

    def held(self):
        return {(b.group, slot) for worker in self.workers for b, slot in worker.claims + worker.pins}

    def call(self, who, *arguments, fatal_line=None):
        """Whether the worker lived, and what it answered."""
        try:
            return True, self.workers[who].call(*arguments, fatal_line=fatal_line)
        except EOFError:
            assert fatal_line is not None
            self.kill(who)
            return False, None

    @rule(who=workers, block=blocks, priority=st.integers(1, 5), fatal_line=fatal_lines, finish=st.booleans())
    def claim(self, who, block, priority, fatal_line, finish):
        block, ready = replace(block, priority=priority), self.ready(block.group)
        present = any(row["hash"].tobytes() == block.hash for row in ready.values())
        lower = {slot for slot, row in ready.items() if row["priority"] < priority}
        unused = set(np.flatnonzero(self.store.rows[block.group]["state"] == FREE).tolist())
        busy = {slot for group, slot in self.held() | self.abandoned if group == block.group}
        lived, slot = self.call(who, "claim", block, fatal_line=fatal_line)
        if slot is None:
            assert not lived or present or not (lower | unused) - busy
            return
        assert not present and slot not in busy and (slot not in ready or (slot in lower and not unused))
        memory(self.store, block.group, slot)[:] = 255
        self.workers[who].claims.append((block, slot))
        if finish:
            self.publish(who, None)

    @precondition(lambda self: any(worker.claims for worker in self.workers))
    @rule(who=workers, fatal_line=fatal_lines)
    def publish(self, who, fatal_line):
        who = who if self.workers[who].claims else next(i for i, w in enumerate(self.workers) if w.claims)
        block, slot = self.workers[who].claims.pop()
        memory(self.store, block.group, slot)[:] = np.frombuffer(contents(block.group, block.hash), np.uint8)
        if self.call(who, "publish", block, slot, fatal_line=fatal_line)[0]:
            assert block.hash in [row["hash"].tobytes() for row in self.ready(block.group).values()]

    @rule(who=workers, group=st.integers(0, GROUPS - 1), runs=st.sets(st.sampled_from(RUNS), min_size=1))
    def hold(self, who, group, runs):
        wanted = {block.hash: block for block in BLOCKS if block.group == group and block.keys in runs}
        there = {row["hash"].tobytes(): slot for slot, row in self.ready(group).items()}
        _, slots = self.call(who, "hold", group, list(wanted))
        assert slots == {digest: slot for digest, slot in there.items() if digest in wanted}
        self.workers[who].pins += [(wanted[digest], slot) for digest, slot in slots.items()]

    @rule(who=workers, block=blocks, fatal_line=fatal_lines)
    def hold_closest(self, who, block, fatal_line):
        group, by_hash = block.group, {b.hash: b for b in BLOCKS if b.group == block.group}
        there = {slot: by_hash[row["hash"].tobytes()] for slot, row in self.ready(group).items()}
        best = max((common(other.keys, block.keys) for other in there.values()), default=0)
        assert self.call(who, "hold_closest", group, block.hash, [1]) == (True, None)
        lived, hit = self.call(who, "hold_closest", group, PARENT, list(block.keys), fatal_line=fatal_line)
        assert not lived or (hit is None) == (best == 0)
        if hit is not None:
            assert hit[1] == best == common(there[hit[0]].keys, block.keys)
            self.workers[who].pins.append((there[hit[0]], hit[0]))

    @precondition(lambda self: any(worker.pins for worker in self.workers))
    @rule(who=workers)
    def release(self, who):
        if pins := self.workers[who].pins:
            block, slot = pins.pop(0)
            self.call(who, "release", block.group, [slot])

    @precondition(held)
    @rule(who=workers)
    def kill(self, who):
        self.abandoned |= {(block.group, slot) for block, slot in self.workers[who].claims}
        self.workers[who].kill()
        self.workers[who] = Worker(self.store)

    @rule()
    def let_the_grace_pass(self):
        rows = self.store.rows
        rows["priority"][rows["state"] == ORPHANED] = -2 * GRACE_NS
        self.abandoned = {place for place in self.abandoned if rows["state"][place] != ORPHANED}

    @invariant()
    def what_is_visible_or_pinned_is_whole(self):
        for group in range(GROUPS):
            hashes = []
            for slot, row in self.ready(group).items():
                hashes.append(block_hash(row["parent"].tobytes(), row["keys"][: row["count"]].tolist()))
                assert row["hash"].tobytes() == hashes[-1]
                assert memory(self.store, group, slot).tobytes() == contents(group, hashes[-1])
            assert len(set(hashes)) == len(hashes)
        for block, slot in (pin for worker in self.workers for pin in worker.pins):
            assert memory(self.store, block.group, slot).tobytes() == contents(block.group, block.hash)

    def teardown(self):
        """The dead leave no lock behind, and no slot is lost."""
        for worker in self.workers:
            worker.kill()
        client = StoreClient(self.store)
        outlast_the_dead(self.store, client)
        for group in range(GROUPS):
            fresh = [Block(group, block_hash(b"new", (i,)), b"new", (i,), 9) for i in range(SLOTS)]
            assert {client.claim(block) for block in fresh} == set(range(SLOTS))


TestStore = Store.TestCase
TestStore.settings = settings(
    max_examples=25,
    stateful_step_count=80,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)


@pytest.mark.parametrize("method", ["claim", "publish"])
def test_a_writer_may_die_at_every_line_of_an_eviction(method):
    old, new, newest = (replace(block, priority=priority) for priority, block in enumerate(BLOCKS[:3], 1))
    for line in itertools.count(1):
        store = new_store(slots=1)
        client, worker, lived = StoreClient(store), Worker(store), True
        write(store, client, old)
        try:
            slot = worker.call("claim", new, fatal_line=line * (method == "claim"))
            memory(store, 0, slot)[:] = np.frombuffer(contents(0, new.hash), np.uint8)
            worker.call("publish", new, slot, fatal_line=line * (method == "publish"))
        except EOFError:
            lived = False
        worker.kill()
        visible = client.hold(0, [old.hash, new.hash])
        assert all(
            memory(store, 0, slot).tobytes() == contents(0, digest) for digest, slot in visible.items()
        )
        client.release(0, visible.values())
        outlast_the_dead(store, client)
        assert write(store, client, newest) == 0
        if lived:
            break
    assert line > 15 and list(visible) == [new.hash]


def test_a_short_block_offers_nothing_of_the_one_that_it_replaced():
    store = new_store(slots=1)
    client = StoreClient(store)
    write(store, client, replace(BLOCKS[RUNS.index((1, 2, 1))], priority=1))
    write(store, client, replace(BLOCKS[RUNS.index((1,))], priority=2))
    assert client.hold_closest(0, PARENT, [1, 2]) == (0, 1)


def test_a_store_without_a_slot_drops_every_block():
    client = StoreClient(new_store(slots=0))
    assert client.claim(replace(BLOCKS[0], priority=1)) is None
    assert client.hold(0, [BLOCKS[0].hash]) == {} and client.hold_closest(0, PARENT, [1]) is None
