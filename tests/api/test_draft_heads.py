"""With a draft head, every answer is the one that comes without it, whatever else is switched on."""

import json
import logging
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from lazyengine import LLM, InvalidRequest, SamplingParams, StructuredOutputsParams
from lazyengine.backends.native.drafts.loading import HeadSource
from lazyengine.core import cost_model
from lazyengine.core.scheduler import Scheduler
from lazyengine.device.base import Device
from lazyengine.frontend.preview import WeightsDownload
from lazyengine.weights.checkpoint import ModelSource
from lazyengine_kernels.runtime.launcher import Target
from tests.support.draft_heads import HOT, MTP, add_mtp_head, assistant_config, draft_in_full, save_assistant
from tests.support.drafting import tally
from tests.support.fine_tunes import adapt, assert_same_weights, load
from tests.support.quantized_qwen import SCALE, dequantized, save_like_qwen
from tests.support.tiny import SHAPE, random_tokens, save_tiny
from tests.support.tiny_families import FAMILIES
from tests.support.tiny_towers import TOWERS, save_seeing

PROMPTS = [random_tokens(count, seed=count) for count in (50, 1, 120)]
GEMMA = SHAPE | FAMILIES["gemma4"][1]


@pytest.fixture(autouse=True)
def two_steps_in_flight(monkeypatch):
    monkeypatch.setattr(Device, "depth", 2)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """It has a tokenizer of bytes."""
    folder = tmp_path_factory.mktemp("qwen")
    add_mtp_head(folder, save_seeing(folder, TOWERS["qwen3.5"]).model)
    return folder


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    save_tiny(folder, "gemma4", **FAMILIES["gemma4"][1])
    save_assistant(folder / "assistant", assistant_config(GEMMA, centroids=20))
    return folder


def compare(plain, drafting, prompts, params):
    expected, outputs = (llm.generate(prompts, params, use_tqdm=False) for llm in (plain, drafting))
    for ours, theirs in zip(outputs, expected, strict=True):
        for one, other in zip(ours.outputs, theirs.outputs, strict=True):
            assert (one.token_ids, one.finish_reason) == (other.token_ids, other.finish_reason)
            assert one.cumulative_logprob == pytest.approx(other.cumulative_logprob, abs=1e-3)
    assert tally(expected[0]) == (0, 0) and all(tally(outputs[0]))
    return outputs


@pytest.mark.parametrize("name", ["qwen", "gemma"])
def test_a_batch_with_every_kind_of_sampling(name, request, monkeypatch):
    draft_in_full(monkeypatch)
    folder = request.getfixturevalue(name)
    config = {"model": folder / "assistant"} if name == "gemma" else "auto"
    kinds = [{}, {"top_k": 20, "n": 2}, {"frequency_penalty": 2.0, "repetition_penalty": 1.5}]
    kinds += [{"temperature": 0}, {"stop_token_ids": list(range(12))}, {"min_p": 0.4, "max_tokens": 5}]
    params = [SamplingParams(**HOT | {"max_tokens": 40, "seed": 3, "logprobs": 2} | each) for each in kinds]
    plain, drafting = (load(folder, speculative_config=each, max_num_seqs=4) for each in (None, config))
    outputs = compare(plain, drafting, PROMPTS * 2, params)
    later = [output.prompt_token_ids + output.outputs[0].token_ids for output in outputs]
    assert compare(plain, drafting, later, params)[0].num_cached_tokens >= 64


def test_preempted_sequences_draft_again(qwen, monkeypatch):
    draft_in_full(monkeypatch)
    preempted, preempt = [], Scheduler._preempt
    monkeypatch.setattr(Scheduler, "_preempt", lambda *both: preempted.append(preempt(*both)))
    sizes = load(qwen)._client.leases.model.sizes
    tight = load(qwen, kv_cache_memory_bytes=sizes.bytes_of(sizes.pages_for(250)))
    params = SamplingParams(n=3, max_tokens=100, seed=0, logprobs=0, **HOT)
    compare(load(qwen, speculative_config=None), tight, PROMPTS[:1], params)
    assert preempted


