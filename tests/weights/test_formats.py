"""Quantised checkpoints, with their makers' own packing and unpacking as the oracle."""

import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from lazyengine import InvalidRequest
from lazyengine.weights.checkpoint import ModelSource, list_tensors, read_json
from lazyengine.weights.quant.config import recognise
from lazyengine.weights.quant.qweight import GRAIN, NVFP4, QuantizedTensor, QuantScheme
from lazyengine.weights.quant.widen import fp8_format
from tests.support.compressed_settings import FLOAT8, INT4
from tests.support.quantized_checkpoints import CHECKPOINTS, VARIANTS, assemble, makers_weights, oracle

LAYER = "model.layers.0"
UP = f"{LAYER}.mlp.up_proj"
REMEDY = 'quantization="fp8" or "int4"'
FP8 = torch.float8_e4m3fn


def saved(variant):
    return load_file(CHECKPOINTS / variant / "model.safetensors")


def matrices(folder):
    return {name: tensor for name, tensor in assemble(folder).items() if isinstance(tensor, QuantizedTensor)}


@pytest.fixture
def edited(tmp_path):
    """A variant with other tensors or settings. A tensor may be None, or a function of the old one."""

    def edit(variant, changes=(), **settings):
        tensors, config = saved(variant), read_json(CHECKPOINTS / variant / "config.json")
        for name, change in dict(changes).items():
            tensors[name] = change(tensors[name]).contiguous() if callable(change) else change
        save_file({k: v for k, v in tensors.items() if v is not None}, tmp_path / "model.safetensors")
        config["quantization_config"] |= settings
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path

    return edit


def assert_reads_as(folder, variant):
    assembled, expected = assemble(folder), makers_weights(variant)
    assert assembled.keys() == expected.keys()
    for name, weight in expected.items():
        assert torch.equal(assembled[name].read().float(), weight), name


@pytest.mark.parametrize("variant", VARIANTS)
def test_weights_are_their_makers_bit_for_bit(variant):
    folder, model = oracle(variant)  # which holds each against its maker's digest
    assembled, expected = assemble(folder), read_json(folder / "digests.json")
    signs = (
        ("_proj.weight", "lm_head.weight")
        if variant == "modelopt-mixed-experts"
        else ("_proj.weight", "_proj")
    )
    assert all(isinstance(assembled[name], QuantizedTensor) == name.endswith(signs) for name in expected)
    # AutoGPTQ's biases for layers that have none are all that may be left over.
    assert all(
        name.endswith(".bias") and not assembled[name].read().any() for name in assembled.keys() - expected
    )
    # The fixture itself is sound: it is near the spread that the original was drawn with.
    assert model.model.layers[0].self_attn.o_proj.weight.detach().std() == pytest.approx(0.16, abs=0.04)


@pytest.mark.parametrize("variant", VARIANTS)
def test_any_run_of_rows_can_be_read_from_any_thread(variant, monkeypatch):
    weights = makers_weights(variant)
    monkeypatch.setattr("lazyengine.weights.quant.readers._WINDOW_BYTES", 1000)

    def check(name, whole):
        expected = weights[name].flatten(0, -2)
        (rows, columns), (bits, group), order = expected.shape, whole.scheme, whole.read_order()
        assert group == columns or (group < columns and group % GRAIN == 0) or whole.scheme == NVFP4
        for top, first, count in ((0, 0, rows), (0, 3, 1), (5, 2, 18), (8, 8, 8), (rows - 13, 4, 9)):
            part = whole.rows(top // 2, (rows - top // 2, columns)).rows(
                top - top // 2, (rows - top, columns)
            )
            codes, wanted = part.read_codes(first, count), expected[top + first : top + first + count]
            assert torch.equal(codes.weights(group), wanted if order is None else wanted[:, order])
            assert (codes.values.dtype, codes.scales.dtype) == ({4: torch.uint8, 8: FP8}[bits], torch.float32)
            assert codes.scales.shape == (count, math.ceil(columns / group))
            assert (
                codes.zeros.shape == codes.scales.shape
                if whole.scheme.name == "int4"
                else codes.zeros is None
            )
            assert all(tensor.is_contiguous() for tensor in codes if tensor is not None)

    found = matrices(CHECKPOINTS / variant)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(check, found, found.values()))


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_nothing_stays_mapped(tmp_path):
    found = matrices(shutil.copytree(CHECKPOINTS / "awq", tmp_path / "awq"))
    held = [matrix.read_codes(0, 8) for matrix in found.values()]
    assert held and str(tmp_path) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("variant", ["awq", "gptq", "ct-int4", "fp8-block"])
