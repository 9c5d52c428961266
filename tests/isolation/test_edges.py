"""Requests from the edges of every documented range, each beside a bystander, over HTTP."""

import asyncio
import contextlib
import itertools
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from PIL import Image
from starlette.testclient import TestClient

from lazyengine import LLM, InvalidRequest, SamplingParams, limits
from lazyengine.serve.api.app import build_api
from lazyengine.serve.api.pooling import MAX_TEXTS
from lazyengine.text.safe_encoder import SafeEncoder
from tests.support.draft_heads import add_mtp_head
from tests.support.leases import PENALISED, said, seeded
from tests.support.parrot import TEMPLATE, byte_tokenizer
from tests.support.tiny import SHAPE, save_tiny
from tests.support.tiny_adapters import save_adapter
from tests.support.tiny_pooling import save_embedder, save_reranker
from tests.support.tiny_towers import TOWERS, random_model, save_processor
from tests.support.tiny_vision import data_url, file_bytes

CONTEXT = 80
TINY, HUGE = 5e-324, 1e308
ODD = [float("nan"), float("inf"), -HUGE, 10**400, -(10**400), 1.5, "", "\ud800", True, [], {}, [[10**400]]]
CHOICES = [str(number) for number in range(limits.MAX_CHOICES + 1)]
BIASES = {str(token): -100 for token in range(300)}
TOO_MANY_BIASES = {str(token): 1 for token in range(limits.MAX_LOGIT_BIAS + 1)}
# For each field, values on both sides of each of its limits.
WITHIN = {
    "n": [1, 2, limits.MAX_N],
    "temperature": [0, TINY, 1e-5, 1e39, HUGE],
    "top_p": [0, TINY, 1],
    "top_k": [-1, 0, 1, 299, 300, 2**31, 10**400],
    "min_p": [0, TINY, 1],
    "repetition_penalty": [0, TINY, 1e-39, 1e39, HUGE],
    "presence_penalty": [-2, 2],
    "frequency_penalty": [-2, 2],
    "seed": [-1, 0, -(2**63), 2**64, 10**400],
    "max_tokens": [None, -2, 0, 1, CONTEXT, 2**63, 10**400],
    "min_tokens": [0, 1, 2**31, 10**400],
    "stop": ["e", "\U0010ffff", ["x" * limits.MAX_STOP_LENGTH] * limits.MAX_STOP_STRINGS],
    "stop_token_ids": [[0], [299] * limits.MAX_STOP_TOKEN_IDS, list(range(300))],
    "ignore_eos": [True],
    "logit_bias": [{"0": HUGE}, {"299": 100}, BIASES],
    "prompt_logprobs": [0, limits.MAX_LOGPROBS],
    "skip_special_tokens": [False],
    "truncate_prompt_tokens": [-1, 1, CONTEXT - 1, 10**400],
    "thinking_token_budget": [-1, 0, 1, 10**400],
    "max_time": [TINY, 0.001, 1e9, HUGE],
    "structured_outputs": [
        {"regex": "[ab]{3}"},
        {"regex": "a{9999}"},
        {"choice": CHOICES[:-1]},
        {"json_object": True},
        {"json": {"type": "number", "minimum": -HUGE}},
        {"grammar": "start: s\ns: s s | s s s | /[a-z ]/"},
    ],
    "no_repeat_ngram_size": [0, 1, 2, limits.MAX_NGRAM_SIZE],
    "bad_words": [
        [],
        [" ", "\0", "<|end|>", "x" * (limits.MAX_BAD_WORD_TOKENS - 1)],
        [[token] for token in range(300)],
        [[299] * limits.MAX_BAD_WORD_TOKENS] * limits.MAX_BAD_WORDS,
    ],
    "allowed_token_ids": [[], [0], [256], [299] * limits.MAX_ALLOWED_TOKEN_IDS],
    "cache_salt": ["\0", "x" * 10_000],
    "stream": [True],
}
BEYOND = {
    "n": [0, limits.MAX_N + 1],
    "temperature": [-TINY],
    "top_p": [-TINY, 1.0000001],
    "top_k": [-2],
    "min_p": [-TINY, 1.0000001],
    "repetition_penalty": [-TINY],
    "presence_penalty": [-2.001, 2.001],
    "frequency_penalty": [-2.001, 2.001],
    "max_tokens": [-3],
    "min_tokens": [-1],
    "stop": ["x" * (limits.MAX_STOP_LENGTH + 1), ["x"] * (limits.MAX_STOP_STRINGS + 1)],
    "stop_token_ids": [[-1], [300], [0] * (limits.MAX_STOP_TOKEN_IDS + 1)],
    "logit_bias": [{"300": 1}, {"-1": 1}, {"9" * 5000: 1}, TOO_MANY_BIASES],
    "prompt_logprobs": [-1, limits.MAX_LOGPROBS + 1],
    "truncate_prompt_tokens": [0, -2],
    "thinking_token_budget": [-2],
    "max_time": [0],
    "no_repeat_ngram_size": [-1, limits.MAX_NGRAM_SIZE + 1],
    "bad_words": [
        [[300]],
        [[0] * (limits.MAX_BAD_WORD_TOKENS + 1)],
        ["x" * limits.MAX_BAD_WORD_LENGTH],
        ["x"] * (limits.MAX_BAD_WORDS + 1),
    ],
    "allowed_token_ids": [[-1], [300], [0] * (limits.MAX_ALLOWED_TOKEN_IDS + 1)],
    "structured_outputs": [
        {"choice": CHOICES},
        {"regex": "("},
        {"regex": "a" * (limits.MAX_GRAMMAR_BYTES + 1)},
    ],
}
PROMPTS = ["a", "Hello", "\0", "é" * 39, "x" * (CONTEXT - 1), [0], [299] * (CONTEXT - 1), ["a", [1]]]
BAD_PROMPTS = ["", "x" * CONTEXT, "x" * (limits.MAX_PROMPT_BYTES + 1), [300], [-1], "\ud800"]
TOOL = {"type": "function", "function": {"name": "f"}}
CHATS = [[{"role": "user", "content": text}] for text in ("", "Hi", "<|end|>")]
BAD_CHATS = [CHATS[1] * (limits.MAX_MESSAGES + 1), [{"role": "user", "content": "x" * CONTEXT}]]
SCHEMAS = [{}, {"type": "number", "minimum": -HUGE}, {"enum": [TINY, "\0"]}]
TOOLS = [{"type": "function", "function": {"name": f"f{number}"}} for number in range(limits.MAX_TOOLS)]
SHAPES = {
    "tools": [[], TOOLS[:1], TOOLS],
    "tool_choice": ["none", "auto", "required", TOOLS[0]],
    "response_format": [
        {"type": "json_object"},
        *({"type": "json_schema", "json_schema": {"name": "s", "schema": schema}} for schema in SCHEMAS),
    ],
}
# Each route's fields: those that it always gets, others within their limits, and values beyond them.
GENERATING = {
    "completions": (
        {"prompt": [*PROMPTS, [[1]] * 40], "max_tokens": [3]},
        WITHIN | {"logprobs": [0, limits.MAX_LOGPROBS], "echo": [True]},
        BEYOND
        | {
            "prompt": [*BAD_PROMPTS, [[1]] * (limits.MAX_SEQUENCES + 1)],
            "logprobs": [limits.MAX_LOGPROBS + 1],
        },
    ),
    "chat/completions": (
        {"messages": CHATS, "max_tokens": [3]},
        WITHIN | SHAPES | {"logprobs": [True], "top_logprobs": [0, limits.MAX_LOGPROBS]},
        BEYOND | {"messages": BAD_CHATS, "tools": [[TOOL] * 129]},
    ),
    "responses": (
        {"input": ["", "\0", *CHATS], "max_output_tokens": [3]},
        WITHIN
        | {
            "max_output_tokens": WITHIN["max_tokens"],
            "instructions": ["", "é"],
            "reasoning": [{"effort": "none"}, {"effort": "high", "summary": "auto"}],
            "text": [{"format": {"type": "json_schema", "schema": schema}} for schema in SCHEMAS],
            "metadata": [dict.fromkeys(CHOICES[:16], "\0")],
        },
        BEYOND
        | {
            "input": BAD_CHATS,
            "max_output_tokens": [-3],
            "tools": [[TOOL] * 129],
            "metadata": [dict.fromkeys(CHOICES[:17], "")],
        },
    ),
    "messages": (
        {"messages": [*CHATS, [*CHATS[1], {"role": "assistant", "content": "é"}]], "max_tokens": [3]},
        WITHIN
        | {
            "system": ["", [{"type": "text", "text": "\0"}]],
            "stop_sequences": WITHIN["stop"],
            "thinking": [{"type": "enabled", "budget_tokens": count} for count in (0, 1, 10**400)],
            "output_config": [{"format": {"type": "json_schema", "schema": schema}} for schema in SCHEMAS],
        },
        BEYOND
        | {
            "messages": BAD_CHATS,
            "stop_sequences": BEYOND["stop"],
            "thinking": [{"type": "enabled", "budget_tokens": -1}],
            "tools": [[{"name": "f", "input_schema": {}}] * 129],
        },
    ),
}


