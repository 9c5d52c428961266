"""Durations, deadlines, renewals and refusals. Steps take seconds only by the worker's own clock."""

import contextlib

import pytest
from spaces.zero.api import APIClient

from lazyengine import LeaseLost, LeaseRefused, SamplingParams
from lazyengine.device.base import Device
from lazyengine.lease.call import CallProgress
from lazyengine.lease.zerogpu import listener
from lazyengine.worker import worker
from tests.support.leases import PENALISED, ask, late_stop_string, said, seeded, shared
from tests.support.simulator import sim
from tests.support.tiny import random_tokens
from tests.support.waiting import eventually

PROMPT = random_tokens(100)


@pytest.fixture
def slow(each_step, skip_time):
    """From when it is called, a step takes that long. It returns a count of the tokens computed."""

    def install(step_s=0.0, token_s=0.0):
        computed = shared()

        def spend(tokens):
            computed[0] += tokens
            skip_time(step_s + token_s * tokens)

        each_step(spend)
        return computed

    return install


@pytest.fixture(params=[1, 2])
def depth(request, monkeypatch):
    """How many steps are in flight. A GPU has two."""
    monkeypatch.setattr(Device, "depth", request.param)


def in_time(output):
    return all(report.phases and report.held_s < report.requested_s for report in output.leases)


def test_the_duration_follows_the_tokens_and_the_measured_speed(engine, slow, leases, real_durations):
    llm = engine(max_leases=20, max_duration=600)
    slow(step_s=3)
    first = ask(llm, PROMPT, seeded(20))  # it is far slower than its size suggests
    assert len(first.leases) > 1
    assert 25 < first.leases[0].requested_s < 35
    short, long = (ask(llm, PROMPT, seeded(tokens)) for tokens in (20, 100))
    assert 60 < short.leases[0].requested_s < 300 < long.leases[0].requested_s
    assert len(short.leases) == len(long.leases) == 1
    asked = [report.requested_s for output in (first, short, long) for report in output.leases]
    assert [lease.requested_s for lease in leases()] == asked


@pytest.mark.parametrize(
    ("size", "most", "asked"), [(None, 80, 80), (None, 50, 50), ("xlarge", 80, 40), ("xlarge", 31, 15)]
)
def test_max_duration_counts_seconds_of_quota(engine, leases, size, most, asked):
    ask(engine(size=size, max_duration=most), PROMPT, seeded(1))
    assert [(lease.size, lease.requested_s) for lease in leases()] == [(size or "large", asked)]


@pytest.mark.parametrize("cold", [True, False])
def test_a_renewed_answer_equals_the_uninterrupted_one(engine, slow, leases, cold, depth):
    llm = engine(text=True, max_leases=10)
    stop = late_stop_string(ask(llm, PROMPT, seeded(120, **PENALISED)).outputs[0].text)
    params = seeded(120, stop=stop, n=2, **PENALISED)
    expected = ask(llm, PROMPT, params)
    slow(step_s=2)
    sim.configure(cold=cold)
    chunks = list(llm.stream({"prompt_token_ids": PROMPT}, params, cache_salt="other"))
    output = chunks[-1].output
    assert said(output) == said(expected)
    assert output.outputs[0].stop_reason == stop
    assert "".join(c.text for c in chunks if c.completion_index == 0) == expected.outputs[0].text
    assert len(output.leases) >= 3
    assert in_time(output)
    assert [report.cold for report in output.leases] == [True] + [cold] * (len(output.leases) - 1)
    assert {lease.outcome for lease in leases()} == {"done"}


def test_a_long_prefill_stops_in_time_and_is_not_repeated(engine, slow, depth):
    llm, prompt = engine(max_leases=10), random_tokens(1800)
    expected = ask(llm, prompt, seeded(3), "other")
    computed = slow(token_s=0.1)
    output = ask(engine(max_leases=10), prompt, seeded(3))
    assert said(output) == said(expected)
    assert len(output.leases) >= 3
    assert in_time(output)
    assert computed[0] == 1800 + 2


def test_a_warm_worker_goes_on_after_a_step_that_took_most_of_a_lease(engine, slow):
    sim.configure(cold=False)
    slow(step_s=45)
    output = ask(engine(), PROMPT, seeded(3))
    assert [report.cold for report in output.leases] == [True, False, False]
    assert output.finished


