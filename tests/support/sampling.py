"""Prompts and settings for tests of sampling, and what transformers' model answers to them."""

from collections import Counter

import torch

from tests.support.tiny import random_tokens

PROMPT = random_tokens(70)
TEXT = "The quick brown fox"
FILTERS = [
    {"temperature": 0.5},
    {"top_k": 5},
    {"top_p": 0.4},
    {"min_p": 0.03},
    {"temperature": 1.5, "min_p": 0.05, "top_k": 30, "top_p": 0.7},
]


def greedy(model, prompt=PROMPT, count=30, **settings):
    tokens = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=count, **settings)
    return tokens[0, len(prompt) :].tolist()


@torch.inference_mode()
def penalised(model, count, repetition_penalty=1, presence_penalty=0, frequency_penalty=0, logit_bias=()):
    answer = []
    for _ in range(count):
        logits = model(torch.tensor([PROMPT + answer])).logits[0, -1].tolist()
        for token in logit_bias:
            logits[token] += logit_bias[token]
        for token in {*PROMPT, *answer}:
            logits[token] *= repetition_penalty ** (-1 if logits[token] > 0 else 1)
        for token, times in Counter(answer).items():
            logits[token] -= presence_penalty + times * frequency_penalty
        answer.append(logits.index(max(logits)))
    return answer
