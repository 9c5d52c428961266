"""The kernels that know of drafts, alone and in the engine."""

import torch

from lazyengine import LLM, SamplingParams
from lazyengine_kernels.sampling.count_accepted import DraftRows
from lazyengine_kernels.sampling.sample import SampleBatch
from tests.support.drafting import NGRAM, guess_from, tally
from tests.support.launches import foreseen, interpret, interpreted
from tests.support.tiny import oracle_logprobs, random_tokens, save_tiny

# Three sequences: with a wrong third draft, with none, and with one that is right.
SLOTS, NUMBERS = [2, 2, 2, 2, 2, 0, 1, 1], [0, 1, 2, 3, 4, 0, 0, 1]
TOKENS, SAMPLED = [9, 5, 5, 6, 2099, 4, 3, 8], [5, 5, 7, 2099, 1, 3, 8, 2099]


def test_a_row_is_penalised_for_the_drafts_up_to_its_own(bench):
    logits, drafts = torch.zeros(8, 2100, device=bench.device), DraftRows(*bench.tensor([TOKENS, NUMBERS]))
    history = torch.zeros(3, 3, 2100, dtype=torch.int32, device=bench.device)
    settings = bench.tensor([[1, 1, 0.5, 1]] * 8, torch.float64)
    five, six = {5: -2.5}, {5: -2.5, 6: -1.5}
    for ops in (bench.kernels, bench.reference):
        out = torch.empty_like(logits)
        ops.penalties(out, logits, history, bench.tensor(SLOTS), bench.tensor([0] * 8), settings, drafts)
        rows = [{token: value for token, value in enumerate(row) if value} for row in out.tolist()]
        assert rows == [{}, {5: -1.5}, five, six, six | {2099: -1.5}, {}, {}, {8: -1.5}]


def test_a_history_counts_only_accepted_samples(bench):
    logits, zeros = torch.nn.functional.one_hot(bench.tensor(SAMPLED), 2100).float(), bench.tensor([0] * 8)
    greedy, drafts = (
        bench.tensor([[0, 0, 1, 0]] * 8, torch.float64),
        DraftRows(*bench.tensor([TOKENS, NUMBERS])),
    )
    batch = SampleBatch(greedy, zeros, zeros, bench.tensor(SLOTS), False, False, drafts)
    for ops in (bench.kernels, bench.reference):
        history, out = torch.zeros(3, 3, 2100, dtype=torch.int32, device=bench.device), zeros.clone()
        ops.sample(out, logits, batch, zeros.clone(), history)
        counts = [{token: n for token, n in enumerate(row) if n} for row in history.flatten(1).tolist()]
        assert (out.tolist(), counts) == (SAMPLED, [{3: 2}, {8: 2, 2099: 2}, {5: 4, 7: 2}])


@interpreted
def test_padded_steps_with_drafts_match_transformers_and_were_foreseen(tmp_path, monkeypatch):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
    model = save_tiny(tmp_path, "mistral", sliding_window=20, **heads)
    prompts = [random_tokens(count, seed=count) for count in (59, 2)]
    params = [
        SamplingParams(max_tokens=17, seed=1, logprobs=0),
        SamplingParams(
            max_tokens=7, temperature=0, logit_bias={7: 20, 8: 20}, frequency_penalty=2, logprobs=0
        ),
    ]
    expected = LLM(tmp_path, skip_tokenizer_init=True).generate(prompts, params)
    guess_from(monkeypatch, expected, wrong_every=5)
    launched = interpret(monkeypatch)
    llm = LLM(tmp_path, skip_tokenizer_init=True, speculative_config=NGRAM, max_num_seqs=2)
    for prompt, output, plain in zip(prompts, llm.generate(prompts, params), expected, strict=True):
        completion = output.outputs[0]
        assert completion.token_ids == plain.outputs[0].token_ids and all(tally(output))
        exact = oracle_logprobs(model, prompt + completion.token_ids)[len(prompt) - 1 :]
        for token, scores, row in zip(completion.token_ids, completion.logprobs, exact, strict=False):
            assert abs(scores[token].logprob - row[token]) < 1e-4
    assert "_count_accepted" in {variant.kernel.fn.__name__ for variant in launched}
    assert {dict(variant.constants).get("TOKENS") for variant in launched} == {None, 1, 5}
    assert launched <= foreseen(llm)