def test_a_lease_in_which_no_step_fits_fails_clearly(engine, skip_time, monkeypatch):
    attach = worker.open_device
    monkeypatch.setattr(worker, "open_device", lambda model: (skip_time(100), attach(model))[1])
    with pytest.raises(LeaseLost, match=r"its time ran out.*raise max_leases or max_duration") as caught:
        ask(engine(), PROMPT, seeded(3))
    assert said(caught.value.outputs[0]) == [([], "", None, None)]


def test_a_lease_that_delivered_nothing_is_followed_by_a_longer_one(engine, leases, real_durations):
    sim.configure(kill_after=0)
    with pytest.raises(LeaseLost):
        ask(engine(max_duration=600), PROMPT, seeded(3))
    first, second, third = (lease.requested_s for lease in leases())
    assert 4 * first <= 2 * second <= third


def test_max_time_counts_across_leases_and_ends_cleanly(engine, slow):
    llm = engine(max_duration=600)
    whole = ask(llm, PROMPT, seeded(40)).outputs[0].token_ids
    slow(step_s=100)
    output = ask(engine(max_duration=660, max_leases=9), PROMPT, seeded(40, max_time=960))
    assert said(output) == [(whole[:10], "", "length", "max_time")]
    assert output.finished
    assert len(output.leases) > 1


def test_max_time_that_runs_out_with_the_lease_needs_no_other(engine, slow, leases):
    slow(step_s=70)
    output = ask(engine(), PROMPT, seeded(40, max_time=69))
    assert (output.outputs[0].stop_reason, len(output.outputs[0].token_ids)) == ("max_time", 1)
    assert len(leases()) == 1


def test_max_time_counts_the_steps_that_run_before_the_workers_first_message(engine, slow, monkeypatch):
    computed, post = slow(step_s=70), worker.Worker.post

    def post_and_fall_behind(self, job):
        post(self, job)
        eventually(lambda: job.heard_from)

    llm = engine()
    with monkeypatch.context() as patch:
        patch.setattr(worker.Worker, "post", post_and_fall_behind)
        output = ask(llm, PROMPT, seeded(40, max_time=69))
    assert (output.outputs[0].stop_reason, computed[0]) == ("max_time", len(PROMPT))


def test_spent_leases_leave_all_that_was_generated(engine, slow, leases):
    llm = engine(text=True, max_leases=2)
    letter = llm.get_tokenizer().convert_tokens_to_ids("a")
    # Every letter might begin the stop string, so all of them are held back.
    params = SamplingParams(logit_bias={letter: 100}, stop="a" * 200 + "b", max_tokens=150)
    slow(step_s=5)
    chunks = []
    with pytest.raises(LeaseLost, match="max_leases=2") as caught:
        chunks.extend(llm.stream({"prompt_token_ids": PROMPT}, params))
    (output,) = caught.value.outputs
    count = len(output.outputs[0].token_ids)
    assert count > 2
    assert said(output) == [([letter] * count, "a" * count, None, None)]
    assert "".join(chunk.text for chunk in chunks) == "a" * count
    assert (output.finished, len(output.leases), len(leases())) == (False, 2, 2)


@pytest.mark.parametrize(
    ("refuse", "words"),
    [(sim.expire_tokens, "Expired ZeroGPU proxy token"), (lambda: sim.configure(quota=0), "ZeroGPU quota")],
)
def test_a_refused_renewal_leaves_all_that_was_generated(engine, slow, leases, refuse, words):
    llm = engine()
    whole = ask(llm, PROMPT, seeded(100)).outputs[0].token_ids
    slow(step_s=2)
    with sim.visitor("ann"):
        stream = llm.stream({"prompt_token_ids": PROMPT}, seeded(100))
    tokens = list(next(stream).token_ids)  # outside her context, as in another of Gradio's threads
    refuse()
    with pytest.raises(LeaseLost, match=words) as caught:
        for chunk in stream:
            tokens += chunk.token_ids
    assert caught.value.outputs[0].outputs[0].token_ids == tokens == whole[: len(tokens)]
    assert isinstance(caught.value.__cause__, LeaseRefused)
    assert [lease.visitor for lease in leases()] == [None, "ann"]


