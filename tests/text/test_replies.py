"""Replies as published chat templates write them, from tokens to reasoning, text and tool calls."""

import enum
import functools
import itertools
import json
import re
from typing import Literal

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lazyengine.errors import InvalidRequest
from lazyengine.text.dialects import read_dialect
from lazyengine.text.grammars import Vocabulary
from lazyengine.text.prompts import Prompter
from lazyengine.text.reply_parser import open_reply
from lazyengine.text.turns import guidance_for
from tests.support import published_templates as published
from tests.support.parrot import byte_tokenizer
from tests.support.published_templates import FIND, MESSAGES, NOW, QUESTION, TOOLS
from tests.support.replies import calls_of, listen

RECORDED = json.loads(published.RECORDING.read_text(encoding="utf-8"))
ENDS = ["<|im_end|>", "<|eot_id|>", "<turn|>", "<|tool_response>"]
SPECIAL = [*ENDS, "<|python_tag|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']
NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


def described(anchor, thinking, end, **calls):
    fields = {"tool_calls": {"repeats": True, "content": "json", **calls}, "content": {"close": end}}
    if thinking:
        fields["thinking"] = {"open": thinking[0], "close": thinking[1]}
    return {"start_anchor": anchor, "fields": fields}


# What a tokenizer's `response_template` says of each format.
DESCRIBED = {
    "qwen3": described(
        "assistant\n", ("<think>", "</think>"), ENDS[0], open="<tool_call>", close="</tool_call>"
    ),
    "qwen3_5_think": described(
        "assistant\n",
        ("<think>", "</think>"),
        ENDS[0],
        open_pattern=r"<tool_call>\n<function=(?P<name>\w+)>",
        close="</tool_call>",
        content="xml-inline",
        content_args={"tag_pattern": r"<parameter=(?P<key>\w+)>\n(?P<value>.*?)\n</parameter>"},
        transform=NAMED,
    ),
    "llama3_1": described(
        "assistant<|end_header_id|>\n\n",
        None,
        ENDS[1],
        open_pattern=r'\{"name": "(?P<name>\w+)", "parameters": ',
        close="}<|eot_id|>",
        transform=NAMED,
    ),
    "gemma4_v5": described(
        "<|turn>model\n",
        ("<|channel>thought\n", "<channel|>"),
        ENDS[2:],
        open_pattern=r"<\|tool_call>call:(?P<name>\w+)",
        close="<tool_call|>",
        content_args={"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        transform=NAMED,
    ),
}
READERS = [(name, False) for name in RECORDED] + [(name, True) for name in DESCRIBED]
EITHER = pytest.mark.parametrize("by_transformers", [False, True])


@functools.cache
def model(name, by_transformers=False):
    """A tokenizer and its prompter. The template writes the recorded prompt, and names the same markers."""
    tokenizer = byte_tokenizer(SPECIAL, ["<think>", "</think>", "<tool_call>", "</tool_call>"])
    markers = " ".join(RECORDED[name]["replies"].values())
    reads_tools = "{% if tools %}{% endif %}" if markers else ""
    tokenizer.chat_template = f"{reads_tools}{{# {markers} #}}{{{{ {RECORDED[name]['prompt']!r} }}}}"
    tokenizer.response_template = DESCRIBED[name] if by_transformers else None
    return tokenizer, Prompter(tokenizer)


def hear(name, reply, by_transformers=False, step=1, **options):
    return listen(model(name, by_transformers)[1], reply, ENDS, step, **options)


@pytest.mark.parametrize("step", [1, 7, 9999])
@pytest.mark.parametrize(("name", "by_transformers"), READERS)
def test_what_a_template_writes_is_read_back(name, by_transformers, step):
    for case, reply in RECORDED[name]["replies"].items():
        output, message = hear(name, reply, by_transformers, step), MESSAGES[case]
        assert output.reasoning == (None if name == "qwen2_5" else message.get("reasoning_content"))
        assert output.text == message["content"]
        assert calls_of(output) == message.get("tool_calls", [])
        assert len({call["id"] for call in output.tool_calls}) == len(output.tool_calls)


@pytest.mark.skipif(not published.source("qwen3"), reason="needs `pip install --no-deps trl==1.16.0`")
@pytest.mark.parametrize("name", published.TEMPLATES)
def test_the_published_template_is_recognised_and_takes_our_output_as_history(name):
    assert published.record(name) == RECORDED[name]
    prompter = model(name)[1]
    real = {"chat_template": published.source(name), "chat_template_kwargs": {"enable_thinking": True}}
    turn, stand_in = (prompter.prepare_chat(QUESTION, tools=TOOLS, **options)[2] for options in (real, {}))
    assert (turn.dialect, turn.thinking) == (stand_in.dialect, stand_in.thinking)
    for reply in RECORDED[name]["replies"].values():
        output = hear(name, reply)
        message = {"role": "assistant", "content": output.text, "reasoning": output.reasoning}
        history = [*QUESTION, {**message, "tool_calls": output.tool_calls}]
        rendered = prompter.encode_chat(history, tools=TOOLS, add_generation_prompt=False, **real)[0]
        assert rendered.removesuffix("\n").endswith(reply)


@EITHER
def test_reasoning_and_text_stream_before_the_reply_ends(by_transformers):
    chunks = hear("qwen3", RECORDED["qwen3"]["replies"]["all"], by_transformers).chunks
    assert [chunk.reasoning for chunk in chunks if chunk.reasoning][:3] == ["I", " n", "e"]
    assert "".join(chunk.text for chunk in chunks[:40]) == "Let me look."


def test_a_prompt_can_open_the_reasoning_and_a_later_marker_is_text():
    output = hear("deepseek_r1_distill", "Hm.\n</think>\n\nWrite <think> and </think>.", tools=None)
    assert (output.reasoning, output.text) == ("Hm.", "Write <think> and </think>.")
    assert hear("qwen3", "<think>Hm.</think> \n\n  Paris").text == "  Paris"
    unfinished = hear("qwen3", "<think>\nStill </thin")
    assert (unfinished.reasoning, unfinished.text) == ("Still </thin", "")


@EITHER
@pytest.mark.parametrize("step", [1, 9999])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", "Write <tool_call> before a call, and go on."),
        ("qwen3", 'Wait.\n<tool_call>\n{"name": "find", "arguments": {"days'),
        ("qwen3", 'Write <tool_call>{"name": "f", "arguments": {}} and close it.'),
        ("qwen3", "Wait. <tool_call>[1]</tool_call> Sorry."),
        ("gemma4_v5", 'Wait.<|tool_call>call:find{text:<|"|>cut'),
        ("llama3_1", '{"name": "find", "parameters": {"days":'),
        ("llama3_1", '{"name": "Ann", "age": 3}'),
    ],
)
def test_what_is_no_call_stays_text(name, text, step, by_transformers):
    output = hear(name, text, by_transformers, step)
    assert (output.text, output.tool_calls) == (text, [])


