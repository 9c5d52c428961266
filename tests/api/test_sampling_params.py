import dataclasses
import inspect
import math
import pickle

import numpy as np
import pytest

from lazyengine import InvalidRequest, SamplingParams, limits


def test_the_constructor_and_the_fields_agree():
    parameters = inspect.signature(SamplingParams).parameters
    fields = dataclasses.fields(SamplingParams)
    assert list(parameters) == [*(spec.name for spec in fields), "others"]
    defaults = {spec.name: parameters[spec.name].default for spec in fields}
    assert vars(SamplingParams()) == {**defaults, "stop": [], "stop_token_ids": [], "bad_words": []}
    assert SamplingParams(**dict.fromkeys(defaults)) == SamplingParams()


@pytest.mark.parametrize(
    ("name", "given", "stored"),
    [
        ("top_k", 50.0, 50),
        ("top_k", -1, 0),
        ("max_tokens", np.float32(256), 256),
        ("n", np.int64(2), 2),
        ("temperature", 0, 0.0),
        ("top_p", np.float32(0.5), 0.5),
        ("seed", -1, None),
        ("seed", -2, -2),
        ("seed", 2**70 + 1, 2**70 + 1),
        ("stop", "END", ["END"]),
        ("stop", ("a", "b"), ["a", "b"]),
        ("stop_token_ids", 7, [7]),
        ("stop_token_ids", np.array([1, 2]), [1, 2]),
        ("logit_bias", {"5": 1, 6.0: -1000}, {5: 1.0, 6: -100.0}),
        ("logit_bias", {}, None),
        ("ignore_eos", np.True_, True),
        ("logprobs", 0, 0),
        ("thinking_token_budget", 0.0, 0),
        ("thinking_token_budget", -1, None),
        ("truncate_prompt_tokens", -1, -1),
    ],
)
def test_values_are_made_plain(name, given, stored):
    assert repr(getattr(SamplingParams(**{name: given}), name)) == repr(stored)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("n", [0, limits.MAX_N + 1, True]),
        ("temperature", [-1, math.nan, math.inf, "0.7", True, 10**5000]),
        ("top_p", [0, 1.1]),
        ("top_k", [-2, 50.5, math.nan, math.inf, np.True_, [1]]),
        ("min_p", [-0.1, 1.1]),
        ("repetition_penalty", [0]),
        ("presence_penalty", [2.1]),
        ("frequency_penalty", [-2.1]),
        ("seed", [0.5, "1"]),
        ("max_tokens", [0, -1]),
        ("min_tokens", [-1]),
        ("stop", ["", [1], b"a", ["a"] * (limits.MAX_STOP_STRINGS + 1), "a" * (limits.MAX_STOP_LENGTH + 1)]),
        ("stop_token_ids", [["a"], [-1], [2**40], range(10**9)]),
        ("ignore_eos", ["false", 2]),
        ("logit_bias", [[1], {"word": 1}, {-1: 1}, {1: math.nan}, dict.fromkeys(range(5000), 1)]),
        ("logprobs", [-1, 21, True]),
        ("prompt_logprobs", [21]),
        ("truncate_prompt_tokens", [0, -2]),
        ("thinking_token_budget", [-2, 0.5, True]),
        ("structured_outputs", ["a", {}, {"schema": {}}, {"regex": "a", "choice": ["a"]}]),
        ("max_time", [0, math.inf]),
    ],
)
def test_a_wrong_value_is_refused_by_name(name, values):
    for value in values:
        with pytest.raises(InvalidRequest, match=name):
            SamplingParams(**{name: value})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"temperature": -1}, r"temperature is -1\. Pass a finite number of at least 0"),
        ({"min_tokens": 5, "max_tokens": 4}, "Lower min_tokens"),
        ({"stop": "a", "detokenize": False}, "detokenize=True"),
        ({"max_new_tokens": 5}, "Use max_tokens"),
        ({"do_sample": False}, "temperature=0"),
        ({"temprature": 1}, "Did you mean temperature"),
        ({"zzz": 1}, "no argument 'zzz'"),
        ({"logits_processors": [print]}, "does not support logits_processors"),
        ({"guided_decoding": object()}, "Use structured_outputs"),
        ({"structured_outputs": {"regex": "a"}, "min_tokens": 2}, "least length in the schema"),
        ({"include_stop_str_in_output": True}, "stop_reason"),
    ],
)
def test_an_error_gives_the_remedy(arguments, message):
    with pytest.raises(InvalidRequest, match=message):
        SamplingParams(**arguments)


@pytest.mark.parametrize(
    ("name", "value"), [("output_kind", 1), ("logits_processors", []), ("best_of", None)]
)
def test_an_argument_without_effect_warns_at_the_callers_line(name, value):
    with pytest.warns(UserWarning, match=name) as caught:
        assert SamplingParams(**{name: value}) == SamplingParams()
    assert caught[0].filename == __file__


def test_replace_checks_a_mutated_object_and_shares_nothing():
    params = SamplingParams(stop=["a"], logit_bias={1: 2})
    params.max_tokens = 8.0
    copy = dataclasses.replace(params)
    params.stop.append("b")
    params.logit_bias.clear()
    assert repr(copy) == repr(SamplingParams(stop="a", logit_bias={1: 2}, max_tokens=8))
    assert pickle.loads(pickle.dumps(copy)) == copy.clone() == copy
    params.temperature = -1
    with pytest.raises(InvalidRequest, match="temperature"):
        dataclasses.replace(params)
