"""Has each format's makers quantise, pack and dequantise a tiny model, and saves that under checkpoints/.

Each folder gets a digests.json of the fp32 weights that its maker's code reads back. Run it with a
maker's package on the path, once for each function at the end:

    python -m tests.weights.make autoawq

It last ran on a CPU with torch 2.13.0, transformers 5.27.1 and these, each installed without dependencies:

    autoawq               autoawq 0.2.9
    autogptq              auto-gptq 0.7.1
    gptqmodel             gptqmodel 7.7.0, which on two cores needs GPTQMODEL_CPU_WORKERS=2
    autoround             auto-round 0.16.1
    compressed            compressed-tensors 0.21.0
    compressed_reordered  compressed-tensors 0.12.2, since later versions have dropped g_idx
    compressed_nvfp4      compressed-tensors 0.21.0
    finegrained           transformers alone
    modelopt              nvidia-modelopt 0.49.0, with omegaconf and PuLP
"""

import importlib.util
import json
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.support.quantized_checkpoints import CHECKPOINTS, VOCABULARY, digest
from tests.support.tiny import save_tiny

SHAPE = {
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "vocab_size": VOCABULARY,
}
PHI3 = {"num_attention_heads": 4, "intermediate_size": 64}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def original(family="llama", dtype=torch.float16, **settings):
    """A model to quantise, and the folder that it is saved in."""
    model, folder = save_tiny(None, family, **SHAPE | settings).to(dtype), Path(tempfile.mkdtemp())
    model.save_pretrained(folder)
    return model, folder


def add_tokenizer(folder):
    words = models.WordLevel({str(token): token for token in range(VOCABULARY)}, unk_token="0")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), pad_token="0", eos_token="1")
    tokenizer.save_pretrained(folder)


def read(folder):
    (file,) = Path(folder).rglob("*.safetensors")
    return load_file(file), json.loads((file.parent / "config.json").read_text())


def linears(tensors):
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        module = name.removesuffix(".weight")
        weight, bias = tensors.pop(name), tensors.pop(f"{module}.bias", None)
        layer = torch.nn.Linear(*weight.shape[::-1], bias=bias is not None)
        layer.weight.data = weight
        if bias is not None:
            layer.bias.data = bias
        yield module, layer


def keep(variant, tensors, config, sign, dequantize):
    """``dequantize`` gets the tensors of each module that has one named ``sign``."""
    folder, plain = CHECKPOINTS / variant, dict(tensors)
    modules = [name.removesuffix(sign) for name in tensors if name.endswith(sign)]
    assert modules
    for module in modules:
        parts = {name.removeprefix(module): plain.pop(name) for name in tensors if name.startswith(module)}
        plain[module + "weight" * module.endswith(".")] = dequantize(parts)  # or it names the weight itself
        if "bias" in parts and parts["bias"].any():
            plain[module + "bias"] = parts["bias"]
    plain = {name: tensor for name, tensor in plain.items() if not name.endswith(("k_scale", "v_scale"))}
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    digests = {name: digest(tensor) for name, tensor in plain.items()}
    for file, content in (("config.json", config), ("digests.json", digests)):
        (folder / file).write_text(json.dumps(content, indent=1, sort_keys=True) + "\n")


def skip_init(package):
    """Its __init__ imports what transformers no longer has. Its layers and its quantiser do not."""
    sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))


def unpack_awq(parts):
    from awq.utils.packing_utils import dequantize_gemm

    group = len(parts["qweight"]) // len(parts["scales"])
    return dequantize_gemm(parts["qweight"], parts["qzeros"], parts["scales"].float(), 4, group).T


def through(layer, parts, columns):
    """The weights that a maker's layer multiplies by."""
    layer.load_state_dict({name: part for name, part in parts.items() if name != "bias"})
    return layer.float()(torch.eye(columns)).T


def sizes(parts):
    """The inputs and outputs of a GPTQ layer."""
    return 8 * len(parts["qweight"]), parts["qweight"].shape[1]


def autoawq():
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer

    for variant, family, settings, group in (
        ("awq", "qwen2", {}, 32),
        ("awq-phi3", "phi3", PHI3, 64),
        ("awq-experts", "qwen3_moe", EXPERTS, 32),
    ):
        tensors, config = read(original(family, **settings)[1])
        quantizer = SimpleNamespace(group_size=group, zero_point=True, w_bit=4)
        for module, layer in linears(tensors):
            layer.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(
                quantizer, layer.weight.data
            )
            packed = WQLinear_GEMM.from_linear(layer, 4, group, scales=scales.T, zeros=zeros.T)
            tensors |= packed.state_dict(prefix=f"{module}.")
        config["quantization_config"] = AwqConfig(q_group_size=group).to_transformers_dict()
        keep(variant, tensors, config, "qweight", unpack_awq)


