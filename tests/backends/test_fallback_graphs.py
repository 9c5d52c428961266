"""Decode steps of transformers' modules in graphs, on a CPU that keeps a GPU's rules."""

import re
import threading
from dataclasses import replace

import pytest
import torch
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP

from lazyengine import LLM, SamplingParams, StructuredOutputsParams
from lazyengine.backends.fallback import graph_batch
from lazyengine.backends.fallback.batch import ModuleBatch
from tests.support.emulated_torch_graphs import GraphingDevice, emulate_torch_graphs
from tests.support.fallback_models import PROMPTS, ask, check, save
from tests.support.tiny import save_tiny

CAPTURED = [
    "gpt2",
    "bloom",
    "olmo2",
    "cohere2",
    "starcoder2",
    "lfm2",
    "bamba",
    "falcon_h1",
    "mamba",
    "t5",
    "bart",
]


@pytest.fixture(autouse=True)
def devices(monkeypatch):
    """A cache grows after a few tokens."""
    monkeypatch.setattr(graph_batch, "_MIN_GROWTH", 4)
    monkeypatch.setattr(graph_batch, "_ALIGNMENT", 8)
    return emulate_torch_graphs(monkeypatch)


@pytest.fixture
def eager_steps(monkeypatch):
    """The rows of each decode step that ran without a graph."""
    steps, decode = [], ModuleBatch.decode
    monkeypatch.setattr(
        ModuleBatch, "decode", lambda self, rows: steps.append(len(rows)) or decode(self, rows)
    )
    return steps


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    return save(folder, "gpt2"), folder


def engine(folder, **options):
    return LLM(folder, skip_tokenizer_init=True, lease="inline", **options)


def said_of_graphs(caplog):
    return [message for message in caplog.messages if "CUDA graph" in message]


@pytest.mark.parametrize("family", CAPTURED)
def test_a_mixed_batch_matches_transformers_while_its_cache_grows(
    family, tmp_path, devices, eager_steps, caplog
):
    model = save(tmp_path, family)
    llm = engine(tmp_path)
    check(model, ask(llm, PROMPTS[1:2], [24], logprobs=0))
    assert not said_of_graphs(caplog)
    assert (eager_steps, devices[0].replays) == ([1], 22) and devices[0].captures > 1
    check(model, ask(llm, PROMPTS, [16, 14, 2, 9, 12], logprobs=0))
    assert sum(device.replays for device in devices) >= 22 + 14


@pytest.mark.parametrize("family", ["gpt_oss", "jamba"])
def test_experts_run_in_a_graph_for_a_lone_sequence(family, tmp_path, devices, caplog):
    model = save(tmp_path, family)
    llm = engine(tmp_path)
    with llm.lease():
        check(model, ask(llm, PROMPTS[1:3], [12, 12], logprobs=0))
        assert devices[0].captures == 0
        check(model, ask(llm, PROMPTS[:1], [12], logprobs=0))
    assert devices[0].replays == 10 and not said_of_graphs(caplog)


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 2.0}


@pytest.mark.parametrize(
    "family, settings, reason",
    [
        ("gpt_neo", {"window_size": 6}, "not written for a static cache"),
        ("deepseek_v4", {}, "its cache has a|not written for a static cache"),
        ("olmo2", {"sliding_window": 6}, "only its cache applies"),
        ("rwkv", {}, "keeps its state"),
        ("olmo2", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "capturing it failed"),
        ("olmo2", {"head_dim": 8, "rope_parameters": LONGROPE}, "its longrope"),
    ],
)
def test_a_model_that_does_not_allow_it_goes_on_and_says_so_once(
    family, settings, reason, tmp_path, devices, caplog
):
    model = save(tmp_path, family, **settings)
    llm = engine(tmp_path)
    for _ in range(2):
        with llm.lease():
            check(model, ask(llm, PROMPTS[1:3], [12, 10], logprobs=0))
    (said,) = said_of_graphs(caplog)
    assert re.search(reason, said)
    assert devices[0].captures <= 1 and devices[1].captures == 0 and devices[0].replays == 0


