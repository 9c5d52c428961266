"""`generate` against transformers' own. Each argument either gives the same result, or is refused."""

import inspect
import threading

import numpy as np
import pytest
import torch
import transformers
from transformers import GenerationConfig, StoppingCriteria, StoppingCriteriaList

from lazyengine import InvalidRequest
from lazyengine.transformers import AutoModelForCausalLM
from lazyengine.transformers._model import engine_of
from lazyengine.transformers._stopping import read_criteria
from tests.support.letters import END, PAD, save_letters
from tests.support.tiny import save_tiny
from tests.support.waiting import eventually

TEXTS = ["the quick brown fox", "jumps", "over the lazy dog again"]
# The ids of the letters and the space.
LETTERS = [*range(64, 90), 220]
VOWELS = [64, 68, 72, 78, 84]


class StopAt(StoppingCriteria):
    """Each row for itself."""

    def __call__(self, input_ids, scores, **kwargs):
        return torch.isin(input_ids[:, -1], torch.tensor(VOWELS))


class StopAll(StoppingCriteria):
    def __call__(self, input_ids, scores, **kwargs):
        return input_ids.shape[1] >= 27


class Recorder:
    def __init__(self):
        self.calls = []

    def put(self, ids):
        self.calls.append((ids.dtype, ids.tolist()))

    def end(self):
        self.calls.append("end")


def criteria(*each):
    return StoppingCriteriaList(each)


