"""Drafts in real graphs, whose kernels overlap."""

from collections import Counter

import pytest

from lazyengine import LLM
from lazyengine.core import speculation
from lazyengine.core.speculation import LONG_MATCH, PromptLookup
from tests.support.accuracy import answer_of
from tests.support.drafting import NGRAM, guess_from, tally
from tests.support.gpu_subjects import afresh, generate, rounded

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("weights_only")]
# In bf16 a step of several rows rounds otherwise than one of a single row. At this temperature the seed alone
# decides the answer, so drafts taken from an earlier one still fit. Log-probabilities stay the model's own.
FORETOLD = {"temperature": 1e9, "top_p": 1.0}


@pytest.mark.parametrize(
    ("subject", "preset"),
    [("llama-1b", None), ("qwen2", None), ("smollm2", None), ("llama-8b", "int4"), ("smollm2", "fp8")],
    indirect=["subject"],
)
def test_drafts_are_as_accurate_as_transformers(subject, preset, monkeypatch):
    subject = subject if preset is None else rounded(afresh(subject), preset)
    options = {"speculative_config": NGRAM, "quantization": preset}
    llm = LLM(subject.folder, skip_tokenizer_init=True, lease="inline", **options)
    tokens = subject.tokens
    batch = [tokens[600 + 9 * i : 601 + 9 * i + i * 37 % 190] for i in range(14)]
    with llm.lease():
        for label, prompts, lengths, long_match, wrong_every in (
            ("alone", [tokens[:500]], [150], LONG_MATCH, 7),
            ("ahead of the host", [tokens[:400]], [150], 0, 23),
            ("batch", batch, range(10, 80, 5), LONG_MATCH, 7),
        ):
            monkeypatch.setattr(speculation, "LONG_MATCH", long_match)
            monkeypatch.setattr(PromptLookup, "propose", lambda *arguments: [])
            expected = generate(llm, prompts, lengths, **FORETOLD)
            guess_from(monkeypatch, expected, wrong_every)
            llm.reset_prefix_cache()
            outputs = generate(llm, prompts, lengths, **FORETOLD)
            assert [o.outputs[0].token_ids for o in outputs] == [o.outputs[0].token_ids for o in expected]
            assert min(tally(outputs[0])) > 10
            subject.judge.check(label, map(answer_of, outputs))
        assert (
            llm._client.config.capability is None
            or llm._client.leases.worker()._device.launcher.compiled == 0
        )
    (later,) = generate(llm, [answer_of(outputs[-1])[0]], [40], **FORETOLD)
    subject.judge.check("restored blocks", [answer_of(later)])
    assert later.num_cached_tokens == len(later.prompt_token_ids) - 1
    llm.close()


@pytest.mark.parametrize("subject", ["smollm2"], indirect=True)
def test_penalties_count_each_accepted_draft_once(subject, monkeypatch):
    """With the real lookup, on three tokens that take turns, since each falls behind when it is sampled."""
    propose = PromptLookup.propose

    def spoil(self, tokens, count):
        proposals = enumerate(propose(self, tokens, count), len(tokens))
        return [each._replace(token=303) if at % 11 == 0 else each for at, each in proposals]

    monkeypatch.setattr(PromptLookup, "propose", spoil)
    llm = LLM(subject.folder, skip_tokenizer_init=True, lease="inline", speculative_config=NGRAM)
    settings = {"logit_bias": dict.fromkeys((300, 301, 302), 100), "frequency_penalty": 2}
    with llm.lease():
        (output,) = generate(llm, [subject.tokens[:100]], [90], temperature=0, **settings)
        engine = llm._client.leases.worker()._loop.engine
        counts = (engine.runner.sampler.penalty_memory()[0][0, 0].cpu() // 2).tolist()
        assert engine.device.launcher is None or engine.device.launcher.compiled == 0
    llm.close()
    assert all(tally(output))
    assert {token: n for token, n in enumerate(counts) if n} == Counter(output.outputs[0].token_ids)