def autogptq():
    skip_init("auto_gptq")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization import GPTQ
    from transformers import GPTQConfig

    # Groups of 64 leave down_proj a short one.
    for variant, family, settings, symmetric, reordered in (
        ("gptq", "llama", {}, True, False),
        ("gptq-act-order", "llama", {}, False, True),
        ("gptq-act-order-phi3", "phi3", PHI3, True, True),
    ):
        tensors, config = read(original(family, **settings)[1])
        inputs = {}
        for module, layer in linears(tensors):
            search, columns = GPTQ(layer), layer.in_features
            search.quantizer.configure(4, perchannel=True, sym=symmetric)
            # Layers that read the same activations come to the same order.
            source = module.translate(str.maketrans("kv", "qq")).replace(".up_", ".gate_")
            search.add_batch(inputs.setdefault(source, torch.randn(512, columns) * torch.rand(columns)), None)
            with mock.patch("torch.cuda.synchronize"):
                found = search.fasterquant(group_size=64, actorder=reordered)
            packed = QuantLinear(4, 64, columns, layer.out_features, True)  # it always asks for a bias
            packed.pack(layer, *found)
            tensors |= packed.state_dict(prefix=f"{module}.")
        written = GPTQConfig(4, group_size=64, sym=symmetric, desc_act=reordered)
        config["quantization_config"] = written.to_dict()

        def dequantize(parts):
            return through(QuantLinear(4, 64, *sizes(parts), False), parts, sizes(parts)[0])

        keep(variant, tensors, config, "qweight", dequantize)


def gptqmodel():
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module

    for variant, layout, group, reordered in (
        ("gptqmodel-rows", "gptq", -1, False),
        ("gptqmodel-v2", "gptq_v2", 32, True),
    ):
        model, folder = original()
        model.model.layers[0].mlp.up_proj.weight.data[2::5].abs_()  # for zero points of 0
        model.save_pretrained(folder)
        add_tokenizer(folder)
        settings = QuantizeConfig(
            bits=4,
            group_size=group,
            sym=False,
            desc_act=reordered,
            format=layout,
            act_group_aware=False,
            offload_to_disk=False,
        )
        model = GPTQModel.load(str(folder), settings)
        texts = torch.randint(VOCABULARY, (8, 64)).tolist()
        model.quantize([{"input_ids": t, "attention_mask": [1] * 64} for t in texts], backend=BACKEND.TORCH)
        model.save(out := tempfile.mkdtemp())

        def dequantize(parts, layout=layout, group=group, reordered=reordered):
            layer = TorchLinear(4, group, False, reordered, *sizes(parts))
            layer.load_state_dict(parts)
            if layout == "gptq":
                convert_gptq_v1_to_v2_format_module(layer, 4, torch.int32)
            return layer.float().dequantize_weight().T

        keep(variant, *read(out), "qweight", dequantize)


def autoround():
    from auto_round import AutoRound
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    for variant, layout, symmetric, maker in (
        ("auto-round", "auto_round", True, qlinear_torch_zp),
        ("auto-round-asymmetric", "auto_round", False, qlinear_torch),
        ("auto-round-gptq", "auto_gptq", True, qlinear_torch_zp),
        ("auto-round-awq", "auto_round", False, None),
    ):
        folder = original()[1]
        add_tokenizer(folder)
        own = {"model.layers.0.self_attn.o_proj": {"bits": 4, "group_size": 64}} if maker else {}
        # It packs asymmetric weights as AWQ does, unless it works from the files alone.
        rounding = {
            "iters": 0,
            "disable_opt_rtn": True,
            "disable_model_free": maker is not qlinear_torch,
            "enable_torch_compile": False,
        }
        AutoRound(
            str(folder), bits=4, group_size=32, sym=symmetric, layer_config=own, **rounding
        ).quantize_and_save(out := tempfile.mkdtemp(), format=layout)

        def dequantize(parts, maker=maker):
            group = sizes(parts)[0] // len(parts["scales"])
            layer = maker.QuantLinear(4, group, *sizes(parts), False)
            # Its layer mishandles a g_idx where outputs outnumber inputs. These say nothing anyway.
            plain = torch.arange(sizes(parts)[0]) // group
            assert (parts.pop("g_idx", plain) == plain).all()
            return through(layer, parts, sizes(parts)[0])

        keep(variant, *read(out), "qweight", dequantize if maker else unpack_awq)


