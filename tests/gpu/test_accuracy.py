import pytest
import torch

from lazyengine import LLM
from tests.support.accuracy import answer_of
from tests.support.gpu_subjects import check_every_path, generate

pytestmark = pytest.mark.gpu
SUBJECTS = ["llama-8b", "llama-1b", "mistral", "qwen2", "qwen3", "smollm2"]


@pytest.mark.parametrize("subject", SUBJECTS, indirect=True)
def test_bf16_is_as_accurate_as_transformers(subject):
    check_every_path(subject)


@pytest.mark.parametrize("subject", ["llama-8b", "qwen2", "smollm2"], indirect=True)
def test_with_the_tiles_of_sm_120(subject, monkeypatch):
    monkeypatch.setenv("LAZYENGINE_KERNELS", "portable")
    check_every_path(subject)


@pytest.mark.parametrize("subject", ["smollm2"], indirect=True)
@pytest.mark.parametrize(
    ("variable", "value", "options"),
    [("LAZYENGINE_KERNELS", "torch", {}), ("LAZYENGINE_HUGE_PAGES", "0", {"enforce_eager": True})],
)
def test_the_slower_paths(subject, monkeypatch, variable, value, options):
    monkeypatch.setenv(variable, value)
    llm = LLM(subject.folder, skip_tokenizer_init=True, lease="inline", **options)
    outputs = generate(llm, [subject.tokens[:300], subject.tokens[300:350]], [40, 60], presence_penalty=0.5)
    subject.judge.check(f"{variable}={value}", map(answer_of, outputs))
    llm.close()


@pytest.mark.parametrize("subject", ["smollm2"], indirect=True)
def test_another_gpu_than_expected_compiles_in_the_lease(subject, monkeypatch, caplog):
    monkeypatch.setattr(
        "lazyengine.llm.expected_capability",
        lambda: 86 if torch.cuda.get_device_capability() != (8, 6) else 80,
    )
    llm = LLM(subject.folder, skip_tokenizer_init=True, lease="inline")
    subject.judge.check("recompiled", map(answer_of, generate(llm, [subject.tokens[:300]], [40])))
    assert "Compiling again" in caplog.text
    llm.close()


@pytest.mark.parametrize("subject", ["smollm2"], indirect=True)
def test_a_card_before_sm_80_runs_torch_ops_in_fp16(subject, monkeypatch, caplog):
    monkeypatch.setattr("lazyengine.llm.expected_capability", lambda: 75)
    llm = LLM(subject.folder, skip_tokenizer_init=True, lease="inline")
    for prompts in ([subject.tokens[:700]], [subject.tokens[:300], subject.tokens[800:850]]):
        outputs = generate(llm, prompts, [40] * len(prompts))
        subject.judge.check("sm_75", map(answer_of, outputs))
    assert llm._client.config.dtype == torch.float16 and outputs[0].leases[0].gpu_bytes
    assert caplog.text.count("plain torch ops") == 1
    llm.close()


@pytest.mark.parametrize("subject", ["smollm2"], indirect=True)
def test_leaving_a_lease_frees_all_gpu_memory(subject):
    llm = LLM(subject.folder, skip_tokenizer_init=True, lease="inline")
    torch.cuda.empty_cache()
    before = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    with llm.lease():
        (output,) = generate(llm, [subject.tokens[:300]], [10])
        assert torch.cuda.memory_allocated() - before[0] == pytest.approx(
            output.leases[0].gpu_bytes, rel=0.02
        )
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == before
    llm.close()
