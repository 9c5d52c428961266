"""`with llm.lease():` in the main process: what its calls share, and how they outlive a lease."""

import contextlib
import gc
import os
import signal

import psutil
import pytest

from lazyengine import InvalidRequest, LazyEngineError, LeaseLost, LeaseRefused, OutOfMemory
from lazyengine.device.base import Device
from lazyengine.lease.zerogpu import engines, held, listener
from lazyengine.lease.zerogpu.job_server import JobServer
from lazyengine.lease.zerogpu.mailbox import Mailbox
from lazyengine.worker.loop import Loop
from lazyengine.worker.protocol import Addressed
from lazyengine.worker.running_job import RunningJob
from tests.support.leases import ENDURANCE, PENALISED, ask, said, seeded, shared
from tests.support.own_process import leftovers
from tests.support.saboteur import MOMENTS, Saboteur
from tests.support.simulator import sim
from tests.support.tiny import random_tokens
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("long_pause")
PROMPT = random_tokens(100)


@pytest.fixture
def pair(engine):
    """Two engines whose answers differ."""
    return engine(), engine(load_format="dummy")


def turn(llm, other, between=lambda: None, salt=None):
    """Four calls in one block, each on the answer before."""
    tokens, outputs = list(PROMPT), []
    with llm.lease():
        for each in (other, llm, other, llm):
            outputs.append(ask(each, tokens, seeded(10, **PENALISED), salt))
            tokens += outputs[-1].outputs[0].token_ids
            between()
    return outputs


def fifth_step_of(job):
    """Each of a turn's jobs takes ten steps, and the first has the number 1."""
    return 10 * (job - 1) + 5


def answers(outputs):
    return [said(output) for output in outputs]


def speed(llm):
    return llm._client.leases._speed


def test_calls_to_two_engines_take_one_lease_and_answer_as_they_would_alone(pair, leases):
    llm, other = pair
    outputs = turn(llm, other)
    (lease,) = leases()
    assert lease.outcome == "done"
    reports = [report for output in outputs for report in output.leases]
    assert [report.cold for report in reports] == [True, True, False, False]
    assert {report.requested_s for report in reports} == {lease.requested_s}
    assert all(0 < sum(report.phases.values()) <= report.held_s for report in reports)
    assert sum(report.held_s for report in reports) < lease.held_s
    alone = [
        ask(each, output.prompt_token_ids, seeded(10, **PENALISED), "alone")
        for each, output in zip((other, llm, other, llm), outputs, strict=True)
    ]
    assert answers(outputs) == answers(alone)
    assert said(ask(llm, PROMPT, seeded(10, **PENALISED))) != said(outputs[0])


def test_a_block_without_a_call_takes_no_lease(engine, leases):
    llm = engine()
    with llm.lease(), pytest.raises(InvalidRequest):
        ask(llm, [300], seeded(1))
    assert not leases()


@pytest.mark.parametrize("noticed", [True, False])
def test_a_kill_between_calls_changes_no_answer_and_costs_no_call_a_lease(engine, leases, noticed):
    llm, other = engine(max_leases=1), engine(max_leases=1, load_format="dummy")
    expected = turn(llm, other, salt="undisturbed")

    def kill():
        assert sim.kill() == 1
        if noticed:
            eventually(lambda: not leftovers("lazyengine-job-*"))

    outputs = turn(llm, other, kill)
    assert answers(outputs) == answers(expected)
    assert [len(output.leases) for output in outputs] == [1] * 4
    assert [lease.outcome for lease in leases()[1:]] == ["killed"] * 4