def calibrated(model, weights, inputs=None, cache=None):
    """Gives a model compressed-tensors' scales, from the range of the weights that each one serves."""
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    settings = QuantizationConfig(config_groups={"group_0": group}, ignore=["lm_head"], kv_cache_scheme=cache)
    apply_quantization_config(model, settings)
    for name, value in model.named_parameters():
        if name.endswith(("input_scale", "k_scale", "v_scale")):
            value.data.fill_(0.25)
    for layer in (layer for layer in model.modules() if hasattr(layer, "weight_scale")):
        values, args = layer.weight.data, layer.quantization_scheme.weights
        if hasattr(layer, "weight_g_idx"):
            order = torch.randperm(values.shape[1], generator=torch.Generator().manual_seed(0))
            layer.weight_g_idx.data[order] = torch.arange(len(order), dtype=torch.int32) // args.group_size
            values = values[:, order]
        grid = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
        block = args.block_structure or (len(values) // grid[0], values.shape[1] // grid[1])
        high, low = (
            sign * torch.max_pool2d(sign * values.float()[None], block, ceil_mode=True)[0] for sign in (1, -1)
        )
        scales, zeros = calculate_qparams(low, high, args)
        layer.weight_scale.data.copy_(scales.view(layer.weight_scale.shape))
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.data.copy_(zeros.view(layer.weight_scale.shape))
        scheme = layer.quantization_scheme
    return scheme


def compress(model, folder):
    from compressed_tensors import ModelCompressor

    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return read(folder)


def compressed():
    from compressed_tensors.compressors import BaseCompressor

    int4, fp8 = {"type": "int", "num_bits": 4}, {"type": "float", "num_bits": 8}
    dynamic = fp8 | {"strategy": "token", "dynamic": True}
    for variant, shape, weights, *others in (
        ("ct-int4", {}, int4 | {"group_size": 32, "actorder": "weight"}),
        ("ct-int4-channel", {}, int4 | {"strategy": "channel", "symmetric": False}),
        ("ct-fp8-tensor-phi3", {"family": "phi3", **PHI3}, fp8, fp8, fp8),
        ("ct-fp8-channel", {}, fp8 | {"strategy": "channel"}, dynamic),
        ("ct-fp8-block", {}, fp8 | {"strategy": "block", "block_structure": [40, 64]}, dynamic),
    ):
        model, folder = original(dtype=torch.bfloat16, **shape)
        scheme = calibrated(model, weights, *others)
        layout = "pack-quantized" if weights["type"] == "int" else "float-quantized"

        def dequantize(parts, scheme=scheme, layout=layout):
            parts["weight_scale"] = parts["weight_scale"].float()
            return BaseCompressor.get_value_from_registry(layout).decompress(parts, scheme)["weight"]

        keep(variant, *compress(model, folder), "weight_scale", dequantize)


def compressed_reordered():
    from compressed_tensors.compressors import PackedQuantizationCompressor

    model, folder = original(dtype=torch.bfloat16)
    scheme = calibrated(model, {"num_bits": 4, "group_size": 32, "actorder": "group"})

    def dequantize(parts):
        parts["weight_scale"] = parts["weight_scale"].float()
        return PackedQuantizationCompressor().decompress_weight(parts, scheme.weights)

    keep("ct-int4-act-order", *compress(model, folder), "weight_scale", dequantize)


def compressed_nvfp4():
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import (
        QuantizationConfig,
        apply_quantization_config,
        preset_name_to_scheme,
    )
    from compressed_tensors.quantization.lifecycle.forward import dequantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    nvfp4 = preset_name_to_scheme("NVFP4", ["Linear"])
    fp8 = preset_name_to_scheme("FP8_DYNAMIC", ["re:.*self_attn.*_proj"])
    model, folder = original(dtype=torch.bfloat16)
    groups = {"group_0": fp8, "group_1": nvfp4}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for layer in (layer for layer in model.modules() if hasattr(layer, "weight_scale")):
        values, whole = layer.weight.float().view(*layer.weight_scale.shape, -1), None
        if hasattr(layer, "weight_global_scale"):
            whole = layer.weight_global_scale.copy_(generate_gparam(values.min(), values.max()))
            layer.input_global_scale.fill_(0.25)
        args = layer.quantization_scheme.weights
        layer.weight_scale.copy_(calculate_qparams(values.amin(2), values.amax(2), args, whole)[0])

    def read_back(parts):
        scales = parts["weight_scale"] = parts["weight_scale"].float()
        if (codes := parts.get("weight_packed")) is None:
            return BaseCompressor.get_value_from_registry("float-quantized").decompress(parts, fp8)["weight"]
        # The steps of its compressor, which would round to bf16.
        values = unpack_fp4_from_uint8(codes, len(codes), 2 * codes.shape[1], torch.float32)
        return dequantize(values, scales, args=nvfp4.weights, global_scale=parts["weight_global_scale"])

    keep("ct-nvfp4-mixed", *compress(model, folder), "weight_scale", read_back)


def modelopt():
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    def dequantize(parts):
        codes, scales = parts["weight"], parts["weight_scale"]
        if codes.dtype != torch.uint8:
            return FP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scales)
        held = NVFP4QTensor((len(codes), 2 * codes.shape[1]), torch.float32, codes)
        return held.dequantize(scale=scales, double_scale=parts["weight_scale_2"], block_sizes={-1: 16})

    # As in NVIDIA's Qwen3.6: attention in FP8, and the experts and the LM head in NVFP4.
    (nvfp4,) = (
        e["cfg"] for e in mtq.NVFP4_DEFAULT_CFG["quant_cfg"] if e["quantizer_name"] == "*weight_quantizer"
    )
    changes = [
        {"quantizer_name": "*self_attn*_proj.weight_quantizer", "cfg": {"num_bits": (4, 3), "axis": None}},
        {"quantizer_name": "*self_attn*_proj.input_quantizer", "cfg": {"num_bits": (4, 3), "axis": None}},
        {"quantizer_name": "*lm_head.weight_quantizer", "cfg": nvfp4, "enable": True},
    ]
    mixed = mtq.NVFP4_DEFAULT_CFG | {"quant_cfg": mtq.NVFP4_DEFAULT_CFG["quant_cfg"] + changes}
    for variant, shape, recipe in (
        ("modelopt-nvfp4", {}, mtq.NVFP4_DEFAULT_CFG),
        ("modelopt-mixed-experts", {"family": "qwen3_moe", **EXPERTS}, mixed),
        ("modelopt-fp8", {}, mtq.FP8_DEFAULT_CFG),
    ):
        model = original(dtype=torch.bfloat16, **shape)[0]
        mtq.quantize(model, recipe, lambda model: model(torch.randint(VOCABULARY, (4, 32))))
        export_hf_checkpoint(model, torch.bfloat16, export_dir=(out := Path(tempfile.mkdtemp())))
        tensors, config = read(out)
        if is_older := variant == "modelopt-fp8":  # which had the settings only in their own file
            del config["quantization_config"]
        keep(variant, tensors, config, "weight_scale", dequantize)
        if is_older:
            shutil.copy(out / "hf_quant_config.json", CHECKPOINTS / variant)


def finegrained():
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    def dequantize(parts):
        codes, scales = (parts[name] for name in sorted(parts))
        return Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)

    for variant, shape, settings in (
        ("fp8-block", {}, {"weight_block_size": (16, 32), "scale_fmt": "ue8m0"}),
        ("fp8-tensor", {}, {"weight_block_size": None}),
        ("fp8-experts", {"family": "qwen3_moe", **EXPERTS}, {"weight_block_size": (16, 32)}),
    ):
        # It asks for a GPU, which only its kernels need.
        with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
            model = AutoModelForCausalLM.from_pretrained(
                original(dtype=torch.bfloat16, **shape)[1],
                quantization_config=FineGrainedFP8Config(**settings),
            )
        model.save_pretrained(out := tempfile.mkdtemp(), save_original_format=False)  # experts stay stacked
        keep(variant, *read(out), "_scale_inv", dequantize)


if __name__ == "__main__":
    makers = (autoawq, autogptq, gptqmodel, autoround, compressed, compressed_reordered, finegrained)
    makers += (compressed_nvfp4, modelopt)
    with torch.no_grad():
        {maker.__name__: maker for maker in makers}[sys.argv[1]]()
