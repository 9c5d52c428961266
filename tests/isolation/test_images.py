"""What a stranger's images may cost, and that they fail no step."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers
from PIL import Image

from lazyengine import LLM, InvalidRequest, SamplingParams, limits
from lazyengine.core.padded_scheduler import PaddedScheduler
from lazyengine.host.cancel_scope import Cancelled, CancelScope
from lazyengine.media import pixel_work
from lazyengine.media.images import ImageSource, read_images
from lazyengine.media.pixel_work import added_pixels
from tests.support.leases import said
from tests.support.tiny_towers import IDS, TOWERS, save_seeing
from tests.support.tiny_vision import asking, file_bytes, picture
from tests.support.waiting import eventually

ONE = SamplingParams(temperature=0, max_tokens=1)
SMALL, LARGE = (20, 20), (60, 60)


@pytest.fixture
def seeing(tmp_path, monkeypatch):
    monkeypatch.setenv("LAZYENGINE_DEVICE", "cpu")
    with contextlib.ExitStack() as engines:

        def seeing(name, backend):
            save_seeing(tmp_path, TOWERS[name])
            llm = LLM(tmp_path, model_impl=backend, lease="inline", kv_offloading_size=0.01, max_leases=1)
            return engines.enter_context(contextlib.closing(llm))

        yield seeing


@pytest.fixture
def decoding(monkeypatch):
    """The sizes of the images that have been opened, and a gate at which each then waits."""
    monkeypatch.setattr(pixel_work, "_ORDINARY_PIXELS", 50 * 50)
    opened, gates, open_image = [], {SMALL: threading.Event(), LARGE: threading.Event()}, ImageSource.open

    def gated(self):
        opened.append(self.size)
        assert gates[self.size].wait(60)
        return open_image(self)

    monkeypatch.setattr(ImageSource, "open", gated)
    return opened, gates


def test_a_line_that_would_be_enlarged_past_the_limit_is_refused_unopened(seeing, backend, monkeypatch):
    llm = seeing("llava", backend)
    assert llm.chat(asking(Image.new("RGB", (300, 1))), ONE)[0].outputs[0].token_ids
    monkeypatch.setattr(ImageSource, "open", lambda self: pytest.fail("it was decoded"))
    line = file_bytes(Image.new("1", (1, limits.MAX_ADDED_PIXELS // 36**2 + 100)))
    with pytest.raises(InvalidRequest, match=r"would add .* pixels to images in messages \(1 by 98,865\)"):
        llm.chat(asking(line), ONE)


def test_lines_add_up_only_where_they_are_enlarged_together():
    lines = [(6200, 1)] * limits.MAX_IMAGES
    each = 36**2 * 6200 - 6200
    options = {"size": {"shortest_edge": 36}}
    assert added_pixels(transformers.CLIPImageProcessorPil(), options, lines) == each
    assert added_pixels(type("CLIPImageProcessor", (), {})(), options, lines) == each * len(lines)


@pytest.mark.parametrize("size", [(1_000_001, 4), (4, 1_000_001)])
def test_a_line_of_a_million_pixels_is_answered(seeing, backend, size):
    assert seeing("gemma3", backend).chat(asking(Image.new("RGB", size)), ONE)[0].finished


def test_a_line_counts_as_two():
    longest = limits.MAX_IMAGE_PIXELS // 2
    line = file_bytes(Image.new("1", (longest, 1)))
    assert [image.size for image in read_images([line] * 4)] == [(longest, 1)] * 4
    for files in ([line] * 5, [file_bytes(Image.new("1", (longest + 1, 1)))]):
        with pytest.raises(InvalidRequest, match=f"Image {len(files)} .* a side counts as at least 2"):
            read_images(files)


@pytest.mark.parametrize("size", [(400, 3), (3, 400)])
@pytest.mark.parametrize(
    ("name", "options", "is_enlarged"),
    [
        ("CLIPImageProcessorPil", {"size": {"shortest_edge": 30}}, True),
        ("LlavaImageProcessorPil", {"size": {"shortest_edge": 30}, "do_pad": True}, True),
        ("LlavaImageProcessorPil", {"size": {"shortest_edge": 30}}, True),
        ("LlavaNextImageProcessorPil", {}, False),
        ("Gemma3ImageProcessorPil", {}, False),
        ("Qwen2VLImageProcessorPil", {}, False),
    ],
)
def test_the_added_pixels_are_those_that_the_processor_makes(name, options, is_enlarged, size, monkeypatch):
    processor, seen = getattr(transformers, name)(), []
    resize = type(processor).resize

    def watched(self, image, *arguments, **keywords):
        result = resize(self, image, *arguments, **keywords)
        seen.extend([image.size // 3, result.size // 3])
        return result

    monkeypatch.setattr(type(processor), "resize", watched)
    processor(Image.new("RGB", size), **options)
    assert added_pixels(processor, options, [size]) == (max(seen) - 1200 if is_enlarged else 0)


@pytest.mark.parametrize("count", [1, 2])
def test_onevision_pads_only_several_images_to_squares(count, monkeypatch):
    processor, added = transformers.LlavaOnevisionImageProcessorPil(), []
    pad = type(processor).pad_to_square

    def watched(self, image, **keywords):
        result = pad(self, image, **keywords)
        added.append((result.size - image.size) // 3)
        return result

    monkeypatch.setattr(type(processor), "pad_to_square", watched)
    processor([[Image.new("RGB", (400, 5))] * count])
    assert added_pixels(processor, {}, [(400, 5)] * count) == max(added, default=0) == (count - 1) * 400 * 395


def test_qwens_shortest_edge_is_an_area_and_adds_nothing():
    options = {"size": {"shortest_edge": 12544}}
    assert added_pixels(transformers.Qwen2VLImageProcessorPil(), options, [(48, 40)]) == 0


@pytest.mark.parametrize(("size", "at_once"), [(SMALL, 2), (LARGE, 1)])
def test_images_are_opened_in_turns_for_which_a_cancelled_call_stops_waiting(
    seeing, backend, decoding, size, at_once
):
    llm, (opened, gates) = seeing("gemma3", backend), decoding
    with ThreadPoolExecutor(3) as threads:
        calls = [threads.submit(llm.chat, asking(picture(seed, size)), ONE) for seed in range(at_once)]
        eventually(lambda: len(opened) == at_once)
        scope = CancelScope()
        threading.Timer(0.2, setattr, (scope, "cancelled", True)).start()
        with pytest.raises(Cancelled):
            scope.context.run(llm.chat, asking(picture(9, size)), ONE)
        assert len(opened) == at_once
        gates[size].set()
        assert all(call.result()[0].finished for call in calls)


def test_an_ordinary_image_does_not_wait_for_a_large_one(seeing, backend, decoding):
    llm, (opened, gates) = seeing("gemma3", backend), decoding
    gates[SMALL].set()
    with ThreadPoolExecutor(2) as threads:
        large = [threads.submit(llm.chat, asking(picture(seed, LARGE)), ONE) for seed in range(2)]
        eventually(lambda: opened)
        assert llm.chat(asking(picture(0, SMALL)), ONE)[0].finished
        assert opened == [LARGE, SMALL]
        gates[LARGE].set()
        assert all(call.result()[0].finished for call in large)


@pytest.mark.parametrize("name", ["gemma3", "llava"])
def test_an_answer_that_is_biased_to_the_image_token_outlasts_preemption(seeing, name, monkeypatch):
    llm = seeing(name, "transformers")
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logit_bias={IDS["<image>"]: 100})
    (alone,) = llm.chat(asking(picture()), params)
    plan = PaddedScheduler.plan
    steps = iter(range(1000))

    def preempting(self, budget=None):
        for sequence in list(self.running) if next(steps) == 3 else ():
            self._preempt(sequence)
        return plan(self, budget)

    monkeypatch.setattr(PaddedScheduler, "plan", preempting)
    assert said(llm.chat(asking(picture()), params)[0]) == said(alone)
    with pytest.raises(InvalidRequest, match="allowed_token_ids leaves no token"):
        llm.chat(asking(picture()), SamplingParams(allowed_token_ids=[IDS["<image>"]]))


@pytest.mark.parametrize("name", ["gemma3", "llava"])
def test_a_stray_image_token_is_refused_before_the_lease(seeing, name, backend):
    with pytest.raises(InvalidRequest, match="out of system and assistant messages") as refusal:
        seeing(name, backend).chat([{"role": "system", "content": "<image>"}, *asking(picture())], ONE)
    assert refusal.value.field == "messages"