@pytest.mark.parametrize("lease", ["inline", "process"])
def test_drafts_under_a_grammar_and_a_thinking_budget(qwen, lease, monkeypatch):
    draft_in_full(monkeypatch)
    schema = {"properties": {"a_long_name": {"type": "string", "maxLength": 30}}, "required": ["a_long_name"]}
    settings = {"max_tokens": 70, "seed": 1, "logprobs": 0, "temperature": 4}
    grammar = StructuredOutputsParams(json=schema | {"type": "object", "additionalProperties": False})
    plain, drafting = (LLM(qwen, speculative_config=each, lease=lease) for each in (None, MTP))
    (output,) = compare(plain, drafting, ["Go"], SamplingParams(structured_outputs=grammar, **settings))
    assert list(json.loads(output.outputs[0].text)) == ["a_long_name"]
    chat = [{"role": "user", "content": "Go"}]
    template = "{{ messages[0].content }}<think>{# </think> #}"
    params = SamplingParams(thinking_token_budget=20, **settings)
    expected, output = (llm.chat(chat, params, chat_template=template)[0] for llm in (plain, drafting))
    assert output.outputs[0].token_ids == expected.outputs[0].token_ids and all(tally(output))
    assert output.outputs[0].reasoning and output.outputs[0].text


@pytest.mark.parametrize("quantization", [None, "fp8", "int4"])
def test_with_quantised_weights_and_an_adapter(quantization, tmp_path, monkeypatch):
    draft_in_full(monkeypatch)
    family, settings = FAMILIES["qwen3.5-moe"]
    widths = dict.fromkeys(("hidden_size", "moe_intermediate_size", "shared_expert_intermediate_size"), 128)
    model = save_tiny(tmp_path, family, **settings | widths | {"head_dim": 32, "linear_value_head_dim": 32})
    add_mtp_head(tmp_path, model)
    adapt(model, tmp_path / "adapter", target_modules=["q_proj", "in_proj_qkv"])
    options = {"quantization": quantization, "adapter": tmp_path / "adapter"}
    plain, drafting = (load(tmp_path, speculative_config=each, **options) for each in (None, MTP))
    assert bool(drafting._client.leases.model.sizes.head.model.packings) == bool(quantization)
    compare(plain, drafting, PROMPTS[:1], SamplingParams(max_tokens=20, seed=0, logprobs=0, **HOT))


@pytest.mark.parametrize("is_quantised", [False, True], ids=["head in full", "head in fp8"])
def test_the_head_of_a_quantised_checkpoint(is_quantised, tmp_path, monkeypatch):
    draft_in_full(monkeypatch)
    add_mtp_head(save_like_qwen(tmp_path), dequantized(tmp_path))
    tensors = load_file(file := tmp_path / "model.safetensors")
    for name in [
        name for name in tensors if is_quantised and re.match(r"mtp.*(experts\.|[qkvo]_proj.w)", name)
    ]:
        tensors[f"{name}_scale_inv"] = torch.full((*tensors[name].shape[:-2], 1, 1), SCALE)
        tensors[name] = (tensors[name] / SCALE).to(torch.float8_e4m3fn)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, file)
    plain, drafting = (load(tmp_path, speculative_config=each) for each in (None, "auto"))
    assert bool(drafting._client.leases.model.sizes.head.model.packings) == is_quantised
    compare(plain, drafting, PROMPTS[:1], SamplingParams(max_tokens=20, seed=0, logprobs=0, **HOT))


