"""A quantised checkpoint's size is known from its config.json, with the modules that its maker left out."""

import json

import pytest

from lazyengine.cli.model_needs import find_source, fit_on_zerogpu
from lazyengine.weights.checkpoint import read_json
from lazyengine.weights.quant.left_out import LeftOut
from lazyengine.weights.quant.qweight import QuantizedTensor
from tests.support.quantized_checkpoints import CHECKPOINTS, VARIANTS, assemble
from tests.support.tiny import LLAMA_8B

QUERIES = "model.layers.1.self_attn.q_proj"
GATE = "model.layers.1.mlp.gate_proj"


@pytest.mark.parametrize(
    ("key", "name", "expected"),
    [
        ("ignore", "model.language_model.layers.1.self_attn*", [QUERIES]),
        ("ignore", "language_model.model.layers.1.mlp.gate_proj", [GATE]),
        ("ignore", r"re:.*\.self_attn\..*$", [QUERIES]),
        ("modules_to_not_convert", "model.layers.*.self_attn", [QUERIES]),
        ("exclude_modules", "model.layers.1", [QUERIES, GATE]),
        ("ignored_layers", "model.layers.1.mlp.gate", []),  # a router
        ("ignore", "re:.*mlp.gate$", []),
        ("ignore", "model.layers.11.self_attn*", []),
        ("ignore", "model.vision_tower.encoder.layers.1.self_attn.q_proj", []),
        ("ignore", "re:^(?!.*(mlp).*", []),
        ("ignore", None, []),
    ],
)
def test_names_as_makers_write_them(key, name, expected):
    left_out = LeftOut({"quantization_config": {key: [name]}})
    assert [module for module in (QUERIES, GATE) if module in left_out] == expected


@pytest.mark.parametrize("variant", VARIANTS)
def test_nothing_that_a_maker_quantised_is_taken_for_left_out(variant):
    left_out = LeftOut(read_json(CHECKPOINTS / variant / "config.json"))
    names = [
        name for name, each in assemble(CHECKPOINTS / variant).items() if isinstance(each, QuantizedTensor)
    ]
    assert names and not [name for name in names if name.removesuffix(".weight") in left_out]


def test_what_is_left_out_counts_in_16_bits(tmp_path):
    def weight_bytes(settings):
        (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | {"quantization_config": settings}))
        fit = fit_on_zerogpu(find_source(str(tmp_path)), None, "large")
        return fit.backend.footprint(fit.config).weight_bytes

    nvfp4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    attention = 32 * 4096 * (6144 + 4096)
    extra = weight_bytes(nvfp4 | {"ignore": ["*.self_attn*"]}) - weight_bytes(nvfp4)
    assert extra == pytest.approx(attention * (16 - 4.5) / 8, rel=0.01)
    assert weight_bytes(nvfp4 | {"ignore": ["model.*"]}) == weight_bytes(None)