@EITHER
@pytest.mark.parametrize("options", [{"tools": None}, {"tool_choice": "none"}])
def test_without_tools_no_call_is_looked_for(by_transformers, options):
    reply = RECORDED["qwen2_5"]["replies"]["call"]
    output = hear("qwen3", reply, by_transformers, **options)
    assert (output.text, output.tool_calls) == (reply.removesuffix(ENDS[0]), [])


@pytest.mark.parametrize(
    ("name", "reply", "arguments"),
    [
        (
            "qwen3",
            '<tool_call>{"name":"find","arguments":{"text":"a\n</tool_call>"}}</tool_call>',
            "a\n</tool_call>",
        ),
        ("qwen3", '<tool_call>\n{"name": "find", "arguments": {"text": "\\ud83d"}}\n<|im_end|>', "\ufffd"),
        ("llama3_1", '<|python_tag|>{"type": "function", "name": "find", "parameters": {"text": "1"}}', "1"),
    ],
)
def test_a_call_need_not_be_tidy(name, reply, arguments):
    output = hear(name, reply)
    assert (output.text, calls_of(output)) == ("", [{"name": "find", "arguments": {"text": arguments}}])


def test_arguments_that_are_no_json_are_passed_on():
    output = hear("qwen3", '<tool_call>\n{"name": "find", "arguments": {\'days\': 1}}\n</tool_call>')
    assert output.tool_calls[0]["function"] == {"name": "find", "arguments": "{'days': 1}"}


