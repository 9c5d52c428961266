"""Reasoning, tool calls, structured output and astream, through a real engine."""

import asyncio
import json
import re
import threading
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from lazyengine import LLM, InvalidRequest, SamplingParams, StructuredOutputsParams
from lazyengine.core.scheduler import Scheduler
from lazyengine.worker import loop
from tests.support.parrot import ANSWER, ARGUMENTS, REASONING, save_parrot
from tests.support.pieces import metaspace
from tests.support.tiny import SMOLLM, save_tiny

HI = [{"role": "user", "content": "Hi"}]
ASKS = [{"role": "user", "content": "How is the weather?"}]
FOREVER = [{"role": "user", "content": "Go on forever."}]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": -5, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["a", "é", None]}, "maxItems": 2},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "now"}},
]


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"]
    good: bool


class Home(pydantic.BaseModel, extra="forbid"):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    engine = LLM(save_parrot(tmp_path_factory.mktemp("parrot")), max_model_len=2048)
    yield engine
    engine.close()


@pytest.fixture
def each_token(monkeypatch):
    """Every token is a chunk of its own, however fast they come."""
    monkeypatch.setattr(loop, "FLUSH_S", 0)


def chat(llm, messages=HI, options=None, **params):
    """The answers, which streaming must give too."""
    settings = SamplingParams(**{"seed": 0, "max_tokens": 300, **params})
    *chunks, last = llm.stream(messages, settings, **options or {})
    for answer in last.output.outputs:
        own = [chunk for chunk in chunks if chunk.completion_index == answer.index]
        assert "".join(chunk.text for chunk in own) == answer.text
        assert "".join(chunk.reasoning for chunk in own) == (answer.reasoning or "")
    return last.output.outputs


def variables(**values):
    return {"chat_template_kwargs": values}


@pytest.mark.parametrize("opened", [False, True])
def test_reasoning_is_split_from_the_answer(llm, each_token, opened):
    answer = llm.chat(HI, **variables(opened=opened))[0].outputs[0]
    assert (answer.reasoning, answer.text, answer.tool_calls) == (REASONING, ANSWER, [])
    chunks = list(llm.stream(HI, **variables(opened=opened)))
    assert [chunk.reasoning for chunk in chunks if chunk.reasoning] == ["Let", " me", " see", ", twice", "."]
    assert [chunk.text for chunk in chunks if chunk.text] == ["Hello", " there!"]


def test_a_raw_answer_is_left_whole(llm):
    answer = llm.generate("<|assistant|>", SamplingParams(thinking_token_budget=2))[0].outputs[0]
    assert (answer.reasoning, answer.text) == (None, f"<think>\nLet me\n</think>\n\n{ANSWER}")


@pytest.mark.parametrize(
    "template", [{"closed": True}, {}, {"opened": True}], ids=["obeys", "ignores", "opens"]
)
def test_reasoning_can_be_switched_off_whatever_the_template_makes_of_it(llm, template):
    (answer,) = chat(llm, options=variables(enable_thinking=False, **template))
    assert (answer.reasoning, answer.text) == (None, ANSWER)


@pytest.mark.parametrize("opened", [False, True])
@pytest.mark.parametrize(
    ("budget", "reasoning"),
    [(0, None), (1, "Let"), (3, "Let me see"), (5, REASONING), (6, REASONING), (-1, REASONING)],
)
def test_the_budget_closes_the_reasoning_and_the_answer_follows(llm, opened, budget, reasoning):
    (answer,) = chat(llm, options=variables(opened=opened), thinking_token_budget=budget)
    assert (answer.reasoning, answer.text, answer.finish_reason) == (reasoning, ANSWER, "stop")


def test_the_budget_leaves_an_answer_without_reasoning_alone(llm):
    assert chat(llm, FOREVER, thinking_token_budget=1, max_tokens=4)[0].text == "On and on and"


