"""The ways in which people train LoRAs. PEFT saves each, and is its oracle."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from lazyengine import InvalidRequest, SamplingParams
from lazyengine.weights import layout, tensors
from tests.support import fallback_models
from tests.support.fine_tunes import (
    adapt,
    assert_same,
    assert_same_weights,
    edit_json,
    host_weights,
    load,
    train,
)
from tests.support.tiny import save_tiny
from tests.support.tiny_families import FAMILIES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TIED = {"tie_word_embeddings": True}
TABLES = ["embed_tokens", "lm_head"]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
BACKENDS = ("native", "transformers")


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(layout, "_PIECE_BYTES", 8000)
    monkeypatch.setattr(tensors, "_PIECE_VALUES", 2000)


def check_both_backends(folder, adapted):
    """Returns the native engine."""
    engines = [load(folder / "adapter", model_impl=backend) for backend in BACKENDS]
    for llm in engines:
        assert_same(llm, adapted)
    return engines[0]


@pytest.mark.parametrize(
    ("lora", "stays_tied"),
    [
        ({"modules_to_save": TABLES}, False),
        ({"modules_to_save": ["lm_head"]}, False),
        ({"modules_to_save": ["embed_tokens"]}, False),
        ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["lm_head"]}, False),
        ({"target_modules": TABLES, "use_dora": True}, False),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"save": {"save_embedding_layers": True}}, True),  # which equal the base's
        ({"trainable_token_indices": [257, 2]}, True),
        ({"trainable_token_indices": {"embed_tokens": [1, 2], "lm_head": [1, 2]}}, True),
        ({"trainable_token_indices": {"embed_tokens": [1, 2], "lm_head": [3]}}, False),
        ({"trainable_token_indices": {"lm_head": [3]}}, False),
        ({"trainable_token_indices": [1, 2], "target_modules": ["lm_head"]}, False),
    ],
    ids=str,
)
def test_the_tables_of_a_tied_model(tmp_path, lora, stays_tied):
    llm = check_both_backends(tmp_path, train(tmp_path, model=TIED, **lora))
    assert ("head" not in host_weights(llm)) == stays_tied


@pytest.mark.parametrize("model", [{}, TIED], ids=["untied", "tied"])
@pytest.mark.parametrize(
    ("vocabulary", "lora"),
    [
        (310, {}),
        (310, {"modules_to_save": TABLES}),
        (310, {"modules_to_save": ["lm_head"]}),
        (310, {"target_modules": TABLES}),
        (310, {"trainable_token_indices": [308, 309]}),
        (290, {"modules_to_save": TABLES}),  # resizing to the tokenizer drops a table's padding
        (290, {"target_modules": ["embed_tokens"]}),
    ],
    ids=str,
)
def test_a_resized_vocabulary(tmp_path, model, vocabulary, lora):
    llm = check_both_backends(tmp_path, train(tmp_path, "llama", model, vocabulary, **lora))
    params = SamplingParams(max_tokens=1, logit_bias={vocabulary - 1: 100})
    assert llm.generate([1], params)[0].outputs[0].token_ids == [vocabulary - 1]
    with pytest.raises(InvalidRequest):
        llm.generate([vocabulary], params)


def test_added_tokens_need_no_saved_table_if_all_their_rows_are_trained(tmp_path):
    lora = {"trainable_token_indices": [300, 301], "save": {"save_embedding_layers": False}}
    check_both_backends(tmp_path, train(tmp_path, "llama", TIED, 302, **lora))


@pytest.mark.parametrize("lora", [{"trainable_token_indices": [300, 301]}, {"modules_to_save": ["lm_head"]}])
def test_rows_that_were_not_saved_are_refused_with_a_remedy_that_works(tmp_path, lora):
    adapted = train(tmp_path, vocabulary=302, save={"save_embedding_layers": False}, **lora)
    for backend in BACKENDS:
        with pytest.raises(InvalidRequest, match=r"lacks the rows of .* save_embedding_layers=True"):
            load(tmp_path / "adapter", model_impl=backend)
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    check_both_backends(tmp_path, adapted)


def test_added_tokens_in_a_multimodal_checkpoint(tmp_path):
    adapted = train(tmp_path, *FAMILIES["gemma3"], 310, modules_to_save=TABLES, target_modules=["q_proj"])
    check_both_backends(tmp_path, adapted)


@pytest.mark.parametrize(
    "lora", [{"target_modules": ["embed_tokens"]}, {"trainable_token_indices": [1, 2]}], ids=str
)
def test_a_base_whose_tied_tables_differ(tmp_path, lora):
    save_tiny(tmp_path / "base")
    edit_json(tmp_path / "base" / "config.json", **TIED)
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    check_both_backends(tmp_path, adapt(base, tmp_path / "adapter", **lora))


@pytest.mark.parametrize(
    ("name", "lora"),
    [
        ("qwen3-moe", {}),  # whose experts are saved one by one, and whose gate_up_proj is square
        ("qwen3-moe", {"target_modules": [], "target_parameters": STACKS[:1], "use_rslora": True}),
        ("qwen3-moe", {"target_modules": ["q_proj"], "modules_to_save": ["experts"]}),
        ("gemma4-experts", {"target_parameters": STACKS[1:]}),  # whose experts are saved in stacks
        (
            "qwen3.5-moe",
            {
                "target_parameters": [*STACKS, "mlp.gate.weight"],
                "rank_pattern": {"experts.down_proj": 2},
                "alpha_pattern": {"experts.gate_up_proj": 3, "gate.weight": 5},
            },
        ),
    ],
    ids=str,
)
def test_adapted_experts(tmp_path, name, lora):
    check_both_backends(tmp_path, train(tmp_path, *FAMILIES[name], **lora))


def test_experts_as_an_older_peft_saved_them(tmp_path):
    """Up to 0.19.0, each expert's product was the transpose."""
    adapted = train(tmp_path, *FAMILIES["qwen3-moe"])
    held = load_file(file := tmp_path / "adapter" / "adapter_model.safetensors")
    for a in [name for name in held if "experts" in name and "lora_A" in name]:
        b = a.replace("lora_A", "lora_B")
        downs = held[a].unflatten(0, (5, -1))
        ups = held[b].unflatten(1, (-1, 5))
        held[a] = ups.permute(2, 1, 0).flatten(0, 1).contiguous()
        held[b] = downs.permute(2, 1, 0).flatten(1, 2).contiguous()
    save_file(held, file)
    edit_json(tmp_path / "adapter" / "adapter_config.json", peft_version="0.18.1")
    assert_same(load(tmp_path / "adapter"), adapted)