@pytest.mark.parametrize("quantization", [None, "int4"])
@pytest.mark.parametrize("has_copy", [False, True])
def test_a_model_with_tied_embeddings_and_one_slot(has_copy, quantization, tmp_path, monkeypatch):
    """The copy of the output head in 4 bits is for kernels in 16, so here the head alone is told of those."""
    draft_in_full(monkeypatch)
    family, settings = FAMILIES["qwen3.5"]
    widths = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "linear_value_head_dim": 32}
    add_mtp_head(tmp_path, save_tiny(tmp_path, family, **settings | widths, tie_word_embeddings=True))
    quantized, kernels = (
        HeadSource.quantized,
        {"target": Target(90), "dtype": torch.bfloat16} if has_copy else {},
    )
    monkeypatch.setattr(
        HeadSource,
        "quantized",
        lambda own, config, *a, **k: quantized(own, replace(config, **kernels), *a, **k),
    )
    options = {"max_num_seqs": 1, "quantization": quantization}
    plain, drafting = (load(tmp_path, speculative_config=each, **options) for each in (None, "auto"))
    assert drafting._client.leases.model.sizes.head.shares_output != has_copy
    compare(plain, drafting, PROMPTS[:2], SamplingParams(max_tokens=20, seed=0, logprobs=0, **HOT))


def test_a_head_may_hold_its_experts_one_by_one(tmp_path):
    family, settings = FAMILIES["qwen3.5-moe"]
    add_mtp_head(tmp_path / "fused", save_tiny(tmp_path / "fused", family, **settings))
    file = shutil.copytree(tmp_path / "fused", tmp_path / "apart") / "model.safetensors"
    tensors, experts = load_file(tmp_path / "fused" / file.name), "mtp.layers.0.mlp.experts"
    stacks = *tensors.pop(f"{experts}.gate_up_proj").chunk(2, 1), tensors.pop(f"{experts}.down_proj")
    for name, stack in zip(("gate", "up", "down"), stacks, strict=True):
        tensors |= {f"{experts}.{i}.{name}_proj.weight": each.clone() for i, each in enumerate(stack)}
    save_file(tensors, file)
    assert_same_weights(*(load(tmp_path / form, speculative_config=MTP) for form in ("fused", "apart")))


def test_the_depth_follows_what_is_accepted(qwen, monkeypatch):
    """As if the model were a large one on a GPU."""
    cost = cost_model.CostModel(cost_model.GPU, 16 * 10**9, 16 * 10**9, 2**15, 1, draft_bytes=10**9)
    monkeypatch.setattr("lazyengine.backends.native.sizes.NativeSizes.cost", lambda _: cost)
    llm = load(qwen)

    def lease(temperature, n=1, max_tokens=300):
        params = SamplingParams(n=n, max_tokens=max_tokens, seed=0, temperature=temperature, ignore_eos=True)
        return llm.generate(PROMPTS[0], params)[0].leases[0]

    always, never = lease(1e9), lease(0)
    assert always.accepted_tokens == always.draft_tokens and always.tokens_per_step > 3.8
    assert 0 < never.draft_tokens < 45
    assert lease(1e9, n=32, max_tokens=20).tokens_per_step < 2


@pytest.mark.parametrize("length", [2, 3])
def test_synthetic_drafts_yield_the_tokens_that_were_asked_for(qwen, length, monkeypatch):
    draft_in_full(monkeypatch)
    config = MTP | {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": length}
    llm = load(qwen, load_format="dummy", speculative_config=config)
    (output,) = llm.generate([1], SamplingParams(n=8, max_tokens=150, ignore_eos=True))
    assert output.leases[0].tokens_per_step == pytest.approx(length, rel=0.1)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda name, tensor: None, "lacks the tensors"),
        (lambda name, tensor: None if "fc." in name else tensor, "fc"),
        (lambda name, tensor: tensor[:3].clone() if "fc." in name else tensor, "fc"),
    ],
    ids=["none", "one missing", "wrong shape"],
)
def test_a_head_that_cannot_be_read_is_an_error_only_if_asked_for(qwen, tmp_path, caplog, change, reason):
    file = shutil.copytree(qwen, tmp_path / "model") / "model.safetensors"
    tensors = {n: change(n, t) if n.startswith("mtp.") else t for n, t in load_file(qwen / file.name).items()}
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, file)
    with pytest.raises(InvalidRequest, match=f"has no MTP head to draft with: .*{reason}"):
        load(file.parent, speculative_config=MTP)
    with caplog.at_level(logging.WARNING, "lazyengine"):
        (output,) = load(file.parent).generate([1, 2], SamplingParams(max_tokens=9, **HOT))
    assert tally(output) == (0, 0) and caplog.text.count("It goes on without drafts") == 1


