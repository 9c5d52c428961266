"""`PeftModel` where an adapter cannot simply be live. tests/zerogpu/apps has the usual cases."""

import peft
import pytest
import torch
from transformers import GenerationConfig

from lazyengine import InvalidRequest
from lazyengine.transformers import AutoModelForCausalLM, PeftModel
from lazyengine.transformers._model import engine_of
from tests.support.tiny import save_tiny
from tests.support.tiny_adapters import save_adapter


def said(model):
    return model.generate(
        input_ids=torch.tensor([[70, 71, 72]]), max_new_tokens=6, eos_token_id=None
    ).tolist()


def test_a_higher_rank_keeps_the_earlier_adapters_and_the_base_shares_them(pair, tmp_path):
    small, large = (
        save_adapter(pair.theirs, tmp_path / str(rank), r=rank, lora_alpha=rank) for rank in (4, 72)
    )
    base = AutoModelForCausalLM.from_pretrained(pair.folder)
    model = PeftModel.from_pretrained(base, tmp_path, subfolder="4")
    model.load_adapter(tmp_path / "72", "large")
    assert model.eval().to("cuda") is model
    assert (model.active_adapter, said(model), said(base)) == ("default", said(small), said(small))
    with model.disable_adapter():
        model.set_adapter("large")
        assert said(model) == said(pair.theirs)
    assert said(model) == said(large) != said(small) != said(pair.theirs)
    with pytest.raises(InvalidRequest, match=r"Pass one of \['default', 'large'\]"):
        model.set_adapter("other")
    assert said(model.merge_and_unload()) == said(large)
    assert engine_of(base).client.config.lora is None


@pytest.mark.parametrize(
    ("family", "use_dora", "why"), [("llama", True, "DoRA"), ("olmo2", False, "modules")]
)
def test_an_adapter_that_cannot_be_live_is_merged_and_cannot_be_switched(tmp_path, family, use_dora, why):
    base = save_tiny(tmp_path / "base", family)
    oracle = save_adapter(base, tmp_path, spread=1, use_dora=use_dora)
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), tmp_path)
    assert said(model) == said(oracle) != said(base)
    with pytest.raises(InvalidRequest, match=f"switch its adapter off.*{why}"), model.disable_adapter():
        pass
    with pytest.raises(InvalidRequest, match=f"another adapter.*{why}"):
        model.load_adapter(tmp_path, "second")
    assert said(model.merge_and_unload()) == said(oracle)


def test_an_adapter_on_top_of_a_merged_one(pair, tmp_path):
    first = save_adapter(pair.theirs, tmp_path / "first").merge_and_unload()
    second = save_adapter(first, tmp_path / "second")
    model = AutoModelForCausalLM.from_pretrained(pair.folder)
    for name in ("first", "second"):
        model = PeftModel.from_pretrained(model, tmp_path / name).merge_and_unload()
    assert said(model) == said(second) != said(first)
    with pytest.raises(InvalidRequest, match="another adapter"):
        PeftModel.from_pretrained(model, tmp_path / "first", "third")


def test_a_refused_adapter_leaves_the_model_working(pair, tmp_path):
    save_adapter(save_tiny(None, hidden_size=32), tmp_path)
    model = AutoModelForCausalLM.from_pretrained(pair.folder)
    with pytest.raises(InvalidRequest, match="train"):
        PeftModel.from_pretrained(model, tmp_path, is_trainable=True)
    with pytest.raises(InvalidRequest, match="adapter"):
        PeftModel.from_pretrained(model, tmp_path)
    assert said(model) == said(pair.theirs)


def test_each_library_with_the_others_model(pair, tmp_path):
    save_adapter(pair.theirs, tmp_path)
    with pytest.raises(AttributeError, match=r"PeftModel from lazyengine\.transformers"):
        peft.PeftModel.from_pretrained(pair.ours, tmp_path)
    theirs = type(pair.theirs).from_pretrained(pair.folder)
    assert isinstance(PeftModel.from_pretrained(theirs, tmp_path), peft.PeftModel)


def test_an_adapter_replaces_the_one_that_was_loaded_as_the_model(pair, tmp_path):
    base = type(pair.theirs).from_pretrained(pair.folder)
    first = save_adapter(base, tmp_path / "first", lora_alpha=32)
    second = save_adapter(base, tmp_path / "second", lora_alpha=32)
    save_adapter(save_tiny(None, hidden_size=32), tmp_path / "wrong")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "first")
    with pytest.raises(InvalidRequest, match="adapter"):
        PeftModel.from_pretrained(model, tmp_path / "wrong")
    assert said(model) == said(first)
    model = PeftModel.from_pretrained(model, tmp_path / "second")
    assert said(model) == said(second) != said(first)
    with model.disable_adapter():
        assert said(model) == said(base) != said(first)


def test_a_new_generation_config_reaches_the_base(pair, tmp_path):
    save_adapter(pair.theirs, tmp_path)
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(pair.folder), tmp_path)
    model.generation_config = GenerationConfig(max_new_tokens=3, min_new_tokens=3)
    assert model.generate(torch.tensor([[70, 71]])).shape == (1, 5)
