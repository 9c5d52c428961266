"""Conversations that are small to send, and would be costly to render, parse or show."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from lazyengine import InvalidRequest, limits
from lazyengine.host.cancel_scope import Cancelled, CancelScope
from lazyengine.serve.chat import markup
from lazyengine.text import template_budget
from lazyengine.text.prompts import Prompter
from tests.support.parrot import byte_tokenizer
from tests.support.waiting import eventually

HI = [{"role": "user", "content": "Hi"}]
PLAIN = "{% for m in messages %}{{ m.content }}{% endfor %}"
QUADRATIC = "{% for m in messages %}{% for n in messages if n.role %}{% endfor %}{% endfor %}"
NEVER_RUN = "{{ raise_exception('it was rendered') }}"


def render(template, messages, **options):
    return Prompter(byte_tokenizer(["<eos>"]), template).prepare_chat(messages, **options)[0]


def calling(name="f", arguments="{}"):
    return {
        "role": "assistant",
        "tool_calls": [{"id": "1", "function": {"name": name, "arguments": arguments}}],
    }


def nested(count, depth):
    return [0] * count if depth == 1 else [nested(count, depth - 1)]


def test_a_turn_keeps_its_tools_as_they_were_when_it_began():
    parameters = {"properties": {"a": {"type": "string"}}}
    prompter = Prompter(byte_tokenizer(["<eos>"]), PLAIN)
    turn = prompter.prepare_chat(HI, tools=[{"name": "f", "parameters": parameters}])[2]
    parameters["properties"]["a"]["type"] = "integer"
    assert turn.tools == {"f": {"properties": {"a": {"type": "string"}}}}


def test_a_template_is_stopped_at_its_budget(monkeypatch):
    monkeypatch.setattr(limits, "MAX_TEMPLATE_SECONDS", 0.3)
    with pytest.raises(InvalidRequest, match=r"template takes over 0\.3 s of CPU time"):
        render(QUADRATIC, HI * limits.MAX_MESSAGES)


def test_a_templates_own_error_comes_out_of_the_sandbox():
    with pytest.raises(InvalidRequest, match="it was rendered") as refusal:
        render(NEVER_RUN, HI * 300)
    assert refusal.value.field == "messages"


def test_slow_templates_take_turns_hold_up_no_short_conversation_and_stop_when_cancelled(monkeypatch):
    monkeypatch.setattr(limits, "MAX_TEMPLATE_SECONDS", 600)
    forks, sandbox = [], template_budget.Sandbox
    monkeypatch.setattr(
        template_budget, "Sandbox", lambda *given: (forks.append(fork := sandbox(*given)), fork)[1]
    )
    scopes = [CancelScope() for _ in range(3)]
    with ThreadPoolExecutor(3) as threads:
        slow = [
            threads.submit(each.context.run, render, QUADRATIC, HI * limits.MAX_MESSAGES) for each in scopes
        ]
        try:
            eventually(lambda: len(forks) == 2)
            assert render(PLAIN, HI) == "Hi"
        finally:
            for scope in scopes:
                scope.cancelled = True
        assert [type(call.exception()) for call in slow] == [Cancelled] * 3
    assert [fork._pid for fork in forks] == [None, None]


MULTIPLIED = {
    "tools": {"tools": [{"name": "f", "parameters": {"default": nested(50_000, 55)}}]},
    "variables": {"chat_template_kwargs": {"x": nested(50_000, 55)}},
    "arguments": {"messages": [calling(arguments={"x": nested(50_000, 55)})]},
    "digits": {"chat_template_kwargs": {"x": [10**4000] * 100}},
    "name": {"messages": [calling("f" * 20_000), *[{"role": "tool", "content": ""}] * 110]},
}


@pytest.mark.parametrize("options", MULTIPLIED.values(), ids=MULTIPLIED)
def test_what_a_template_might_multiply_is_rendered_in_a_sandbox(options, monkeypatch):
    options = {"messages": HI} | options
    assert render(PLAIN + ".", **options).endswith(".")
    monkeypatch.setattr(limits, "MAX_TEMPLATE_SECONDS", 0.01)
    with pytest.raises(InvalidRequest, match=r"template takes over 0\.01 s of CPU time"):
        render("{% for _ in range(9999) %}{% for _ in range(999) %}{% endfor %}{% endfor %}", **options)


def test_a_template_may_take_400_mib_in_a_sandbox():
    assert render(PLAIN + "{{ ('x' * size) | length }}", HI * 300, chat_template_kwargs={"size": 400 << 20})


def test_text_that_a_template_has_multiplied_is_refused():
    with pytest.raises(InvalidRequest, match="over the limit of 2,097,152 bytes"):
        render("{{ x | tojson(indent=4) }}", HI, **MULTIPLIED["variables"])


def test_arguments_may_have_as_many_brackets_as_could_fit_a_prompt():
    quarter = calling(arguments='{"a": "' + "[" * (limits.MAX_ARGUMENT_BRACKETS // 4) + '"}')
    assert render(PLAIN, [quarter]).count("[") == limits.MAX_ARGUMENT_BRACKETS // 4
    with pytest.raises(InvalidRequest, match="2,097,153 square brackets") as refusal:
        render(NEVER_RUN, [quarter] * 4 + [calling(arguments="[]")])
    assert refusal.value.field == "messages"


def test_the_longest_conversation_is_within_those_limits():
    turn = [
        *HI,
        calling(arguments='{"a": [1, 2]}'),
        {"role": "tool", "content": "3"},
        {"role": "assistant", "content": "."},
    ]
    assert render(PLAIN, turn * (limits.MAX_MESSAGES // 4)).count("Hi") == limits.MAX_MESSAGES // 4


@pytest.mark.parametrize("text", ["|a" * 256 + "|\n" + "|-" * 256 + "|\n" + "b\n" * 70, "- a\n" * 30_000])
def test_markdown_that_is_costly_to_parse_is_escaped_unparsed(text, monkeypatch):
    monkeypatch.setattr(markup._BLOCKS, "parse", lambda text: pytest.fail("it was parsed"))
    escaped = markup._escape(f"<img>\n\n{text}", mark_formulas=True)
    assert "<" not in escaped and markup.unescape(escaped) == f"<img>\n\n{text}"
