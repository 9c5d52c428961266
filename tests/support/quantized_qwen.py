"""A tiny Qwen3.5 in FP8, in which DeltaNet's b and a and the shared expert are left as Qwen leaves them."""

import json
import re

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from tests.support.tiny import save_tiny
from tests.support.tiny_families import QWEN3_5_MOE

SCALE = 2.0**-8


def save_like_qwen(folder, hidden=64):
    sizes = {"hidden_size": hidden, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    # Every token takes every expert, so that no rounding can change a route.
    model = save_tiny(None, "qwen3_5_moe_text", **QWEN3_5_MOE | sizes | {"num_experts_per_tok": 5})
    tensors = model.state_dict()
    for name, weight in model.state_dict().items():
        if re.search(r"\.experts\.|in_proj_(qkv|z)\.", name):
            tensors[name] = (weight / SCALE).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.full((*weight.shape[:-2], 1, 1), SCALE)
            weight.copy_(tensors[name].float() * SCALE)
    model.save_pretrained(folder / "plain")
    save_file(tensors, folder / "model.safetensors")
    config = model.config.to_dict() | {"quantization_config": {"quant_method": "fp8"}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def dequantized(folder):
    return AutoModelForCausalLM.from_pretrained(folder / "plain", dtype=torch.float32).eval()