def test_a_refused_first_lease_speaks_in_zerogpus_words(engine, leases):
    llm = engine()
    sim.configure(quota=1)
    with sim.visitor("ann"), pytest.raises(LeaseRefused) as caught:
        ask(llm, PROMPT, seeded(5))
    refusal = caught.value
    assert str(refusal).startswith("You have exceeded your ZeroGPU quota (80s requested vs. 1s left).")
    assert (refusal.title, refusal.message, refusal.retry_after) == (
        "ZeroGPU quota exceeded",
        str(refusal),
        3600,
    )
    with sim.visitor("ann"), pytest.raises(LeaseRefused, match="Expired") as caught:
        sim.expire_tokens()
        ask(llm, PROMPT, seeded(5))
    assert caught.value.retry_after is None
    assert not leases()


def test_a_wait_of_days_is_understood():
    assert listener._wait_named_in("Try again in 1 day, 2:03:04. ") == 86400 + 7384


@pytest.mark.parametrize(("size", "left", "asked"), [(None, 30, 30), ("xlarge", 61, 30)])
def test_a_visitor_with_little_quota_gets_a_shorter_lease(
    engine, slow, leases, real_durations, size, left, asked
):
    llm = engine(size=size, max_leases=20)
    slow(step_s=0.1)
    ask(llm, PROMPT, seeded(20))
    earlier = len(leases())
    sim.configure(quota=left)
    with sim.visitor("ann"):  # a typical answer would take 100 s, and this one ends at once
        output = ask(llm, PROMPT, SamplingParams(stop_token_ids=list(range(300))))
    assert output.finished
    assert leases()[earlier].requested_s == asked


@pytest.fixture
def asked(monkeypatch):
    """The duration of every request to the scheduler, whether it is granted or not."""
    durations, schedule = [], APIClient.schedule

    def noting(client, **arguments):
        durations.append(arguments["duration_seconds"])
        return schedule(client, **arguments)

    monkeypatch.setattr(APIClient, "schedule", noting)
    return durations


@pytest.fixture
def quick(monkeypatch):
    """A request is for 80 s of quota, and any lease of 9 s or more is of use."""
    monkeypatch.setattr(CallProgress, "seconds", lambda *arguments: (1000, 9))


@pytest.mark.parametrize(
    ("size", "visitor", "limits", "durations"),
    [
        ("xlarge", "ann", {"quota": 120, "max_duration": 120}, [40]),
        ("xlarge", "ann", {"max_duration": 60}, [40, 20]),
        (None, "ann", {"max_duration": 30}, [80, 40, 21]),
        (None, "ann", {"max_duration": 60, "quota": 30}, [80, 40, 30]),
        (None, None, {"quota": 50}, [80, 40]),
    ],
)
def test_a_request_that_is_too_long_is_made_again_for_less(
    engine, quick, asked, size, visitor, limits, durations
):
    llm = engine(size=size, max_leases=1)
    sim.configure(**limits)
    with sim.visitor(visitor) if visitor else contextlib.nullcontext():
        output = ask(llm, PROMPT, seeded(2))
    assert asked == durations
    assert (output.finished, [report.requested_s for report in output.leases]) == (True, durations[-1:])


def test_no_request_is_too_short_to_be_of_use(engine, quick, asked, leases):
    sim.configure(max_duration=5)
    with pytest.raises(LeaseRefused, match=r"\(9s\) is larger than the maximum allowed") as caught:
        ask(engine(), PROMPT, seeded(2))
    assert (asked, leases(), caught.value.retry_after) == ([80, 40, 21, 10, 9], [], None)


def test_a_refusal_that_is_not_about_length_is_final(engine, quick, asked):
    with sim.visitor("ann"), pytest.raises(LeaseRefused, match="Expired"):
        sim.expire_tokens()
        ask(engine(), PROMPT, seeded(2))
    assert asked == [80]


def test_xlarge_that_spaces_has_chosen_counts_twice_too(engine, asked, monkeypatch):
    monkeypatch.setattr("spaces.zero._default_gpu_size", "xlarge")
    ask(engine(), PROMPT, seeded(1))
    assert asked == [40]


def test_a_first_request_has_room_for_a_slow_start(engine, skip_time, monkeypatch, real_durations):
    attach = worker.open_device
    monkeypatch.setattr(worker, "open_device", lambda model: (skip_time(12), attach(model))[1])
    output = ask(engine(), PROMPT, seeded(6))
    assert (output.finished, len(output.leases)) == (True, 1)


def test_a_first_request_gives_up_its_room_before_the_visitor_is_refused(engine, asked, real_durations):
    sim.configure(quota=21)
    with sim.visitor("ann"):
        assert ask(engine(), PROMPT, seeded(6)).finished
    assert asked[0] > 25 and asked[1:] == [21]
