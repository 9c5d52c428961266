"""Which format a config.json's quantisation settings name, and which are refused."""

import pytest

from lazyengine import InvalidRequest
from lazyengine.weights.quant.config import recognise
from lazyengine.weights.quant.qweight import NVFP4
from tests.support.compressed_settings import FLOAT4, FLOAT8, INT4, compressed

REMEDY = 'quantization="fp8" or "int4"'
AWQ, GPTQ = ({"quant_method": method, "bits": 4, "group_size": 128} for method in ("awq", "gptq"))
BLOCKS = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
    "weight_block_size": [128, 128],
}


def modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "producer": {"name": "modelopt"}, **more}


def mixed(**algorithms):
    return modelopt("MIXED_PRECISION", quantized_layers={k: {"quant_algo": v} for k, v in algorithms.items()})


@pytest.mark.parametrize(
    ("settings", "method", "scheme"),
    [
        (
            AWQ | {"version": "GEMM", "zero_point": True, "backend": "autoawq", "do_fuse": False},
            "awq",
            (4, 128),
        ),
        ({"quant_method": "AWQ", "w_bit": 4, "q_group_size": 64}, "awq", (4, 64)),
        (GPTQ | {"group_size": -1, "exllama_config": {"version": 1}, "use_exllama": True}, "gptq", (4, 0)),
        (
            GPTQ | {"dynamic": {"-:.*attn.*": {}}, "is_marlin_format": False, "a_new_one": None},
            "gptq",
            (4, 128),
        ),
        (BLOCKS | {"modules_to_not_convert": ["lm_head"]}, "fp8", (8, 128)),
        (
            {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]},
            "fp8",
            (8, 0),
        ),
        (compressed(INT4, sparsity_config={"format": "dense"}), "compressed-tensors", (4, 128)),
        (compressed(FLOAT8, "naive-quantized", quantization_status="frozen"), "compressed-tensors", (8, 0)),
        (compressed(FLOAT4, "nvfp4-pack-quantized"), "compressed-tensors", NVFP4),
        (modelopt("W4A16_NVFP4", group_size=16), "modelopt", NVFP4),
        (
            {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]},
            "modelopt",
            (8, 0),
        ),
        (mixed(q_proj="FP8", up_proj="NVFP4", visual="W4A16_AWQ"), "modelopt", NVFP4),
    ],
)
def test_settings_are_recognised_wherever_they_are(settings, method, scheme):
    config = {"quantization_config": settings}
    for each in (
        config,
        {"text_config": config},
        config | {"text_config": config},
        {"compression_config": settings},
    ):
        found = recognise("it", each)
        assert (found.method, found.scheme) == (method, scheme)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        *[
            ({"quant_method": method}, method)
            for method in (
                "bitsandbytes",
                "mxfp4",
                "exl2",
                "hqq",
                "torchao",
                "quanto",
                "modelopt",
                "fbgemm_fp8",
            )
        ],
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"quant_algo": "NVFP4_AWQ"}, "modelopt.*nvfp4_awq"),
        (modelopt("NVFP4", group_size=32), "group_size=32"),
        (modelopt("NVFP4", pre_quant_scale=True), "pre_quant_scale"),
        (mixed(q_proj="FP8", up_proj="MXFP4"), "mxfp4"),
        (mixed(), "no quantized_layers"),
        ({"bits": 4, "group_size": 64}, "MLX"),
        ({"bits": 4, "group_size": 64, "desc_act": True}, "no quant_method"),
        ("fp8", "the settings 'fp8'"),
        *[(GPTQ | {"bits": bits}, f"bits={bits}") for bits in (2, 3, 8)],
        *[(GPTQ | {"group_size": size}, "groups of") for size in (16, 48, 0, "128", [128])],
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        (GPTQ | {"checkpoint_format": "gptq", "format": "gptq_v2"}, "and format='gptq_v2'"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"adapter": {"name": "lora"}}, "adapter"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 8}}}, "bits=8"),
        (GPTQ | {"dynamic": {"+:(?!.*visual).*": {"bits": 8}}}, "bits=8"),
        (GPTQ | {"dynamic": ["down_proj"]}, "the settings"),
        (GPTQ | {"data_type": "mx_fp"}, "mx_fp"),
        (
            GPTQ | {"quant_method": "auto-round", "packing_format": "auto_round:llm_compressor"},
            "packing_format",
        ),
        (AWQ | {"version": "GEMV"}, "gemv"),
        (AWQ | {"version": "marlin"}, "marlin"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        (BLOCKS | {"fmt": "e5m2"}, "e5m2"),
        (BLOCKS | {"expert_dtype": "fp4"}, "fp4"),
        (BLOCKS | {"weight_block_size": [128]}, "weight_block_size"),
        (BLOCKS | {"weight_block_size": [16, 16]}, "groups of 16"),
        (BLOCKS | {"weight_scale_semantics": "inverse"}, "GPTQModel's inverted scales"),
        (compressed({"num_bits": 8}), "int8 weights"),
        (compressed({"num_bits": 8}, "int-quantized", {"num_bits": 8}), "int8 weights and int8 activations"),
        (compressed(INT4, inputs=FLOAT8), "int4 weights and float8 activations"),
        (compressed(INT4 | {"type": "float"}, "nvfp4-pack-quantized"), "group_size=128"),
        (compressed(FLOAT4 | {"group_size": 32}, "mxfp4-pack-quantized"), "mxfp4"),
        (compressed(FLOAT4 | {"symmetric": False}, "nvfp4-pack-quantized"), "symmetric=False"),
        (compressed(FLOAT8 | {"group_size": 32}, "mxfp8-quantized"), "mxfp8"),
        (compressed(FLOAT8 | {"symmetric": False}, "float-quantized"), "symmetric=False"),
        (compressed(INT4, "marlin-24"), "marlin-24"),
        (compressed(INT4, "dense"), "dense"),
        (compressed(INT4 | {"strategy": "tensor_group"}), "tensor_group"),
        (compressed(INT4 | {"dynamic": True}), "dynamic=True"),
        (compressed(INT4, sparsity_config={"format": "sparse-24-bitmask"}), "sparsity.*sparse-24-bitmask"),
        (compressed(INT4, transform_config={"config_groups": {"u": {"type": "hadamard"}}}), "rotates"),
        (compressed(None), "no config_groups"),
    ],
)
def test_any_other_format_is_named_with_what_to_use_instead(settings, words):
    for config in ({"quantization_config": settings}, {"text_config": {"quantization": settings}}):
        with pytest.raises(InvalidRequest, match=f"^it has quantised weights .*{words}.*{REMEDY}"):
            recognise("it", config)


def test_settings_that_disagree_are_refused():
    with pytest.raises(InvalidRequest, match="in two ways"):
        recognise("it", {"quantization_config": AWQ, "text_config": {"quantization_config": GPTQ}})
