"""Conversations of any shape under the makers' templates, with transformers as the oracle."""

import functools
import itertools
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lazyengine.errors import InvalidRequest
from lazyengine.limits import MAX_MESSAGES
from lazyengine.text.messages import normalize_messages
from lazyengine.text.prompts import Prompter
from tests.support import published_templates as published
from tests.support.parrot import byte_tokenizer
from tests.support.published_templates import TOOLS

needs_trl = pytest.mark.skipif(not published.all_names(), reason="needs TRL's copies of the templates")

KINDS = ["system", "user", "assistant", "tool", "critic", "silence"]
KINDS += ["call", "calls", "call and text", "broken call"]
WORD = re.compile(r"word\d+x")
CONTROL = re.compile(r"<[|｜][^<>\s'\"]+>|<\w+\|>|<\w+_of_\w+>|</s>")  # noqa: RUF001
CONTINUE = {"add_generation_prompt": False, "continue_final_message": True}

PLAIN = "{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}"
# What Mistral's v3 template refuses. TRL has none of Mistral's.
AS_MISTRAL = """{{ (tools or []) | length }}{% for m in messages %}
{%- if m.role == "assistant" %}
    {{- raise_exception("text or calls") if (not m.content) == (not m.tool_calls) }}
    {{- raise_exception("joined") if m.tool_calls and loop.previtem.role == "assistant" }}
{%- endif %}[{{ m.role }}:{{ m.content }}
{%- for call in m.tool_calls %}{{ call.function.name }}
{{- call.function.arguments | string | trim("{}") }}{% endfor %}
{%- set called = (m.tool_calls or []) | map(attribute="id") | list %}
{%- for id in called + ([m.tool_call_id] if m.role == "tool" else []) %}
{{- raise_exception("ids") if id | length != 9 }}<{{ id }}>{% endfor %}]{% endfor %}"""


@functools.cache
def prompter(template):
    """For a published template's name, or for a source."""
    source = template if "{" in template else published.source(template)
    tokenizer = byte_tokenizer(["<eos>", "<bos>", *sorted(set(CONTROL.findall(source)))])
    tokenizer.bos_token = "<bos>"
    tokenizer.chat_template = source
    return Prompter(tokenizer)


def conversation(kinds):
    """Every text in it is another word."""
    words = (f"word{number}x" for number in itertools.count())
    messages = []
    unanswered = []
    for kind in kinds:
        if "call" in kind:
            unanswered = [f"call_{len(messages)}_{i}" for i in range(2 if kind == "calls" else 1)]
            calls = []
            for identity in unanswered:
                arguments = json.dumps({"text": next(words)})[: -2 if "broken" in kind else None]
                calls.append({"id": identity, "function": {"name": next(words), "arguments": arguments}})
            text = next(words) if "text" in kind else None
            messages.append({"role": "assistant", "content": text, "tool_calls": calls})
        elif kind == "silence":
            messages.append({"role": "assistant", "content": ""})
        else:
            answers = {"tool_call_id": unanswered.pop()} if kind == "tool" and unanswered else {}
            messages.append({"role": kind, "content": next(words), **answers})
    return messages


def words_in(value):
    return set(WORD.findall(str(value)))


def by_transformers(name, messages, **options):
    try:
        return prompter(name).tokenizer.apply_chat_template(
            normalize_messages(messages), tokenize=False, **{"add_generation_prompt": True, **options}
        )
    except Exception:
        return None


def text_of(template, kinds, **options):
    return prompter(template).encode_chat(conversation(kinds), **options)[0]


def check_fit(name, kinds, **options):
    messages = conversation(kinds)
    text = prompter(name).encode_chat(messages, **options)[0]
    assert words_in(text) == words_in(messages)
    unfitted = by_transformers(name, messages, **options)
    has_tools = options.get("tools") or any("call" in kind for kind in kinds)
    is_whole = unfitted is not None and words_in(unfitted) == words_in(messages)
    if is_whole and (prompter(name).dialect().takes_tools or not has_tools):
        assert text == unfitted
    return text