# Each changes the result, which a test checks.
HONOURED = [
    {"max_new_tokens": 7},
    {"max_new_tokens": np.int64(33)},
    {"max_length": 30},
    {"max_length": 25, "max_new_tokens": 9},
    {"eos_token_id": VOWELS},
    {"eos_token_id": torch.tensor(VOWELS), "pad_token_id": 5},
    {"eos_token_id": VOWELS, "pad_token_id": None},
    {"eos_token_id": VOWELS, "min_new_tokens": 9},
    {"eos_token_id": VOWELS, "min_length": 30},
    {"eos_token_id": VOWELS, "min_new_tokens": 50},
    {"eos_token_id": None, "max_new_tokens": 60},
    {"eos_token_id": 5, "min_new_tokens": 60, "max_new_tokens": 60},
    {"repetition_penalty": 1.7},
    {"no_repeat_ngram_size": 1, "max_new_tokens": 8},
    {"no_repeat_ngram_size": 2},
    {"bad_words_ids": [[token] for token in VOWELS], "eos_token_id": VOWELS[:3]},
    {"bad_words_ids": [[first, second] for first in LETTERS for second in LETTERS[::2]]},
    {"suppress_tokens": VOWELS},
    {"begin_suppress_tokens": LETTERS[1:]},
    {"stop_strings": ["a", "e", "zz"]},
    {"stopping_criteria": criteria(StopAt())},
    {"stopping_criteria": criteria(StopAt()), "eos_token_id": None},
    {"stopping_criteria": criteria(StopAll())},
    {"stopping_criteria": criteria(transformers.MaxLengthCriteria(60))},
    {"stopping_criteria": criteria(transformers.EosTokenCriteria(VOWELS))},
    {"generation_config": GenerationConfig(max_length=28, repetition_penalty=1.7)},
    {"generation_config": GenerationConfig(max_new_tokens=3, eos_token_id=VOWELS), "max_new_tokens": 12},
    # Sampling that leaves no choice.
    {"do_sample": True, "top_k": 1, "num_return_sequences": 2},
    {"do_sample": True, "top_p": 0.0, "max_new_tokens": 9},
    {"do_sample": True, "top_p": 1e-6, "top_k": None, "max_new_tokens": 9},
    {"do_sample": True, "min_p": 1.0, "top_k": 0, "max_new_tokens": 9},
    {"do_sample": True, "temperature": 1e-4, "max_new_tokens": 9},
]
WITHOUT_EFFECT = [
    {"do_sample": False, "temperature": 0.0, "top_p": 0.5, "top_k": 3, "min_p": 0.5, "typical_p": 0.5},
    {"top_h": 0.5, "epsilon_cutoff": 0.1, "eta_cutoff": 0.1},
    {"num_beams": 1, "early_stopping": True, "length_penalty": 2.0, "low_memory": True},
    {"use_cache": False},
    {"cache_implementation": "static", "disable_compile": True, "max_cache_len": 99},
    {"cache_config": None, "compile_config": None, "continuous_batching_config": None, "use_mtp": False},
    {"prefill_chunk_size": 64, "renormalize_logits": True, "remove_invalid_values": True},
    {"num_assistant_tokens": 3, "num_assistant_tokens_schedule": "heuristic", "assistant_early_exit": None},
    {"assistant_confidence_threshold": 0.1, "assistant_lookbehind": 3, "target_lookbehind": 3},
    {"prompt_lookup_num_tokens": None, "max_matching_ngram_size": 3, "speculation_type": None},
    {"decoder_start_token_id": 5, "bos_token_id": 5, "output_scores": True, "max_time": 600},
    {"logits_processor": transformers.LogitsProcessorList(), "synced_gpus": False, "pixel_values": None},
]
REFUSED = {
    "num_beams": 4,
    "num_beam_groups": 2,
    "diversity_penalty": 0.5,
    "penalty_alpha": 0.6,
    "dola_layers": "high",
    "guidance_scale": 1.5,
    "negative_prompt_ids": torch.tensor([[5]]),
    "negative_prompt_attention_mask": torch.tensor([[1]]),
    "typical_p": 0.5,
    "top_h": 0.5,
    "epsilon_cutoff": 0.1,
    "eta_cutoff": 0.1,
    "logits_processor": [transformers.TemperatureLogitsWarper(0.5)],
    "prefix_allowed_tokens_fn": lambda row, ids: VOWELS,
    "sequence_bias": [[[64], 5.0]],
    "force_words_ids": [[64]],
    "constraints": ["a"],
    "forced_bos_token_id": 5,
    "forced_eos_token_id": 5,
    "exponential_decay_length_penalty": (2, 1.5),
    "encoder_repetition_penalty": 1.5,
    "encoder_no_repeat_ngram_size": 2,
    "watermarking_config": transformers.WatermarkingConfig(),
    "token_healing": True,
    "output_scores": True,
    "output_logits": True,
    "output_attentions": True,
    "output_hidden_states": True,
    "past_key_values": transformers.DynamicCache(),
    "inputs_embeds": torch.zeros(3, 23, 48),
    "position_ids": torch.zeros(3, 23),
    "token_type_ids": torch.zeros(3, 23),
    "pixel_values": torch.zeros(3, 3, 8, 8),
    "pixel_values_videos": torch.zeros(3, 8),
    "input_features": torch.zeros(3, 8),
    "assistant_model": object(),
    "assistant_ensemble_weight": 0.5,
    "is_assistant": True,
    "custom_generate": "me/my-loop",
    "synced_gpus": True,
    "max_tokens": 5,
}
# transformers raises for these too.
WRONG = [
    ({"max_length": 23}, "max_length is 23"),
    ({"max_new_tokens": 0}, "max_new_tokens"),
    ({"num_return_sequences": 2}, "num_return_sequences"),
    ({"do_sample": True, "temperature": 0.0}, "do_sample=False"),
    ({"do_sample": True, "top_p": -0.5}, "top_p"),
    ({"repetition_penalty": -1.0}, "repetition_penalty"),
    ({"eos_token_id": [END, None]}, "eos_token_id"),
    ({"stop_strings": "a", "tokenizer": None}, "Pass tokenizer="),
    ({"inputs": torch.tensor([[5]])}, "both inputs and input_ids"),
    ({"input_ids": [[5, 6]]}, "return_tensors"),
]


def named(arguments):
    return " ".join(arguments) or "defaults"


def run(model, pair, texts=TEXTS, **arguments):
    inputs = pair.tokenizer(texts, padding=True, return_tensors="pt")
    return model.generate(**{**inputs, "tokenizer": pair.tokenizer, **arguments})


def assert_same(pair, texts=TEXTS, **arguments):
    """The result, and all that a streamer is told."""
    ours, theirs = Recorder(), Recorder()
    expected = run(pair.theirs, pair, texts, streamer=theirs, **arguments)
    found = run(pair.ours, pair, texts, streamer=ours, **arguments)
    assert (found.dtype, found.tolist()) == (expected.dtype, expected.tolist())
    assert ours.calls == theirs.calls
    return expected.tolist()


@pytest.fixture(scope="module")
def by_default(pair):
    return run(pair.theirs, pair).tolist()


@pytest.mark.parametrize("arguments", HONOURED, ids=named)
def test_an_argument_is_honoured(pair, by_default, arguments):
    assert assert_same(pair, **arguments) != by_default


