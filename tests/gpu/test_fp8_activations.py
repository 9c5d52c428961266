"""FP8 activations, held to the accuracy bound against transformers that rounds the same activations.

A small difference can tip a rounding, so both sides' errors are larger than with 16-bit activations.
"""

import pytest

from lazyengine import LLM
from tests.support.accuracy import answer_of
from tests.support.fp8_activations import rounding_the_first
from tests.support.gpu_subjects import afresh, generate, rounded

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("subject", "kernels"), [("llama-8b", ""), ("qwen3", "portable")], indirect=["subject"]
)
def test_large_steps(subject, kernels, monkeypatch):
    monkeypatch.setenv("LAZYENGINE_KERNELS", kernels)
    llm = LLM(subject.folder, skip_tokenizer_init=True, lease="inline", quantization="fp8")
    if not llm._client.config.fp8_activations:
        llm.close()
        pytest.skip("the GPU has no FP8")
    _, tokens, judge = rounded(afresh(subject), "fp8")
    with llm.lease():
        for start, length in ((0, 1100), (1100, 400)):
            outputs = generate(llm, [tokens[start : start + length]], [20], prompt_logprobs=3)
            judge.check(f"prefill of {length}", map(answer_of, outputs), rounding_the_first(length))
        # All end together, so every step is large. Graphs pad the first two batches.
        for count in (40, 100, 256):
            prompts = [tokens[2000 + 5 * i : 2005 + 5 * i] for i in range(count)]
            outputs = generate(llm, prompts, [12] * count)[:: count // 40]
            judge.check(f"{count} sequences", map(answer_of, outputs), rounding_the_first(5 + 12))
        assert (
            llm._client.config.capability is None
            or llm._client.leases.worker()._device.launcher.compiled == 0
        )
    llm.close()
