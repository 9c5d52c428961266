"""Checkpoints in the forms that they come in, whole and damaged."""

import json
import math
from copy import deepcopy
from pathlib import Path

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from lazyengine import LLM, InvalidRequest, SamplingParams
from lazyengine.weights import layout
from tests.support.fine_tunes import edit_json, load
from tests.support.tiny import SMOLLM, oracle_logprobs, random_tokens, save_tiny

PROMPT = random_tokens(100)
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def logprobs(llm):
    (output,) = llm.generate(PROMPT, SamplingParams(max_tokens=1, prompt_logprobs=0))
    return [entry.logprob for entries in output.prompt_logprobs[1:] for entry in entries.values()]


def expected_logprobs(model):
    return oracle_logprobs(model, PROMPT)[range(len(PROMPT) - 1), PROMPT[1:]].tolist()


def like(model):
    return pytest.approx(expected_logprobs(model), abs=1e-4)


def edit_tensors(folder, changes):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / SINGLE).items()} | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / SINGLE)


@pytest.fixture
def sharded(model, tmp_path):
    model.save_pretrained(tmp_path, max_shard_size="60KB")
    return tmp_path


@pytest.mark.parametrize("shard", ["1GB", "30KB"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_files_of_each_dtype_whole_or_sharded(model, dtype, shard, tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "_PIECE_BYTES", 1000)  # so that each matrix is read in many pieces
    deepcopy(model).to(dtype).save_pretrained(tmp_path, max_shard_size=shard)
    assert (tmp_path / INDEX).exists() == (shard == "30KB")
    rounded = deepcopy(model)
    for weight in rounded.parameters():
        weight.data = weight.data.to(dtype).float()
    assert logprobs(load(tmp_path)) == like(rounded)


def test_dtype_in_any_spelling(build, folder, model):
    spellings = [
        ("float32", "fp32", "float", torch.float32, "auto", None),
        ("float16", "half", "FP16", torch.float16, "torch.float16"),
        ("bfloat16", "bf16", torch.bfloat16),
    ]
    results = [{tuple(logprobs(build(dtype=dtype))) for dtype in same} for same in spellings]
    assert [len(result) for result in results] == [1, 1, 1] and len(set.union(*results)) == 3
    assert list(*results[0]) == like(model)
    exact = expected_logprobs(model)
    for (result,), dtype in zip(results[1:], (torch.float16, torch.bfloat16), strict=True):
        theirs = expected_logprobs(AutoModelForCausalLM.from_pretrained(folder, dtype=dtype))
        assert math.dist(result, exact) <= 1.5 * math.dist(theirs, exact)


def test_a_folder_in_any_spelling(copy, model, monkeypatch):
    monkeypatch.setenv("HOME", str(copy.parent))
    monkeypatch.chdir(copy.parent)
    for spelling in (copy, f"{copy}/", f" {copy}\n", "~/model", Path("~/model"), "model", "./model"):
        assert logprobs(load(spelling)) == like(model)


def test_dummy_weights_need_only_a_config(copy):
    (copy / SINGLE).unlink()
    first, second = (logprobs(load(copy, load_format="dummy")) for _ in range(2))
    assert first == second and all(map(math.isfinite, first)) and len(set(first)) > 10


def test_leftovers_in_a_folder_do_no_harm(copy, model):
    (copy / INDEX).write_text(json.dumps({"weight_map": {"lm_head.weight": "gone.safetensors"}}))
    spare = (
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.2.mlp.up_proj.weight",
        "v_head.bias",
    )
    edit_tensors(copy, {name: torch.ones(3) for name in spare})
    assert logprobs(load(copy)) == like(model)


def test_a_tied_table_may_be_saved_under_either_name_or_both(tmp_path):
    model = save_tiny(tmp_path, tie_word_embeddings=True)
    table = model.lm_head.weight.data
    for changes in ({"lm_head.weight": table}, {"model.embed_tokens.weight": None}):
        edit_tensors(tmp_path, changes)
        assert logprobs(load(tmp_path)) == like(model)


def test_a_hub_model_loads_quietly_in_one_round_trip_and_then_offline(monkeypatch, capfd):
    LLM(SMOLLM, dtype="bfloat16")  # fills the cache
    capfd.readouterr()
    session, asked = huggingface_hub.get_session(), []
    monkeypatch.setitem(session.event_hooks, "request", [*session.event_hooks["request"], asked.append])
    load(SMOLLM, dtype="bfloat16")
    assert len(asked) == 1
    printed = "".join(capfd.readouterr()).replace("\r", "\n").split("\n")
    assert {line.partition(":")[0] for line in printed if line.strip()} == {"Loading weights"}

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    (output,) = LLM(SMOLLM).chat(question, SamplingParams(temperature=0, max_tokens=8))
    assert "Paris" in output.outputs[0].text


def test_an_unknown_model_is_refused(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for name in ("nobody/nothing", "not an id", "a/b/c", ""):
        with pytest.raises(
            InvalidRequest, match=r"is no folder, and could not be fetched.*Check the spelling"
        ):
            LLM(name)


def test_what_is_no_model_folder_is_refused(copy, model):
    wrong = {
        "model is a LlamaForCausalLM.*save_pretrained": model,
        "GGUF file. Pass the safetensors": "someone/model/q4.GGUF",
        "is a file. Pass the folder": copy / SINGLE,
        "There is no folder": copy / "missing",
        "has no config.json": copy.parent,
    }
    for message, given in wrong.items():
        with pytest.raises(InvalidRequest, match=message):
            LLM(given)


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
UP = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        (SINGLE, lambda data: data[:-1], "truncated or damaged.*download it again"),
        (SINGLE, lambda data: data[:100], "truncated or damaged"),
        (SINGLE, lambda data: b"", "truncated or damaged"),
        (SINGLE, lambda data: LFS_POINTER, "git lfs pull"),
        ("config.json", lambda data: data[:-9], "config.json is not valid JSON.*download it again"),
        ("config.json", lambda data: b"[]", "should hold a JSON object"),
        ("generation_config.json", lambda data: b"\xff", "generation_config.json is not valid JSON"),
    ],
)
def test_a_damaged_file_is_named(copy, file, damage, message):
    (copy / file).write_bytes(damage((copy / file).read_bytes()))
    with pytest.raises(InvalidRequest, match=message):
        load(copy)


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({}, {f"{UP}.weight": None}, f"no tensor {UP}.weight"),
        ({}, {f"{UP}.weight": torch.ones(80, 48, dtype=torch.int8)}, "unquantised"),
        ({}, {f"{UP}.bias": torch.ones(80)}, f"holds {UP}.bias, for which its config.json has no use"),
        ({}, {"model.layers.0.self_attn.q_norm.weight": torch.ones(12)}, "holds .*q_norm"),
        ({}, {"lm_head.bias": torch.ones(300)}, "holds lm_head.bias"),
        ({"vocab_size": 301}, {}, r"shape \(300, 48\), but config.json calls for \(301, 48\)"),
    ],
)
def test_weights_must_agree_with_their_config(copy, config, tensors, message):
    edit_json(copy / "config.json", **config)
    edit_tensors(copy, tensors)
    with pytest.raises(InvalidRequest, match=message):
        load(copy)


def test_a_missing_weight_file_is_named(sharded, copy):
    shard = sorted(sharded.glob("*.safetensors"))[1]
    for file in (shard, copy / SINGLE):
        file.rename(file.with_name("elsewhere.safetensors"))
        with pytest.raises(InvalidRequest, match=f"lacks {file.name}.*download the model again"):
            load(file.parent)


def test_an_index_cannot_reach_outside_its_folder(sharded, copy):
    (inner := sharded / "inner").mkdir()
    (inner / "config.json").write_bytes((sharded / "config.json").read_bytes())
    names = json.loads((sharded / INDEX).read_text())["weight_map"]
    for file in (f"../model/{SINGLE}", str(copy / SINGLE), rf"..\model\{SINGLE}", rf"C:\{SINGLE}"):
        (inner / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(names, file)}))
        with pytest.raises(InvalidRequest, match="outside the model's folder"):
            load(inner)


@pytest.mark.parametrize("weight_map", [None, ["a"], {"a": 1}])
def test_an_index_must_map_tensors_to_files(sharded, weight_map):
    edit_json(sharded / INDEX, weight_map=weight_map)
    with pytest.raises(InvalidRequest, match="no weight_map"):
        load(sharded)
