"""The real driver is made to refuse each optional feature, and the answer must not change."""

import itertools
from ctypes import byref

import pytest
import torch

from lazyengine import LLM
from lazyengine_kernels.runtime.driver import CudaError, Driver, LaunchConfig
from lazyengine_kernels.runtime.features import FEATURES
from tests.support.accuracy import answer_of
from tests.support.fake_driver import CARVE_OUT
from tests.support.gpu_subjects import VOCABULARY, generate

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("subject", ["llama-1b"], indirect=True)]


def refusal(function):
    return CudaError(function, "CUDA_ERROR_NOT_SUPPORTED")


def refuse_pdl(real, config, *arguments):
    """An empty grid makes the driver itself fail the launch, with whatever that does to a capture."""
    if config._obj.attribute_count:
        spoilt = LaunchConfig.from_buffer_copy(config._obj)
        spoilt.grid = (0, 0, 0)
        config = byref(spoilt)
    return real(config, *arguments)


def refuse_hint(real, function, attribute, value):
    return real(function, attribute, 1000 if attribute == CARVE_OUT else value)  # no percentage


def refuse_outright(real, *arguments):
    raise refusal(real.__name__)


def refuse_afterwards(real, *arguments):
    """A capture is over even if ending it fails."""
    real(*arguments)
    raise refusal(real.__name__)


REFUSALS = {
    "pdl": ("pdl", "cuLaunchKernelEx", refuse_pdl),
    "beginning a capture": ("graphs", "cuStreamBeginCapture_v2", refuse_outright),
    "ending a capture": ("graphs", "cuStreamEndCapture", refuse_afterwards),
    "instantiating": ("graphs", "cuGraphInstantiateWithFlags", refuse_outright),
    "replaying": ("graphs", "cuGraphLaunch", refuse_outright),
    "l1_hint": ("l1_hint", "cuFuncSetAttribute", refuse_hint),
    "page_locking": ("page_locking", "cuMemHostRegister_v2", refuse_outright),
}


def inject(monkeypatch, function, stand_in):
    """Gives a list that grows with each call that fails."""
    failures = []
    look_up = Driver.__getattr__

    def intercept(driver, name):
        real = look_up(driver, name)
        if name != function:
            return real

        def call(*arguments):
            try:
                return stand_in(real, *arguments)
            except CudaError as error:
                failures.append(error.name)
                raise

        setattr(driver, name, call)
        return call

    monkeypatch.setattr(Driver, "__getattr__", intercept)
    return failures


def two_cold_leases(subject, between=lambda: None):
    """Their answers, of which the second restores the first's blocks, and the features' report."""
    llm = LLM(subject.folder, skip_tokenizer_init=True, lease="inline")
    with llm.lease():
        (first,) = generate(llm, [subject.tokens[:300]], [100])
    between()
    with llm.lease():
        (second,) = generate(llm, [answer_of(first)[0] + subject.tokens[300:340]], [60])
    report = llm._client.leases.model.features.report()
    llm.close()
    assert second.num_cached_tokens == 399
    subject.judge.check("features", map(answer_of, [first, second]))
    return [
        (output.outputs[0].token_ids, output.outputs[0].cumulative_logprob) for output in (first, second)
    ], report


@pytest.fixture(scope="module")
def undisturbed(subject):
    answers, report = two_cold_leases(subject)
    assert report == dict.fromkeys(FEATURES, "worked") | ({} if has_pdl() else {"pdl": "unused"})
    return answers, report


def has_pdl():
    return torch.cuda.get_device_capability() >= (9, 0)


@pytest.mark.parametrize("case", REFUSALS)
def test_a_refused_feature_changes_no_answer(subject, undisturbed, monkeypatch, caplog, case):
    name, function, stand_in = REFUSALS[case]
    if name == "pdl" and not has_pdl():
        pytest.skip("PDL needs sm_90")
    failures = inject(monkeypatch, function, stand_in)
    answers, report = two_cold_leases(subject, between=failures.clear)
    assert report[name].startswith(f"refused: {function} failed")
    assert (answers, report | {name: "worked"}) == undisturbed
    assert failures == []
    assert caplog.text.count("The CUDA driver refused") == 1


def test_switching_features_off_changes_no_answer(subject, undisturbed, monkeypatch):
    """Graphs stay on, since a step without one is not padded to the same shape."""
    off = dict.fromkeys(("pdl", "l1_hint", "page_locking"), "off")
    monkeypatch.setenv("LAZYENGINE_DISABLE", ",".join(off))
    assert two_cold_leases(subject) == (undisturbed[0], off | {"graphs": "worked"})


def test_bans_hold_in_graphs_with_steps_in_flight(subject):
    llm = LLM(subject.folder, skip_tokenizer_init=True, lease="inline")
    prompt = subject.tokens[:20]
    (wide,) = generate(llm, [prompt], [100], allowed_token_ids=range(1000, VOCABULARY // 2), n=2)
    assert all(1000 <= token < VOCABULARY // 2 for answer in wide.outputs for token in answer.token_ids)
    few = [token for token in range(1000, 1040) if token not in prompt][:12]
    bans = {"allowed_token_ids": few, "no_repeat_ngram_size": 2, "bad_words": [few[:2]]}
    (narrow,) = generate(llm, [prompt], [20], **bans)
    llm.close()
    tokens = narrow.outputs[0].token_ids
    pairs = set(itertools.pairwise(tokens))
    assert set(tokens) <= set(few) and len(pairs) == 19 and tuple(few[:2]) not in pairs