@pytest.mark.parametrize(("job", "counts"), [(1, [2, 1, 1, 1]), (2, [1, 2, 1, 1]), (4, [1, 1, 1, 2])])
def test_a_kill_during_a_call_costs_the_block_one_lease(pair, leases, kill_at, monkeypatch, job, counts):
    expected = turn(*pair, salt="undisturbed")
    last_heard = shared()
    sort = held.HeldLease._sort

    def watched(self, item):
        sort(self, item)
        if isinstance(item, Addressed):
            last_heard[0] = item.job

    monkeypatch.setattr(held.HeldLease, "_sort", watched)
    kill_at(fifth_step_of(job), ready=lambda: last_heard[0] == job)
    outputs = turn(*pair)
    assert answers(outputs) == answers(expected)
    assert [len(output.leases) for output in outputs] == counts
    assert [lease.outcome for lease in leases()[1:]] == ["failed", "done"]


def test_a_kill_before_a_caller_hears_of_its_job_changes_no_answer(pair, leases, kill_at, monkeypatch):
    """That caller cannot tell that the lease had its job, and so has no report of it."""
    expected = turn(*pair, salt="undisturbed")
    pass_on = JobServer._pass_on

    def losing(self, event):
        if event.job != 4:  # the second lease gets one job
            yield from pass_on(self, event)

    monkeypatch.setattr(JobServer, "_pass_on", losing)
    kill_at(fifth_step_of(4))
    outputs = turn(*pair)
    assert answers(outputs) == answers(expected)
    assert [len(output.leases) for output in outputs] == [1, 1, 1, 1]
    assert [lease.outcome for lease in leases()[1:]] == ["failed", "done"]


@pytest.mark.parametrize("kills", [len(MOMENTS), pytest.param(300, marks=ENDURANCE)])
def test_a_block_survives_a_kill_at_any_moment(engine, leases, monkeypatch, kills):
    llm, other = engine(max_leases=1000), engine(max_leases=1000, load_format="dummy")
    sim.configure(slots=1)
    expected = turn(llm, other, salt="undisturbed")
    saboteur = Saboteur(monkeypatch, seed=kills)
    saboteur.arm(kills, leases()[0].held_s)
    while saboteur.has_more():
        assert answers(turn(llm, other, salt=str(len(leases())))) == answers(expected)
    assert set(saboteur.kills) == set(MOMENTS)
    eventually(lambda: not leftovers("lazyengine-job-*"))


def test_a_call_whose_workers_all_die_stops_at_max_leases(engine, each_step, leases):
    llm = engine(max_leases=2)
    each_step(lambda _: os.kill(os.getpid(), signal.SIGKILL))
    with llm.lease(), pytest.raises(LeaseLost, match=r"max_leases=2.*worker was lost"):
        ask(llm, PROMPT, seeded(5))
    assert len(leases()) == 2


def test_a_worker_that_freezes_between_calls_is_given_up(engine, leases, monkeypatch):
    llm = engine(max_leases=1)
    with llm.lease():
        expected = ask(llm, PROMPT, seeded(5))
        os.kill(leases()[0].pid, signal.SIGSTOP)
        silences = iter([0.1])
        monkeypatch.setattr(listener.LeaseListener, "patience_s", property(lambda _: next(silences, 60)))
        monkeypatch.setattr("lazyengine.lease.zerogpu.lease._HANDOVER_S", 0)
        assert said(ask(llm, PROMPT, seeded(5))) == said(expected)
    sim.kill()
    assert len(leases()) == 2


def test_an_idle_lease_is_given_back_and_taken_again(pair, leases, monkeypatch):
    expected = turn(*pair, salt="undisturbed")
    monkeypatch.setattr(held, "PAUSE_S", 0.05)
    sim.configure(cold=False)
    outputs = turn(*pair, lambda: eventually(lambda: leases()[-1].outcome))
    assert answers(outputs) == answers(expected)
    assert [(lease.cold, lease.outcome) for lease in leases()[1:]] == [(True, "done")] + [(False, "done")] * 3


