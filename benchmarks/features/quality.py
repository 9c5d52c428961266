"""How much each quantisation raises the real SmolLM2-360M-Instruct's perplexity on a text, beside NF4.

python -m benchmarks.features.quality TEXT_FILE     it needs bitsandbytes, and runs on a CPU too

The text is scored in windows that are spread evenly over it. Ours go through the engine, in fp32. It fails
if a rise is over its target.
"""

import math
import sys
from pathlib import Path
from unittest.mock import patch

import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.support.records import Figures
from benchmarks.support.targets import Targets
from lazyengine import LLM, SamplingParams
from lazyengine.engine.config import EngineConfig

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
WINDOWS, LENGTH = 20, 1024


def ours(windows: list[list[int]], quantization: str) -> float:
    llm = LLM(MODEL, quantization=quantization, dtype="float32")
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    outputs = llm.generate([{"prompt_token_ids": tokens} for tokens in windows], params)
    rows = [
        row for out in outputs for row in zip(out.prompt_logprobs[1:], out.prompt_token_ids[1:], strict=True)
    ]
    return math.exp(-sum(row[token].logprob for row, token in rows) / len(rows))


@torch.inference_mode()
def theirs(windows: list[list[int]], nf4: bool) -> float:
    """As load_in_4bit does, NF4 leaves the embedding and the head alone."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for module in model.model.layers.modules():
        if nf4 and isinstance(module, torch.nn.Linear):
            module.weight.copy_(
                dequantize_4bit(*quantize_4bit(module.weight, blocksize=64, quant_type="nf4"))
            )
    losses = [model(ids, labels=ids).loss.item() for ids in torch.tensor(windows).split(1)]
    return math.exp(sum(losses) / len(losses))


if __name__ == "__main__":
    tokens = AutoTokenizer.from_pretrained(MODEL).encode(Path(sys.argv[1]).read_text(encoding="utf-8"))
    if (stride := len(tokens) // WINDOWS) < LENGTH:
        sys.exit(f"The text has {len(tokens):,} tokens, and needs {WINDOWS * LENGTH:,}.")
    windows = [tokens[at : at + LENGTH] for at in range(0, WINDOWS * stride, stride)]
    figures = Figures(f"perplexity {MODEL}")
    figures.emit("unquantized", plain := theirs(windows, nf4=False), tokens=WINDOWS * (LENGTH - 1))
    figures.emit("nf4_rise", nf4 := theirs(windows, nf4=True) / plain - 1)
    targets = Targets()
    for quantization, most in (("fp8", 0.02), ("int4", 1.2 * nf4), ("nvfp4", nf4)):
        rise = ours(windows, quantization) / plain - 1
        figures.emit(f"{quantization}_rise", rise)
        targets.check(f"{quantization}_rise", rise, most=most)
    with patch.object(EngineConfig, "fp8_activations", True):  # in fp32 their references run
        figures.emit("fp8_activations_rise", rise := ours(windows, "fp8") / plain - 1)
    targets.check("fp8_activations_rise", rise, most=0.025)
    targets.exit_if_missed()
