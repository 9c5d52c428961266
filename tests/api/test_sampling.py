"""Each field of SamplingParams, from the call to the output."""

import itertools
import logging
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare

from lazyengine import InvalidRequest, SamplingParams
from tests.support.sampling import FILTERS, PROMPT, TEXT, greedy, penalised
from tests.support.tiny import oracle_logprobs, random_tokens


def complete(llm, prompt=PROMPT, **settings):
    params = SamplingParams(**{"temperature": 0, "max_tokens": 30} | settings)
    return llm.generate(prompt, params)[0].outputs[0]


def test_greedy_equals_transformers(llm, model):
    output = complete(llm)
    assert output.token_ids == greedy(model)
    assert (output.finish_reason, output.stop_reason, output.logprobs) == ("length", None, None)
    assert complete(llm, temperature=5, top_k=1).token_ids == output.token_ids
    assert complete(llm, repetition_penalty=1.7).token_ids == greedy(model, repetition_penalty=1.7)


def test_each_row_of_a_batch_has_its_own_penalties(build, model):
    rows = [
        {},
        {"repetition_penalty": 0.6},
        {"presence_penalty": 1.5},
        {"presence_penalty": -1.0},
        {"frequency_penalty": -0.4},
        {"logit_bias": {7: 4.0, greedy(model)[0]: -100.0}},
        {
            "logit_bias": {7: 6.0},
            "repetition_penalty": 1.3,
            "presence_penalty": 0.3,
            "frequency_penalty": 0.5,
        },
    ]
    params = [SamplingParams(temperature=0, max_tokens=40, **row) for row in rows]
    # With fewer slots than rows, later rows inherit the tables of earlier ones.
    outputs = build(max_num_seqs=3).generate([PROMPT] * len(rows), params)
    answers = [output.outputs[0].token_ids for output in outputs]
    assert answers == [penalised(model, 40, **row) for row in rows]
    assert len(set(map(tuple, answers))) == len(rows)


@pytest.mark.parametrize("settings", FILTERS, ids=str)
def test_samples_follow_the_filtered_distribution(llm, model, settings):
    chances = (oracle_logprobs(model, PROMPT[:3])[-1].double() / settings.get("temperature", 1)).softmax(0)
    chances, tokens = chances.sort(descending=True)
    chances = chances[chances >= settings.get("min_p", 0) * chances[0]][: settings.get("top_k")]
    chances = chances[chances.cumsum(0) - chances < settings.get("top_p", 1) * chances.sum()]
    params = [SamplingParams(n=250, max_tokens=1, seed=seed, **settings) for seed in range(4)]
    sampled = Counter(
        c.token_ids[0] for output in llm.generate([PROMPT[:3]] * 4, params) for c in output.outputs
    )
    observed = torch.tensor([sampled[token] for token in tokens[: len(chances)].tolist()])
    expected = 1000 * chances / chances.sum()
    assert observed.sum() == 1000 and observed[expected >= 10].all()
    bins = torch.arange(len(expected)).clamp(max=int((expected >= 10).sum()))
    assert chisquare(bins.bincount(observed.double()), bins.bincount(expected)).pvalue > 0.001


def test_a_seed_decides_the_answers_whatever_else_runs(build):
    def answers(llm, seed, others=0):
        params = [SamplingParams(n=3, seed=seed, max_tokens=12)] + [SamplingParams(max_tokens=5)] * others
        completions = llm.generate([PROMPT] * (1 + others), params[::-1])[-1].outputs
        assert [completion.index for completion in completions] == [0, 1, 2]
        return [tuple(completion.token_ids) for completion in completions]

    llm = build()
    assert answers(llm, 5) == answers(llm, 5, others=4) == answers(build(seed=9, max_num_seqs=2), 5)
    assert len({*answers(llm, 5), *answers(llm, 6), *answers(llm, None), *answers(llm, None)}) == 12
    first, second = build(seed=1), build(seed=1)
    runs = [[answers(engine, None), answers(engine, None)] for engine in (first, second)]
    assert runs[0] == runs[1] and runs[0][0] != runs[0][1]