def test_a_job_that_crosses_the_leases_end_goes_to_the_next(engine, monkeypatch):
    monkeypatch.setattr(held, "PAUSE_S", 0)
    sim.configure(cold=False)
    llm = engine(max_leases=1)
    with llm.lease():
        outputs = [ask(llm, PROMPT, seeded(2)) for _ in range(10)]
    assert answers(outputs) == answers(outputs[:1]) * 10
    assert [len(output.leases) for output in outputs] == [1] * 10


def test_a_lease_that_runs_out_under_a_later_call_does_not_count_for_it(engine, each_step, skip_time, leases):
    llm = engine(max_leases=1)
    expected = ask(llm, PROMPT, seeded(25), "other")
    each_step(lambda _: skip_time(2))
    with llm.lease():
        outputs = [ask(llm, PROMPT, seeded(25)) for _ in range(2)]  # 50 s each, in leases of 80 s
    assert answers(outputs) == [said(expected)] * 2
    assert [len(output.leases) for output in outputs] == [1, 2]
    assert [lease.outcome for lease in leases()[1:]] == ["done"] * 2


def test_no_engine_is_started_in_a_lease_that_is_nearly_over(pair, skip_time, leases):
    llm, other = pair
    with llm.lease():
        ask(llm, PROMPT, seeded(1))
        skip_time(78)  # only here: the worker would still have taken the job
        output = ask(other, PROMPT, seeded(1))
    assert (len(output.leases), [lease.outcome for lease in leases()]) == (1, ["done", "done"])


def test_the_duration_is_the_blocks_or_else_leaves_room_for_more_calls(engine, leases, real_durations):
    llm = engine(max_duration=300)
    ask(llm, PROMPT, seeded(1))
    ask(llm, PROMPT, seeded(1))
    for duration in (None, 30, 1000):
        with llm.lease(duration):
            ask(llm, PROMPT, seeded(1))
    alone, estimated, given, capped = (lease.requested_s for lease in leases()[1:])
    assert alone + 25 < estimated < 300
    assert (given, capped) == (30, 300)


def test_the_blocks_engine_sets_the_terms_unless_another_needs_a_larger_gpu(engine, leases):
    small, brief, large = engine(max_duration=60), engine(max_duration=30), engine(size="xlarge")
    with small.lease():
        for llm in (brief, small, large, small, brief):
            ask(llm, PROMPT, seeded(1))
    with large.lease():
        for llm in (small, large):
            ask(llm, PROMPT, seeded(1))
    terms = [(lease.size, lease.requested_s) for lease in leases()]
    assert terms == [("large", 60), ("xlarge", 40), ("xlarge", 40)]


def test_a_visitor_with_little_quota_gets_a_shorter_lease(pair, leases, real_durations):
    sim.configure(quota=30)
    with sim.visitor("ann"):
        turn(*pair)
    assert [(lease.visitor, lease.requested_s) for lease in leases()] == [("ann", 30)]


def test_a_refusal_keeps_what_was_generated_and_the_block_usable(engine, each_step, skip_time):
    llm = engine()
    whole = ask(llm, PROMPT, seeded(100)).outputs[0].token_ids
    each_step(lambda _: skip_time(2))
    with sim.visitor("ann"), llm.lease():
        ask(llm, PROMPT, seeded(1))
        sim.configure(quota=0)
        with pytest.raises(LeaseLost, match="ZeroGPU quota") as caught:
            ask(llm, PROMPT, seeded(100))
        with pytest.raises(LeaseRefused, match="ZeroGPU quota"):
            ask(llm, PROMPT, seeded(1))
        sim.configure(quota=None)
        assert ask(llm, PROMPT, seeded(1)).finished
    tokens = caught.value.outputs[0].outputs[0].token_ids
    assert tokens == whole[: len(tokens)] != []


def test_blocks_and_plain_calls_reuse_one_worker(pair, leases):
    llm, other = pair
    sim.configure(cold=False)
    ask(llm, PROMPT, seeded(1))
    first, second = turn(llm, other), turn(llm, other)
    ask(llm, PROMPT, seeded(1))  # which has the device to itself
    colds = [[output.leases[0].cold for output in each[:2]] for each in (first, second, turn(llm, other))]
    assert colds == [[True, False], [False, False], [True, False]]
    assert len({lease.pid for lease in leases()}) == 1


