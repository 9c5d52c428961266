"""Mistral's call formats, by the version of its tokenizers.

With `mistral-common` installed, the replies below are compared with what Mistral's own templates write.
"""

import functools
import json
import re

import pytest

from lazyengine.text.grammars import Vocabulary
from lazyengine.text.prompts import Prompter
from lazyengine.text.reply_parser import open_reply
from lazyengine.text.turns import guidance_for
from tests.support.parrot import byte_tokenizer
from tests.support.published_templates import FIND, NOW, QUESTION, TOOLS
from tests.support.replies import calls_of, listen

END = "</s>"
SPECIAL = [END, "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]"]
ID = "abcDEF123"
ARGUMENTS = json.dumps(FIND["arguments"], ensure_ascii=False)
LIST = json.dumps([{**NOW, "id": ID}, {**FIND, "id": ID}], ensure_ascii=False)
# A message that calls NOW and FIND.
REPLIES = {
    "v3 spm": f"[TOOL_CALLS] {LIST}",
    "v3": f"[TOOL_CALLS]{LIST}",
    "v11": f"[TOOL_CALLS]now[CALL_ID]{ID}[ARGS]{{}}[TOOL_CALLS]find[CALL_ID]{ID}[ARGS]{ARGUMENTS}",
    "v13": f"[TOOL_CALLS]now[ARGS]{{}}[TOOL_CALLS]find[ARGS]{ARGUMENTS}",
}
VERSIONS = pytest.mark.parametrize("version", REPLIES)
STEPS = pytest.mark.parametrize("step", [1, 9999])


@functools.cache
def prompter(version):
    """Its template names the same markers as Mistral's."""
    tokenizer = byte_tokenizer(SPECIAL)
    tokenizer.chat_template = f"{{% if tools %}}{{% endif %}}{{# [THINK] {REPLIES[version]} #}}[/INST]"
    return Prompter(tokenizer)


@VERSIONS
@STEPS
@pytest.mark.parametrize(
    ("start", "reasoning", "text"),
    [
        ("", None, ""),
        ("See [1].", None, "See [1]."),
        ("[THINK]Hm.[/THINK]So.", "Hm.", "So."),
        ("[THINK]Hm.", "Hm.", ""),
    ],
)
def test_calls_are_read_and_get_ids_that_mistral_takes(version, step, start, reasoning, text):
    output = listen(prompter(version), start + REPLIES[version] + END, [END], step)
    assert (output.reasoning, output.text, calls_of(output)) == (reasoning, text, [NOW, FIND])
    first, second = (call["id"] for call in output.tool_calls)
    assert first != second
    assert re.fullmatch("[a-zA-Z0-9]{9} [a-zA-Z0-9]{9}", f"{first} {second}")


@STEPS
@pytest.mark.parametrize(
    ("reply", "text", "calls"),
    [
        (REPLIES["v3"], "", [NOW, FIND]),
        (REPLIES["v3"].removesuffix("]"), "", [NOW, FIND]),
        ("[TOOL_CALLS] now [ARGS] {} Done.", " Done.", [NOW]),
        ("[TOOL_CALLS]now{}", "", [NOW]),
        ("[TOOL_CALLS]now[ARGS]{}[TOOL_CALLS]find[ARGS]{", "[TOOL_CALLS]find[ARGS]{", [NOW]),
        (f'[TOOL_CALLS][{json.dumps(NOW)}, {{"na', ', {"na', [NOW]),
        ("[TOOL_CALLS][1]", "[TOOL_CALLS][1]", []),
        ("[TOOL_CALLS]now[ARGS]", "[TOOL_CALLS]now[ARGS]", []),
    ],
)
def test_whole_calls_count_in_either_format_and_the_rest_stays_text(reply, text, calls, step):
    output = listen(prompter("v13"), reply, [END], step)
    assert (output.text, calls_of(output)) == (text, calls)


@VERSIONS
def test_forced_calls_are_written_as_the_template_would_but_for_the_ids(version):
    tokenizer = prompter(version).tokenizer
    vocabulary = Vocabulary(tokenizer, [tokenizer.eos_token_id])
    text = REPLIES[version].replace(f', "id": "{ID}"', "").replace(f"[CALL_ID]{ID}", "")
    tokens = prompter(version).encode(text)

    def guided(choice):
        turn = prompter(version).prepare_chat(QUESTION, tools=TOOLS, tool_choice=choice)[2]
        guidance = guidance_for(turn, None, None, vocabulary)
        return vocabulary.matcher(guidance.grammar), open_reply(turn, guidance, tokenizer)

    matcher, reply = guided("required")
    assert matcher.consume_tokens(tokens)
    assert matcher.is_accepting()
    assert reply.push(text, True) == ("", "")
    assert [call["function"]["arguments"] for call in reply.calls] == ["{}", ARGUMENTS]
    one, _ = guided({"function": {"name": "now"}})
    assert tokenizer.decode(tokens[: one.validate_tokens(tokens)]).endswith(("{}", "{}}"))


@VERSIONS
def test_mistrals_own_template_is_recognised_and_takes_our_calls_back(version):
    maker = pytest.importorskip("mistral_common.integrations.chat_templates.template_generator")
    config = maker.TemplateConfig(maker.TokenizerVersion(version.split()[0]), spm="spm" in version)
    options = {"tools": TOOLS, "chat_template": maker.build_chat_template(config)}
    turn, stand_in = (prompter(version).prepare_chat(QUESTION, **o)[2] for o in (options, {"tools": TOOLS}))
    assert turn.calls is stand_in.calls
    calls = listen(prompter(version), REPLIES[version], [END], **options).tool_calls
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "1"} for call in calls]
    history = [*QUESTION, {"role": "assistant", "tool_calls": calls}, *results]
    rendered = prompter(version).encode_chat(history, **options)[0]
    assert REPLIES[version] + END in re.sub("|".join(call["id"] for call in calls), ID, rendered)
