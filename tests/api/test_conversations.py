"""What fitting, the end of a turn and the bound on tokenising mean for a whole engine."""

import pytest
from transformers import Idefics3Processor

from lazyengine import LLM, InvalidRequest, SamplingParams
from lazyengine.llm import client_of
from tests.support.parrot import ANSWER, save_parrot
from tests.support.tiny_vision import asking, picture, save_tiny_vision

HI = [{"role": "user", "content": "Hi"}]
NO_REASONING = {"chat_template_kwargs": {"closed": True}}
LONG = "Many words. " * 20_000


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """Its files name an end token that it never writes."""
    folder = save_parrot(tmp_path_factory.mktemp("tuned"))
    config = folder / "tokenizer_config.json"
    config.write_text(config.read_text().replace('"eos_token": "<|end|>"', '"eos_token": "<|tool|>"'))
    llm = LLM(folder, max_model_len=256)
    assert llm.get_tokenizer().eos_token == "<|tool|>"
    return llm


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    save_tiny_vision(folder := tmp_path_factory.mktemp("vision"))
    return LLM(folder)


def greedy(**settings):
    return SamplingParams(**{"temperature": 0, "max_tokens": 8, **settings})


@pytest.mark.parametrize("shape", [None, {"regex": "[A-Za-z !]+"}])
def test_a_chat_ends_with_its_templates_turn(tuned, shape):
    answer = tuned.chat(HI, greedy(structured_outputs=shape), **NO_REASONING)[0].outputs[0]
    assert (answer.text, answer.finish_reason, answer.stop_reason) == (ANSWER, "stop", None)
    assert tuned.get_tokenizer().decode(answer.token_ids) == f"{ANSWER}<|end|>"


def test_the_end_of_a_turn_obeys_what_other_end_tokens_do(tuned):
    end = tuned.get_tokenizer().convert_tokens_to_ids("<|end|>")
    ignoring, barred = tuned.chat([HI, HI], [greedy(ignore_eos=True), greedy(min_tokens=8)], **NO_REASONING)
    assert ignoring.outputs[0].token_ids[2] == end and len(ignoring.outputs[0].token_ids) == 8
    assert end not in barred.outputs[0].token_ids


def test_a_raw_prompt_runs_on_past_the_end_of_a_turn(tuned):
    answer = tuned.generate("\n", greedy(max_tokens=4))[0].outputs[0]
    assert tuned.get_tokenizer().decode(answer.token_ids[:3]) == f"{ANSWER}<|end|>"
    assert len(answer.token_ids) == 4


@pytest.mark.parametrize("engine", ["tuned", "seeing"])
@pytest.mark.parametrize("chat", [False, True])
def test_a_long_prompt_is_refused_or_truncated_but_can_be_counted(request, engine, chat):
    llm = request.getfixturevalue(engine)
    given = asking(LONG[:50_000]) if chat else LONG[:50_000]
    call = llm.chat if chat else llm.generate
    with pytest.raises(InvalidRequest, match="far too many tokens"):
        call(given, greedy())
    tokens = client_of(llm).tokenize_chat(given, {}) if chat else client_of(llm).tokenize(given, True)
    assert len(tokens) > 12_000
    for keep, count in [(5, 5), (-1, llm.max_model_len - 1)]:
        assert (
            call(given, greedy(max_tokens=1, truncate_prompt_tokens=keep))[0].prompt_token_ids
            == tokens[-count:]
        )


def test_a_long_text_beside_an_image_never_reaches_the_processor(seeing, monkeypatch):
    """Natively the processor gets no text at all, and a text is counted as it is without an image."""
    on_modules = LLM(client_of(seeing).name, model_impl="transformers")
    for llm in (seeing, on_modules):
        assert len(client_of(llm).tokenize_chat(asking(picture(), LONG[:50_000]), {})) > 12_000
    assert len(client_of(on_modules).tokenize_chat(asking(picture(), "1" * 120_000), {})) > 120_000
    monkeypatch.setattr(Idefics3Processor, "__call__", lambda *_, **__: pytest.fail("it was called"))
    for llm in (seeing, on_modules):
        with pytest.raises(InvalidRequest, match="far too many tokens"):
            llm.chat(asking(picture(), LONG), greedy())
    with pytest.raises(InvalidRequest, match="far too many tokens"):
        client_of(on_modules).tokenize_chat(asking(picture(), "1" * 800_000), {})


def test_images_keep_their_places_in_a_fitted_conversation(seeing):
    strict = (
        "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
        "{{ raise_exception('Turns') }}{% endif %}{% endfor %}"
    ) + seeing.get_tokenizer().chat_template
    system = {**asking(picture(0), "A")[0], "role": "system"}
    sent = [system, *asking("B<end_of_utterance>", picture(1))]
    fitted = asking(picture(0), "A\n\nB<end_of_utterance>", picture(1))
    ours, expected = seeing.chat([sent, fitted], greedy(logprobs=0), chat_template=strict)
    assert ours.prompt_token_ids == expected.prompt_token_ids
    assert ours.outputs[0].cumulative_logprob == pytest.approx(expected.outputs[0].cumulative_logprob)
    assert (
        ours.prompt_token_ids.count(seeing.get_tokenizer().convert_tokens_to_ids("<end_of_utterance>")) == 1
    )