def test_markers_of_several_tokens_work_too(chatty):
    template = "{{ messages[0].content }}<think>\n{# </think> #}"
    params = {"thinking_token_budget": 4, "structured_outputs": {"choice": ["yes", "no"]}}
    (answer,) = chat(chatty, options={"chat_template": template}, **params)
    assert answer.reasoning == chatty.get_tokenizer().decode(answer.token_ids[:4]).strip()
    assert answer.text in ("yes", "no")


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    """An engine with a SentencePiece tokenizer and Mistral's markers, and a bias that makes it say " the"."""
    folder, tokenizer = tmp_path_factory.mktemp("pieces"), metaspace()
    tokenizer.add_tokens(["[TOOL_CALLS]", "[ARGS]"], special_tokens=True)
    save_tiny(folder, vocab_size=len(tokenizer))
    tokenizer.save_pretrained(folder)
    engine = LLM(folder)
    yield engine, {"logit_bias": {tokenizer.convert_tokens_to_ids("▁the"): 100}, "max_tokens": 3}
    engine.close()


def test_only_a_new_message_loses_the_space_before_its_first_word(pieces):
    llm, the = pieces
    (answer,) = chat(llm, **the)
    assert answer.text == llm.get_tokenizer().decode(answer.token_ids) == "the the the"
    assert llm.generate("Hi", SamplingParams(**the))[0].outputs[0].text == " the the the"
    begun = [*HI, {"role": "assistant", "content": "See"}]
    go_on = {"continue_final_message": True, "add_generation_prompt": False}
    assert chat(llm, begun, go_on, **the)[0].text == " the the the"
    assert chat(llm, structured_outputs={"choice": [" the"]}, **the)[0].text == " the"


def test_the_worker_stops_where_the_text_of_a_new_message_does(pieces):
    llm, the = pieces
    (answer,) = chat(llm, stop=" the", **the)
    assert (answer.text, len(answer.token_ids), answer.stop_reason) == ("the", 2, " the")


@pytest.mark.parametrize("markers", ["[TOOL_CALLS] [", "[TOOL_CALLS][", "[TOOL_CALLS][ARGS]"])
def test_a_call_can_be_forced_in_mistrals_formats(pieces, markers):
    options = {"tools": TOOLS, "tool_choice": {"function": {"name": "weather"}}}
    options["chat_template"] = f"{{% if tools %}}{{# {markers} #}}{{% endif %}}Hi"
    for answer in chat(pieces[0], options=options, n=3):
        (call,) = answer.tool_calls
        assert (answer.text, call["function"]["name"], len(call["id"])) == ("", "weather", 9)
        assert pieces[0].get_tokenizer().decode(answer.token_ids).startswith(markers.removesuffix("[ARGS]"))
        jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMA)


def test_a_call_is_parsed_and_is_valid_as_history(llm):
    (answer,) = chat(llm, ASKS, {"tools": TOOLS})
    (call,) = answer.tool_calls
    assert (answer.text, answer.finish_reason, call["type"]) == ("One moment.", "stop", "function")
    assert call["function"] == {"name": "weather", "arguments": json.dumps(ARGUMENTS)}
    history = [*ASKS, {"role": "assistant", "content": answer.text, "tool_calls": answer.tool_calls}]
    output = llm.chat(
        [*history, {"role": "tool", "tool_call_id": call["id"], "content": "Sun"}], tools=TOOLS
    )[0]
    assert f"'arguments': {ARGUMENTS}" in output.prompt
    assert output.outputs[0].text == ANSWER


def test_tool_choice_none_hides_the_tools(llm):
    output = llm.chat(ASKS, tools=TOOLS, tool_choice="none")[0]
    assert "now" not in output.prompt
    assert not output.outputs[0].tool_calls


@pytest.mark.parametrize(
    ("choice", "names"), [("required", {"weather"}), ({"function": {"name": "now"}}, {"now"})]
)
def test_a_forced_call_follows_the_reasoning_and_fits_its_schema(llm, choice, names):
    answers = chat(llm, options={"tools": TOOLS, "tool_choice": choice}, n=12, max_tokens=1500)
    assert {(answer.reasoning, answer.text, bool(answer.tool_calls)) for answer in answers} == {
        (REASONING, "", True)
    }
    calls = [call["function"] for answer in answers for call in answer.tool_calls]
    assert {call["name"] for call in calls} == names
    assert choice == "required" or len(calls) == len(answers)
    for call in calls:
        jsonschema.validate(
            json.loads(call["arguments"]), SCHEMA if call["name"] == "weather" else {"const": {}}
        )


def test_a_python_function_is_a_tool(llm):
    def switch(on: bool, loud: bool | None = None) -> str:
        """Switch the light.

        Args:
            on: Whether it shines.
            loud: Whether it clicks.
        """

    (answer,) = chat(llm, options={"tools": [switch], "tool_choice": {"function": {"name": "switch"}}})
    assert json.loads(answer.tool_calls[0]["function"]["arguments"])["on"] in (True, False)