@pytest.mark.parametrize("step", [lambda count: count + 1, lambda count: torch.as_tensor(count) + 1])
def test_state_that_a_replay_would_not_change_is_noticed(step, gpt2, devices, monkeypatch, caplog):
    forward = GPT2MLP.forward

    def counting(self, hidden):
        self.passes = step(getattr(self, "passes", 0))
        return forward(self, hidden)

    monkeypatch.setattr(GPT2MLP, "forward", counting)
    check(gpt2[0], ask(engine(gpt2[1]), PROMPTS[:2], [12, 12], logprobs=0))
    assert "its GPT2MLP changes passes on the host" in said_of_graphs(caplog)[0]
    assert devices[0].replays == 0


def test_a_capture_that_lacks_memory_is_tried_again_in_the_next_lease(gpt2, devices, monkeypatch, caplog):
    def short(self, work):
        raise torch.OutOfMemoryError

    llm = engine(gpt2[1])
    with monkeypatch.context() as patch, llm.lease():
        patch.setattr(GraphingDevice, "capture_torch", short)
        check(gpt2[0], ask(llm, PROMPTS[:1], [12], logprobs=0))
    check(gpt2[0], ask(llm, PROMPTS[:1], [12], logprobs=0))
    assert [device.replays for device in devices] == [0, 10] and not said_of_graphs(caplog)


def test_a_cache_that_grows_too_large_goes_on_without_a_graph(
    gpt2, devices, eager_steps, monkeypatch, caplog
):
    monkeypatch.setattr(graph_batch, "_MAX_LAYER_BYTES", 16 * 2 * 32 * 4)  # 16 tokens
    check(gpt2[0], ask(engine(gpt2[1]), PROMPTS[1:2], [30], logprobs=0))
    assert (devices[0].replays, len(eager_steps)) == (16 - 6, 18) and not said_of_graphs(caplog)


def test_no_step_runs_ahead_of_the_context(gpt2, devices):
    outputs = ask(engine(gpt2[1]), [PROMPTS[0] * 3, PROMPTS[0] * 2], [99, 99], logprobs=0)
    assert [len(output.outputs[0].token_ids) for output in outputs] == [13, 30]
    assert devices[0].replays == 11 + 15
    check(gpt2[0], outputs)


@pytest.mark.parametrize("length, options", [(7, {}), (20, {"enforce_eager": True})])
def test_a_short_answer_and_an_eager_engine_capture_nothing(length, options, gpt2, devices):
    check(gpt2[0], ask(engine(gpt2[1], **options), PROMPTS[:1], [length], logprobs=0))
    assert devices[0].captures == 0


def test_a_later_caller_takes_the_slot_of_a_row_that_has_ended(gpt2, devices):
    model, folder = gpt2
    llm, outputs = engine(folder, max_num_seqs=2), []
    params = [SamplingParams(max_tokens=n, ignore_eos=True, temperature=0, logprobs=0) for n in (5, 45)]
    second = threading.Thread(target=lambda: outputs.extend(ask(llm, PROMPTS[3:], [14, 14], logprobs=0)))
    for chunk in llm.stream(PROMPTS[1:3], params):
        if chunk.output is not None:
            outputs.append(chunk.output)
            if second.ident is None:
                second.start()
    second.join()
    assert len(outputs) == 4 and devices[0].replays > 20
    check(model, outputs)


def test_sampling_and_grammars_are_those_of_eager_steps(tmp_path, devices):
    save_tiny(tmp_path, tokenizer=True, tie_word_embeddings=False)
    plain = SamplingParams(max_tokens=20, seed=3, temperature=0.9)
    params = [
        replace(plain, n=3, top_k=50, top_p=0.9),
        replace(plain, repetition_penalty=1.4, frequency_penalty=0.5, min_tokens=14),
        replace(plain, structured_outputs=StructuredOutputsParams(regex=r"[0-9]{12}-(yes|no)")),
        replace(plain, stop=["e"], prompt_logprobs=1),
    ]
    chats = [[{"role": "user", "content": "Hello " * n}] for n in range(1, 5)]
    said = []
    for eager in (True, False):
        llm = LLM(tmp_path, model_impl="transformers", lease="inline", enforce_eager=eager)
        outputs = llm.chat(chats, params, use_tqdm=False)
        said.append([answer.token_ids for output in outputs for answer in output.outputs])
    assert said[0] == said[1] and devices[1].replays >= 12
