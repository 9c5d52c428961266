"""A tower beside quantisation and adapters, in checkpoints as they are published, and when it is missing."""

import copy
import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from lazyengine import LLM, InvalidRequest
from lazyengine.backends.native.vision.loading import describe_tower
from lazyengine.device.base import Device
from lazyengine.models.hf_config import describe
from lazyengine.models.vision.families import VISION_FAMILIES
from tests.support import published_shapes
from tests.support.fine_tunes import adapt, edit_json
from tests.support.rounding import round_weights
from tests.support.tiny import TOLERANCE
from tests.support.tiny_towers import GREEDY, TOWERS, Oracle, config_of, save_seeing
from tests.support.tiny_vision import asking, picture

CHAT = asking(picture(0, (50, 30)), "What?")
TEXT = asking("Hello")


def error(llm, oracle, chat=CHAT):
    return oracle.error(chat, llm.chat(chat, GREEDY)[0])


def edit_weights(folder, edit):
    path = folder / "model.safetensors"
    save_file({name: tensor.contiguous() for name, tensor in edit(load_file(path)).items()}, path)


@pytest.fixture
def copied(saved, tmp_path):
    def copy_of(name):
        folder, oracle = saved(name)
        return shutil.copytree(folder, tmp_path / name), oracle

    return copy_of


@pytest.fixture
def warnings(caplog):
    return lambda: [
        r.getMessage() for r in caplog.records if (r.name, r.levelname) == ("lazyengine", "WARNING")
    ]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its matrices' rows are multiples of 32, as quantising needs."""
    recipe = TOWERS["qwen3.5"]
    recipe = recipe._replace(
        text=recipe.text | {"hidden_size": 64, "intermediate_size": 96},
        vision=recipe.vision | {"hidden_size": 32, "out_hidden_size": 64},
    )
    folder = tmp_path_factory.mktemp("wide")
    return folder, save_seeing(folder, recipe), recipe


@pytest.mark.parametrize("preset", ["fp8", "int4", "nvfp4"])
def test_our_presets_quantise_the_decoder_and_leave_the_tower(wide, preset):
    folder, oracle, recipe = wide
    llm = LLM(folder, quantization=preset)
    assert error(llm, Oracle(round_weights(copy.deepcopy(oracle.model), preset), recipe)) < 1e-3
    assert error(llm, oracle) > 1e-2


@pytest.mark.parametrize("parts", ["language_model.*mlp", "mlp"], ids=["decoder", "tower too"])
def test_a_published_quantised_checkpoint_sees(wide, tmp_path, parts):
    folder, model = shutil.copytree(wide[0], tmp_path / "fp8"), copy.deepcopy(wide[1].model)
    tensors, scale = model.state_dict(), 2.0**-8
    for name, weight in model.state_dict().items():
        if re.search(parts, name) and weight.ndim == 2:
            tensors[name] = (weight / scale).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.full((1, 1), scale)
            weight.copy_(tensors[name].float() * scale)
    edit_weights(folder, lambda _: tensors)
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8"})
    assert error(LLM(folder), Oracle(model, wide[2])) < 1e-3


@pytest.mark.parametrize(
    ("name", "lora"),
    [
        ("qwen3.5", {}),
        ("qwen3.5", {"target_modules": r".*visual.*\.(qkv|proj)"}),  # the patches' convolution too
        ("qwen2.5-vl", {"use_dora": True}),
        ("gemma4-small", {}),
        ("gemma3", {"target_modules": ["q_proj", "fc1"], "modules_to_save": ["multi_modal_projector"]}),
        ("idefics3", {}),
        ("llava", {}),
    ],
)
def test_an_adapter_that_touches_the_tower_equals_peft(saved, tmp_path, name, lora, warnings):
    folder, oracle = saved(name)
    adapted = adapt(copy.deepcopy(oracle.model), tmp_path, **lora)
    llm = LLM(folder, adapter=tmp_path)
    assert llm.model_impl == "native" and not warnings()
    assert error(llm, Oracle(adapted, TOWERS[name])) < 1e-3 < error(llm, oracle)


@pytest.mark.parametrize("tower_is_trained", [False, True])
def test_a_live_adapter_sees_images_unless_it_changes_the_tower(saved, tmp_path, tower_is_trained):
    folder, oracle = saved("qwen3.5")
    adapted = adapt(copy.deepcopy(oracle.model), tmp_path)
    for name, weight in adapted.named_parameters():
        if "visual" in name and "lora_B" in name and not tower_is_trained:
            weight.data.zero_()
    adapted.save_pretrained(tmp_path)
    llm = LLM(folder, lora_modules={"mine": tmp_path})
    peft = Oracle(adapted, TOWERS["qwen3.5"])
    chat = TEXT if tower_is_trained else CHAT
    base, mine = llm.chat([chat] * 2, GREEDY, lora_request=[None, "mine"])
    assert max(oracle.error(chat, base), peft.error(chat, mine)) < 1e-3 < oracle.error(chat, mine)
    if tower_is_trained:
        with pytest.raises(InvalidRequest, match=r"changes the vision tower.*adapter="):
            llm.chat(CHAT, GREEDY, lora_request="mine")