def test_with_tools_and_a_shape_the_answer_is_a_call_or_has_the_shape(llm):
    answers = chat(llm, options={"tools": TOOLS[1:]}, n=12, structured_outputs={"choice": ["yes"]})
    assert {(answer.text, bool(answer.tool_calls)) for answer in answers} == {("yes", False), ("", True)}


def test_100_of_100_near_random_answers_fit_the_schema(llm):
    answers = chat(llm, n=100, structured_outputs=StructuredOutputsParams(json=SCHEMA))
    for answer in answers:
        assert (answer.reasoning, answer.finish_reason) == (REASONING, "stop")
        jsonschema.validate(json.loads(answer.text), SCHEMA)
    assert len({answer.text for answer in answers}) == 100


@pytest.mark.parametrize(
    ("shape", "pattern"),
    [
        ({"json": json.dumps({"enum": [1, 2, 3, "x"]})}, '[123]|"x"'),
        ({"json": Home}, r'\{"pet": \{"kind": ("cat"|"dog", "good": (true|false))\}\}'),
        ({"regex": r"\d{3}/\w"}, r"[0-9]{3}/[0-9a-zA-Z_]"),
        ({"regex": r"^(?i)a|b$"}, "[abAB]"),
        ({"regex": "\n\n [xy]\n"}, "\n\n [xy]\n"),
        ({"choice": ['a"b', "é\n", "🙂", "a.*"]}, 'a"b|é\n|🙂|a\\.\\*'),
        ({"choice": ["", "</think>", "<tool_call>"]}, "|</think>|<tool_call>"),
        ({"grammar": 'start: "(" start ")" | "x"'}, r"\(*x\)*"),
        ({"grammar": 'root ::= "SELECT " column\ncolumn ::= "a" | "b"'}, "SELECT [ab]"),
    ],
)
def test_each_kind_of_shape_holds_after_the_reasoning(llm, shape, pattern):
    answers = chat(llm, n=8, structured_outputs=shape)
    assert all(re.fullmatch(pattern, answer.text) for answer in answers), answers
    assert {(answer.reasoning, answer.finish_reason) for answer in answers} == {(REASONING, "stop")}
    assert len({answer.text for answer in answers}) > 1


def test_json_object_gives_an_object(llm):
    closers = llm.get_tokenizer().convert_tokens_to_ids(['"', "}", "]"])
    bias = dict(zip(closers, (4, 3, 3), strict=True))
    values = [
        json.loads(a.text) for a in chat(llm, n=8, structured_outputs={"json_object": True}, logit_bias=bias)
    ]
    assert all(isinstance(value, dict) for value in values)
    assert any(values)


def test_a_batch_mixes_shapes_and_a_raw_answer_is_all_shape(llm):
    shapes = [{"choice": ["a"]}, None, {"regex": "b{3}"}]
    outputs = llm.generate(["<|assistant|>"] * 3, [SamplingParams(structured_outputs=s) for s in shapes])
    whole = f"<think>\n{REASONING}\n</think>\n\n{ANSWER}"
    assert [output.outputs[0].text for output in outputs] == ["a", whole, "bbb"]


def test_an_answer_that_is_cut_short_says_so(llm):
    (answer,) = chat(llm, structured_outputs={"regex": "a{50}"}, max_tokens=12)
    assert (answer.text, answer.finish_reason) == ("aaa", "length")
    (answer,) = chat(llm, structured_outputs={"grammar": 'start: "a" endless\nendless: endless'})
    assert (answer.text, answer.finish_reason, answer.stop_reason) == ("a", "length", "grammar")


@pytest.mark.timeout(60, method="thread")
@pytest.mark.parametrize("shape", [{"grammar": 'start: /b+/ "b"'}, {"regex": "(b{9999}){9999}"}])
def test_a_shape_that_forces_endless_text_does_not_hang(llm, shape):
    assert chat(llm, structured_outputs=shape, max_tokens=12)[0].text == "bbb"


def test_a_deeply_nested_schema_does_not_overflow_the_stack(llm):
    chain = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(2000)} | {"d2000": {"type": "null"}}
    assert chat(llm, structured_outputs={"json": {"$ref": "#/$defs/d0", "$defs": chain}})[0].text == "null"


