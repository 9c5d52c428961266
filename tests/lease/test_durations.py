"""What a call asks of ZeroGPU for a model of Llama 3.1 8B's shape."""

import math
from dataclasses import replace

import pytest
import torch

from lazyengine.backends.native.sizes import NativeSizes
from lazyengine.core.cost_model import TYPICAL_ANSWER, SpeedEstimate, Timing
from lazyengine.core.media import Media
from lazyengine.core.request import Request, StopCriteria, Update
from lazyengine.engine.config import EngineConfig
from lazyengine.lease.call import CallProgress
from lazyengine.models.hf_config import describe
from lazyengine.outputs import LeaseReport
from tests.support.tiny import LLAMA_8B

STANDARD = Request(0, (1,) * 512, StopCriteria(512 + 256, eos_token_ids=frozenset({2})))
OPEN_ENDED = replace(STANDARD, stops=replace(STANDARD.stops, max_length=131072))


@pytest.fixture(scope="module")
def unmeasured():
    config = EngineConfig(torch.bfloat16, 131072, capability=120, target=None)
    return SpeedEstimate(NativeSizes(describe("8B", LLAMA_8B), config).cost())


def measure(speed, tokens_per_s=180, ready_s=0.9):
    """After one cold standard answer, whose prefill overlapped the upload and so was not timed."""
    return speed.learn(ready_s, Timing(), Timing(speed.cost.steps(255, 255, 255 * 640), 255 / tokens_per_s))


def asked(speed, *requests, call=None):
    """In seconds of quota: whole seconds, times 1.5."""
    wanted, _ = (call or CallProgress(list(requests), [])).seconds(speed, slots=256, leases=3)
    return 1.5 * math.ceil(wanted / 1.5)


def test_the_first_estimate_is_cautious_and_still_serves_a_visitor_with_30_seconds(unmeasured):
    assert unmeasured.cost.weight_bytes == pytest.approx(15.0e9, rel=0.01)
    assert 8.3 + 256 / 31 < asked(unmeasured, STANDARD) <= 30  # what transformers takes


def test_once_measured_the_standard_answer_asks_for_at_most_10_seconds(unmeasured):
    assert 0.9 + 256 / 180 + 1 < asked(measure(unmeasured), STANDARD) <= 10
    assert asked(measure(unmeasured, tokens_per_s=55), STANDARD) <= 10


def test_an_open_ended_answer_asks_for_a_typical_length_and_more_with_each_renewal(unmeasured):
    speed, call = measure(unmeasured), CallProgress([OPEN_ENDED], [])
    typical = replace(STANDARD, stops=replace(STANDARD.stops, max_length=512 + TYPICAL_ANSWER))
    assert asked(speed, call=call) == asked(speed, typical) <= 15
    call.deliver((Update(0, [5] * 1500, [], [], 0, None),))
    call.end_lease(LeaseReport(True, 12, 11.0, {}, 0), 0.3)
    assert 4 * TYPICAL_ANSWER / 180 < asked(speed, call=call) < 80


def test_only_an_estimate_that_is_in_doubt_gets_more_room(unmeasured):
    call = CallProgress([STANDARD], [])
    assert (call.room(unmeasured), call.room(measure(unmeasured))) == (25, 0)
    call.end_lease(LeaseReport(True, 6, 5.5, {}, 0), 0.3)
    assert call.room(measure(unmeasured)) == 25


def test_an_answer_that_cannot_end_early_asks_for_all_of_it(unmeasured):
    endless = replace(STANDARD, stops=StopCriteria(512 + 5000))
    assert asked(measure(unmeasured), endless) > 5000 / 180


def test_images_add_their_towers_work_and_its_start(unmeasured):
    def seconds(media):
        call = CallProgress([replace(STANDARD, media=media)], [])
        return call.seconds(measure(unmeasured), slots=256, leases=3)

    text, work, started = map(seconds, (None, Media(8192), Media(8192, startup_s=2.0)))
    for alone, with_work, with_start in zip(text, work, started, strict=True):
        assert with_work - alone >= unmeasured.cost.prefill(0, 8192) > 0
        assert with_start - with_work == pytest.approx(2.0)


def test_max_time_bounds_the_request(unmeasured):
    brief = replace(OPEN_ENDED, stops=replace(OPEN_ENDED.stops, max_time=2))
    assert 0.9 + 2 < asked(measure(unmeasured), brief) <= 6


def test_a_batch_shares_its_steps_and_a_long_prompt_adds_its_prefill(unmeasured):
    speed = measure(unmeasured)
    one = asked(speed, STANDARD)
    assert one < asked(speed, *[replace(STANDARD, id=number) for number in range(32)]) < 4 * one
    long = Request(0, (1,) * 32000, replace(STANDARD.stops, max_length=32256))
    assert asked(speed, long) > one + 2


def test_a_slow_attach_counts_at_once_and_is_forgotten_slowly(unmeasured):
    slow = measure(measure(unmeasured), ready_s=5)
    assert slow.ready_s == 5
    assert 3 < measure(slow).ready_s < 5
    assert slow.learn(None, Timing(), Timing()) == slow
