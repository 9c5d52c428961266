"""Batches, streams, the cache and the life of an inline engine."""

import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest

from lazyengine import LLM, InvalidRequest, OutOfMemory, SamplingParams
from lazyengine.core.scheduler import Scheduler
from tests.support.tiny import random_tokens, save_tiny

PAGE_BYTES = 2 * 2 * 2 * 64 * 12 * 4  # layers, keys and values, heads, tokens, head size, fp32
PROMPT = random_tokens(150)
SHORT = SamplingParams(temperature=0, max_tokens=5)


def tokens(outputs):
    return [[completion.token_ids for completion in output.outputs] for output in outputs]


def cached(llm, prompt=PROMPT):
    return llm.generate(prompt, SHORT)[0].num_cached_tokens


def test_chunks_join_to_the_output(chatty):
    prompts = ["One", "Zwei, drei", "四五六"]
    params = [SamplingParams(n=n, seed=n, max_tokens=10 * n, stop="ing", logprobs=1) for n in (1, 2, 3)]
    texts, ids, outputs = defaultdict(str), defaultdict(list), {}
    for chunk in chatty.stream(prompts, params):
        assert chunk.index not in outputs
        texts[chunk.index, chunk.completion_index] += chunk.text
        ids[chunk.index, chunk.completion_index] += chunk.token_ids
        if chunk.output is not None:
            outputs[chunk.index] = chunk.output
    for index, whole in enumerate(chatty.generate(prompts, params)):
        assert outputs[index].finished and outputs[index].prompt == whole.prompt == prompts[index]
        assert len(outputs[index].leases) == 1 and len(whole.outputs) == index + 1
        for streamed, completion in zip(outputs[index].outputs, whole.outputs, strict=True):
            assert texts[index, completion.index] == streamed.text == completion.text
            assert ids[index, completion.index] == streamed.token_ids == completion.token_ids


def test_a_chat_is_its_rendered_prompt(chatty):
    chats = [[{"role": "user", "content": text}] for text in ("Hi", "Bye")]
    rendered = chatty.get_tokenizer().apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    outputs = chatty.chat(chats, SHORT)
    assert [output.prompt for output in outputs] == rendered
    assert tokens(outputs) == tokens(chatty.generate(rendered, SHORT))
    assert "".join(chunk.text for chunk in chatty.stream(chats[1], SHORT)) == outputs[1].outputs[0].text


def test_a_batch_larger_than_the_engine_keeps_its_order(build):
    llm = build(max_num_seqs=7)
    prompts = [random_tokens(1 + seed % 9, seed) for seed in range(60)]
    params = [SamplingParams(seed=seed, max_tokens=1 + seed % 4) for seed in range(60)]
    outputs = llm.generate(prompts, params)
    assert [output.prompt_token_ids for output in outputs] == prompts
    assert tokens(outputs) == tokens([llm.generate(*one)[0] for one in zip(prompts, params, strict=True)])
    assert llm.generate([]) == list(llm.stream([])) == []


def test_thousands_of_requests_in_one_call(llm):
    outputs = llm.generate([[i % 10, 7] for i in range(2560)], SamplingParams(temperature=0, max_tokens=1))
    assert tokens(outputs) == tokens(outputs[:10]) * 256
    assert all(len(answers[0]) == 1 for answers in tokens(outputs))


@pytest.mark.parametrize(
    "settings", [{}, {"kv_offloading_size": 0}, {"enable_prefix_caching": False}], ids=str
)
def test_preemption_changes_no_answer(build, settings, monkeypatch):
    prompts = [random_tokens(40 + 3 * seed, seed) for seed in range(4)]
    params = SamplingParams(seed=1, max_tokens=100, frequency_penalty=0.5, logprobs=0, prompt_logprobs=0)
    roomy = build().generate(prompts, params)
    preempt, preempted = Scheduler._preempt, []
    monkeypatch.setattr(Scheduler, "_preempt", lambda *args: preempted.append(args[1]) or preempt(*args))
    tight = build(kv_cache_memory_bytes=5 * PAGE_BYTES, **settings).generate(prompts, params)
    assert any(preempted)
    assert tokens(tight) == tokens(roomy)
    for ours, theirs in zip(tight, roomy, strict=True):
        assert len(ours.prompt_logprobs) == len(ours.prompt_token_ids)
        assert ours.outputs[0].cumulative_logprob == pytest.approx(
            theirs.outputs[0].cumulative_logprob, abs=1e-3
        )