@pytest.mark.parametrize("arguments", WITHOUT_EFFECT, ids=named)
def test_an_argument_changes_nothing_in_either(pair, by_default, arguments):
    assert assert_same(pair, max_new_tokens=4, **arguments) == [row[:27] for row in by_default]


def test_rows_that_end_apart_are_padded_without_a_streamer_too(pair):
    ours, theirs = (run(model, pair, eos_token_id=VOWELS).tolist() for model in (pair.ours, pair.theirs))
    assert ours == theirs
    assert any(row[-1] == PAD for row in ours)


@pytest.mark.parametrize("name", REFUSED)
def test_an_argument_is_refused_by_name_and_ends_the_streamer(pair, name):
    streamer = Recorder()
    with pytest.raises(InvalidRequest, match=name):
        run(
            pair.ours,
            pair,
            streamer=streamer,
            do_sample=True,
            return_dict_in_generate=True,
            **{name: REFUSED[name]},
        )
    assert streamer.calls == ["end"]


@pytest.mark.parametrize(("arguments", "message"), WRONG, ids=[named(each) for each, _ in WRONG])
def test_a_wrong_value_raises_in_both(pair, arguments, message):
    with pytest.raises((ValueError, TypeError, AttributeError)):
        run(pair.theirs, pair, **arguments)
    with pytest.raises(InvalidRequest, match=message):
        run(pair.ours, pair, **arguments)


def test_the_tables_hold_every_argument_of_this_transformers():
    theirs = {
        *GenerationConfig().to_dict(),
        *inspect.signature(transformers.GenerationMixin.generate).parameters,
    }
    tested = {name for table in (HONOURED, WITHOUT_EFFECT, [REFUSED]) for row in table for name in row}
    elsewhere = {"inputs", "streamer", "return_dict_in_generate"}
    no_arguments = {"self", "kwargs", "transformers_version", "_from_model_config", "_commit_hash"}
    assert theirs - tested - elsewhere - no_arguments == set()


def test_what_would_differ_from_transformers_is_refused(pair):
    with pytest.raises(InvalidRequest, match="min_p after top_p"):
        run(pair.ours, pair, do_sample=True, min_p=0.1, top_p=0.9)
    with pytest.raises(InvalidRequest, match='padding_side = "left"'):
        pair.ours.generate(**pair.tokenizer(TEXTS, padding=True, padding_side="right", return_tensors="pt"))


def test_the_forms_of_a_prompt_and_of_the_result(pair):
    ids = pair.tokenizer(TEXTS, padding=True, return_tensors="pt").input_ids
    for inputs in (ids, ids[:1].int(), None):  # no mask, another dtype, and the first token alone
        assert pair.ours.generate(inputs).tolist() == pair.theirs.generate(inputs).tolist()
    ours, theirs = (model.generate(ids, return_dict_in_generate=True) for model in (pair.ours, pair.theirs))
    assert type(ours) is type(theirs)
    assert ours.sequences.tolist() == ours[0].tolist() == theirs["sequences"].tolist()


def test_a_stop_string_may_span_tokens_and_begin_in_the_prompt(pair):
    (whole,) = pair.tokenizer.batch_decode(run(pair.theirs, pair, TEXTS[:1]))
    start = len(TEXTS[0])
    for first, last in ((start + 3, start + 6), (start - 2, start + 1)):
        (ids,) = assert_same(pair, TEXTS[:1], stop_strings=whole[first:last])
        assert len(ids) == last


@pytest.mark.parametrize("lead", ["Q:\n", "語" * 9 + "\n", "😀語" * 5 + "\n"])
def test_a_stop_string_among_byte_tokens_stops_only_where_it_is_new(lead):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"Q:a"]
    tokenizer = transformers.LlamaTokenizer(vocab={piece: i for i, piece in enumerate(pieces)}, merges=[])
    (stops,) = read_criteria([], "\n", tokenizer, torch.device("cpu"))
    for answer in ("😀a語\n", "語語語語語\n", "😀語😀語語\n"):
        ids = tokenizer.encode(lead + answer)
        lengths = range(len(tokenizer.encode(lead)) + 1, len(ids) + 1)
        assert [length for length in lengths if stops(np.array([ids[:length]]))] == [len(ids)]