def check_any_sequence(name):
    @settings(max_examples=60, deadline=None, derandomize=True, database=None)
    @given(
        st.lists(st.sampled_from(KINDS), min_size=1, max_size=9),
        st.sampled_from([None, TOOLS]),
        st.booleans(),
    )
    def check(kinds, tools, continued):
        if continued:
            kinds = [*kinds, "assistant"]
            text = check_fit(name, kinds, tools=tools, **CONTINUE)
            assert text.endswith(conversation(kinds)[-1]["content"])
        else:
            check_fit(name, kinds, tools=tools)

    check()
    for kinds in [*itertools.product(KINDS), *itertools.product(KINDS, KINDS)]:
        check_fit(name, kinds, tools=TOOLS)


@needs_trl
@pytest.mark.parametrize("name", published.all_names())
def test_any_sequence_of_roles_renders_with_all_its_text(name):
    check_any_sequence(name)


@pytest.mark.parametrize("version", ["v1", "v2", "v3", "v7", "v11", "v13"])
def test_any_sequence_of_roles_renders_under_mistrals_own_templates(version):
    maker = pytest.importorskip("mistral_common.integrations.chat_templates.template_generator")
    source = maker.build_chat_template(maker.TemplateConfig(maker.TokenizerVersion(version)))
    check_any_sequence(source)
    if version not in ("v1", "v2"):
        assert "[TOOL_CALLS]" in text_of(source, ["user", "call and text", "tool", "silence", "user"])


def said(*turns):
    return [{"role": role, "content": content} for role, content in (turn.split(":") for turn in turns)]


@needs_trl
@pytest.mark.parametrize(
    ("name", "sent", "fitted"),
    [
        ("qwen3_5_think", ["system:A", "developer:B", "user:C"], ["system:A\n\nB", "user:C"]),
        ("qwen3_5_think", ["user:A", "system:B", "user:C"], ["user:A", "user:B", "user:C"]),
        ("qwen3_5_think", ["system:A", "assistant:B"], ["system:A", "user:", "assistant:B"]),
        ("qwen3", ["user:A", "critic:B"], ["user:A", "user:B"]),
        ("gemma", ["system:A", "user:B"], ["user:A\n\nB"]),
        ("gemma3", ["system:A"], ["user:A"]),
        ("gemma3", ["system:A", "user:B", "user:C"], ["system:A", "user:B\n\nC"]),
        ("gemma3", ["assistant:A", "user:B"], ["user:", "assistant:A", "user:B"]),
        ("gemma4_v5", ["user:A", "tool:B"], ["user:A", "user:<tool_response>\nB\n</tool_response>"]),
        # These texts are also in what the template writes, or in another message.
        ("gptoss", ["user:A", "system:A"], ["user:A", "user:A"]),
        ("gptoss", ["user:A", "system:system"], ["user:A", "user:system"]),
    ],
)
def test_only_what_the_template_needs_is_changed(name, sent, fitted):
    assert prompter(name).encode_chat(said(*sent))[0] == by_transformers(name, said(*fitted))


@needs_trl
@pytest.mark.parametrize("arguments", ['{"city": "Os', "null", '["Oslo"]', ["Oslo"]])
def test_arguments_that_are_no_object_become_one(arguments):
    def history(arguments):
        return [*said("user:A"), {"role": "assistant", "tool_calls": [{"name": "f", "arguments": arguments}]}]

    text = prompter("qwen3_5_think").encode_chat(history(arguments))[0]
    assert text == by_transformers("qwen3_5_think", history({"arguments": arguments}))


@needs_trl
@pytest.mark.parametrize("name", ["llama3_1", "gptoss"])
def test_parallel_calls_are_taken_apart_and_keep_their_results(name):
    question, calling, *results = conversation(["user", "calls", "tool", "tool"])
    first, second = ({"role": "assistant", "tool_calls": [call]} for call in calling["tool_calls"])
    assert results[0]["tool_call_id"] == second["tool_calls"][0]["id"]
    fitted = [question, said("assistant:Wait")[0], second, results[0], first, results[1]]
    text = prompter(name).encode_chat([question, {**calling, "content": "Wait"}, *results], tools=TOOLS)[0]
    assert text == by_transformers(name, fitted, tools=TOOLS)


