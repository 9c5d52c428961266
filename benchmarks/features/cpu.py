"""Decode speed of SmolLM2-135M on the CPU in fp32, beside `transformers.generate` in the same run.

python -m benchmarks.features.cpu
"""

import os
import time

import torch
from transformers import AutoModelForCausalLM

from benchmarks.support.records import Figures
from lazyengine import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = list(range(1000, 1128))
ANSWER = 96

os.environ["LAZYENGINE_DEVICE"] = "cpu"
llm = LLM(MODEL, dtype="float32", enable_prefix_caching=False)
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def ours(length: int) -> None:
    llm.generate(
        {"prompt_token_ids": PROMPT}, SamplingParams(temperature=0, max_tokens=length, ignore_eos=True)
    )


def theirs(length: int) -> None:
    model.generate(torch.tensor([PROMPT]), do_sample=False, min_new_tokens=length, max_new_tokens=length)


def rate(generate) -> float:
    times = []
    for length in (1, 1 + ANSWER):
        start = time.perf_counter()
        generate(length)
        times.append(time.perf_counter() - start)
    return ANSWER / (times[1] - times[0])


runs = [(rate(ours), rate(theirs)) for _ in range(4)][1:]
Figures(f"lazyengine {MODEL}").emit_median("rate", [run[0] for run in runs])
Figures(f"transformers {MODEL}").emit_median("rate", [run[1] for run in runs])
