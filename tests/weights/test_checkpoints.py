"""The makers' checkpoints in the engine, against transformers holding what the makers dequantise them to."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from lazyengine import LLM, InvalidRequest
from tests.support.launches import foreseen, interpret, interpreted
from tests.support.quantized_checkpoints import (
    CHECKPOINTS,
    VARIANTS,
    VOCABULARY,
    assemble,
    makers_weights,
    oracle,
)
from tests.support.quantized_qwen import dequantized, save_like_qwen
from tests.support.tiny import answer, random_tokens

PROMPTS = [random_tokens(count, seed=count, vocabulary=VOCABULARY) for count in (20, 2)]


def load(folder, **arguments):
    return LLM(folder, skip_tokenizer_init=True, **arguments)


def packed(llm):
    return {name.rpartition(".")[2] for name in llm._client.leases.model.sizes.spec.packings}


def widen(variant, folder, *modules):
    """A copy in which the maker left these modules unquantised."""
    shutil.copytree(CHECKPOINTS / variant, folder, dirs_exist_ok=True)
    tensors = {n: t for n, t in load_file(folder / "model.safetensors").items() if not n.startswith(modules)}
    tensors |= {name: t for name, t in makers_weights(variant).items() if name.startswith(modules)}
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("variant", VARIANTS)
def test_its_codes_are_kept_and_give_the_makers_answers(variant, caplog, monkeypatch):
    monkeypatch.setattr("lazyengine.weights.layout._PIECE_BYTES", 5000)
    folder, model = oracle(variant)
    answer(llm := load(folder), model, PROMPTS, 3)
    assert len(packed(llm)) >= 4 and "in 16 bits" not in caplog.text


@interpreted
def test_the_kernels_run_act_order_and_all_were_foreseen(monkeypatch):
    monkeypatch.setattr("lazyengine.models.workspace.MAX_FUSED_DEQUANT_ROWS", 16)
    launched = interpret(monkeypatch)
    folder, model = oracle("gptq-act-order")
    llm = load(folder)
    for prompt in PROMPTS:
        answer(llm, model, [prompt], 2)
    assert {"_act_order_gather", "_unpack", "_quant_matmul", "_quant_matvec"} <= {
        v.kernel.__name__ for v in launched
    }
    assert launched <= foreseen(llm)


def test_a_matrix_of_unlike_parts_keeps_its_values_in_16_bits(tmp_path, caplog):
    llm = load(widen("awq", tmp_path, "model.layers.0.self_attn.k_proj", "model.layers.0.mlp.down_proj"))
    answer(llm, oracle("awq")[1], PROMPTS, 3)
    assert packed(llm) == {"out", "gate_up"}
    assert "1 of the quantised matrices, such as the one with model.layers.0.self_attn.q_proj" in caplog.text


def test_what_qwen_leaves_unquantized_is_held_apart(tmp_path, caplog):
    llm, model = load(save_like_qwen(tmp_path)), dequantized(tmp_path)
    answer(llm, model, PROMPTS, 3)
    answer(llm, model, PROMPTS[1:], 2)
    assert packed(llm) == {"qkv", "experts_gate_up", "experts_down"} and "in 16 bits" not in caplog.text


def test_stacked_experts_are_read_like_the_makers_single_matrices(tmp_path):
    shutil.copytree(CHECKPOINTS / "ct-int4", tmp_path, dirs_exist_ok=True)
    saved, mlp = load_file(tmp_path / "model.safetensors"), "model.layers.0.mlp"
    stacks = {
        f"{mlp}.experts.gate_up_proj_{part}": torch.stack(
            [saved[f"{mlp}.{half}_proj.weight_{part}"] for half in ("gate", "up")]
        )
        for part in ("packed", "scale")
    }
    save_file(stacks, tmp_path / "model.safetensors")
    up = makers_weights("ct-int4")[f"{mlp}.up_proj.weight"]
    assert torch.equal(assemble(tmp_path)[f"{mlp}.experts.gate_up_proj"].rows(len(up), up.shape).read(), up)


def test_a_stale_quantization_config_is_named(tmp_path):
    with pytest.raises(InvalidRequest, match=r"but none is\. Delete its quantization_config"):
        load(widen("awq", tmp_path, "model."), quantization="int4")


def test_an_adapter_is_refused_before_weights_are_read(tmp_path):
    shutil.copy(CHECKPOINTS / "awq" / "config.json", tmp_path)
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    with pytest.raises(InvalidRequest, match=r"already quantised\. Pass the original model"):
        load(tmp_path, adapter=tmp_path)


@pytest.mark.parametrize(
    ("variant", "names"),
    [
        ("awq", ["awq", "awq_marlin", "int4"]),
        ("gptq", ["GPTQ", "gptq_marlin"]),
        ("ct-int4", ["compressed-tensors", "compressed_tensors"]),
        ("ct-fp8-block", ["fp8"]),
        ("modelopt-mixed-experts", ["modelopt_fp4", "nvfp4"]),
    ],
)
def test_a_name_that_matches_changes_nothing(variant, names):
    engines = [load(CHECKPOINTS / variant, quantization=name) for name in (None, *names)]
    assert len({llm._client.leases.model.weights.arena.bytes.tobytes() for llm in engines}) == 1


@pytest.mark.parametrize(
    ("variant", "arguments", "message"),
    [
        ("awq", {"quantization": "gptq"}, r"already quantised, to 4 bits \(awq\)"),
        ("gptq", {"quantization": "fp8"}, "already quantised, to 4 bits"),
        ("modelopt-nvfp4", {"quantization": "int4"}, r"already quantised, to 4 bits \(modelopt\)"),
        ("fp8-block", {"quantization": "int4"}, "already quantised, to 8 bits"),
        ("awq", {"model_impl": "transformers"}, "only lazyengine's own decoder reads"),
    ],
)
def test_what_does_not_match_is_refused(variant, arguments, message):
    with pytest.raises(InvalidRequest, match=message):
        load(CHECKPOINTS / variant, **arguments)
