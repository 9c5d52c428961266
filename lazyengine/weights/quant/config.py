"""Tells from config.json how a checkpoint is quantised, before any weight is downloaded.

A setting that is not known here may change what the tensors mean, so it is refused unless it is off.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from lazyengine.errors import InvalidRequest
from lazyengine.validation import brief
from lazyengine.weights.checkpoint import quantization_settings
from lazyengine.weights.quant.assemble import NVFP4_SCHEME, CheckpointFormat, CheckpointScheme, refusal
from lazyengine.weights.quant.qweight import GRAIN


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These say which modules were quantised, which the tensors show anyway, or who did it.
_DESCRIPTIVE = _words(
    """quant_method ignore ignored_layers modules_to_not_convert modules_to_convert lm_head targets provider
    block_name_to_quantize modules_in_block_to_quantize to_quant_block_names quant_block_list meta
    model_name_or_path model_file_base_name name_or_path autoround_version model_free"""
)
# How the codes were searched for, and which kernels their makers would run.
_SEARCH = _words(
    """act_group_aware amp batch_size cache_block_outputs damp_auto_increment damp_percent dataset
    disable_exllama do_fuse enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input exllama_config
    fuse_max_seq_len gradient_accumulate_steps hyb_act iters low_gpu_mem_usage lr max_input_length minmax_lr
    model_seqlen module_name_preceding_first_block modules_to_fuse mse n_samples nsamples pack_impl
    pad_token_id scale_dtype seqlen static_groups tokenizer train_bs true_sequential use_cuda_fp16
    use_exllama use_quant_input act_data_type act_dynamic act_group_size act_sym"""
)
_FP8 = _words(
    """activation_scheme act_per_tensor weight_per_tensor dequantize kv_cache_scheme kv_cache_quant_algo
    is_checkpoint_fp8_serialized"""
)
_COMPRESSED = _words("version quantization_status global_compression_ratio kv_cache_scheme")
# ModelOpt repeats its quant_algo in config_groups, for readers of compressed-tensors.
_MODELOPT = _words(
    """producer quant_library config_groups exclude_modules kv_cache_scheme kv_cache_quant_algo
    kv_cache_quantized_layers kv_cache_schema_version kv_cache_deployment_supported"""
)
_MODELOPT_SCHEMES = {"nvfp4": NVFP4_SCHEME, "w4a16_nvfp4": NVFP4_SCHEME, "fp8": CheckpointScheme(8, 0, 0)}
_OBSERVED = _words("observer observer_kwargs scale_dtype zp_dtype")
# What auto-round's own packing formats are to others.
_AUTO_ROUND = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:auto_awq": "gemm",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
}
# A name or a pattern for modules outside the text model. With "(?!" it may mean all the others.
_NEVER_RUN = re.compile(r"^(?!.*\(\?!).*(vision|visual|audio|multi_modal|mtp)")


class _Settings:
    """Hands out an object's settings checked, and notes which were asked for."""

    def __init__(self, name: str, method: str, values: object) -> None:
        self.name = name
        self.method = method
        if not isinstance(values, dict):
            raise self.refusal(f"the settings {brief(values)}")
        self.values: dict[str, Any] = values
        self._asked: set[str] = set()

    def get(self, *keys: str, default: Any = None) -> Any:
        """The setting that makers give any of these names."""
        self._asked.update(keys)
        given = {key: _lower(self.values[key]) for key in keys if self.values.get(key) is not None}
        first = next(iter(given.values()), default)
        if any(value != first for value in given.values()):
            raise self.refusal(" and ".join(f"{key}={brief(value)}" for key, value in given.items()))
        return first

    def one_of(self, keys: str, *allowed: Any, default: Any = None) -> Any:
        if (value := self.get(*keys.split(), default=default)) not in allowed:
            key = next((key for key in keys.split() if key in self.values), keys.split()[0])
            raise self.refusal(f"{key}={brief(value)}")
        return value

    def group(self, size: object) -> int:
        if size != -1 and (type(size) is not int or size <= 0 or size % GRAIN):
            raise self.refusal(f"groups of {brief(size)} columns, not a multiple of {GRAIN}")
        return size if isinstance(size, int) and size > 0 else 0

    def block(self, key: str) -> CheckpointScheme:
        size = self.get(key)
        sizes = [int(n) for n in size.split("x")] if re.fullmatch(r"\d+x\d+", str(size)) else size
        if not isinstance(sizes, list) or len(sizes) != 2 or not all(type(n) is int and n > 0 for n in sizes):
            raise self.refusal(f"{key}={brief(size)}")
        return CheckpointScheme(8, self.group(sizes[1]), sizes[0])

    def within(self, values: object) -> _Settings:
        return _Settings(self.name, self.method, values)

    def each(self, key: str) -> Iterator[tuple[str, Any]]:
        return iter(self.within(self.get(key) or {}).values.items())

    def finish(self, harmless: frozenset[str] = frozenset()) -> None:
        for key, value in self.values.items():
            if value and key not in self._asked | harmless | _DESCRIPTIVE:
                raise self.refusal(f"{key}={brief(value)}")

    def refusal(self, what: str) -> InvalidRequest:
        return refusal(self.name, f"has quantised weights ({self.method}) with {what}")


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def recognise(name: str, config: dict[str, Any]) -> CheckpointFormat | None:
    """How the model of this config.json is quantised, if it is. InvalidRequest if we cannot read it."""
    formats = [_read(name, values) for values in quantization_settings(config)]
    if len(set(formats)) > 1:
        raise refusal(name, "has quantised weights that its config.json describes in two ways")
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    layers = text.get("num_hidden_layers")
    return replace(formats[0], layers=layers if isinstance(layers, int) else math.inf) if formats else None


