"""`no_repeat_ngram_size`, `bad_words` and `allowed_token_ids`, with transformers as the oracle."""

import pickle
import re

import numpy as np
import pytest
import torch

from lazyengine import LLM, InvalidRequest, SamplingParams, limits
from lazyengine.core.scheduler import Scheduler
from lazyengine.lease.manager import LeaseManager
from tests.support import fallback_models
from tests.support.draft_heads import HOT, add_mtp_head, draft_in_full
from tests.support.drafting import NGRAM, guess_from, tally
from tests.support.emulated_gpu import emulate_gpu
from tests.support.leases import said
from tests.support.parrot import save_parrot
from tests.support.sampling import PROMPT, greedy
from tests.support.tiny import save_tiny
from tests.support.tiny_families import FAMILIES

FEW = sorted(set(PROMPT[:6]))  # with so few tokens, n-grams and words soon come again
HI = [{"role": "user", "content": "Hi"}]


def complete(llm, prompt=PROMPT, **settings):
    params = SamplingParams(**{"temperature": 0, "max_tokens": 30} | settings)
    return llm.generate(prompt, params)[0].outputs[0]


def expected(model, prompt, allowed_token_ids=None, bad_words=None, **settings):
    if allowed_token_ids is not None:
        settings["prefix_allowed_tokens_fn"] = lambda *_: list(allowed_token_ids)
    return greedy(model, prompt, 20, bad_words_ids=bad_words, **settings)


@pytest.fixture(scope="module")
def cases(model):
    """Prompts, settings and answers. Each setting changes its answer."""
    few = {"allowed_token_ids": FEW}
    plain, limited = expected(model, PROMPT), expected(model, PROMPT, **few)
    rows = [
        (PROMPT, {}),
        (PROMPT, few),
        (PROMPT, {"allowed_token_ids": range(200, 300), "repetition_penalty": 1.5}),
        (PROMPT, {"bad_words": [plain[:1]]}),
        (PROMPT, few | {"bad_words": [limited[1:3], limited[4:8]]}),
        (PROMPT, few | {"bad_words": [PROMPT[-2:] + limited[:1]]}),
        (PROMPT, {"no_repeat_ngram_size": 1}),
        (PROMPT + limited, few | {"no_repeat_ngram_size": 3}),
        (PROMPT[:1], few | {"no_repeat_ngram_size": 4}),
    ]
    answers = [expected(model, prompt, **settings) for prompt, settings in rows]
    assert len(set(map(tuple, answers))) == len(rows)
    params = [SamplingParams(temperature=0, max_tokens=20, **settings) for _, settings in rows]
    return [prompt for prompt, _ in rows], params, answers


@pytest.mark.parametrize("model_impl", ["native", "transformers"])
def test_each_row_of_a_batch_has_its_own(build, cases, model_impl, monkeypatch):
    if model_impl == "native":
        emulate_gpu(monkeypatch)
    prompts, params, answers = cases
    # With fewer slots than rows, later rows inherit the tables of earlier ones.
    outputs = build(model_impl=model_impl, max_num_seqs=4).generate(prompts, params)
    assert [output.outputs[0].token_ids for output in outputs] == answers


def test_prompt_lookup_changes_no_answer(build, cases, monkeypatch):
    emulate_gpu(monkeypatch)
    prompts, params, answers = cases
    guess_from(monkeypatch, build().generate(prompts, params), wrong_every=5)
    llm = build(speculative_config=NGRAM)
    for row in (1, 4, 7):
        (output,) = llm.generate(prompts[row], params[row])
        assert output.outputs[0].token_ids == answers[row]
        assert tally(output)[0] > 0


def test_a_draft_head_changes_no_answer(tmp_path, monkeypatch):
    emulate_gpu(monkeypatch)
    draft_in_full(monkeypatch)
    add_mtp_head(tmp_path, save_tiny(tmp_path, FAMILIES["qwen3.5"][0], **FAMILIES["qwen3.5"][1]))
    kinds = [{}, {"no_repeat_ngram_size": 2}, {"bad_words": [FEW[:2], FEW[2:5]], "n": 2}]
    params = [
        SamplingParams(**HOT | {"max_tokens": 40, "seed": 3}, allowed_token_ids=FEW, **k) for k in kinds
    ]
    plain, drafting = (
        LLM(tmp_path, skip_tokenizer_init=True, speculative_config=config).generate([PROMPT] * 3, params)
        for config in (None, "auto")
    )
    assert list(map(said, drafting)) == list(map(said, plain))
    assert plain[1].outputs[0].stop_reason == "banned" and all(tally(drafting[0]))


def test_a_fixed_set_is_sent_once_and_keeps_two_steps_in_flight(build, monkeypatch):
    sent, ahead, run, commit = [], [], LeaseManager.run, Scheduler.commit
    emulate_gpu(monkeypatch)
    monkeypatch.setattr(LeaseManager, "run", lambda self, *given: sent.extend(given[0]) or run(self, *given))

    def noting(self, step, output):
        ahead.append(min(span.sequence.num_steps_in_flight for span in step.spans))
        commit(self, step, output)

    monkeypatch.setattr(Scheduler, "commit", noting)
    params = SamplingParams(n=3, max_tokens=8, allowed_token_ids=np.arange(100, 300), bad_words=[[100]])
    outputs = build().generate([PROMPT, PROMPT[:9]], params)
    assert min(token for output in outputs for a in output.outputs for token in a.token_ids) > 100
    assert len({id(request.sampling.allowed) for request in pickle.loads(pickle.dumps(sent))}) == 1
    with_bans = ahead.copy()
    ahead.clear()
    build().generate([PROMPT, PROMPT[:9]], SamplingParams(n=3, max_tokens=8))
    assert with_bans == ahead and 2 in ahead