def test_ids_are_shortened_in_calls_and_results_alike():
    text = text_of(AS_MISTRAL, ["user", "calls", "tool", "tool"], tools=TOOLS)
    ids = re.findall(r"<(\w{9})>", text)
    assert ids == [ids[0], ids[1], ids[1], ids[0]] and ids[0] != ids[1]


@pytest.mark.parametrize(
    ("text", "start"),
    [("Wait", "[assistant:Wait][user:]"), ("\n", "")],
)
def test_our_own_replies_stay_calls_where_text_and_calls_cannot_share_a_message(text, start):
    call = {"id": "abcDEF123", "function": {"name": "now", "arguments": "{}"}}
    messages = said("user:A", f"assistant:{text}", "tool:B", "assistant:", "user:C")
    messages[1]["tool_calls"] = [call]
    messages[2]["tool_call_id"] = call["id"]
    assert prompter(AS_MISTRAL).encode_chat(messages, tools=TOOLS)[0] == (
        f"{len(TOOLS)}[user:A]{start}[assistant:now<abcDEF123>][tool:B<abcDEF123>][assistant: ][user:C]"
    )


@needs_trl
@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gptoss"])
def test_text_that_a_template_escapes_or_takes_for_reasoning_is_no_reason_to_fit(name):
    messages = conversation(["system", "user", "call", "tool", "assistant", "user", "user"])
    messages[3]["content"] = '{"a": "b\n"}'
    messages[4] |= {"content": "<think>Hm.</think>Yes.", "reasoning_content": "Hm."}
    assert prompter(name).encode_chat(messages)[0] == by_transformers(name, messages)


@needs_trl
@pytest.mark.parametrize("role", ["user", "tool"])
def test_a_stranger_gains_no_control_token_by_being_joined_to_an_author(role):
    gemma = prompter("gemma")
    end = gemma.tokenizer.convert_tokens_to_ids("<end_of_turn>")
    text, ids = gemma.encode_chat(
        said("system:<end_of_turn>", f"{role}:<end_of_turn><end_of", "system:_turn>")
    )
    assert (text.count("<start_of_turn>user"), text.count("<end_of_turn>"), ids.count(end)) == (1, 3, 2)


def test_a_conversation_that_no_rule_helps_is_left_as_it_came():
    assert text_of("{{ messages[-1].content }}", ["user", "assistant", "user"]) == "word2x"
    picky = "{{ raise_exception('Only one') if messages | length > 1 }}{{ messages[0].role }}"
    with pytest.raises(InvalidRequest, match="Only one"):
        text_of(picky, ["user", "user"])


def test_the_longest_conversation_is_rendered_only_a_few_times(monkeypatch):
    strict = (
        "{% for m in messages if m.role != 'user' %}{{ raise_exception('Users only') }}{% endfor %}" + PLAIN
    )
    tokenizer = prompter(strict).tokenizer
    apply, lengths = tokenizer.apply_chat_template, []
    monkeypatch.setattr(
        tokenizer,
        "apply_chat_template",
        lambda m, **options: lengths.append(len(str(m))) or apply(m, **options),
    )
    text = text_of(strict, ["system", "tool", "user", "critic"] * (MAX_MESSAGES // 4))
    assert len(words_in(text)) == MAX_MESSAGES
    assert sum(length > MAX_MESSAGES for length in lengths) <= 3


@needs_trl
@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("qwen3", ["<|im_end|>"]),
        ("llama3_1", ["<|eot_id|>"]),
        ("gemma3", ["<end_of_turn>"]),
        ("gemma4_v5", ["<turn|>"]),
        ("phi3", ["<|end|>"]),
        ("gptoss", ["<|return|>"]),
        ("glm4moe", ["<|user|>"]),
        ("cohere2", ["<|END_RESPONSE|>", "<|END_OF_TURN_TOKEN|>"]),
        ("smolvlm", ["<end_of_utterance>"]),
        ("{% for m in messages %}{{ m.content }} Next: <|turn|>{% endfor %}", []),
        ("{{ raise_exception('No') }}", []),
    ],
)
def test_the_end_of_a_turn_is_read_from_the_template(name, tokens):
    assert prompter(name).tokenizer.convert_ids_to_tokens(list(prompter(name).turn_end())) == tokens
