"""The module's names, `from_pretrained`, and what a model offers beside `generate`."""

import copy
import pickle

import pytest
import torch
import transformers

import lazyengine.transformers as ours
from lazyengine import InvalidRequest
from lazyengine.transformers import AutoModelForCausalLM, pipeline
from lazyengine.transformers._model import engine_of
from tests.support.tiny import save_tiny
from tests.support.tiny_towers import TOWERS, random_model

PROMPT = torch.tensor([[83, 71, 68, 220, 80]])


def test_only_the_models_that_generate_are_replaced(pair):
    for name in (
        "AutoTokenizer",
        "TextStreamer",
        "AutoModel",
        "BertModel",
        "logging",
        "utils",
        "__version__",
    ):
        assert getattr(ours, name) == getattr(transformers, name)
    for name in ("LlamaForCausalLM", "GPT2LMHeadModel", "Qwen2_5_VLForConditionalGeneration"):
        assert getattr(ours, name).__module__ == "lazyengine.transformers"
    assert isinstance(pair.ours, ours.LlamaForCausalLM)
    assert {"PeftModel", "AutoTokenizer"} <= set(dir(ours))
    with pytest.raises(ImportError):
        from lazyengine.transformers import NoSuchName  # noqa: F401


def test_placement_is_accepted(pair):
    config = transformers.AutoConfig.from_pretrained(pair.folder, use_cache=False)
    placement = {"device_map": {"": 0}, "attn_implementation": "flash_attention_2", "low_cpu_mem_usage": True}
    model = ours.LlamaForCausalLM.from_pretrained(pair.folder, config=config, eos_token_id=64, **placement)
    engine = engine_of(model).llm
    assert (
        model.to("cuda").to(0).to(device="cuda:0", dtype=torch.float32).cuda().cpu().float().eval() is model
    )
    assert engine_of(model).llm is engine
    assert (model.config, config.eos_token_id) == (config, 64)
    assert (model.device, model.dtype) == (torch.device("cpu"), torch.float32)
    assert not torch.cuda.is_initialized()


@pytest.mark.parametrize("has_file", [True, False])
def test_token_ids_leave_the_generation_config_as_in_transformers(tmp_path, has_file):
    save_tiny(tmp_path, eos_token_id=3)
    if not has_file:
        (tmp_path / "generation_config.json").unlink()
    model, theirs = (
        library.AutoModelForCausalLM.from_pretrained(tmp_path, eos_token_id=64)
        for library in (ours, transformers)
    )
    assert model.generation_config.eos_token_id == theirs.generation_config.eos_token_id


def test_torch_compile_is_refused_at_once(pair):
    with pytest.raises(InvalidRequest, match=r"needs no torch\.compile"):
        torch.compile(pair.ours)


def test_another_dtype_loads_the_weights_again(pair):
    model = AutoModelForCausalLM.from_pretrained(pair.folder, torch_dtype="bfloat16")
    assert model.dtype == model.config.dtype == next(model.parameters()).dtype == torch.bfloat16
    assert model.to("cuda", torch.float32).generate(PROMPT).tolist() == pair.theirs.generate(PROMPT).tolist()


@pytest.mark.parametrize(
    ("arguments", "quantization"),
    [
        ({"quantization_config": transformers.BitsAndBytesConfig(load_in_8bit=True)}, "fp8"),
        ({"load_in_4bit": True}, "int4"),
    ],
)
def test_bitsandbytes_becomes_our_quantisation_of_that_width(tmp_path, caplog, arguments, quantization):
    save_tiny(tmp_path, hidden_size=128, intermediate_size=128)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, **arguments)
    (line,) = (record.getMessage() for record in caplog.records if record.name == "lazyengine")
    assert f"lazyengine's {quantization} weights" in line
    packings = engine_of(model).client.leases.model.sizes.spec.packings
    assert min(packing.bits for packing in packings.values()) == (8 if quantization == "fp8" else 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"quantization_config": transformers.FineGrainedFP8Config()}, "only a BitsAndBytesConfig"),
        ({"gguf_file": "model.gguf"}, "safetensors"),
        ({"output_hidden_states": True}, "cannot honour output_hidden_states"),
        ({"num_hidden_layers": 1}, "no argument 'num_hidden_layers'"),
        ({"torch_dytpe": "auto"}, "Did you mean torch_dtype"),
        ({"config": transformers.LlamaConfig()}, "config changes .*hidden_size"),
    ],
)
def test_what_loading_cannot_honour_is_refused(pair, arguments, message):
    with pytest.raises(InvalidRequest, match=message):
        AutoModelForCausalLM.from_pretrained(pair.folder, **arguments)


def test_a_captioner_keeps_transformers_class():
    assert ours.BlipForConditionalGeneration is transformers.BlipForConditionalGeneration


def test_a_model_that_sees_answers_text_without_its_tokenizers_files(tmp_path):
    (theirs := random_model(TOWERS["gemma3"])).save_pretrained(tmp_path)
    model, ids = AutoModelForCausalLM.from_pretrained(tmp_path), torch.tensor([[5, 6, 7]])
    assert model.generate(ids, max_new_tokens=4).tolist() == theirs.generate(ids, max_new_tokens=4).tolist()
    with pytest.raises(InvalidRequest, match="pixel_values is set"):
        model.generate(ids, pixel_values=torch.zeros(1, 3, 8, 8))


def test_an_encoder_decoder_is_refused(tmp_path):
    transformers.BartConfig().save_pretrained(tmp_path)
    with pytest.raises(InvalidRequest, match="encoder-decoder"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_model_only_generates(pair):
    model = pair.ours
    for forward in (model, model.forward):
        with pytest.raises(InvalidRequest, match="no forward pass"):
            forward(PROMPT)
    with pytest.raises(AttributeError, match=r"has no 'lm_head'.*import its class from transformers"):
        model.lm_head  # noqa: B018
    for clone in (copy.deepcopy, pickle.dumps):
        with pytest.raises(InvalidRequest, match="global variable"):
            clone(model)
    with pytest.raises(InvalidRequest, match="from_pretrained"):
        ours.LlamaForCausalLM(model.config)
    with pytest.raises(InvalidRequest, match="none of its code"):

        class Steered(ours.LlamaForCausalLM): ...


def test_a_pipeline_takes_a_loaded_model_and_leaves_others_to_transformers(pair):
    options = {"tokenizer": pair.tokenizer, "do_sample": False, "max_new_tokens": 6}
    theirs = pipeline("text-generation", pair.theirs, device="cpu", **options)
    assert theirs.model is pair.theirs
    assert pipeline("text-generation", pair.ours, device=0, **options)("hello") == theirs("hello")
    with pytest.raises(InvalidRequest, match="another task"):
        pipeline("feature-extraction", pair.ours, tokenizer=pair.tokenizer)
    features = pipeline("feature-extraction", str(pair.folder), device="cpu")
    assert isinstance(features.model, torch.nn.Module)
