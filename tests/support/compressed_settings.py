"""Settings as compressed-tensors writes them in a config.json."""

INT4, FLOAT8 = {"type": "int", "num_bits": 4, "group_size": 128}, {"type": "float", "num_bits": 8}
FLOAT4 = {"type": "float", "num_bits": 4, "group_size": 16, "strategy": "tensor_group"}


def compressed(weights, layout="pack-quantized", inputs=None, **more):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups, **more}