@pytest.mark.parametrize(
    ("shape", "error"),
    [
        ({}, "sets nothing"),
        ({"regex": "a", "choice": ["a"]}, "sets regex and choice"),
        ({"schema": {}}, "no field 'schema'"),
        ({"json": "{"}, "json is not JSON"),
        ({"json": {"type": "thing"}}, "json cannot be used"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "json cannot be used"),
        ({"json": {"$ref": "other.json"}}, "json cannot be used"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"description": "x" * 2**17}}, "over the limit of 131,072"),
        ({"regex": "(a"}, "regex cannot be used"),
        ({"regex": "(?=a)"}, "regex cannot be used"),
        ({"choice": "ab"}, "list of one or more strings"),
        ({"choice": list(map(str, range(1025)))}, "at most 1,024"),
        ({"grammar": "start: missing"}, "grammar cannot be used"),
        ({"grammar": "root ::= ("}, "grammar cannot be used"),
    ],
)
def test_a_wrong_shape_is_refused_before_any_work(llm, shape, error):
    with pytest.raises(InvalidRequest, match=f"^structured_outputs.*{error}"):
        llm.stream(HI, SamplingParams(structured_outputs=shape))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"tools": TOOLS[0]}, "tools is"),
        ({"tools": [{"function": {"name": 'a"b'}}]}, r"tools\[0\] has the name"),
        ({"tools": TOOLS * 2}, "two functions named"),
        ({"tools": TOOLS * 65}, "at most 128"),
        ({"tools": [lambda x: x]}, "cannot be described"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": TOOLS, "tool_choice": "weather"}, "tool_choice is 'weather'"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "x"}}}, "not in tools"),
        ({"tools": [{"name": "x", "parameters": {"type": 1}}], "tool_choice": "required"}, "cannot be used"),
    ],
)
def test_wrong_tools_are_refused_before_any_work(llm, options, error):
    with pytest.raises(InvalidRequest, match=error):
        llm.stream(HI, **options)


def test_astream_gives_what_stream_gives_and_raises_what_it_raises(llm, each_token):
    async def read(messages):
        return [(chunk.reasoning, chunk.text, chunk.token_ids) async for chunk in llm.astream(messages)]

    async def main():
        return await asyncio.gather(read(HI), read(ASKS), read([{"content": "Hi"}]), return_exceptions=True)

    *streams, error = asyncio.run(main())
    assert streams == [[(c.reasoning, c.text, c.token_ids) for c in llm.stream(m)] for m in (HI, ASKS)]
    assert isinstance(error, InvalidRequest)


@pytest.mark.parametrize("how", ["cancel", "close"])
def test_astream_can_be_left_while_a_step_hangs_which_ends_the_work(llm, each_token, monkeypatch, how):
    gate, withdrawn, commit, end = threading.Event(), threading.Event(), Scheduler.commit, Scheduler.end
    steps = iter([False, False])

    def held(*arguments):
        assert not next(steps, True) or gate.wait(30)
        commit(*arguments)

    def ended(self, sequence, finish=None):
        end(self, sequence, finish)
        if finish is None:
            withdrawn.set()

    monkeypatch.setattr(Scheduler, "commit", held)
    monkeypatch.setattr(Scheduler, "end", ended)

    async def main():
        stream = llm.astream(FOREVER)
        assert [(await anext(stream)).text for _ in range(2)] == ["On", " and"]
        if how == "close":
            return await stream.aclose()
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(anext(stream), 0.01)

    try:
        asyncio.run(main())
    finally:
        gate.set()
    assert withdrawn.wait(30)


def test_the_examples_of_the_manual_run_on_a_real_model(capsys):
    page = (Path(__file__).parents[2] / "docs" / "outputs.md").read_text(encoding="utf-8")
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    # A smaller model, and short answers that are the same each time.
    code = code.replace('"Qwen/Qwen3-0.6B"', f"{SMOLLM!r}, seed=0").replace("max_tokens=512", "max_tokens=4")
    code = code.replace("capital of France?", "capital of France? Be brief.")
    exec(code, names := {"__name__": __name__})
    names["llm"].close()
    assert "Paris" in capsys.readouterr().out
    assert [message["role"] for message in names["messages"]] == ["user", "assistant", "tool"]
    assert names["final"].token_ids