def test_a_file_that_is_cut_short_meanwhile_is_named(edited, variant):
    matrix = assemble(folder := edited(variant))[f"{UP}.weight"]
    (folder / "model.safetensors").write_bytes(b"short")
    with pytest.raises(InvalidRequest, match="cut short"):
        matrix.read_codes(0, 8)


@pytest.mark.parametrize(
    ("variant", "part", "reordered"),
    [
        ("gptq", "g_idx", False),
        ("gptq-act-order", "g_idx", True),
        ("gptqmodel-v2", "g_idx", True),
        ("ct-int4-act-order", "weight_g_idx", True),
    ],
)
def test_columns_come_in_a_stable_order_of_their_groups(edited, variant, part, reordered):
    order, groups = (
        assemble(CHECKPOINTS / variant)[f"{UP}.weight"].read_order(),
        saved(variant)[f"{UP}.{part}"],
    )
    assert order.tolist() == sorted(range(128), key=lambda at: groups[at]) if reordered else order is None
    for damage in (lambda old: old // 2, lambda old: old + 1, lambda old: old - 1):
        with pytest.raises(InvalidRequest, match=f"g_idx of {UP} does not make groups"):
            assemble(edited(variant, {f"{UP}.{part}": damage}))[f"{UP}.weight"].read_codes(0, 1)


def test_a_zero_point_of_0_survives_gptqs_first_format():
    assert (assemble(CHECKPOINTS / "gptqmodel-rows")[f"{UP}.weight"].read_codes(0, 96).zeros[2::5] == 0).all()


@pytest.mark.parametrize(
    ("label", "raised", "right"), [("gptq_v2", 0, "gptq"), ("gptq", 0x11111111, "gptq_v2")]
)
def test_the_wrong_version_of_gptq_is_noticed(edited, label, raised, right):
    changes = {f"{UP}.qzeros": lambda old: old + raised}
    folder = edited("gptq", changes, format=label, checkpoint_format=label)
    with pytest.raises(InvalidRequest, match=f'Set checkpoint_format to "{right}"'):
        assemble(folder)[f"{UP}.weight"].read()


@pytest.mark.parametrize("variant", ["ct-fp8-tensor-phi3", "ct-fp8-channel"])
def test_fp8_may_name_its_scale_weight_scale(edited, variant):
    scalars = {k: v.reshape(()) for k, v in saved(variant).items() if v.shape == (1,)}
    others = dict.fromkeys(("config_groups", "format", "version", "quantization_status"))
    assert_reads_as(
        edited(variant, scalars, quant_method="fp8", activation_scheme="static", **others), variant
    )


@pytest.mark.parametrize("halves", [1, 2])
def test_stacked_experts_may_have_one_scale_for_each_matrix(edited, halves):
    tensors, experts = saved("fp8-experts"), f"{LAYER}.mlp.experts.gate_up_proj"
    changes = {name: scales[..., :1, :1].clone() for name, scales in tensors.items() if "scale" in name}
    changes[f"{experts}_scale_inv"] = scales = torch.arange(1.0, 1 + 3 * halves).view(3, halves, 1)
    changes[f"{experts}_activation_scale"] = torch.ones(3)
    found = assemble(edited("fp8-experts", changes, weight_block_size=None))[experts]
    assert torch.equal(found.read(), tensors[experts].float() * scales.repeat_interleave(64 // halves, 1))


def test_each_stacked_expert_starts_a_block(edited):
    down = f"{LAYER}.mlp.experts.down_proj"
    shorter = {down: lambda old: old[:, :120]}  # seven blocks and a half
    expected = makers_weights("fp8-experts")[down][:, :120]
    assert torch.equal(assemble(edited("fp8-experts", shorter))[down].read(), expected)


def test_what_early_compressed_tensors_left_in_a_checkpoint_is_understood(edited):
    zeros = assemble(CHECKPOINTS / "ct-int4-channel")[f"{UP}.weight"].read_codes(0, 96).zeros
    unpacked = {f"{UP}.weight_zero_point": (zeros - 8).to(torch.int8)}
    assert_reads_as(edited("ct-int4-channel", unpacked), "ct-int4-channel")
    assert_reads_as(edited("ct-int4", {f"{UP}.weight_g_idx": torch.full((128,), -1)}), "ct-int4")
    zeros = {f"{UP}.weight_zero_point": torch.zeros(96, 1).to(FP8)}
    assert_reads_as(edited("ct-fp8-channel", zeros), "ct-fp8-channel")


def test_each_module_is_judged_by_its_own_tensors(edited):
    def module(variant, name):
        return {key: value for key, value in saved(variant).items() if key.startswith(name)}

    gate = f"{LAYER}.mlp.gate_proj"
    changes = dict.fromkeys(module("ct-int4", (UP, gate))) | module("ct-fp8-channel", UP)
    changes[f"{gate}.weight"] = plain = torch.randn(96, 128)
    groups = {
        "few": {"targets": ["re:.*up_proj"], "weights": FLOAT8 | {"strategy": "channel"}},
        "most": {"targets": ["Linear"], "weights": INT4 | {"group_size": 32}},
    }
    assembled = assemble(folder := edited("ct-int4", changes, format="mixed-precision", config_groups=groups))
    assert recognise("it", read_json(folder / "config.json")).scheme == QuantScheme(4, 32)
    assert torch.equal(assembled[f"{gate}.weight"].read(), plain)
    for name, variant in ((f"{UP}.weight", "ct-fp8-channel"), (f"{LAYER}.mlp.down_proj.weight", "ct-int4")):
        assert torch.equal(assembled[name].read(), makers_weights(variant)[name])


def test_modules_that_never_run_and_stray_integers_are_dropped(edited):
    modules = (
        "model.visual.blocks.0.qkv",
        "vision_tower.encoder.layers.0.fc",
        "mtp.layers.0.fc",
        "model.layers.1.fc",
    )
    changes = {f"{module}.qweight": torch.ones(3, 5, dtype=torch.int8) for module in modules}
    changes |= {f"{LAYER}.self_attn.mask": torch.ones(4, dtype=torch.uint8), "steps": torch.tensor(3)}
    assert_reads_as(edited("awq", changes, dynamic={"+:.*visual.*": {"bits": 8}}), "awq")


def test_a_multimodal_checkpoints_text_model_is_folded():
    stored = list_tensors(ModelSource(str(CHECKPOINTS / "awq")))
    config = {"text_config": read_json(CHECKPOINTS / "awq" / "config.json")}
    for prefix in ("model.language_model.", "language_model.model."):
        assembled = recognise("it", config).assemble(
            {k.replace("model.", prefix): v for k, v in stored.items()}
        )
        assert torch.equal(
            assembled[f"{prefix}layers.0.mlp.up_proj.weight"].read(), makers_weights("awq")[f"{UP}.weight"]
        )


@pytest.mark.parametrize(
    ("variant", "part", "change", "words"),
    [
        ("awq", "qzeros", None, "no qzeros"),
        ("awq", "qweight", None, "no qweight"),
        ("awq", "qweight", lambda old: old.view(torch.int16), "qweight as torch.int16"),
        ("awq", "qweight", lambda old: old.view(96, 16), "qzeros of the shape"),  # as GEMV has it
        ("awq", "scales", lambda old: old[:, :88], "fitting config.json in no way"),
        ("awq", "g_idx", torch.zeros(128, dtype=torch.int32), "g_idx beside its codes"),
        ("awq", "weight", torch.ones(96, 128), "weight beside its codes"),
        ("gptq", "qweight", lambda old: old.repeat(2, 1), "in no way"),  # as 8 bits have it
        ("gptq", "qweight", lambda old: old[:0], "qweight of the shape"),
        ("gptq", "scales", lambda old: old.view(torch.int16), "scales as torch.int16"),
        ("gptq", "g_idx", lambda old: old[:64], "g_idx of the shape"),
        ("gptq", "bias", lambda old: old.int(), "bias as torch.int32"),
        ("gptq-act-order", "g_idx", None, "no g_idx"),
        ("ct-int4", "weight_scale", None, "no weight_scale"),
        ("ct-int4", "weight_scale", lambda old: old[:, :2], "in no way"),
        ("ct-int4", "weight_packed", lambda old: old.view(torch.uint8), "weight_packed as torch.uint8"),
        ("ct-int4", "weight_global_scale", torch.ones(1), "weight_global_scale beside"),
        ("ct-nvfp4-mixed", "weight_global_scale", None, "no weight_global_scale"),
        ("ct-nvfp4-mixed", "weight_scale", lambda old: old[:, :4], "weight_scale of the shape"),
        ("ct-nvfp4-mixed", "weight_packed", lambda old: old.view(torch.int32), "packed as torch.int32"),
        ("modelopt-nvfp4", "weight_scale", lambda old: old.view(torch.uint8), "weight_scale as torch.uint8"),
        ("modelopt-nvfp4", "weight_scale_2", torch.ones(2), "weight_scale_2 of the shape"),
        ("modelopt-nvfp4", "pre_quant_scale", torch.ones(128), "pre_quant_scale beside"),
        ("ct-int4-channel", "weight_zero_point", None, "no weight_zero_point"),
        ("ct-int4-channel", "weight_zero_point", lambda old: old.T, "weight_zero_point of the shape"),
        ("ct-int4-act-order", "weight_g_idx", None, "no weight_g_idx"),
        ("ct-fp8-channel", "weight", lambda old: old.view(torch.int8), "weight as torch.int8"),
        ("ct-fp8-channel", "weight", lambda old: old.bfloat16(), "weight as torch.bfloat16"),
        ("ct-fp8-channel", "weight_scale", None, "no weight_scale"),
        ("ct-fp8-channel", "weight_zero_point", torch.ones(96, 1).to(FP8), "FP8 with zero points"),
        ("fp8-block", "weight", lambda old: old.view(torch.float8_e5m2), "weight as torch.float8_e5m2"),
        ("fp8-block", "weight", lambda old: old.view(torch.float8_e4m3fnuz), "e4m3fnuz"),
        ("fp8-block", "weight_scale_inv", None, "no weight_scale_inv"),
        ("fp8-block", "weight_scale_inv", lambda old: old.view(torch.uint8), "as torch.uint8"),
        ("fp8-block", "weight_scale_inv", lambda old: old.view(4, 6), "in no way"),
        ("fp8-tensor", "weight_scale", torch.ones(1), "weight_scale_inv beside"),
    ],
)
def test_a_tensor_that_is_amiss_is_named(edited, variant, part, change, words):
    with pytest.raises(InvalidRequest, match=f"{UP} has .*{words}.*{REMEDY}"):
        assemble(edited(variant, {f"{UP}.{part}": change}))


def test_scales_that_fit_two_group_sizes_are_refused(edited):
    with pytest.raises(InvalidRequest, match="in more than one way"):
        assemble(edited("gptq", dynamic={"+:.*up_proj": {"group_size": 96}}))


@pytest.mark.parametrize("variant", ["awq", "gptq", "ct-int4", "fp8-block", "fp8-experts"])
def test_codes_without_a_quantization_config_are_never_weights(edited, variant):
    config = read_json((folder := edited(variant)) / "config.json")
    (folder / "quantize_config.json").write_text(json.dumps(config.pop("quantization_config")))
    (folder / "config.json").write_text(json.dumps(config))
    assert recognise("it", config) is None
    with pytest.raises(InvalidRequest, match=f"no quantization_config.*quantize_config.json.*{REMEDY}"):
        list_tensors(ModelSource(str(folder)))


def test_an_ordinary_checkpoints_integers_are_not_listed(tmp_path):
    tensors = {
        f"{UP}.weight": torch.ones(2, 2),
        f"{UP}.steps": torch.tensor(1),
        "position_ids": torch.arange(4),
    }
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"quantization_config": null}')
    assert list(list_tensors(ModelSource(str(tmp_path)))) == [f"{UP}.weight"]


@pytest.mark.parametrize(
    ("variant", "part", "change"),
    [
        ("modelopt-nvfp4", "weight_scale", lambda old: (-old.float()).to(FP8)),
        ("modelopt-nvfp4", "weight_scale_2", torch.tensor(math.nan)),
        ("ct-nvfp4-mixed", "weight_global_scale", torch.zeros(1)),
    ],
)
def test_nvfp4_scales_that_make_no_weights_are_refused(edited, variant, part, change):
    matrix = assemble(edited(variant, {f"{UP}.{part}": change}))[f"{UP}.weight"]
    with pytest.raises(InvalidRequest, match=f"{UP} has scales that are negative or not finite"):
        matrix.read()


def test_an_older_modelopt_checkpoint_needs_its_own_file(tmp_path):
    shutil.copytree(CHECKPOINTS / "modelopt-fp8", tmp_path, dirs_exist_ok=True)
    (tmp_path / "hf_quant_config.json").unlink()
    with pytest.raises(InvalidRequest, match=r"needs its hf_quant_config\.json"):
        list_tensors(ModelSource(str(tmp_path)))


@pytest.mark.parametrize(
    "variant", ["modelopt-fp8", "modelopt-nvfp4", "modelopt-mixed-experts", "ct-nvfp4-mixed"]
)
def test_only_a_checkpoint_that_is_wholly_fp8_can_be_widened(variant):
    config = ModelSource(str(CHECKPOINTS / variant)).read_config()
    assert (fp8_format(variant, config) is not None) == (variant == "modelopt-fp8")


def test_rows_of_an_unquantized_tensor(tmp_path):
    tensors = {"vector": torch.randn(9).half(), "matrix": torch.randn(9, 4), "stack": torch.randn(3, 3, 4)}
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    for name, stored in list_tensors(ModelSource(str(tmp_path))).items():
        expected = tensors[name].reshape(9, *tensors[name].shape[1:][-1:])[2:7]
        assert torch.equal(stored.rows(2, expected.shape).read(), expected)
