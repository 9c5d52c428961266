"""A processor's outputs for a padded batch, against transformers' answer to each prompt alone."""

import pytest
import torch
import transformers

import lazyengine.transformers as ours
from lazyengine import InvalidRequest
from lazyengine.transformers import AutoModelForImageTextToText, pipeline
from lazyengine.transformers._model import engine_of
from tests.support.tiny_towers import NO_MEDIA, TOWERS, save_seeing
from tests.support.tiny_vision import asking, picture

CHATS = [
    asking("Compare ", picture(1, (48, 40)), " with ", picture(2, (30, 70))),
    asking("No picture at all"),
    asking(picture(3, (90, 30)), "And this?"),
]
SETTINGS = {"max_new_tokens": 5, "suppress_tokens": list(NO_MEDIA), "eos_token_id": None}
# One for each way in which processors lay their arrays out.
KINDS = ["qwen3-vl", "gemma3", "gemma4", "gemma4-unified", "idefics3", "llava-next", "mistral3", "internvl"]


def assert_greedy(oracle, chat, answer):
    logprobs = oracle.logprobs(oracle.inputs(chat), answer[:-1])[-len(answer) :].clone()
    logprobs[:, list(NO_MEDIA)] = -torch.inf
    assert answer == logprobs.argmax(-1).tolist()


@pytest.mark.parametrize(
    ("kind", "model_impl"),
    [*((kind, "native") for kind in KINDS), ("qwen3-vl", "transformers"), ("idefics3", "transformers")],
)
def test_a_batch_with_two_images_none_and_one(tmp_path, kind, model_impl):
    oracle = save_seeing(tmp_path, TOWERS[kind])
    model = AutoModelForImageTextToText.from_pretrained(tmp_path)
    if model_impl == "transformers":
        engine_of(model)._rebuild("A test", model_impl=model_impl)
    assert engine_of(model).llm.model_impl == model_impl
    inputs = oracle.batch(CHATS)
    answers = model.generate(**inputs, **SETTINGS)[:, inputs["input_ids"].shape[1] :].tolist()
    for chat, answer in zip(CHATS, answers, strict=True):
        assert_greedy(oracle, chat, answer)


def test_the_cache_tells_images_apart_and_wrong_arrays_are_refused(tmp_path, monkeypatch):
    oracle = save_seeing(tmp_path, TOWERS["gemma3"])
    model = AutoModelForImageTextToText.from_pretrained(tmp_path)
    client = engine_of(model).client
    streams, open_tokens = [], client.open_tokens
    monkeypatch.setattr(
        client, "open_tokens", lambda *given: streams.append(open_tokens(*given)) or streams[-1]
    )
    for seed in (1, 2, 1):
        chat = asking(picture(seed), "What is it?")
        assert_greedy(oracle, chat, model.generate(**oracle.inputs(chat), **SETTINGS)[0, -5:].tolist())
    _, other, again = (stream.outputs[0].num_cached_tokens for stream in streams)
    assert other < 81 < again

    inputs = oracle.inputs(CHATS[0])
    with pytest.raises(InvalidRequest, match="do not fit the model's vision tower"):
        model.generate(**inputs | {"pixel_values": inputs["pixel_values"][:1]})
    inputs = oracle.batch(CHATS)
    with pytest.raises(InvalidRequest, match="one prompt a call"):
        model.generate(**inputs | {"pixel_values": inputs["pixel_values"][:1]})


def test_a_pipeline_for_images(tmp_path):
    save_seeing(tmp_path, TOWERS["idefics3"])
    chat = asking(picture(), "What is it?")
    ours, theirs = (
        make("image-text-to-text", str(tmp_path), device="cpu")(
            text=chat, return_full_text=False, generate_kwargs={"do_sample": False, "max_new_tokens": 4}
        )[0]["generated_text"]
        for make in (pipeline, transformers.pipeline)
    )
    assert ours == theirs != ""


@pytest.mark.parametrize("kind", ["qwen3.5", "gemma3"])
@pytest.mark.parametrize("auto", ["AutoModelForCausalLM", "AutoModelForImageTextToText"])
def test_the_config_is_of_transformers_class_and_a_stray_keyword_is_refused(tmp_path, kind, auto):
    save_seeing(tmp_path, TOWERS[kind])
    model, theirs = (getattr(library, auto).from_pretrained(tmp_path) for library in (ours, transformers))
    assert type(model.config) is type(theirs.config)
    prompt = torch.tensor([[5, 6, 7]])
    assert model.generate(prompt, **SETTINGS).tolist() == theirs.generate(prompt, **SETTINGS).tolist()
    with pytest.raises(InvalidRequest, match="image_temperature"):
        model.generate(prompt, image_temperature=3)