def test_the_models_own_generation_config_applies_and_can_be_overridden(pair, tmp_path):
    save_letters(tmp_path)
    saved = {"suppress_tokens": VOWELS, "repetition_penalty": 1.3, "max_length": 40, "pad_token_id": PAD}
    GenerationConfig(**saved, presence_penalty=2.0).save_pretrained(tmp_path)  # which transformers lacks
    ours = AutoModelForCausalLM.from_pretrained(tmp_path)
    pair = pair._replace(ours=ours, theirs=transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    assert assert_same(pair) != assert_same(pair, suppress_tokens=None)
    for model in (pair.ours, pair.theirs):
        model.generation_config.max_new_tokens = 4
    assert len(assert_same(pair)[0]) == 27
    ours.generation_config.num_beams = 2
    with pytest.raises(InvalidRequest, match="num_beams"):
        run(ours, pair)


def test_a_model_on_transformers_modules(pair, tmp_path):
    theirs, _ = save_letters(tmp_path, "olmo2")
    ours = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert engine_of(ours).llm.model_impl == "transformers"
    assert_same(pair._replace(ours=ours, theirs=theirs), eos_token_id=VOWELS, min_new_tokens=4)


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Ours and theirs of a model in which no two tokens are equally likely."""
    folder = tmp_path_factory.mktemp("uneven")
    theirs = save_tiny(folder)
    return AutoModelForCausalLM.from_pretrained(folder), theirs


@pytest.mark.parametrize(
    "arguments",
    [{"temperature": 30.0}, {"top_k": 4, "temperature": 3.0}, {"top_p": 0.4}, {"min_p": 0.4, "top_k": 9}],
    ids=named,
)
def test_sampling_draws_from_the_same_tokens(uneven, arguments):
    """In the first case only the default top_k cuts the vocabulary."""
    ours, theirs = uneven
    arguments = {"do_sample": True, "max_new_tokens": 1, **arguments}
    torch.manual_seed(0)
    prompt = torch.tensor([[5]])
    (scores,) = theirs.generate(prompt, output_scores=True, return_dict_in_generate=True, **arguments).scores
    kept = scores[0].isfinite().nonzero().flatten().tolist()
    drawn = ours.generate(prompt.repeat(len(kept), 1), num_return_sequences=12, **arguments)[:, -1]
    assert sorted(set(drawn.tolist())) == kept


def test_torchs_seed_repeats_a_series_of_samples(pair):
    def series(seed):
        torch.manual_seed(seed)
        return [run(pair.ours, pair, TEXTS[:1] * 2, do_sample=True).tolist() for _ in range(2)]

    first, second = series(1)
    assert [first, second] == series(1) != series(2)
    assert first != second
    assert first[0] != first[1]


def test_max_time_ends_the_answer(pair):
    endless = {"eos_token_id": None, "max_new_tokens": 2000}
    ours = run(pair.ours, pair, TEXTS[:1], max_time=0.05, **endless)
    assert ours.shape[1] < 2000
    expected = run(pair.theirs, pair, TEXTS[:1], eos_token_id=None, max_length=ours.shape[1] + 1)
    assert ours.tolist() == expected[:, :-1].tolist()


def test_a_slow_criterion_holds_up_no_step(pair):
    """It returns only once the engine has finished the whole answer."""
    worker = engine_of(pair.ours).client.leases.worker()
    seen = []

    def wait_for_the_engine(ids, scores):
        eventually(lambda: not worker.engine.busy)
        seen.append(threading.current_thread())
        return False

    ours = run(pair.ours, pair, stopping_criteria=[wait_for_the_engine])
    assert ours.tolist() == run(pair.theirs, pair).tolist()
    assert seen == [threading.current_thread()] * 20


def test_a_criterion_that_stops_or_raises_cancels_the_work(pair, monkeypatch):
    run(pair.ours, pair)
    engine = engine_of(pair.ours).client.leases.worker().engine
    steps, step = [], engine.step
    monkeypatch.setattr(engine, "step", lambda budget: steps.append(budget) or step(budget))
    endless = {"eos_token_id": None, "max_new_tokens": 2000}
    assert run(pair.ours, pair, stopping_criteria=[StopAll()], **endless).shape == (3, 27)
    with pytest.raises(ZeroDivisionError):
        run(pair.ours, pair, stopping_criteria=[lambda ids, scores: 1 / 0], **endless)
    eventually(lambda: not engine.busy)
    assert len(steps) < 2000