def _read(name: str, values: object) -> CheckpointFormat:
    settings = _Settings(name, method := quantization_method(values), values)
    if method in ("awq", "gptq", "auto-round"):
        return _integers(settings)
    if method == "fp8":
        return _fp8(settings)
    if method == "compressed-tensors":
        return _compressed(settings)
    if method == "modelopt":
        return _modelopt(settings)
    raise refusal(name, f"has quantised weights ({method})")


def quantization_method(values: object) -> str:
    if not isinstance(values, dict):
        return "of an unnamed kind"
    if method := values.get("quant_method"):
        return str(method).strip().lower().replace("compressed_tensors", "compressed-tensors")
    if values.get("load_in_4bit") or values.get("load_in_8bit"):
        return "bitsandbytes"
    if "quant_algo" in values:
        return "modelopt"
    is_mlx = {"bits", "group_size"} <= values.keys() and values.keys().isdisjoint({"desc_act", "zero_point"})
    return "MLX" if is_mlx else "with no quant_method"


def _integers(settings: _Settings) -> CheckpointFormat:
    if settings.method == "auto-round":
        layout = _AUTO_ROUND[settings.one_of("packing_format", *_AUTO_ROUND)]
    elif settings.method == "awq":
        layout = settings.one_of("version format checkpoint_format", "gemm", default="gemm")
    else:
        layout = settings.one_of("checkpoint_format format", "gptq", "gptq_v2", default="gptq")
    settings.one_of("method", settings.method, None)
    settings.one_of("pack_dtype", "int32", "torch.int32", None)
    if settings.get("backend") == "llm-awq":  # any other is only a choice of kernel
        raise settings.refusal("backend='llm-awq'")
    settings.get("zero_point")  # they are stored either way
    schemes = [usual := _integer_scheme(settings, CheckpointScheme(4, 128))]
    # GPTQModel and auto-round list the modules that differ. A "-:" marks those that were left alone.
    for pattern, values in [*settings.each("dynamic"), *settings.each("extra_config")]:
        if not pattern.startswith("-:") and not _NEVER_RUN.search(pattern):
            own = settings.within(values)
            if own.get("bits") not in (16, 32):
                schemes.append(_integer_scheme(own, usual))
                own.finish(_SEARCH)
    settings.finish(_SEARCH)
    method = "awq" if layout == "gemm" else "gptq"
    return CheckpointFormat(settings.name, method, tuple(dict.fromkeys(schemes)), lowered=layout == "gptq")


def _integer_scheme(settings: _Settings, usual: CheckpointScheme) -> CheckpointScheme:
    settings.one_of("bits w_bit", 4, None)
    settings.one_of("data_type", "int", "int_sym", "int_asym", None)
    settings.one_of("act_bits", 16, 32, None)
    return CheckpointScheme(
        4,
        settings.group(settings.get("group_size", "q_group_size", default=usual.columns or -1)),
        symmetric=settings.one_of("sym", True, False, default=usual.symmetric),
        reordered=settings.one_of("desc_act", True, False, default=usual.reordered),
    )


def _fp8(settings: _Settings) -> CheckpointFormat:
    # GPTQModel's FP8 has the same names for tensors, but divides by its scales.
    if settings.get("weight_scale_semantics") or settings.get("weight_scale_method"):
        raise settings.refusal("GPTQModel's inverted scales")
    settings.one_of("fmt format", "e4m3", "e4m3fn", "float8_e4m3fn", None)
    settings.one_of("scale_fmt", "float", "ue8m0", None)
    settings.one_of("expert_dtype", "fp8", None)
    blocked = settings.get("weight_block_size") is not None
    schemes = (
        (settings.block("weight_block_size"),)
        if blocked
        else (CheckpointScheme(8, 0, 0), CheckpointScheme(8, 0, 1))
    )
    settings.finish(_FP8)
    return CheckpointFormat(settings.name, "fp8", schemes)