@pytest.mark.parametrize("harm", [Path.unlink, lambda file: os.truncate(file, 99)], ids=["absent", "cut"])
def test_the_model_answers_without_the_shard_of_its_head(qwen, tmp_path, caplog, harm):
    folder = shutil.copytree(qwen, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(qwen / "model.safetensors")
    homes = {name: "head.safetensors" if name.startswith("mtp.") else "rest.safetensors" for name in tensors}
    for home in set(homes.values()):
        save_file({name: tensors[name] for name in homes if homes[name] == home}, folder / home)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    params = SamplingParams(max_tokens=9, seed=1, **HOT)
    (whole,) = load(folder).generate([1, 2], params)
    harm(folder / "head.safetensors")
    WeightsDownload(ModelSource.of(folder, None, None, "model")).run()
    with pytest.raises(InvalidRequest, match=r"has no MTP head to draft with: .*head\.safetensors"):
        load(folder, speculative_config=MTP)
    with caplog.at_level(logging.WARNING, "lazyengine"):
        (output,) = load(folder).generate([1, 2], params)
    assert tally(whole)[0] > 0 and tally(output) == (0, 0) and caplog.text.count("head.safetensors") == 1
    assert output.outputs[0].token_ids == whole.outputs[0].token_ids


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (GEMMA | {"hidden_size": 64}, "hidden states of 64, and this model's have 48"),
        (GEMMA | {"vocab_size": 400}, "400 tokens, and this model 300"),
        (GEMMA | {"head_dim": 32}, "does not fit this model's KV cache"),
    ],
    ids=["width", "vocabulary", "heads"],
)
def test_the_assistant_of_another_gemma_is_refused_by_name(gemma, tmp_path, text, reason):
    (tmp_path / "config.json").write_text(json.dumps(assistant_config(text)))
    with pytest.raises(InvalidRequest, match=f"{tmp_path} cannot draft for {gemma}: .*{reason}"):
        load(gemma, speculative_config={"model": tmp_path})


def test_a_drafter_of_another_kind_is_refused_by_name(qwen, gemma):
    with pytest.raises(
        InvalidRequest, match=r"assistant cannot draft .* it is for Gemma 4, and this is a qwen3_5"
    ):
        load(qwen, speculative_config={"model": gemma / "assistant"})
    with pytest.raises(InvalidRequest, match=r"cannot draft .* it is a qwen3_5, and the only draft models"):
        load(gemma, speculative_config={"model": qwen})


@pytest.mark.usefixtures("saves_at_once")  # a state that is still being saved cannot make way
@pytest.mark.parametrize("length", [10, 100])
def test_a_cache_without_a_page_to_spare_still_keeps_an_answers_last_state(qwen, length, monkeypatch):
    draft_in_full(monkeypatch)
    sizes = load(qwen, max_num_seqs=1)._client.leases.model.sizes
    llm = load(qwen, max_num_seqs=1, kv_cache_memory_bytes=sizes.bytes_of(sizes.pages_for(250)))
    plain, prompt = load(qwen, speculative_config=None), random_tokens(length)
    params = SamplingParams(max_tokens=200 - length, seed=0, logprobs=0, **HOT)
    (output,) = compare(plain, llm, [prompt], params)
    later = [prompt + output.outputs[0].token_ids]
    assert compare(plain, llm, later, replace(params, max_tokens=20))[0].num_cached_tokens == 192
