"""An encoder-decoder's first tokens, against transformers' `forced_bos_token_id` and `decoder_input_ids`."""

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from lazyengine import LLM, InvalidRequest, SamplingParams
from lazyengine.core.padded_scheduler import PaddedScheduler
from tests.support.fallback_models import PROMPTS, save

GREEDY = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True, logprobs=0)


def answers(llm, pairs, params=GREEDY):
    prompts = [{"encoder_prompt": source, "decoder_prompt": start} for source, start in pairs]
    return llm.generate(prompts, params, use_tqdm=False)


def expect(model, output, **options):
    ids = torch.tensor([output.prompt_token_ids])
    if "decoder_input_ids" in options:
        options["decoder_input_ids"] = torch.tensor([options["decoder_input_ids"]])
    result = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=6 + ("forced_bos_token_id" in options),
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    tokens = result.sequences[0, -6:]
    logprobs = torch.cat(result.logits[-6:]).log_softmax(-1)[range(6), tokens]
    assert output.outputs[0].token_ids == tokens.tolist()
    assert output.outputs[0].cumulative_logprob == pytest.approx(logprobs.sum().item(), abs=2e-4)


@pytest.mark.parametrize("family", ["bart", "fsmt"])
def test_each_prompt_of_an_interrupted_batch_starts_as_it_asks(family, tmp_path, monkeypatch):
    model = save(tmp_path, family, {"forced_bos_token_id": 9})
    plan, steps = PaddedScheduler.plan, iter(range(1000))

    def interrupted(self, budget=None):
        if next(steps) % 7 == 3:
            self._preempt_all(list(self.running)[:3])
        return plan(self, budget)

    monkeypatch.setattr(PaddedScheduler, "plan", interrupted)
    cases = [
        (40, {"forced_bos_token_id": 40}),
        (np.array([2, 41]), {"forced_bos_token_id": 41}),  # 2 is the start token
        (None, {"forced_bos_token_id": 9}),
        ([2], {"forced_bos_token_id": 9}),
    ]
    if family == "bart":  # of several ids, FSMT's own `generate` reads only the last
        cases.append(({"prompt_token_ids": (50, 60, 70)}, {"decoder_input_ids": [50, 60, 70]}))
    llm = LLM(tmp_path, skip_tokenizer_init=True)
    outputs = answers(llm, zip(PROMPTS, [start for start, _ in cases], strict=False))
    for output, prompt, (_, options) in zip(outputs, PROMPTS, cases, strict=False):
        assert output.prompt_token_ids == prompt
        expect(model, output, **options)


def test_text_gets_no_end_token_and_the_answer_continues_it(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained("google/flan-t5-small")
    tokenizer.add_special_tokens({"extra_special_tokens": ["fra_Latn"]})
    model = save(tmp_path, "t5", vocab_size=len(tokenizer))
    tokenizer.save_pretrained(tmp_path)
    llm = LLM(tmp_path)
    french, word = tokenizer.convert_tokens_to_ids(["fra_Latn", "▁Paris"])
    pairs = [("Name a city", "fra_Latn"), ("Name a city", "Paris")]
    in_french, continued = answers(llm, pairs)
    expect(model, in_french, forced_bos_token_id=french)
    expect(model, continued, decoder_input_ids=[word])
    outputs = answers(llm, pairs, SamplingParams(max_tokens=1, temperature=0, logit_bias={word: 100}))
    assert [output.outputs[0].text for output in outputs] == ["Paris", " Paris"]


def test_it_counts_towards_the_context_and_what_is_wrong_is_refused(tmp_path):
    save(tmp_path, "bart")
    llm = LLM(tmp_path, skip_tokenizer_init=True, max_model_len=12)
    (output,) = answers(llm, [([5] * 4, [6] * 5)])
    assert len(output.outputs[0].token_ids) == 3
    (output,) = answers(llm, [([5] * 20, [6] * 5)], SamplingParams(truncate_prompt_tokens=-1))
    assert len(output.prompt_token_ids) == 6
    for start in ([300], [-1], [6] * 11, 1.5, True, "text", {"prompt_token_ids": [5], "cache_salt": "a"}):
        with pytest.raises(InvalidRequest) as refusal:
            answers(llm, [([5], start)])
        assert refusal.value.field == "decoder_prompt"
    with pytest.raises(InvalidRequest, match="The prompt has 12 tokens"):
        answers(llm, [([5] * 6, [6] * 6)])
    with pytest.raises(InvalidRequest, match="Use encoder_prompt"):
        llm.generate({"prompt_token_ids": [5], "decoder_prompt": [6]})


def test_a_decoder_alone_refuses_it(tmp_path):
    save(tmp_path, "gpt2")
    with pytest.raises(InvalidRequest, match="this model is a decoder alone"):
        answers(LLM(tmp_path, skip_tokenizer_init=True), [([5], [6])])