BOOK = "<tool_call>\n<function=find>\n{}</function>\n</tool_call>"
CALLS = {
    "qwen3": f"<tool_call>\n{json.dumps(NOW)}\n</tool_call>",
    "qwen3_5_think": "<tool_call>\n<function=now>\n</function>\n</tool_call>",
    "gemma4_v5": "<|tool_call>call:now{}<tool_call|>",
}
THOUGHT = {
    "qwen3": ("<think>\n", "</think>"),
    "qwen3_5_think": ("", "</think>"),
    "gemma4_v5": ("<|channel>thought\n", "<channel|>"),
}
STEPS = pytest.mark.parametrize("step", [1, 9999])


@EITHER
@STEPS
@pytest.mark.parametrize("name", CALLS)
def test_a_call_in_reasoning_counts_only_if_the_model_ends_its_turn_there(name, step, by_transformers):
    def read(reply, **options):
        output = hear(name, f"{opening}Hm.\n\n{reply}", by_transformers, step, **options)
        return output.reasoning, output.text, calls_of(output)

    call = CALLS[name]
    opening, closing = THOUGHT[name]
    assert read(f"{call}<|im_end|>") == ("Hm.", "", [NOW])
    assert read(f"{call}\n{call}\n") == ("Hm.", "", [NOW, NOW])
    reasoning, text, calls = read(f"{call} Wait.")
    assert (reasoning.split(), text, calls) == (["Hm.", "Wait."], "", [NOW])
    assert read(f"{call} No.{closing}Noon.") == (f"Hm.\n\n{call} No.", "Noon.", [])
    assert read(f"{call}{closing}{call}") == (f"Hm.\n\n{call}", "", [NOW])
    for options in ({"finish": "length"}, {"tools": None}):
        assert read(call, **options) == (f"Hm.\n\n{call}", "", [])
    assert read(call[:18]) == (f"Hm.\n\n{call[:18]}", "", [])


def tagged(body, parameters, step=9999):
    """The arguments of a call in tags."""
    tools = [{"name": "find", "parameters": parameters}]
    (call,) = calls_of(hear("qwen3_5_think", "</think>" + BOOK.format(body), step=step, tools=tools))
    return call["arguments"]


@EITHER
@STEPS
@pytest.mark.parametrize("name", CALLS)
def test_any_one_closing_tag_may_be_missing(name, step, by_transformers):
    whole = RECORDED[name]["replies"]["all"]
    find = {"qwen3_5_think": "</parameter>|</function>|</tool_call>"}.get(name, r"</tool_call>|<tool_call\|>")
    tags = list(re.finditer(find, whole))
    assert len(tags) >= 2
    for tag in tags:
        reply = whole[: tag.start()] + whole[tag.end() :].removeprefix("\n")
        output = hear(name, reply, by_transformers, step)
        assert (output.text, calls_of(output)) == ("Let me look.", [NOW, FIND]), reply


def test_all_closing_tags_of_values_may_be_missing_and_a_value_never_runs_into_the_next_call():
    call = BOOK.format("<parameter=text>\na\n<parameter=days>\n1\n")
    inline = "<tool_call><function=find><parameter=text>a<parameter=days>1</tool_call>"
    output = hear("qwen3_5_think", f"</think>{call}\n{inline}\n{call}")
    assert calls_of(output) == [{"name": "find", "arguments": {"text": "a", "days": 1}}] * 3


@pytest.mark.parametrize(
    "text",
    [
        "Write <parameter=days> first.",
        "<a>\n<parameter=colour>\n</a>",
        "<function>\n</function>\n</tool_call>\nend",
        "<tool_call>\n<function=now>",
    ],
)
def test_a_string_in_tags_may_quote_tags(text):
    schema = TOOLS[0]["function"]["parameters"]
    assert tagged(f"<parameter=text>\n{text}\n</parameter>\n", schema) == {"text": text}
    assert tagged(f"<parameter=tags>\n{json.dumps([text])}\n</parameter>\n", schema) == {"tags": [text]}


@pytest.mark.parametrize("value", ["Os", "<function>f</function> and"])
def test_a_value_that_is_cut_off_makes_no_call(value):
    text = f"<tool_call>\n<function=find>\n<parameter=text>\n{value}"
    output = hear("qwen3_5_think", f"</think>{text}")
    assert (output.text, output.tool_calls) == (text, [])


def test_broken_arguments_end_where_the_next_call_starts():
    output = hear("qwen3", '<tool_call>{"name": "find", "arguments": {days}}\n' + CALLS["qwen3"])
    assert [call["function"]["arguments"] for call in output.tool_calls] == ["{days}", "{}"]


