"""Draft heads at the published widths, in real graphs whose kernels overlap."""

import pytest

from lazyengine import LLM
from tests.support.accuracy import answer_of
from tests.support.draft_heads import add_mtp_head, assistant_config, draft_in_full, save_assistant
from tests.support.drafting import tally
from tests.support.gpu_subjects import VOCABULARY, build_subject, generate, rounded
from tests.support.published_shapes import shorten

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("weights_only")]
# A draft has its sample's noise, so many are accepted. Log-probabilities stay the model's own.
HOT = {"temperature": 6.0, "top_p": 1.0}
ASSISTANTS = {
    "gemma-4-12b": {"unified": True, "hidden_size": 1024, "intermediate_size": 8192},
    "gemma-4-e2b": {"centroids": 53, "hidden_size": 256, "intermediate_size": 2048},
}


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        ("qwen3.5-9b", None),
        ("qwen3.5-27b", "int4"),
        ("qwen3.5-27b", "nvfp4"),
        ("qwen3.5-35b-a3b", "fp8"),
        ("gemma-4-12b", None),
        ("gemma-4-e2b", None),
    ],
)
def test_a_head_is_as_accurate_as_transformers(name, preset, tmp_path, monkeypatch):
    subject, config = build_subject(name, tmp_path), "auto"
    if name.startswith("qwen"):
        add_mtp_head(tmp_path, subject.judge.models[1])
    else:
        config = {"model": tmp_path / "assistant"}
        settings = assistant_config(shorten(name, VOCABULARY), **ASSISTANTS[name])
        save_assistant(config["model"], settings | {"centroid_intermediate_top_k": 32})
    subject = subject if preset is None else rounded(subject, preset)
    draft_in_full(monkeypatch)
    options = {"skip_tokenizer_init": True, "lease": "inline", "quantization": preset}
    llm, tokens = LLM(tmp_path, speculative_config=config, **options), subject.tokens
    batch = [tokens[600 + 9 * i : 601 + 9 * i + i * 37 % 190] for i in range(14)]
    with llm.lease():
        for label, prompts, lengths, settings in (
            ("batch", batch, range(10, 80, 5), {"frequency_penalty": 1.0}),
            ("alone", [tokens[:500]], [150], {}),
        ):
            outputs = generate(llm, prompts, lengths, **HOT, **settings)
            assert min(tally(outputs[0])) > 10
            subject.judge.check(label, map(answer_of, outputs))
        assert llm._client.leases.worker()._device.launcher.compiled == 0
    (later,) = generate(llm, [answer_of(outputs[0])[0]], [40], **HOT)
    subject.judge.check("restored blocks", [answer_of(later)])
    assert later.num_cached_tokens >= 640 and all(tally(later))
    llm.close()