def showing(*images):
    parts = [{"type": "image_url", "image_url": {"url": data_url(image)}} for image in images]
    return [{"role": "user", "content": parts}]


def blank(width, height):
    return file_bytes(Image.new("1", (width, height)))


WITH_IMAGES = [
    *(showing(blank(*size)) for size in [(1, 1), (3, 3), (200, 1), (1, 200), (4097, 4096)]),
    showing(*[blank(1, 1)] * limits.MAX_IMAGES),
    CHATS[1],
]
BAD_IMAGES = [
    *(showing(blank(*size)) for size in [(limits.MAX_IMAGE_PIXELS // 2 + 1, 1), (8001, 8000), (5000, 1)]),
    showing(*[blank(1, 1)] * (limits.MAX_IMAGES + 1)),
    showing(blank(9, 9)[:-20]),
    [{"role": "system", "content": "<image><|image_pad|>"}, *showing(blank(1, 1))],
]
TOKENIZING = {
    "tokenize": (
        {"prompt": [prompt for prompt in PROMPTS if isinstance(prompt, str)]},
        {"add_special_tokens": [False, True]},
        {"prompt": BAD_PROMPTS},
    ),
    "detokenize": (
        {"tokens": [[0]]},
        {"tokens": [[], [299] * CONTEXT, [256, 0xC3]]},
        {"tokens": [[-1], [300], [10**400]]},
    ),
}
TRUNCATIONS = {"truncate_prompt_tokens": [-1, 1, CONTEXT, 10**400, True], "prompt_name": ["query"]}
BAD_TRUNCATIONS = {"truncate_prompt_tokens": [0, -2], "prompt_name": ["\0"]}
POOLING = {
    "embeddings": (
        {"input": [*PROMPTS, ["a"] * 40]},
        TRUNCATIONS | {"dimensions": [1, SHAPE["hidden_size"]], "encoding_format": ["base64"]},
        BAD_TRUNCATIONS
        | {"input": [*BAD_PROMPTS, ["a"] * (MAX_TEXTS + 1)], "dimensions": [0, SHAPE["hidden_size"] + 1]},
    ),
    "rerank": (
        {"query": ["", "\0", "é"], "documents": ["", ["a", {"text": "<|im_end|>"}], ["a"] * 40]},
        TRUNCATIONS | {"top_n": [0, 1, 10**400], "return_documents": [False]},
        BAD_TRUNCATIONS | {"documents": [["\0" * 9 * CONTEXT], ["a"] * (MAX_TEXTS + 1)], "top_n": [-1]},
    ),
}


@st.composite
def bodies(draw, fields, is_spoilt):
    always, within, beyond = fields
    body = {name: draw(st.sampled_from(values)) for name, values in always.items()}
    for name in draw(st.lists(st.sampled_from(sorted(within)), min_size=1, max_size=6, unique=True)):
        body[name] = draw(st.sampled_from(within[name]))
    if is_spoilt:
        name = draw(st.sampled_from(sorted(always | within | beyond)))
        body[name] = draw(st.sampled_from(beyond.get(name, []) * 4 + ODD))
    return body


def check_reply(route, body, reply):
    if reply.status_code != 200:
        error = reply.json()["error"]
        # Anthropic's errors have only a message.
        named = [error["param"]] if "param" in error else body
        assert reply.status_code == (404 if error.get("code") == "model_not_found" else 400)
        assert any(name.partition(".")[0] in body and name in error["message"] for name in named)
    elif body.get("stream") is True:
        last = reply.text.split("\n\n")[-2]
        assert re.match(r"data: \[DONE]|event: (message_stop|response\.(completed|incomplete))\n", last)
    elif route == "responses":
        assert reply.json()["status"] in ("completed", "incomplete")
    elif route == "messages":
        assert reply.json()["stop_reason"]
    elif route in TOKENIZING:
        assert ("tokens" if "prompt" in body else "prompt") in reply.json()
    elif route in POOLING:
        assert reply.json()["data" if route == "embeddings" else "results"] and "NaN" not in reply.text
    else:
        assert all(choice["finish_reason"] for choice in reply.json()["choices"])


def check_beside(bystander, expected, llm, routes, gather, examples):
    """`bystander` makes a call to `llm`, which must always give what is `expected`.

    Each route gets so many `examples` within its limits, and as many with one field spoilt.
    """
    outcomes = set()

    @settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(data=st.data())
    def check(route, is_spoilt, data):
        body = data.draw(bodies(routes[route], is_spoilt))
        gather(2)
        beside = threads.submit(bystander)
        path = f"/{route}" if route in TOKENIZING else f"/v1/{route}"
        reply = client.post(path, content=json.dumps(body), headers={"Content-Type": "application/json"})
        gather(0)
        assert beside.result() == expected
        outcomes.add((route, reply.status_code))
        check_reply(route, body, reply)

    with TestClient(build_api([llm])) as client, ThreadPoolExecutor(1) as threads:
        for route, is_spoilt in itertools.product(routes, (False, True)):
            check(route, is_spoilt)
    assert outcomes >= set(itertools.product(routes, (200, 400)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_tiny(path := tmp_path_factory.mktemp("edges"), max_position_embeddings=CONTEXT, eos_token_id=256)
    tokenizer = byte_tokenizer(["<|end|>", "<|user|>", "<|assistant|>"], ["<think>", "</think>"])
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(path)
    return path


def test_each_gets_an_answer_or_its_field_named_and_disturbs_nobody(build, lease, backend, gather):
    llm = build(lease, backend, skip_tokenizer_init=False, max_num_seqs=32)

    def bystander():
        (output,) = llm.generate("A bystander", seeded(12, **PENALISED))
        assert len(output.leases) == 1
        return said(output)

    check_beside(bystander, bystander(), llm, GENERATING, gather, examples=20)


def test_so_does_each_that_is_only_tokenised(build, gather):
    llm = build("inline", skip_tokenizer_init=False)

    def bystander():
        return said(llm.generate("A bystander", seeded(12, **PENALISED))[0])

    check_beside(bystander, bystander(), llm, TOKENIZING, gather, examples=10)


def test_ids_that_stand_for_9_million_characters_are_detokenised(build):
    client = build("inline", skip_tokenizer_init=False)._client
    assert client.detokenize([256] * 1_300_000) == "<|end|>" * 1_300_000


def test_ids_that_stand_for_too_much_text_are_not_detokenised(build, monkeypatch):
    monkeypatch.setattr(limits, "MAX_DETOKENIZED_CHARACTERS", 7 * 20_000)
    client = build("inline", skip_tokenizer_init=False)._client
    assert client.detokenize([256] * 20_000) == "<|end|>" * 20_000
    with pytest.raises(InvalidRequest, match="tokens stands for over 140,000 characters"):
        client.detokenize([256] * 20_001)


@pytest.mark.parametrize(("name", "backend"), [("qwen3.5", "native"), ("gemma3", "transformers")])
def test_so_does_each_with_images_an_adapter_or_drafts(name, backend, gather, tmp_path, monkeypatch):
    monkeypatch.setenv("LAZYENGINE_DEVICE", "cpu")
    model = random_model(TOWERS[name])
    model.save_pretrained(base := tmp_path / "base")
    save_processor(base, TOWERS[name])
    usual = {"lease": "inline", "kv_offloading_size": 0.01, "max_leases": 1}
    names = [str(base)]
    if backend == "native":
        add_mtp_head(base, model)
        save_adapter(model, tmp_path / "tuned")
        usual["lora_modules"] = {"tuned": tmp_path / "tuned"}
        names.append("tuned")
    _, within, beyond = GENERATING["chat/completions"]
    always = {"model": names, "messages": WITH_IMAGES, "max_tokens": [3]}
    within = within | {"max_tokens": [0, 1, CONTEXT], "n": [1, 2, 9]}  # images need a longer context
    routes = {"chat/completions": (always, within, beyond | {"messages": BAD_IMAGES})}

    def bystander():
        return said(llm.chat(showing(blank(20, 20)), seeded(12, **PENALISED))[0])

    with contextlib.closing(LLM(base, model_impl=backend, max_num_seqs=8, **usual)) as llm:
        check_beside(bystander, bystander(), llm, routes, gather, examples=40)


@pytest.mark.parametrize(
    ("route", "backend"), [("embeddings", "native"), ("embeddings", "transformers"), ("rerank", "native")]
)
def test_so_does_each_that_embeds_or_reranks(route, backend, gather, tmp_path, monkeypatch):
    monkeypatch.setenv("LAZYENGINE_DEVICE", "cpu")
    save = save_embedder if route == "embeddings" else save_reranker
    usual = {"lease": "inline", "max_model_len": CONTEXT, "kv_offloading_size": 0.01, "max_leases": 1}

    def bystander():
        if route == "embeddings":
            return llm.embed("A bystander")[0].outputs.embedding
        return llm.score("A", "bystander")[0].outputs.score

    with contextlib.closing(LLM(save(tmp_path), model_impl=backend, **usual)) as llm:
        expected = pytest.approx(bystander(), abs=1e-4)
        check_beside(bystander, expected, llm, {route: POOLING[route]}, gather, examples=25)


@pytest.mark.parametrize(
    ("kernels", "penalty", "temperature"),
    [
        *itertools.product(["torch"], [TINY, HUGE], [0, 1, HUGE]),
        ("interpret", TINY, 0),
        ("interpret", TINY, HUGE),
        ("interpret", HUGE, 1),
    ],
)
def test_no_penalty_or_temperature_escapes_a_mask(build, monkeypatch, kernels, penalty, temperature):
    monkeypatch.setenv("LAZYENGINE_KERNELS", kernels)
    params = SamplingParams(
        repetition_penalty=penalty, temperature=temperature, seed=0, structured_outputs={"regex": "[ab]{4}"}
    )
    (output,) = build("inline", skip_tokenizer_init=False).generate("abab", params)
    assert re.fullmatch("[ab]{4}", output.outputs[0].text)


def test_astream_refuses_a_huge_prompt_off_the_event_loop_and_before_most_of_it_is_read(build, monkeypatch):
    llm = build("inline", skip_tokenizer_init=False)
    lengths, threads, encode = [], set(), SafeEncoder.encode

    def watched(self, text, *arguments, **keywords):
        lengths.append(len(text))
        threads.add(threading.current_thread())
        return encode(self, text, *arguments, **keywords)

    async def first_chunk(prompt):
        return await anext(llm.astream(prompt))

    monkeypatch.setattr(SafeEncoder, "encode", watched)
    with pytest.raises(InvalidRequest, match="max_model_len"):
        asyncio.run(first_chunk(prompt := "lorem ipsum, " * 160_000))
    assert 0 < sum(lengths) < len(prompt) / 10
    assert threading.current_thread() not in threads


def test_a_seed_of_any_size_is_its_own(build):
    def answer(llm, seed):
        return said(llm.generate([1, 2], seeded(20, seed))[0])

    llm = build("inline")
    assert answer(llm, 10**5000) == answer(llm, 10**5000) != answer(llm, 10**5000 + 1)
    assert answer(build("inline", seed=10**5000), None) == answer(build("inline", seed=10**5000), None)