class Year(str, enum.Enum):
    NEXT = "2031"


class Trip(pydantic.BaseModel):
    """It refers to itself, so even its properties are behind a reference."""

    year: Year
    last: Year | None
    code: Literal["7"]
    seats: Literal["all"] | int
    then: "Trip | None"


def test_types_are_found_as_pydantic_writes_them():
    values = {"year": "2031", "last": "2030", "code": "7", "seats": 4, "then": None}
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    assert tagged(body, Trip.model_json_schema()) == values


LEFT_OUT = object()


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"allOf": [{"$ref": "#/definitions/a~1b%20c"}], "description": "x"}, "1", "1"),
        ({"$ref": "#/properties/other/anyOf/1"}, "1", "1"),
        ({"anyOf": [{"not": {}}, {"$ref": "#/properties/other"}]}, "true", "true"),
        ({"const": "1"}, "1", "1"),
        ({"type": "string", "nullable": True}, "None", None),
        ({"enum": ["None", None]}, "None", "None"),
        ({"$ref": "#/properties/x"}, "1", 1),
        ({"$ref": "#/absent/0"}, "1", 1),
        ({"$ref": "other.json#/definitions/a~1b%20c"}, "1", 1),
        ({"type": [{}], "anyOf": 3, "enum": [[]], "$ref": 1}, "1", 1),
        ({"type": "integer"}, "many", "many"),
        ({"type": "integer"}, "", LEFT_OUT),
        ({"type": "boolean"}, " ", LEFT_OUT),
        ({"enum": ["a", "b"]}, "", LEFT_OUT),
        ({"type": ["number", "null"]}, "", None),
        ({"type": ["string", "null"]}, "", ""),
        ({}, "", ""),
    ],
)
def test_a_value_in_tags_has_the_type_of_its_schema(schema, text, value):
    properties = {"x": schema, "other": {"anyOf": [{"type": "null"}, {"type": "string"}]}}
    parameters = {"properties": properties, "definitions": {"a/b c": {"type": "string"}}}
    assert tagged(f"<parameter=x>\n{text}\n</parameter>\n", parameters).get("x", LEFT_OUT) == value


@STEPS
def test_a_format_that_only_transformers_knows_gets_the_same_care(step):
    tokenizer = byte_tokenizer(SPECIAL)
    tokenizer.chat_template = "{% if tools %}{% endif %}assistant\n"
    tokenizer.response_template = described(
        "assistant\n",
        ("<think>", "</think>"),
        ENDS[0],
        open_pattern=r"<use (?P<name>\w+)>",
        close="</use>",
        content="xml-inline",
        content_args={"tag_pattern": r"<(?P<key>\w+)>(?P<value>.*?)</\w+>"},
        transform=NAMED,
    )
    tokenizer.response_template["fields"]["content"]["open"] = "<say>"
    properties = {"days": {"type": "integer"}, "seats": {"$ref": "#/properties/days"}}
    tools = [{"name": "find", "parameters": {"properties": properties}}]
    reply = "<think>Hm. <use find><days></days><seats>4</seats></use><|im_end|>"
    output = listen(Prompter(tokenizer), reply, ENDS, step, tools=tools)
    assert (output.reasoning, calls_of(output)) == ("Hm.", [{"name": "find", "arguments": {"seats": 4}}])
    assert any(chunk.reasoning for chunk in output.chunks[:9])


def test_the_end_token_never_shows_and_a_continued_answer_keeps_its_space():
    assert hear("qwen3", "<think>Hm<|im_end|>", True).reasoning == "Hm"
    tokenizer, prompter = model("qwen3", True)
    turn = prompter.prepare_chat(QUESTION, chat_template="{{ 'assistant\nHello' }}")[2]
    assert open_reply(turn, None, tokenizer).push(" world", True).text == " world"


def test_an_open_message_is_kept_for_as_many_answers_as_its_bytes_allow():
    tokenizer, prompter = model("qwen3", True)

    def answer(letter, n):
        template = "{{ 'assistant\n' + letter * 400000 }}"
        turn = prompter.prepare_chat(
            QUESTION, chat_template=template, chat_template_kwargs={"letter": letter}
        )
        return open_reply(turn[2], None, tokenizer, n=n).push("y", True).text

    assert answer("x", 256) == answer("🙂", 110) == "y"
    with pytest.raises(
        InvalidRequest, match="n is 111, and each answer goes on with a message that takes 1,6"
    ):
        answer("🙂", 111)