def test_an_engine_that_is_newer_than_the_worker_gets_a_fresh_one(engine, leases):
    llm = engine(max_leases=1)
    sim.configure(cold=False)
    expected = said(ask(llm, PROMPT, seeded(5)))
    before_the_block = engine(max_leases=1)
    with llm.lease():
        assert said(ask(llm, PROMPT, seeded(5))) == said(ask(before_the_block, PROMPT, seeded(5))) == expected
        assert len(leases()) == 2
        assert said(ask(engine(max_leases=1), PROMPT, seeded(5))) == expected
        assert said(ask(llm, PROMPT, seeded(5))) == expected
    assert [(lease.cold, lease.outcome) for lease in leases()] == [(True, "done")] * 3


def test_an_engine_that_is_closed_in_a_block_leaves_the_device(pair, leases, each_step):
    (llm, other), attached = pair, shared()
    number = llm._client.leases._zerogpu.number
    each_step(lambda _: attached.fill(sum(not worker.cold for worker in engines.neighbours_of(number))))
    with llm.lease():
        ask(other, PROMPT, seeded(1))
        ask(llm, PROMPT, seeded(1))
        assert attached[0] == 1
        other.close()
        eventually(lambda: other._client.leases.model.counters.closed)
        ask(llm, PROMPT, seeded(1))
        assert attached[0] == 0
    assert len(leases()) == 1


def test_closing_the_blocks_engine_leaves_the_lease_to_the_others(pair, leases, each_step):
    (llm, other), gate, steps = pair, shared(), iter(range(1000))
    sim.configure(cold=False)
    each_step(lambda _: next(steps) == 3 and eventually(lambda: gate[0]))
    with llm.lease():
        ask(llm, PROMPT, seeded(1))
        llm.close()
        with pytest.raises(InvalidRequest, match="closed"):
            ask(llm, PROMPT, seeded(1))
        stream = other.stream({"prompt_token_ids": PROMPT}, seeded(20))
        next(stream)
    gate[0] = 1
    assert len(list(stream)[-1].output.leases) == 1
    eventually(lambda: llm._client.leases.model.counters.closed)
    (lease,) = leases()
    assert lease.outcome == "done"
    eventually(lambda: not psutil.pid_exists(lease.pid))


def test_engines_that_do_not_fit_together_take_turns_in_the_lease(engine, leases, monkeypatch):
    llm, other = engine(max_leases=1), engine(max_leases=1, load_format="dummy")
    expected = turn(llm, other, salt="undisturbed")
    upload, on_card = Device.upload, set()

    def upload_if_empty(device, weights):
        if on_card:
            raise OutOfMemory("The card holds one model.")
        on_card.add(device)
        return upload(device, weights)

    monkeypatch.setattr(Device, "upload", upload_if_empty)
    monkeypatch.setattr(Device, "free", lambda device: on_card.discard(device))
    outputs = turn(llm, other)
    assert answers(outputs) == answers(expected)
    assert [output.leases[-1].cold for output in outputs] == [True] * 4
    assert len(leases()) == 2


def test_a_call_that_does_not_fit_even_alone_fails_and_the_lease_goes_on(engine, leases):
    llm, cramped = engine(), engine(kv_cache_memory_bytes=60_000)
    with llm.lease():
        expected = ask(llm, PROMPT, seeded(5))
        with pytest.raises(OutOfMemory, match="raise kv_cache_memory_bytes"):
            ask(cramped, random_tokens(200), seeded(5))
        assert said(ask(llm, PROMPT, seeded(5))) == said(expected)
    assert [lease.outcome for lease in leases()] == ["done"]


