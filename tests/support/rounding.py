"""A preset applied to transformers' own model, by the names of its tensors, as an oracle."""

import re

import torch

from lazyengine.weights.quant.qweight import GRAIN, NVFP4, QuantScheme
from lazyengine.weights.quant.rtn import quantize

TABLES = re.compile(r"(embed_tokens|lm_head)\.weight")
INPUTS = re.compile(r"self_attn\.([qkv]|qkv)_proj\.weight|linear_attn\.in_proj_")
OTHERS = re.compile(r"\.(o|out|gate|up|gate_up|down)_proj(\.weight)?$")


@torch.no_grad()
def round_weights(model, preset):
    for name, weight in model.named_parameters():
        if (inputs := weight.shape[-1]) % GRAIN or re.search("vision|visual", name):
            continue
        if preset == "nvfp4" and (INPUTS.search(name) or OTHERS.search(name)):
            scheme = NVFP4
        elif TABLES.search(name) or INPUTS.search(name) or (OTHERS.search(name) and preset == "fp8"):
            scheme = QuantScheme(8, inputs)
        elif OTHERS.search(name):
            scheme = QuantScheme(4, 32)
        else:
            continue
        rows = weight.to("cpu", torch.float32, copy=True).view(-1, inputs)
        weight.copy_(quantize(rows, scheme).weights(scheme.group).view(weight.shape))
    return model
