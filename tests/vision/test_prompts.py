"""How images reach the native backend: raw prompts, templates, sizes, and what the host remembers."""

from dataclasses import replace

import gradio as gr
import pytest

from lazyengine import LLM, InvalidRequest, chat_fn, limits
from lazyengine.core.scheduler import Scheduler
from lazyengine.internals.gradio import in_request
from lazyengine.media.images import ImageSource
from tests.support.tiny import TOLERANCE
from tests.support.tiny_towers import GREEDY, IDS, TOWERS
from tests.support.tiny_vision import asking, file_bytes, picture

ONE, OTHER = picture(0, (50, 30)), picture(1, (30, 70))
PLACE = TOWERS["qwen3-vl"].image
STRINGS = "{% for m in messages %}<turn>{{ m.role }}:CONTENT<end>{% endfor %}<turn>assistant:Hm."


@pytest.fixture(scope="module")
def llm(saved):
    return LLM(saved("qwen3-vl")[0])


@pytest.fixture(scope="module")
def oracle(saved):
    return saved("qwen3-vl")[1]


def raw(prompt, image, **more):
    key = "prompt" if isinstance(prompt, str) else "prompt_token_ids"
    return {key: prompt, "multi_modal_data": {"image": image}, **more}


def test_a_raw_prompt_takes_images_beside_its_text_or_its_ids(llm, oracle):
    chat = asking(ONE, "or", OTHER)
    (rendered,) = llm.chat(chat, GREEDY)
    ids = llm.get_tokenizer().encode(rendered.prompt)
    prompts = [raw(prompt, [ONE, OTHER]) for prompt in (rendered.prompt, ids, rendered.prompt_token_ids)]
    for output in llm.generate(prompts, GREEDY, use_tqdm=False):
        assert oracle.error(chat, output) < TOLERANCE
    small = {"size": {"shortest_edge": 64, "longest_edge": 400}}
    prompt = raw(llm.chat(asking(ONE), GREEDY)[0].prompt, ONE, mm_processor_kwargs=small)
    assert oracle.error(asking(ONE), list(llm.stream(prompt, GREEDY))[-1].output, **small) < TOLERANCE


def test_a_prompt_may_end_in_an_image_whose_other_tokens_are_cached(llm, oracle):
    first, again = (llm.generate(raw("Look<|image_pad|>", ONE), GREEDY)[0] for _ in range(2))
    assert again.num_cached_tokens == len(again.prompt_token_ids) - 1
    expected = [entries[token].logprob for entries, token in zip(*scores(first), strict=True)]
    assert [entries[token].logprob for entries, token in zip(*scores(again), strict=True)] == pytest.approx(
        expected, abs=TOLERANCE
    )


@pytest.mark.parametrize(("name", "token"), [("qwen3-vl", "<|image_pad|>"), ("gemma4", "<image>")])
def test_an_image_whose_tokens_belong_together_cannot_be_split(saved, name, token):
    """It would get positions below zero, or leave keys in the cache that had seen only a part of it."""
    llm = LLM(saved(name)[0])
    ids = llm.chat(asking(ONE), GREEDY)[0].prompt_token_ids
    ids.insert(ids.index(IDS[token]) + 1, 65)
    with pytest.raises(InvalidRequest, match="between the tokens of one image"):
        llm.generate(raw(ids, ONE), GREEDY)


def scores(output):
    return output.outputs[0].logprobs, output.outputs[0].token_ids


@pytest.mark.parametrize(
    ("prompt", "field", "message"),
    [
        (raw("No place", ONE), "multi_modal_data", r"0 times, for 1 images. Write <\|vision_start\|>"),
        (raw(PLACE * 2, ONE), "multi_modal_data", "2 times, for 1 images"),
        (raw(PLACE, "cat.png"), "multi_modal_data", "never fetched"),
        (raw(PLACE, ONE, mm_processor_kwargs={"patch_size": 8}), "multi_modal_data", "processor failed"),
        (raw(PLACE, picture(0, (1000, 600))), "multi_modal_data", "images take 9,375 tokens"),
        ({"prompt": "a", "multi_modal_data": {"video": [ONE]}}, "multi_modal_data", "'video'"),
        ({"prompt": "a", "multi_modal_data": ONE}, "multi_modal_data", '"image": picture'),
    ],
)
def test_a_bad_raw_prompt_is_refused(llm, prompt, field, message):
    with pytest.raises(InvalidRequest, match=message) as refusal:
        llm.generate(prompt, GREEDY)
    assert refusal.value.field == field


@pytest.mark.parametrize(
    "content",
    ["{{ m.content }}", "{{ m.content + '' }}", PLACE + "{{ m.content }}", PLACE + "{{ m.content.strip() }}"],
    ids=["prints", "fails on parts", "adds the token and prints", "adds the token and fails on parts"],
)
def test_a_template_for_strings_works(llm, oracle, content):
    chat = asking(ONE, "What?")
    (output,) = llm.chat(chat, GREEDY, chat_template=STRINGS.replace("CONTENT", content))
    assert oracle.error(chat, output) < TOLERANCE