def test_logprobs_and_ranks_are_the_models_own(llm, model):
    params = SamplingParams(
        n=2, temperature=2, seed=1, presence_penalty=1, max_tokens=20, logprobs=3, prompt_logprobs=20
    )
    prompt = random_tokens(300)
    llm.generate(prompt, SamplingParams(max_tokens=1))  # a cached prompt must still be scored
    (output,) = llm.generate(prompt, params)
    assert output.prompt_logprobs[0] is None
    for completion in output.outputs:
        tokens = prompt + completion.token_ids
        rows = oracle_logprobs(model, tokens[:-1])
        logprobs = output.prompt_logprobs[1:] + completion.logprobs
        for position, (token, entries, row) in enumerate(zip(tokens[1:], logprobs, rows, strict=True), 1):
            assert next(iter(entries)) == token
            assert entries.keys() == {token, *row.topk(20 if position < 300 else 3).indices.tolist()}
            for other, entry in entries.items():
                assert entry.logprob == pytest.approx(row[other].item(), abs=1e-4)
                assert (row > row[other] + 1e-4).sum() < entry.rank <= (row > row[other] - 1e-4).sum()
        total = rows[299:].gather(1, torch.tensor(completion.token_ids)[:, None]).sum().item()
        assert completion.cumulative_logprob == pytest.approx(total, abs=1e-3)


def test_logprobs_of_zero_report_only_the_token_itself(chatty):
    (output,) = chatty.generate(TEXT, SamplingParams(max_tokens=3, seed=0, logprobs=0, prompt_logprobs=0))
    completion = output.outputs[0]
    assert [list(entries) for entries in completion.logprobs] == [[token] for token in completion.token_ids]
    spelt = [entry.decoded_token for entries in output.prompt_logprobs[1:] for entry in entries.values()]
    assert spelt == [" quick", " brown", " fox"]
    assert chatty.generate("The", SamplingParams(max_tokens=1, prompt_logprobs=1))[0].prompt_logprobs == [
        None
    ]


def test_end_tokens_and_min_tokens(build, model):
    plain = greedy(model)
    end, cut = plain[4], plain.index(plain[4]) + 1
    stopped = complete(build(), stop_token_ids=[end])
    assert (stopped.token_ids, stopped.finish_reason, stopped.stop_reason) == (plain[:cut], "stop", end)
    llm = build({"eos_token_id": [299, end]})
    ended = complete(llm, max_tokens=cut)
    assert (ended.token_ids, ended.finish_reason, ended.stop_reason) == (plain[:cut], "stop", None)
    assert complete(llm, ignore_eos=True).token_ids == plain
    assert complete(llm, min_tokens=cut - 1).token_ids == plain[:cut]
    longer = greedy(model, eos_token_id=[299, end], min_new_tokens=cut)
    assert complete(llm, min_tokens=cut).token_ids == longer
    assert complete(llm, min_tokens=cut, ignore_eos=True).token_ids[: len(longer)] == longer
    for settings in ({"logit_bias": {end: 100}}, {"logit_bias": {5: 100}, "stop_token_ids": [5]}):
        assert len(complete(llm, min_tokens=7, **settings).token_ids) == 8


def test_an_answer_goes_on_until_the_context_is_full(build):
    llm = build(max_model_len=128)
    for max_tokens in (None, 10**6):
        output = complete(llm, max_tokens=max_tokens)
        assert (len(output.token_ids), output.finish_reason) == (128 - len(PROMPT), "length")


def test_max_time_ends_an_answer_cleanly(llm):
    output = complete(llm, max_tokens=None, max_time=1e-9)
    assert (output.finish_reason, output.stop_reason) == ("length", "max_time")


