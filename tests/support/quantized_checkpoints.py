"""Tiny checkpoints that each format's makers quantised (see make.py), and an oracle for each."""

import hashlib
import json
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from lazyengine.weights.checkpoint import ModelSource, list_tensors, read_json
from lazyengine.weights.quant.config import recognise
from lazyengine.weights.quant.qweight import QuantizedTensor

CHECKPOINTS = Path(__file__).parents[1] / "weights" / "checkpoints"
VARIANTS = sorted(config.parent.name for config in CHECKPOINTS.glob("*/config.json"))
VOCABULARY = 32


def digest(tensor):
    values = tensor.detach().float().contiguous() + 0.0  # which leaves one kind of zero
    return hashlib.sha256(f"{list(values.shape)}".encode() + values.numpy().tobytes()).hexdigest()[:16]


def assemble(folder):
    source = ModelSource(str(folder))
    return recognise(source.name, source.read_config()).assemble(list_tensors(source))


def makers_weights(variant):
    """In fp32. Our reader computes them, and digests show that they are the maker's bit for bit."""
    folder = CHECKPOINTS / variant
    assembled, saved, weights = assemble(folder), load_file(folder / "model.safetensors"), {}
    for name, expected in read_json(folder / "digests.json").items():
        tensor = assembled[name]
        weights[name] = tensor.read() if isinstance(tensor, QuantizedTensor) else saved[name].float()
        assert digest(weights[name]) == expected, f"{name} is not what the maker of {variant} reads"
    return weights


def oracle(variant):
    """The variant's folder, and transformers' model of its dequantised weights in fp32."""
    config = read_json(CHECKPOINTS / variant / "config.json")
    config.pop("quantization_config", None)
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        save_file(makers_weights(variant), Path(folder) / "model.safetensors")
        model, report = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
    assert not any(report.values()), report
    return CHECKPOINTS / variant, model.eval()
