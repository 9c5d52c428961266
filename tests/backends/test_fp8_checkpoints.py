"""FP8 checkpoints on transformers' modules, against transformers holding the dequantised weights."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from lazyengine import InvalidRequest
from tests.support.fallback_models import PROMPTS, ask, check, save
from tests.support.fine_tunes import adapt, assert_same, assert_same_weights, edit_json, load
from tests.support.quantized_checkpoints import CHECKPOINTS, VARIANTS, VOCABULARY, oracle
from tests.support.quantized_qwen import save_like_qwen
from tests.support.tiny import answer, random_tokens

SHORT = [random_tokens(count, seed=count, vocabulary=VOCABULARY) for count in (20, 2)]


def to_fp8(model, folder):
    """Quantises the saved linear layers with a scale each, and gives the model what they then stand for."""
    tensors = load_file(folder / "model.safetensors")
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and "lm_head" not in name:
            scale = module.weight.detach().abs().max() / 448
            codes = (module.weight.detach() / scale).to(torch.float8_e4m3fn)
            tensors |= {
                f"{name}.weight": codes,
                f"{name}.weight_scale": scale,
                f"{name}.input_scale": scale + 1,
            }
            module.weight.data = codes.float() * scale
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8"})


@pytest.mark.parametrize("variant", [variant for variant in VARIANTS if "fp8" in variant])
def test_each_format_gives_its_makers_weights(variant, tmp_path, monkeypatch):
    monkeypatch.setattr("lazyengine.weights.tensors._PIECE_VALUES", 3000)
    folder, model = oracle(variant)
    answer(load(folder, model_impl="transformers"), model, SHORT, 3)
    model.save_pretrained(tmp_path)
    options = {"model_impl": "transformers", "dtype": "bfloat16"}
    assert_same_weights(load(folder, quantization="fp8", **options), load(tmp_path, **options))


def test_so_do_stacked_experts_beside_convolutions(tmp_path):
    folder = save_like_qwen(tmp_path)
    assert_same_weights(*(load(each, model_impl="transformers") for each in (folder, folder / "plain")))


@pytest.mark.parametrize("family", ["bloom", "t5"])
def test_a_model_of_no_family_comes_here_by_itself(family, tmp_path, caplog):
    to_fp8(model := save(tmp_path, family), tmp_path)
    check(model, ask(load(tmp_path), PROMPTS[:2], [4, 4], logprobs=0))
    assert "FP8 weights are widened" in caplog.text
    assert load(tmp_path, load_format="dummy").model_impl == "transformers"


@pytest.mark.parametrize("is_fp8", [False, True])
def test_an_adapter_is_merged(is_fp8, tmp_path):
    base = save(tmp_path / "base", "bloom")
    if is_fp8:
        to_fp8(base, tmp_path / "base")
    adapted = adapt(base, tmp_path / "adapter")
    assert_same(load(tmp_path / "base", adapter=tmp_path / "adapter"), adapted)
    assert_same(load(tmp_path / "adapter"), adapted)


def test_what_is_amiss_or_in_another_format_is_refused(tmp_path):
    to_fp8(save(tmp_path, "bloom"), tmp_path)
    with pytest.raises(InvalidRequest, match="quantization is 'int4'"):
        load(tmp_path, quantization="int4")
    tensors = load_file(file := tmp_path / "model.safetensors")
    save_file({name: t for name, t in tensors.items() if not name.endswith("dense.weight_scale")}, file)
    with pytest.raises(InvalidRequest, match="dense has no weight_scale"):
        load(tmp_path)
    save_file({name: t for name, t in tensors.items() if "ln_f" not in name}, file)
    with pytest.raises(InvalidRequest, match=r"lacks transformer\.ln_f"):
        load(tmp_path)
    int4 = json.loads((CHECKPOINTS / "ct-int4" / "config.json").read_text())["quantization_config"]
    for settings in (int4, {"quant_method": "fp8", "fmt": "e5m2"}):
        edit_json(tmp_path / "config.json", quantization_config=settings)
        with pytest.raises(InvalidRequest, match="cannot run its quantised weights"):
            load(tmp_path)