def _modelopt(settings: _Settings) -> CheckpointFormat:
    if settings.get("quant_algo") == "mixed_precision":
        layers = settings.each("quantized_layers")
        schemes = {
            _modelopt_scheme(settings.within(own)) for name, own in layers if not _NEVER_RUN.search(name)
        }
        if not schemes:
            raise settings.refusal("no quantized_layers for the text model's weights")
        settings.finish(_MODELOPT | {"group_size"})
    else:
        schemes = {_modelopt_scheme(settings)}
    # Where NVFP4 is mixed with FP8 it has the MLPs, and so most of the weights.
    return CheckpointFormat(settings.name, "modelopt", tuple(sorted(schemes)))


def _modelopt_scheme(settings: _Settings) -> CheckpointScheme:
    scheme = _MODELOPT_SCHEMES[settings.one_of("quant_algo", *_MODELOPT_SCHEMES)]
    if scheme == NVFP4_SCHEME:
        settings.one_of("group_size", scheme.columns, None)
    settings.finish(_MODELOPT | {"group_size"})
    return scheme


def _compressed(settings: _Settings) -> CheckpointFormat:
    # Weights that are sparse but stored densely are weights like any other.
    if (sparse := settings.within(settings.get("sparsity_config") or {}).get("format")) not in (
        "dense",
        None,
    ):
        raise settings.refusal(f"sparsity in the format {brief(sparse)}")
    if any(settings.within(settings.get("transform_config") or {}).values.values()):
        raise settings.refusal("a transform_config, which rotates them")
    layout = settings.get("format")
    schemes = []
    for _, values in settings.each("config_groups"):
        group = settings.within(values)
        targets = group.values.get("targets")
        is_run = not isinstance(targets, list) or not all(_NEVER_RUN.search(str(each)) for each in targets)
        if group.get("weights") and (is_run or not targets):
            schemes.append((targets != ["Linear"], _compressed_scheme(group, layout)))
    if not schemes:
        raise settings.refusal("no config_groups for the text model's weights")
    settings.finish(_COMPRESSED)
    schemes.sort(key=lambda entry: entry[0])
    return CheckpointFormat(
        settings.name, "compressed-tensors", tuple(dict.fromkeys(each for _, each in schemes))
    )


def _compressed_scheme(group: _Settings, layout: object) -> CheckpointScheme:
    weights = group.within(group.get("weights"))
    inputs = group.within(group.get("input_activations") or {})
    kind = f"{weights.get('type', default='int')}{weights.get('num_bits', default=8)}"
    fed = inputs.values and f"{inputs.get('type', default='int')}{inputs.get('num_bits', default=8)}"
    layout = group.get("format", default=layout)
    is_int4 = kind == "int4" and not fed and layout in ("pack-quantized", "mixed-precision")
    is_fp8 = kind == "float8" and layout in ("float-quantized", "naive-quantized", "mixed-precision")
    is_nvfp4 = kind == "float4" and layout in ("nvfp4-pack-quantized", "mixed-precision")
    if not is_int4 and not ((is_fp8 or is_nvfp4) and (fed or kind) == kind):
        raise group.refusal(f"{kind} weights and {fed or '16-bit'} activations in the format {brief(layout)}")
    scheme = _compressed_nvfp4(weights) if is_nvfp4 else _compressed_grid(weights, is_int4)
    weights.finish(_OBSERVED)
    group.finish(frozenset({"output_activations"}))
    return scheme


def _compressed_nvfp4(weights: _Settings) -> CheckpointScheme:
    weights.one_of("group_size", NVFP4_SCHEME.columns)
    weights.one_of("strategy", "tensor_group")
    weights.one_of("actorder", None, False, "weight", "static")
    weights.one_of("symmetric", True, None)
    return NVFP4_SCHEME


def _compressed_grid(weights: _Settings, is_int4: bool) -> CheckpointScheme:
    """Which weights share a scale, in int4 or FP8."""
    size = weights.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    strategies = ("group", "channel") if is_int4 else ("group", "channel", "tensor", "block")
    strategy = weights.one_of("strategy", *strategies, default=implied)
    order = weights.one_of("actorder", None, False, True, "weight", "static", "group", "dynamic")
    symmetries = (True, False) if is_int4 else (True,)
    symmetric = weights.one_of("symmetric", *symmetries, default=True)
    if strategy == "block":
        return weights.block("block_structure")
    columns = weights.group(size) if strategy == "group" else 0
    reordered = is_int4 and order in (True, "group", "dynamic")
    return CheckpointScheme(4 if is_int4 else 8, columns, int(strategy != "tensor"), symmetric, reordered)