@pytest.mark.parametrize(("length", "count"), [(300, 1), (180, 50)], ids=["prompt", "answer"])
def test_out_of_memory_gives_figures_and_leaves_the_engine_usable(build, length, count):
    llm = build(kv_cache_memory_bytes=3 * PAGE_BYTES)
    before = tokens(llm.generate(PROMPT, SHORT))
    with pytest.raises(OutOfMemory, match="raise kv_cache_memory_bytes") as raised:
        llm.generate([PROMPT[:9], random_tokens(length, 1)], SamplingParams(max_tokens=count))
    figures = [int(number.replace(",", "")) for number in re.findall(r"\d[\d,]*", str(raised.value))]
    assert figures[1:3] == [-(-figures[0] // 64) * PAGE_BYTES, 3 * PAGE_BYTES]
    assert tokens(llm.generate(PROMPT, SHORT)) == before


def test_a_small_cache_serves_what_fits_in_it_whatever_the_context(tmp_path):
    mixed = {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 1}
    save_tiny(tmp_path, "qwen2", max_position_embeddings=32768, **mixed)
    roomy = LLM(tmp_path, skip_tokenizer_init=True)
    tight = LLM(tmp_path, skip_tokenizer_init=True, kv_cache_memory_bytes=20 * PAGE_BYTES)
    assert tokens(tight.generate(PROMPT, SHORT)) == tokens(roomy.generate(PROMPT, SHORT))


def test_threads_get_the_answers_they_would_get_alone(build):
    def ask(llm, seed):
        params = SamplingParams(seed=seed, max_tokens=20, repetition_penalty=1 + seed % 2)
        abandoned = llm.stream(PROMPT, SamplingParams(max_tokens=200))
        next(abandoned)
        abandoned.close()
        return tokens(llm.generate([*PROMPT[: 60 + seed], seed], params))

    shared, alone = build(max_num_seqs=5), build(enable_prefix_caching=False)
    with ThreadPoolExecutor(8) as threads:
        together = list(threads.map(lambda seed: ask(shared, seed), range(16)))
    assert together == [ask(alone, seed) for seed in range(16)]


def test_salts_and_resets_keep_caches_apart(llm):
    def salted(salt):
        return cached(llm, {"prompt_token_ids": PROMPT, "cache_salt": salt})

    assert [cached(llm), cached(llm), salted("a"), salted("a"), salted("b")] == [0, 149, 0, 149, 0]
    *_, last = llm.stream({"prompt_token_ids": PROMPT, "cache_salt": None}, SHORT, cache_salt="c")
    assert last.output.num_cached_tokens == 0
    assert llm.reset_prefix_cache() is True
    assert [cached(llm), salted("a"), cached(llm)] == [0, 0, 149]


@pytest.mark.parametrize(
    ("settings", "same_lease", "next_lease"),
    [
        ({}, 149, 149),
        ({"kv_offloading_size": 2.5 * PAGE_BYTES / 2**30}, 128, 128),
        ({"kv_offloading_size": 0}, 128, 0),
        ({"enable_prefix_caching": False}, 0, 0),
    ],
)
def test_what_is_kept_within_a_lease_and_after_it(build, settings, same_lease, next_lease):
    llm = build(**settings)
    with llm.lease():
        outputs = llm.generate(PROMPT, SHORT)
        with llm.lease():
            pass
        outputs += llm.generate(PROMPT, SHORT)
    outputs += llm.generate(PROMPT, SHORT)
    assert [output.num_cached_tokens for output in outputs] == [0, same_lease, next_lease]
    assert [output.leases[0].cold for output in outputs] == [False, False, True]
    assert tokens(outputs) == tokens(outputs[:1]) * 3


def test_close_lets_a_stream_finish_and_refuses_the_rest(llm):
    params = SamplingParams(seed=0, max_tokens=50)
    expected = llm.generate(PROMPT, params)[0].outputs[0].token_ids
    stream = llm.stream(PROMPT, params)
    first = next(stream)
    llm.close()
    assert [token for chunk in (first, *stream) for token in chunk.token_ids] == expected
    llm.close()
    for call in (lambda: llm.generate(PROMPT), llm.reset_prefix_cache, llm.lease().__enter__):
        with pytest.raises(InvalidRequest, match=r"closed.*Build a new LLM"):
            call()