def test_qwens_images_are_scaled_down_unless_the_caller_says_otherwise(saved):
    prompter = LLM(saved("qwen3-vl")[0], load_format="dummy")._client.prompter
    photo = picture(0, (64, 48)).resize((2000, 1500))
    options = [None, {"max_pixels": 1e6}, {"size": {"longest_edge": 1_000_000}}]
    sizes = [
        prompter.prepare_with_images(asking(photo), None, each)[1].count(IDS["<|image_pad|>"]) * 64
        for each in options
    ]
    assert 2_000_000 < sizes[0] <= 1 << 21 and 950_000 < sizes[1] == sizes[2] <= 1_000_000
    with pytest.raises(InvalidRequest, match=r"500 by 376 patches, and the limits are 131,072"):
        prompter.prepare_with_images(asking(photo), None, {"max_pixels": 4_000_000})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_pixels": "500000"}, "max_pixels in mm_processor_kwargs is '500000'"),
        ({"min_pixels": -1}, "min_pixels in mm_processor_kwargs is -1"),
        ({"size": {"longest_edge": 0.5}}, "longest_edge in mm_processor_kwargs is 0.5"),
        ({"size": 448}, "size in mm_processor_kwargs is 448"),
        ({"size": {"height": 64, "width": 64}}, "Pass a dict of shortest_edge and longest_edge"),
    ],
)
def test_a_wrong_bound_on_qwens_pixels_is_refused_as_the_model_loads(saved, options, cause):
    with pytest.raises(InvalidRequest, match=cause):
        LLM(saved("qwen3-vl")[0], mm_processor_kwargs=options)


def test_qwens_size_is_passed_over_beside_both_bounds(llm):
    bounds = {"min_pixels": 64, "max_pixels": 500}
    with_size, without = (
        llm.chat(asking(ONE), GREEDY, mm_processor_kwargs=options)[0].prompt_token_ids
        for options in (bounds | {"size": 448}, bounds)
    )
    assert with_size == without


@pytest.mark.parametrize("name", ["mistral3", "lighton-ocr", "pixtral"])
def test_an_icon_or_a_thin_line_is_padded_until_it_has_tokens(saved, name):
    folder, oracle = saved(name)
    llm = LLM(folder)
    icon, line = picture(0, (4, 4)), picture(1, (100, 4))
    chats = [asking(icon, "What?"), asking(line, "What?")]
    outputs = llm.chat(chats, GREEDY, use_tqdm=False)
    assert oracle.error(asking(icon.resize((56, 56)), "What?"), outputs[0]) < TOLERANCE
    assert outputs[1].prompt_token_ids.count(IDS["<image>"]) >= 2


@pytest.fixture
def opened(monkeypatch):
    """The digest of each image that is decoded."""
    digests, decode = [], ImageSource.open
    monkeypatch.setattr(ImageSource, "open", lambda self: digests.append(self.digest) or decode(self))
    return digests


def test_callers_with_different_salts_share_no_processed_image(llm, opened):
    image = picture(10)
    for count, salt in enumerate(("ann", "bob", None), 1):
        llm.chat(asking(image), GREEDY, cache_salt=salt)
        llm.generate(raw(PLACE, image, cache_salt=salt), GREEDY)
        assert len(opened) == count


def test_the_chat_page_processes_an_image_once_for_each_session(llm, opened, tmp_path):
    picture(11).save(path := tmp_path / "upload.png")
    answer = chat_fn(llm, sampling_params=GREEDY)
    counts = []
    for session in ("ann", "ann", "bob"):
        with in_request(gr.Request(session_hash=session)):
            list(answer({"text": "What?", "files": [path]}, []))
        counts.append(len(opened))
    assert counts == [1, 1, 2]


def test_the_host_processes_an_image_once_while_it_has_room(llm, opened, monkeypatch):
    first, second = file_bytes(picture(7)), picture(8)
    for chat in (asking(first), asking(first, "and", second), asking(second.copy(), first)):
        llm.chat(chat, GREEDY)
    assert len(opened) == 2
    llm.chat(asking(first), GREEDY, mm_processor_kwargs={"max_pixels": 500})
    assert len(opened) == 3
    monkeypatch.setattr(limits, "IMAGE_CACHE_BYTES", 1)
    llm.chat([asking(first), asking(first)], GREEDY, use_tqdm=False)
    assert len(opened) == 4


def test_an_image_that_spans_steps_or_serves_several_answers_is_read_once(llm, encoded, monkeypatch):
    plan = Scheduler.plan
    monkeypatch.setattr(Scheduler, "plan", lambda self, _=None: plan(self, 50))
    llm.chat(asking(picture(9, (128, 96)), "What?"), replace(GREEDY, n=3, temperature=1))
    assert encoded == [192]


def test_drafts_after_an_image_change_no_answer(saved, oracle):
    llm = LLM(saved("qwen3-vl")[0], speculative_config={"method": "ngram"})
    chat = asking(ONE, "ab" * 20)
    params = replace(GREEDY, max_tokens=30, logit_bias=dict.fromkeys(llm.get_tokenizer().encode("ab"), 50))
    (output,) = llm.chat(chat, params)
    assert output.leases[0].accepted_tokens and oracle.error(chat, output) < TOLERANCE


def test_gemma_3_reads_each_of_its_crops(saved):
    folder, oracle = saved("gemma3")
    options = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 30}
    chat = asking(picture(0, (120, 40)), "What?")
    (output,) = LLM(folder, mm_processor_kwargs=options).chat(chat, GREEDY)
    assert output.prompt_token_ids.count(IDS["<image>"]) == 4 * 81
    assert oracle.error(chat, output, **options) < TOLERANCE