def test_the_generation_config_gives_the_default_size(build, model):
    llm = build({"no_repeat_ngram_size": 1})
    assert complete(llm).token_ids == greedy(model, no_repeat_ngram_size=1) != greedy(model)
    assert complete(llm, no_repeat_ngram_size=0).token_ids == greedy(model)


def test_of_an_encoder_decoder_only_the_decoders_tokens_count(tmp_path):
    model = fallback_models.save(tmp_path, "bart", {"forced_bos_token_id": 9})
    settings = {"no_repeat_ngram_size": 1, "allowed_token_ids": range(2, 40)}
    source = list(range(10, 40))
    ids = model.generate(
        torch.tensor([source]),
        max_new_tokens=31,
        no_repeat_ngram_size=1,
        suppress_tokens=[0, 1, *range(40, 300)],
    )
    assert (
        complete(LLM(tmp_path, skip_tokenizer_init=True), source, **settings).token_ids == ids[0, 2:].tolist()
    )


def test_a_string_is_banned_with_and_without_a_space_and_only_within_the_answer(chatty):
    tokenizer = chatty.get_tokenizer()
    (bare,), (spaced,), (city,), (york,) = (tokenizer.encode(t) for t in ("New", " New", " City", " York"))
    biases = {bare: 100, spaced: 80, city: 40}
    assert complete(chatty, "In", max_tokens=2, logit_bias=biases, bad_words="New").text == " City City"
    settings = {"max_tokens": 3, "logit_bias": {york: 100, spaced: 60}, "no_repeat_ngram_size": 2}
    assert complete(chatty, "In", **settings).text == " York York New"
    settings = {"max_tokens": 3, "logit_bias": {york: 100, spaced: 60}}
    assert complete(chatty, "In York", bad_words=["York York"], **settings).text == " York New York"
    assert complete(chatty, "In York", bad_words=[(york, york)], **settings).text == " New York New"


def test_an_answer_ends_when_nothing_is_left(build):
    llm = build({"eos_token_id": 7, "suppress_tokens": [8]})
    settings = {"allowed_token_ids": [5, 6, 7, 8], "no_repeat_ngram_size": 1, "logit_bias": {7: -100}}
    output = complete(llm, [1], **settings)
    assert (sorted(output.token_ids), output.finish_reason) == ([5, 6, 7], "stop")
    output = complete(llm, [1], min_tokens=3, **settings)
    assert (sorted(output.token_ids), output.finish_reason, output.stop_reason) == (
        [5, 6],
        "length",
        "banned",
    )
    for prompt, hopeless in [
        ([5, 6, 7], settings),
        ([1], {"allowed_token_ids": [7, 8], "min_tokens": 1}),
        ([1], {"allowed_token_ids": [5], "bad_words": [[1, 5]]}),
    ]:
        with pytest.raises(InvalidRequest, match="allowed_token_ids leaves no token"):
            complete(llm, prompt, **hopeless)


@pytest.mark.parametrize("speculative_config", [None, NGRAM])
def test_grammars_and_budgets_follow_the_bans_until_they_have_no_choice(tmp_path, speculative_config):
    llm = LLM(save_parrot(tmp_path), speculative_config=speculative_config)

    def reply(**settings):
        return llm.chat(HI, SamplingParams(seed=0, max_tokens=40, **settings))[0].outputs[0]

    shape = {"structured_outputs": {"regex": "[a-f]{6}-z{3}"}, "thinking_token_budget": 2}
    output = reply(no_repeat_ngram_size=1, **shape)
    assert (output.reasoning, output.finish_reason) == ("Let me", "stop")
    assert "".join(sorted(output.text)) == "-abcdefzzz"
    assert re.fullmatch("[ef]{6}-zzz", reply(bad_words=list("abcdz"), **shape).text)
    output = reply(bad_words=["</think>"], thinking_token_budget=2)
    assert output.reasoning == "Let me" and output.text and "</think>" not in output.text


def test_any_kind_of_collection_is_made_plain():
    params = SamplingParams(allowed_token_ids=torch.arange(3), bad_words=np.array([[1, 2], [3, 4]]))
    assert params == SamplingParams(allowed_token_ids=range(3), bad_words=((1, 2.0), range(3, 5)))
    assert (params.allowed_token_ids, params.bad_words) == ([0, 1, 2], [[1, 2], [3, 4]])
    params.clone().bad_words[0].clear()
    assert params.bad_words[0] == [1, 2]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(
            ("allowed_token_ids", ids)
            for ids in ([], [300], [-1], [1.5], np.ones(3, bool), range(10**30), "1")
        ),
        *(("bad_words", words) for words in ([5], [[]], [""], [[300]], [["a"]], ["text"], [range(10**30)])),
        ("bad_words", [[1]] * (limits.MAX_BAD_WORDS + 1)),
        *(("no_repeat_ngram_size", size) for size in (-1, 2.5, limits.MAX_NGRAM_SIZE + 1)),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_wrong_value_is_refused_by_name(shared_llm, field, value):
    with pytest.raises(InvalidRequest, match=field) as refusal:
        complete(shared_llm, **{field: value})
    assert refusal.value.field == field


@pytest.fixture(scope="module")
def shared_llm(folder, model):
    return LLM(folder, skip_tokenizer_init=True)