def test_truncation_keeps_the_end_of_the_prompt(build, model):
    llm = build(max_model_len=64)
    for keep, kept in ((20, 20), (-1, 63)):
        (output,) = llm.generate(PROMPT, SamplingParams(temperature=0, truncate_prompt_tokens=keep))
        assert output.prompt_token_ids == PROMPT[-kept:]
        assert output.outputs[0].token_ids == greedy(model, PROMPT[-kept:], 64 - kept)


def test_unset_fields_come_from_the_generation_config(build, model):
    asked = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 1.2}
    neutral = {"temperature": 1, "top_k": -1, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    plain, configured = build({}), build({"do_sample": True, **asked})

    def sample(llm, **settings):
        return complete(llm, **{"temperature": None, "seed": 3, "max_tokens": 60} | settings).token_ids

    assert sample(configured) == sample(plain, **asked) != sample(plain)
    assert sample(configured, **neutral) == sample(plain)
    assert sample(configured, top_k=3) == sample(plain, **asked | {"top_k": 3})
    assert sample(build({"do_sample": False, "temperature": 0.7})) == greedy(model, count=60)


def test_suppressed_tokens_always_apply(build, model):
    plain = greedy(model)
    for generation in ({"suppress_tokens": plain[2:6]}, {"begin_suppress_tokens": plain[:1]}):
        assert complete(build(generation)).token_ids == greedy(model, **generation) != plain
    llm = build({"begin_suppress_tokens": [5], "suppress_tokens": [6]})
    tokens = complete(llm, max_tokens=3, logit_bias={5: 50, 6: 100}).token_ids
    assert tokens[0] not in (5, 6) and tokens[1:] == [5, 5]


def test_a_generation_config_is_never_silently_ignored(build, caplog):
    with caplog.at_level(logging.WARNING, "lazyengine"):
        build({"num_beams": 1, "typical_p": 1.0, "eta_cutoff": 0.1, "no_repeat_ngram_size": 1000})
    assert "does not apply eta_cutoff, no_repeat_ngram_size of" in caplog.text
    with pytest.raises(InvalidRequest, match=r"generation_config\.json, temperature is -1"):
        build({"temperature": -1})


def test_text_stops_before_a_stop_string(chatty, chat_model):
    tokenizer = chatty.get_tokenizer()
    tokens = greedy(chat_model, tokenizer.encode(TEXT), 12)
    text = tokenizer.decode(tokens)
    assert complete(chatty, TEXT, max_tokens=12).text == text
    seam = len(tokenizer.decode(tokens[:5]))
    stop = text[seam - 4 : seam + 2]
    assert text.index(stop) == seam - 4
    for min_tokens in (0, 5):
        output = complete(chatty, TEXT, max_tokens=12, stop=["\0", stop], min_tokens=min_tokens)
        assert (output.text, output.token_ids) == (text[: seam - 4], tokens[:6])
        assert (output.finish_reason, output.stop_reason) == ("stop", stop)
    assert complete(chatty, TEXT, max_tokens=12, stop=stop, min_tokens=6).text == text
    assert complete(chatty, TEXT, max_tokens=5, stop=stop).text == text[:seam]
    assert complete(chatty, TEXT, stop_token_ids=[tokens[3]]).text == tokenizer.decode(tokens[:3])


def test_special_tokens_and_no_text_at_all(chatty):
    start, end = chatty.get_tokenizer().convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
    for token, skip in itertools.product((start, end), (True, False)):
        output = complete(chatty, TEXT, max_tokens=2, logit_bias={token: 100}, skip_special_tokens=skip)
        assert output.token_ids == ([end] if token == end else [start, start])
        assert output.text == ("" if skip or token == end else "<|im_start|>" * 2)
    output = complete(chatty, TEXT, max_tokens=3, detokenize=False, logprobs=0)
    assert (output.text, output.token_ids) == ("", complete(chatty, TEXT, max_tokens=3).token_ids)
    assert output.logprobs[0][output.token_ids[0]].decoded_token is None