def test_experts_may_be_stored_transposed_as_qwen_publishes_them(copied):
    folder, oracle = copied("qwen3-vl-moe")
    upright = oracle.model.state_dict()
    for turn in (lambda tensor: tensor.mT, lambda tensor: tensor):
        stored = {name: turn(tensor) if ".experts." in name else tensor for name, tensor in upright.items()}
        edit_weights(folder, lambda _, stored=stored: stored)
        assert error(LLM(folder), oracle) < TOLERANCE


def test_square_experts_are_transposed_with_the_others(tmp_path):
    recipe = TOWERS["qwen3-vl-moe"]
    oracle = save_seeing(tmp_path, recipe._replace(text=recipe.text | {"moe_intermediate_size": 24}))
    tensors = {name: t.mT if ".experts." in name else t for name, t in oracle.model.state_dict().items()}
    assert tensors["model.language_model.layers.0.mlp.experts.gate_up_proj"].shape[1:] == (48, 48)
    edit_weights(tmp_path, lambda _: tensors)
    assert error(LLM(tmp_path), oracle) < TOLERANCE


def test_transposed_experts_may_be_in_fp8(tmp_path):
    recipe = TOWERS["qwen3-vl-moe"]
    recipe = recipe._replace(
        text=recipe.text | {"hidden_size": 96, "moe_intermediate_size": 32},
        vision=recipe.vision | {"out_hidden_size": 96},
    )
    oracle = save_seeing(tmp_path, recipe)
    tensors = oracle.model.state_dict()
    for name in [name for name in tensors if ".experts." in name]:
        weight = tensors[name].mT
        scales = 2.0 ** torch.randint(-9, -5, (len(weight), weight.shape[1] // 32, weight.shape[2] // 32))
        spread = scales.repeat_interleave(32, 1).repeat_interleave(32, 2)
        tensors[name] = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales
        weight.copy_(tensors[name].float() * spread)
    edit_weights(tmp_path, lambda _: tensors)
    settings = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    edit_json(tmp_path / "config.json", quantization_config=settings)
    assert error(LLM(tmp_path), oracle) < 1e-3


def test_qwen_2_5_is_read_as_first_published(copied):
    """Its config is flat, and its image processor has a name that transformers has since dropped."""
    folder, oracle = copied("qwen2.5-vl")
    config = json.loads((folder / "config.json").read_text())
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    text["rope_theta"] = rope["rope_theta"]
    text["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    (folder / "config.json").write_text(json.dumps(text | config))
    pixels = {"patch_size": 4, "min_pixels": 64, "max_pixels": 1 << 24}
    pixels["image_processor_type"] = "Qwen2_5_VLImageProcessor"
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    (folder / "processor_config.json").unlink()
    assert error(LLM(folder, model_impl="native"), oracle) < TOLERANCE


def test_lighton_ocr_is_known_under_mistral_3s_model_type(copied):
    folder, oracle = copied("lighton-ocr")
    published = {"model_type": "mistral3", "architectures": ["LightOnOCRForConditionalGeneration"]}
    edit_json(folder / "config.json", **published)
    assert error(LLM(folder), oracle) < TOLERANCE


@pytest.mark.parametrize("name", ["llava", "qwen2.5-vl"])
def test_a_head_that_only_the_text_config_ties_is_tied(tmp_path, name):
    recipe = TOWERS[name]
    oracle = save_seeing(tmp_path, recipe._replace(whole=recipe.whole | {"tie_word_embeddings": True}))
    assert not any("lm_head" in tensor for tensor in load_file(tmp_path / "model.safetensors"))
    text = json.loads((tmp_path / "config.json").read_text())["text_config"] | {"tie_word_embeddings": True}
    edit_json(tmp_path / "config.json", tie_word_embeddings=False, text_config=text)
    assert error(LLM(tmp_path), oracle) < TOLERANCE


def test_a_pad_token_outside_the_vocabulary_is_not_looked_up(copied):
    folder, oracle = copied("idefics3")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", text_config=text | {"pad_token_id": 128002})
    assert error(LLM(folder), oracle) < TOLERANCE


def test_a_repositorys_own_code_runs_if_it_is_trusted(copied):
    folder, _ = copied("qwen3-vl")
    (folder / "own.py").write_text(
        "import transformers\n\nclass Model(transformers.Qwen3VLForConditionalGeneration): ...\n"
    )
    edit_json(folder / "config.json", auto_map={"AutoModelForImageTextToText": "own.Model"})
    assert LLM(folder, trust_remote_code=True, skip_tokenizer_init=True).model_impl == "transformers"
    assert LLM(folder, skip_tokenizer_init=True).model_impl == "native"


def test_gemma_3s_published_names_are_read(copied):
    folder, oracle = copied("gemma3")

    def published(name):
        name = name.removeprefix("model.").replace("language_model.", "language_model.model.")
        return name.replace("vision_model.", "").replace("vision_tower.", "vision_tower.vision_model.")

    tensors = {published(n): t for n, t in oracle.model.state_dict().items() if n != "lm_head.weight"}
    edit_weights(folder, lambda _: tensors)
    assert error(LLM(folder), oracle) < TOLERANCE


@pytest.mark.parametrize("name", published_shapes.TOWERS)
def test_published_towers_are_described(name):
    text = published_shapes.shorten(published_shapes.TOWERS[name].text, 1000)
    config = published_shapes.with_tower(name, text)
    tower = describe_tower(VISION_FAMILIES[config["model_type"]], config)
    assert tower.spec.outputs == describe(name, config).hidden
    assert tower.workspace_bytes(torch.bfloat16) < 1 << 30


def without_tower(folder):
    edit_weights(folder, lambda tensors: {name: t for name, t in tensors.items() if "visual" not in name})


def with_unknown_activation(folder):
    vision = json.loads((folder / "config.json").read_text())["vision_config"]
    edit_json(folder / "config.json", vision_config=vision | {"hidden_act": "relu"})


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (without_tower, "no tensor visual"),
        (with_unknown_activation, "lacks the activation 'relu'"),
        (lambda folder: (folder / "preprocessor_config.json").unlink(), "image processor cannot be loaded"),
    ],
)
def test_a_model_that_cannot_see_answers_text_with_one_warning(copied, warnings, damage, cause):
    folder, oracle = copied("qwen3.5")
    damage(folder)
    llm = LLM(folder)
    assert llm.model_impl == "native" and not llm._client.prompter.sees_images
    assert error(llm, oracle, TEXT) < TOLERANCE
    (warning,) = warnings()
    assert "will take text only" in warning and cause in warning
    with pytest.raises(InvalidRequest, match=cause):
        llm.chat(CHAT, GREEDY)


def test_a_tower_whose_sizes_do_not_go_together_stops_no_text(copied, warnings):
    folder, oracle = copied("gemma3")
    edit_json(folder / "config.json", mm_tokens_per_image=1024)  # of 324 patches
    assert error(LLM(folder), oracle, TEXT) < TOLERANCE
    (warning,) = warnings()
    assert "will take text only" in warning


def test_a_model_that_is_for_images_keeps_them_on_transformers_modules(copied):
    folder, _ = copied("qwen3-vl")
    with_unknown_activation(folder)
    assert LLM(folder, skip_tokenizer_init=True).model_impl == "transformers"
    with pytest.raises(InvalidRequest, match=r"'relu'.*language_model_only=True"):
        LLM(folder, model_impl="native")
    assert LLM(folder, language_model_only=True).model_impl == "native"


@pytest.mark.parametrize("impl", ["native", "transformers"])
def test_language_model_only_refuses_images_without_a_warning(saved, warnings, impl):
    folder, oracle = saved("qwen3.5")
    llm = LLM(folder, language_model_only=True, model_impl=impl)
    assert error(llm, oracle, TEXT) < TOLERANCE and not warnings()
    assert getattr(llm._client.leases.model, "tower_weights", None) is None
    with pytest.raises(InvalidRequest, match="language_model_only=True"):
        llm.chat(CHAT, GREEDY)


def test_only_a_job_with_a_new_image_uploads_the_tower(saved, monkeypatch):
    llm, uploads, upload = LLM(saved("qwen3.5")[0]), [], Device.upload
    monkeypatch.setattr(
        Device, "upload", lambda self, weights: uploads.append(weights) or upload(self, weights)
    )
    model = llm._client.leases.model
    for chat, expected in [(TEXT, []), (CHAT, [model.tower_weights]), ([*CHAT, *TEXT], [])]:
        uploads.clear()
        with llm.lease():
            llm.chat(chat, GREEDY)
        assert uploads == [model.weights, *expected]


def test_a_mistral_with_layer_types_is_a_ministral():
    layers = {
        "num_hidden_layers": 2,
        "sliding_window": 70,
        "layer_types": ["full_attention", "sliding_attention"],
    }
    spec = describe("a model", {"model_type": "mistral", **layers})
    assert [mixer.window for mixer in spec.attentions] == [0, 70]


def test_a_wrapper_around_a_text_model_that_we_lack_is_left_to_transformers(tmp_path):
    recipe = TOWERS["llava"]._replace(text={"model_type": "olmo2"})
    config_of(recipe).save_pretrained(tmp_path)
    assert LLM(tmp_path, load_format="dummy", skip_tokenizer_init=True).model_impl == "transformers"