def test_biases(tmp_path):
    adapted = train(tmp_path, "qwen2", target_modules=["q_proj"], lora_bias=True, bias="all")
    check_both_backends(tmp_path, adapted)
    train(tmp_path, target_modules=["q_proj"], lora_bias=True)
    with pytest.raises(InvalidRequest, match=r"a bias that it lacks.*Nor can PEFT"):
        load(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("gpt2", {"use_dora": True}),  # whose matrices are transposed
        ("gpt_oss", {"target_parameters": STACKS}),  # whose experts are
        ("t5", {"modules_to_save": ["lm_head"]}),
    ],
)
def test_a_model_that_only_transformers_runs(tmp_path, family, lora):
    adapted = adapt(fallback_models.save(tmp_path / "base", family), tmp_path / "adapter", **lora)
    outputs = fallback_models.ask(load(tmp_path / "adapter"), fallback_models.PROMPTS[:1], [4], logprobs=0)
    fallback_models.check(adapted, outputs)


def test_an_adapter_in_a_bin_file(tmp_path):
    adapted = train(tmp_path, "llama", TIED, 310, save={"safe_serialization": False})
    assert not list((tmp_path / "adapter").glob("*.safetensors"))
    check_both_backends(tmp_path, adapted)


@pytest.mark.parametrize("quantization", ["fp8", "int4"])
def test_quantization_comes_after_every_change(tmp_path, quantization):
    family, settings = FAMILIES["qwen3-moe"]
    settings = settings | TIED | {"hidden_size": 64, "moe_intermediate_size": 32}
    adapted = train(tmp_path, family, settings, 310, modules_to_save=TABLES)
    # On a coarse grid no sum is rounded, in whatever order it is taken.
    for weight in adapted.parameters():
        weight.data = (weight.data * 64).round() / 64
    base = tmp_path / "base" / "model.safetensors"
    save_file({name: (weight * 64).round() / 64 for name, weight in load_file(base).items()}, base)
    adapted.save_pretrained(tmp_path / "adapter")
    merged = copy.deepcopy(adapted).merge_and_unload()
    merged.config.tie_word_embeddings = False
    merged.save_pretrained(tmp_path / "merged")
    ours, theirs = (load(tmp_path / name, quantization=quantization) for name in ("adapter", "merged"))
    assert host_weights(ours)["head"].dtype == torch.uint8
    assert_same_weights(ours, theirs)
