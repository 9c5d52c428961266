"""What a request's fields come to mean, under each of their spellings."""

import pytest

from lazyengine import SamplingParams
from lazyengine.serve.api import requests
from lazyengine.serve.api.body import parse
from lazyengine.serve.api.errors import HttpError
from lazyengine.serve.api.fields import MAX_LOGGED_NAMES, UnknownFields
from tests.support.serving import CITY, HELLO, schema_format


def chat(sent, unknown=None):
    return parse(requests.ChatRequest, {"messages": HELLO, **sent}, unknown or UnknownFields())


def meaning(sent):
    body = chat(sent)
    return body.params(), body.template()


def shaped(**constraint):
    return {"structured_outputs": constraint}


def thinking(**variables):
    return {"chat_template_kwargs": variables}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"max_new_tokens": 5, "max_tokens": None}, {"max_tokens": 5}),
        ({"num_predict": 9, "max_tokens": 5}, {"max_tokens": 5}),
        ({"max_tokens": -1}, {}),
        ({"n_predict": -2}, {}),
        ({"repeat_penalty": 1.1, "random_seed": 3}, {"repetition_penalty": 1.1, "seed": 3}),
        ({"repetition_penalty": 0}, {"repetition_penalty": 1}),
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0}),
        ({"do_sample": True, "temperature": 0.7}, {"temperature": 0.7}),
        ({"stop": ""}, {}),
        ({"stop": ["", None, "x"]}, {"stop": "x"}),
        ({"logit_bias": []}, {}),
        ({"logit_bias": [[1, 2.5], [2, False]]}, {"logit_bias": {"1": 2.5, "2": -100}}),
        ({"allowed_token_ids": [], "bad_words": []}, {}),
        ({"logprobs": 3}, {"logprobs": True, "top_logprobs": 3}),
        ({"tool_choice": "any"}, {"tool_choice": "required"}),
        ({"tool_choice": {"type": "auto"}}, {"tool_choice": "auto"}),
        (
            {"tool_choice": {"type": "tool", "name": "f"}},
            {"tool_choice": {"type": "function", "function": {"name": "f"}}},
        ),
        ({"enable_thinking": False}, thinking(enable_thinking=False)),
        ({"enable_thinking": False, **thinking(enable_thinking=True)}, thinking(enable_thinking=True)),
        ({"thinking": {"type": "disabled"}}, thinking(enable_thinking=False)),
        ({"thinking": {"type": "adaptive"}}, {}),
        ({"think": True}, thinking(enable_thinking=True)),
        ({"think": "high"}, {"reasoning_effort": "high"}),
        ({"reasoning": {"effort": "none", "summary": "auto"}}, {"reasoning_effort": "none"}),
        ({"reasoning": {"max_tokens": 9}}, {"thinking_token_budget": 9}),
        ({"guided_json": CITY, "json_schema": CITY, "grammar": ""}, shaped(json=CITY)),
        ({"guided_choice": ["a"], "guided_decoding_backend": "outlines"}, shaped(choice=["a"])),
        ({"guided_grammar": 'root ::= "a"'}, shaped(grammar='root ::= "a"')),
        ({"grammar": {"type": "regex", "value": "a"}}, shaped(regex="a")),
        ({"format": "json"}, shaped(json_object=True)),
        ({"format": CITY}, shaped(json=CITY)),
        ({"response_format": {}}, {}),
        ({"response_format": {"type": "json_object", "value": CITY}}, shaped(json=CITY)),
        ({"response_format": {"type": "json_object", "schema": CITY}}, shaped(json=CITY)),
        ({"response_format": {"type": "json_schema", "value": {"schema": CITY}}}, shaped(json=CITY)),
        ({"response_format": {"type": "json_schema", "json_schema": CITY}}, shaped(json=CITY)),
        ({"response_format": schema_format(None)}, shaped(json_object=True)),
        ({"typical_p": 1, "mirostat": 0, "verbosity": "low", "chat_template": None}, {}),
        ({"sampling": {"n": 2}, "sent_as": 1, "temprature": 0}, {}),
    ],
    ids=lambda fields: "+".join(fields),
)
def test_a_spelling_means_what_ours_does(theirs, ours):
    assert meaning(theirs) == meaning(ours)


def test_bans_reach_the_sampling_params():
    bans = {"no_repeat_ngram_size": 3, "bad_words": ["a", [1, 2]], "allowed_token_ids": [1, 2]}
    assert meaning(bans)[0] == SamplingParams(**bans)


def test_two_different_constraints_are_refused():
    with pytest.raises(HttpError, match="guided_regex and guided_json are both set"):
        chat({"guided_json": CITY, "guided_regex": "a"})


def test_tokenize_counts_what_a_chat_would_be_given():
    sent = {"messages": HELLO, "thinking": False, "tool_choice": "none", "temperature": 0}
    assert parse(requests.TokenizeMessages, sent, UnknownFields()).template() == chat(sent).template()


def test_an_unknown_field_is_logged_once_without_its_value(caplog):
    unknown = UnknownFields()
    for _ in range(2):
        chat({"temprature": "Private", "store": True, "absent": None}, unknown)
    assert caplog.messages == [
        "Requests have the unknown field 'temprature', which is ignored. Did the client mean temperature?"
    ]


def test_strangers_names_cannot_forge_or_flood_the_log(caplog):
    names = ["a\nERROR \x1b[2J\u202e%s", *(f"{number:03}" * 1000 for number in range(999))]
    unknown = UnknownFields()
    chat(dict.fromkeys(names, 1), unknown)
    chat({"later": 1}, unknown)
    assert len(caplog.messages) == MAX_LOGGED_NAMES + 1
    assert all(line.isascii() and line.isprintable() and len(line) < 200 for line in caplog.messages)