def test_a_description_that_transformers_cannot_read_falls_back_on_the_markers():
    tokenizer = byte_tokenizer(SPECIAL)
    tokenizer.chat_template = model("qwen3")[0].chat_template
    tokenizer.response_template = {**DESCRIBED["qwen3"], "version": 99}
    reply = open_reply(Prompter(tokenizer).prepare_chat(QUESTION)[2], None, tokenizer)
    assert reply.push("<think>a</think>b", True) == ("a", "b")


PIECES = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<", "\n", " ", "a", "{", json.dumps(NOW)]
PIECES += [*CALLS.values(), "<function=find>", "<parameter=text>", "</parameter>", "</function>"]


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from([*itertools.product(CALLS, [False, True]), ("llama3_1", False)]),
    st.booleans(),
    st.sampled_from(["stop", "length"]),
    st.lists(st.sampled_from(PIECES), min_size=1, max_size=12).map("".join),
)
def test_the_result_does_not_depend_on_how_the_reply_is_cut(reader, reasons, finish, reply):
    name, by_transformers = reader
    if reasons and name in THOUGHT:
        reply = THOUGHT[name][0] + reply
    one, other = (hear(name, reply, by_transformers, step, finish=finish) for step in (1, 9999))
    assert (one.reasoning, one.text, calls_of(one)) == (other.reasoning, other.text, calls_of(other))


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "llama3_1", "gemma4_v5"])
def test_a_forced_call_is_written_between_the_models_own_markers_and_read_back(name):
    tokenizer, prompter = model(name)
    vocabulary, choice = Vocabulary(tokenizer, [tokenizer.eos_token_id]), {"function": {"name": "find"}}
    turn = prompter.prepare_chat(QUESTION, tools=TOOLS, tool_choice=choice)[2]
    guidance, form = guidance_for(turn, None, None, vocabulary), turn.calls
    arguments = json.dumps(FIND["arguments"], ensure_ascii=False)
    call = form.opening + form.head.replace("NAME", "find") + arguments + form.tail + form.closing
    matcher = vocabulary.matcher(guidance.grammar)
    assert matcher.consume_tokens(prompter.encode(call))
    assert matcher.is_stopped()
    before, after = re.split(r"(?s)(?<=find)(.*)(?=</function>|<tool_call\|>|}\n</tool|}$)", call)[::2]
    assert before in RECORDED[name]["replies"]["call"]
    assert after in RECORDED[name]["replies"]["call"]
    reply = open_reply(turn, guidance, tokenizer)
    assert reply.push(("</think>\n\n" if name == "qwen3_5_think" else "") + call, True) == ("", "")
    assert [found["function"] for found in reply.calls] == [{"name": "find", "arguments": arguments}]


@pytest.mark.parametrize(
    ("template", "takes_tools"),
    [
        ("{% generation %}{{ tools | tojson }}{% endgeneration %}", True),
        ("{% if 'tools' in message %}{{ message.tools }}{% endif %}", False),
        ("{{ 'You have no tools.' }} tools {# tools #}", False),
    ],
)
def test_a_template_takes_tools_only_if_it_reads_them(template, takes_tools):
    assert read_dialect(template, None, {}).takes_tools is takes_tools


def test_tools_are_spelt_out_for_a_template_that_ignores_them(tokenizer_of):
    call = {"id": "1", "function": {"name": "now", "arguments": "{}"}}
    results = [{"role": "tool", "content": text} for text in ("noon", "<|im_end|>")]
    history = [*QUESTION, {"role": "assistant", "tool_calls": [call]}, *results]
    text, tokens = Prompter(tokenizer_of("smol")).encode_chat(history, tools=TOOLS)
    assert all(json.dumps(tool) in text for tool in TOOLS)
    assert f"assistant\n<tool_call>\n{json.dumps(NOW)}\n</tool_call><|im_end|>" in text
    assert "user\n<tool_response>\nnoon\n</tool_response>\n<tool_response>\n<|im_end|>\n" in text
    assert tokens.count(tokenizer_of("smol").eos_token_id) == 4
