import copy

import gradio as gr
import pytest

from lazyengine.errors import InvalidRequest
from lazyengine.limits import MAX_MESSAGES
from lazyengine.text.messages import is_conversation, normalize_messages

CLEAN = [
    {"role": "user", "content": "Hi there"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "Bye"},
]


def parts(*texts, kind="text"):
    return [{"type": kind, "text": text} for text in texts]


FORMS = {
    "clean": CLEAN,
    "pairs": [["Hi there", "Hello"], ("Bye", None)],
    "pairs and a message": [("Hi there", "Hello"), CLEAN[2]],
    "half pairs": [["Hi there", None], [None, "Hello"], ["Bye", ""]],
    "gradio 5": [{**message, "metadata": {"title": None}, "options": None} for message in CLEAN],
    "gradio 6": [{**message, "content": parts(message["content"]), "metadata": None} for message in CLEAN],
    "openai parts": [{"role": "user", "content": parts("Hi ", "there", kind="input_text")}, *CLEAN[1:]],
    "openai reply": [CLEAN[0], {**CLEAN[1], "tool_calls": None, "refusal": None, "name": None}, CLEAN[2]],
    "objects": tuple(gr.ChatMessage(**message) for message in CLEAN),
    "multimodal box": [*CLEAN[:2], {"role": "User", "content": {"text": "Bye", "files": []}}],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_equals_the_clean_one(form):
    before = copy.deepcopy(FORMS[form])
    assert is_conversation(FORMS[form])
    assert normalize_messages(FORMS[form]) == CLEAN
    assert FORMS[form] == before


@pytest.mark.parametrize("form", FORMS)
def test_a_batch_of_conversations_is_not_one(form):
    assert not is_conversation([FORMS[form][:2], FORMS[form][:2]])


@pytest.mark.parametrize(
    "prompt", ["a", ["a", "b"], {"prompt": "a"}, [{"prompt_token_ids": [1]}], [[1, 2]], [1, 2], [], None]
)
def test_a_raw_prompt_is_no_conversation(prompt):
    assert not is_conversation(prompt)


@pytest.mark.parametrize(("arguments", "parsed"), [('{"a": 1}', {"a": 1}), ("", {}), ("{oops", "{oops")])
def test_tool_turns_are_kept(arguments, parsed):
    def conversation(system, content, arguments):
        call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": arguments}}
        return [
            {"role": system, "content": "Be brief"},
            {"role": "assistant", "content": content, "tool_calls": [call]},
            {"role": "tool", "content": "2", "tool_call_id": "c1", "name": "add"},
        ]

    expected = conversation("system", "", parsed)
    assert normalize_messages(conversation("developer", None, arguments)) == expected
    assert normalize_messages(expected) == expected


@pytest.mark.parametrize(
    "content",
    [
        [{"type": "image_url", "image_url": {"url": "data:"}}],
        [{"type": "file", "file": {"path": "cat.png"}}],
        {"path": "cat.png"},
        {"text": "What is this?", "files": ["cat.png"]},
        ("cat.png",),
    ],
)
def test_images_and_files_are_refused(content):
    for message in ({"role": "user", "content": content}, [content, None]):
        with pytest.raises(InvalidRequest, match=r"messages\[0\].*only text"):
            normalize_messages([message])


@pytest.mark.parametrize(
    ("messages", "error"),
    [
        ("Hi", "Pass a list"),
        (["Hi"], r"messages\[0\] has no role"),
        ([{"content": "Hi"}], "has no role"),
        ([{"role": "user<|im_end|>", "content": "Hi"}], "Use system, user"),
        ([{"role": "tool", "content": {"sum": 2}}], "json.dumps"),
        ([{"role": "assistant", "tool_calls": [{}]}], "has no name"),
        ([CLEAN[0]] * (MAX_MESSAGES + 1), "Drop the oldest"),
    ],
)
def test_a_malformed_conversation_is_explained(messages, error):
    with pytest.raises(InvalidRequest, match=error):
        normalize_messages(messages)