def test_a_fault_is_its_own_calls_and_the_others_go_on_in_a_fresh_worker(
    pair, leases, monkeypatch, each_step
):
    (llm, other), gate, begin = pair, shared(), RunningJob.begin
    expected = ask(llm, PROMPT, seeded(20), "undisturbed")

    def fail_for_one_token(job, *arguments):
        if job.sequences[0].num_tokens == 1:
            raise KeyError("a fault")
        begin(job, *arguments)

    monkeypatch.setattr(RunningJob, "begin", fail_for_one_token)
    each_step(lambda tokens: tokens == 1 and eventually(lambda: gate[0]))
    with llm.lease():
        bystander = llm.stream({"prompt_token_ids": PROMPT}, seeded(20))
        next(bystander)
        with pytest.raises(LazyEngineError, match="KeyError: 'a fault'"):
            ask(other, [1], seeded(5))
        eventually(lambda: leases()[1].outcome)
        gate[0] = 1
        assert said(list(bystander)[-1].output) == said(expected)
    assert [lease.outcome for lease in leases()[1:]] == ["failed", "done"]


@pytest.mark.parametrize("is_held", [True, False])
def test_a_fault_that_no_call_is_to_blame_for_costs_a_lease(engine, leases, monkeypatch, is_held):
    llm, faults, step = engine(), shared(), Loop.step
    expected = ask(llm, PROMPT, seeded(5))
    sim.configure(cold=False)

    def fail_once(loop):
        faults[0] += 1
        if faults[0] == 1:
            raise KeyError("before any job is active")
        step(loop)

    monkeypatch.setattr(Loop, "step", fail_once)
    with llm.lease() if is_held else contextlib.nullcontext():
        assert said(ask(llm, PROMPT, seeded(5))) == said(expected)
    assert [(lease.cold, lease.outcome) for lease in leases()[1:]] == [(True, "failed"), (True, "done")]


def test_a_worker_that_cannot_read_its_mailbox_says_why(engine, leases, monkeypatch):
    llm = engine()
    monkeypatch.setattr(Mailbox, "receive", lambda _: os.stat("no such mailbox"))
    with llm.lease(), pytest.raises(LazyEngineError, match=r"FileNotFoundError.*no such mailbox"):
        ask(llm, PROMPT, seeded(5))
    assert len(leases()) == 1


def test_only_a_start_that_includes_the_fork_is_learnt(engine):
    llm, first, second = engine(), engine(), engine()
    sim.configure(cold=False)
    with llm.lease():
        ask(first, PROMPT, seeded(5))
        ask(second, PROMPT, seeded(5))
    assert ask(llm, PROMPT, seeded(5)).leases[0].cold
    assert [speed(each).ready_s is not None for each in (first, second, llm)] == [True, False, False]
    assert all(speed(each).history[1].real > 0 for each in (first, second, llm))


def test_steps_that_share_the_device_with_another_engine_are_not_learnt(pair, each_step):
    (llm, other), gate, steps = pair, shared(), iter(range(1000))
    each_step(lambda _: next(steps) == 1 and eventually(lambda: gate[0]))
    before = speed(llm), speed(other)
    with llm.lease():
        stream = llm.stream({"prompt_token_ids": PROMPT}, seeded(5))
        next(stream)
        ask(other, PROMPT, seeded(5))
        gate[0] = 1
        list(stream)
    assert (speed(llm), speed(other)) == before


def test_blocks_leave_no_threads_or_files(pair, leases):
    sim.configure(cold=False)

    def usage():
        gc.collect()
        return [count for each in processes for count in (each.num_threads(), each.num_fds())]

    turn(*pair)
    processes = psutil.Process(), psutil.Process(leases()[0].pid)
    before = usage()
    for number in range(8):
        with sim.visitor(f"visitor {number}"):
            turn(*pair)
    eventually(lambda: all(map(int.__le__, usage(), before)) and not leftovers("lazyengine-job-*"), pause=0.2)
