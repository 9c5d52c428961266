"""The accuracy bound: in bf16 we may be 1.5 times as far from transformers' fp32 as its own bf16 is."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from lazyengine.host.gpu import expected_capability
from tests.support.tiny import SMOLLM, exact, oracle_logprobs

SLICE_VOCABULARY = 8192
DEVICE = "cuda" if expected_capability() else "cpu"


class Judge:
    """Forces our tokens through transformers, and compares every log-probability that we reported."""

    def __init__(self, folder, auto=AutoModelForCausalLM):
        family = json.loads(Path(folder, "config.json").read_text())["model_type"]
        plainly = exact(family) | {"experts_implementation": "eager"}
        self.models = [
            auto.from_pretrained(folder, dtype=d, **plainly).to(DEVICE)
            for d in (torch.float32, torch.bfloat16)
        ]

    def check(self, label, answers, logprobs=oracle_logprobs):
        """An answer is (all its tokens, {position: {token: log-probability}})."""
        ours, theirs = [], []
        for tokens, reported in answers:
            single, rounded = (logprobs(model, tokens) for model in self.models)
            places = [(position - 1, token) for position, row in reported.items() for token in row]
            rows, columns = torch.tensor(places).T
            ours.append(
                torch.tensor([v for row in reported.values() for v in row.values()]) - single[rows, columns]
            )
            theirs.append(rounded[rows, columns] - single[rows, columns])
        ours, theirs = torch.cat(ours), torch.cat(theirs)
        typical, worst = ours.norm() / theirs.norm(), ours.abs().max() / theirs.abs().max()
        torch.cuda.empty_cache()  # other tests may share the GPU
        verdict = (
            f"{label}: {len(ours)} values, error over transformers' own: rms {typical:.2f}, max {worst:.2f} "
            f"(ours: median {ours.abs().median():.3g}, max {ours.abs().max():.3g} at {ours.abs().argmax()})"
        )
        print(verdict)
        assert typical <= 1.5 and worst <= 1.5, verdict


def answer_of(output):
    completion, start = output.outputs[0], len(output.prompt_token_ids)
    rows = [*enumerate(output.prompt_logprobs or []), *enumerate(completion.logprobs, start)]
    reported = {position: {token: s.logprob for token, s in row.items()} for position, row in rows if row}
    return output.prompt_token_ids + completion.token_ids, reported


def save_slice(folder):
    """Four layers and the commonest tokens of the real SmolLM2, 38 MB."""
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.bfloat16, num_hidden_layers=4)
    model.resize_token_embeddings(SLICE_VOCABULARY)
    model.save_pretrained(folder)


def prose_tokens():
    """Prompts for the slice, which are the same on every machine."""
    return json.loads(Path(__file__).with_name("prose.json").read_text())["tokens"]


if __name__ == "__main__":  # for a GPU machine that cannot reach the Hub: see LAZYENGINE_TEST_SLICE
    save_slice(sys.argv[1])
