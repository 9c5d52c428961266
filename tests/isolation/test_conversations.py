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
NEVER_RUN = "{{ raise_exception('it was rendered') }}"


def quadratic(read):
    return (
        "{% for m in messages %}{% for n in messages %}{% if "
        + read
        + " %}{% endif %}{% endfor %}{% endfor %}"
    )


def render(template, messages, **options):
    return Prompter(byte_tokenizer(["<eos>"]), template).prepare_chat(messages, **options)[0]


def calling(name="f", arguments="{}"):
    return {
        "role": "assistant",
        "tool_calls": [{"id": "1", "function": {"name": name, "arguments": arguments}}],
    }


def nested(count, depth):
    return [0] * count if depth == 1 else [nested(count, depth - 1)]


@pytest.mark.parametrize("read", ["n.role", "n['role']", "n.get('role')"])
def test_a_template_is_stopped_at_its_budget(read, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TEMPLATE_SECONDS", 0.3)
    with pytest.raises(InvalidRequest, match=r"template takes over 0\.3 s of CPU time for these messages"):
        render(quadratic(read), HI * limits.MAX_MESSAGES)


def test_slow_templates_take_turns_hold_up_no_quick_one_and_stop_when_cancelled(monkeypatch):
    monkeypatch.setattr(limits, "MAX_TEMPLATE_SECONDS", 600)
    monkeypatch.setattr(template_budget, "_QUICK_S", 0.05)
    waits, take_turn = [], template_budget.take_turn
    monkeypatch.setattr(
        template_budget, "take_turn", lambda turns: (waits.append(turns), take_turn(turns))[1]
    )
    scopes = [CancelScope(), CancelScope()]
    with ThreadPoolExecutor(2) as threads:
        slow = [
            threads.submit(scope.context.run, render, quadratic("n.role"), HI * limits.MAX_MESSAGES)
            for scope in scopes
        ]
        try:
            eventually(lambda: len(waits) == 2)
            assert render(PLAIN, HI) == "Hi"
            assert not waits[0].acquire(blocking=False)
        finally:
            for scope in scopes:
                scope.cancelled = True
        assert [type(call.exception()) for call in slow] == [Cancelled] * 2
    assert waits[0].acquire(blocking=False)
    waits[0].release()


@pytest.mark.parametrize(
    ("field", "words", "options"),
    [
        ("tools", "nested values", {"tools": [{"name": "f", "parameters": {"default": nested(50_000, 55)}}]}),
        ("chat_template_kwargs", "nested values", {"chat_template_kwargs": {"x": nested(50_000, 55)}}),
        ("messages", "nested values", {"messages": [calling(arguments={"x": nested(50_000, 55)})]}),
        ("messages", "brackets", {"messages": [calling(arguments='{"a": [' + "[]," * 70_000 + "0]}")] * 4}),
        (
            "messages",
            "repeats",
            {"messages": [calling("f" * 2000), *[{"role": "tool", "content": ""}] * 2000]},
        ),
    ],
)
def test_what_a_template_would_multiply_is_refused_before_it_runs(field, words, options):
    with pytest.raises(InvalidRequest, match=words) as refusal:
        render(NEVER_RUN, **{"messages": HI} | options)
    assert refusal.value.field == field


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
