"""The guide on each kind of tokenizer: what it forces must read as the same text to the caller."""

import pytest

from lazyengine import InvalidRequest, StructuredOutputsParams
from lazyengine.text.detokenizer import Detokenizer
from lazyengine.text.grammars import Vocabulary
from lazyengine.text.guide import AnswerGuide
from lazyengine.text.prompts import Prompter
from lazyengine.text.turns import guidance_for

HI = [{"role": "user", "content": "Hi"}]
NOW = [{"name": "now"}]


def sampled_text(tokenizer, shape=None, **options):
    """Takes the last token that each mask allows, from a guide that is rebuilt at every step."""
    vocabulary = Vocabulary(tokenizer, [tokenizer.eos_token_id])
    _, prompt, turn = Prompter(tokenizer).prepare_chat(HI, chat_template="{{ '<think>' }}", **options)
    guidance, tokens, done = guidance_for(turn, shape, 0, vocabulary), [], False
    while not done:
        guide = AnswerGuide(guidance, vocabulary.index(), vocabulary.matcher(guidance.grammar), tokens)
        tokens.append(int.from_bytes(guide.mask(), "little").bit_length() - 1)
        guide.advance(tokens[-1])
        done = guide.complete
    text = Detokenizer(tokenizer, prompt, markers=turn.dialect.markers)
    return "".join(map(text.push, tokens)) + text.flush()


@pytest.mark.parametrize("kind", ["smol", "metaspace", "legacy", "unflagged"])
def test_forced_text_gains_and_loses_no_space(tokenizer_of, kind):
    shape = StructuredOutputsParams(choice=[" the <b>é🙂"])
    assert sampled_text(tokenizer_of(kind), shape) == "\n</think>\n\n the <b>é🙂"
    call = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    assert sampled_text(tokenizer_of(kind), tools=NOW, tool_choice="required") == f"\n</think>\n\n{call}"


@pytest.mark.parametrize("kind", ["unigram", "python"])
def test_a_tokenizer_that_llguidance_cannot_read_is_named_as_the_cause(tokenizer_of, kind):
    with pytest.raises(InvalidRequest, match=r"structured_outputs\.regex needs llguidance.*tokenizer"):
        sampled_text(tokenizer_of(kind), StructuredOutputsParams(regex="a"))
