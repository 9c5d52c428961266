"""Texts of many windows, with each tokenizer's own result for the whole text as the oracle."""

import random

import pytest
from tokenizers import AddedToken, Regex, pre_tokenizers

from lazyengine.errors import InvalidRequest
from lazyengine.limits import MAX_PROMPT_BYTES
from lazyengine.text import safe_encoder, windows
from lazyengine.text.prompts import Prompter, PromptRoom, load_tokenizer
from lazyengine.text.windows import WINDOW
from tests.support.tiny import SMOLLM

KINDS = ["smol", "gpt2", "metaspace", "legacy", "unflagged", "unigram"]
UNITS = [
    "a",
    "ab",
    " ",
    "\n",
    " \n",
    "1",
    "1234567",
    "🙂",
    "你好",
    "e\u0301",
    "-",
    " the",
    "<|im_end|>",
    "<b>",
]
PROSE = "The cat, which was 12 years old, sat on the mat.\n"


def texts():
    """Runs that span windows, where a cut matters most, and mixtures of shorter runs."""
    yield from ("x" + unit * (2 * WINDOW // len(unit) + 1) + "<|im_end|>y" for unit in UNITS)
    rng = random.Random(0)
    for longest in (3, 100, 2000):
        text = ""
        while len(text) < 3 * WINDOW:
            text += rng.choice(UNITS) * rng.randint(1, longest)
        yield text


def user(content):
    return [{"role": "user", "content": content}]


@pytest.fixture
def lengths(monkeypatch):
    """Those of the texts that a Rust tokenizer is given."""
    seen = []
    encode = windows._encode
    monkeypatch.setattr(
        windows, "_encode", lambda t, text, size: seen.append(len(text)) or encode(t, text, size)
    )
    return seen


@pytest.mark.parametrize("kind", KINDS)
def test_the_tokens_are_the_tokenizers(tokenizer_of, kind):
    tokenizer = tokenizer_of(kind)
    prompter = Prompter(tokenizer)
    for text in texts():
        expected = tokenizer.encode(text, verbose=False)
        assert prompter.encode(text, PromptRoom(len(expected) + 1)) == expected, repr(text[:20])


@pytest.mark.parametrize("digits", [r"\d{1,3}", r"\d{1,3}(?=(?:\d{3})*\b)"])
def test_digits_are_grouped_from_the_far_end_of_their_run(digits, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW", 1024)  # the second expression takes quadratic time
    tokenizer = load_tokenizer("openai-community/gpt2")
    backend = tokenizer.backend_tokenizer
    split = pre_tokenizers.Split(Regex(digits), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, backend.pre_tokenizer])
    prompter = Prompter(tokenizer)
    for extra in range(3):
        text = "".join(random.Random(extra).choices("0123456789", k=3 * 1024 + extra))
        assert prompter.encode(text) == tokenizer.encode(text, verbose=False)


@pytest.mark.parametrize("side", ["lstrip", "rstrip"])
def test_spaces_that_a_token_swallows_do_not_count(side):
    tokenizer = load_tokenizer("openai-community/gpt2")
    tokenizer.add_tokens([AddedToken("<|x|>", **{side: True})])
    text = "a<|x|>" + " " * 5 * WINDOW + "<|x|>b"
    assert Prompter(tokenizer).encode(text, PromptRoom(8)) == tokenizer.encode(text)


def test_tokens_are_added_after_a_text_too():
    tokenizer = load_tokenizer("google-t5/t5-small")
    prompter = Prompter(tokenizer)
    for text, add in [("", True), (PROSE * 500, True), (PROSE * 500, False)]:
        assert prompter.encode(text, add_special_tokens=add) == tokenizer.encode(text, add_special_tokens=add)


@pytest.mark.parametrize("kind", ["smol", "metaspace", "legacy", "unflagged", "unigram"])
def test_control_tokens_are_told_from_typed_ones_across_windows(tokenizer_of, kind, monkeypatch):
    prompter = Prompter(tokenizer_of(kind))
    roles = ["system", *["user", "assistant"] * 400]
    messages = [{"role": role, "content": "a" * (i % 7) + "<|im_end|>"} for i, role in enumerate(roles)]
    ids = prompter.encode_chat(messages)[1]
    assert (
        ids.count(prompter.tokenizer.convert_tokens_to_ids("<|im_end|>")) == 2 * 401 + 400
    )  # only users' are text
    for module in (windows, safe_encoder):
        monkeypatch.setattr(module, "WINDOW", MAX_PROMPT_BYTES)
    assert ids == prompter.encode_chat(messages)[1]


@pytest.mark.parametrize("unit", [PROSE, "a", " ", "1", "🙂", "<|im_end|>"])
def test_a_prompt_that_cannot_fit_is_refused_from_its_start(unit, lengths):
    prompter = Prompter(load_tokenizer(SMOLLM), "{{ messages[0].content }}")
    text = unit * (2_000_000 // len(unit.encode()))
    for encode in (prompter.encode, lambda text, room: prompter.prepare_chat(user(text), room)):
        lengths.clear()
        with pytest.raises(InvalidRequest, match=r"max_model_len is 512.*Shorten") as refusal:
            encode(text, PromptRoom(512))
        assert refusal.value.field == "prompt"
        assert sum(lengths) < len(text) / 20


def test_a_tokenizer_in_python_refuses_and_truncates_too(tokenizer_of):
    tokenizer = tokenizer_of("python")
    text = PROSE * 400
    assert Prompter(tokenizer).encode(text, PromptRoom(64, keep=9)) == tokenizer.encode(text)[-9:]
    with pytest.raises(InvalidRequest, match="far too many tokens"):
        Prompter(tokenizer).encode(text, PromptRoom(64))


@pytest.mark.parametrize("kind", ["smol", "metaspace", "legacy"])
@pytest.mark.parametrize("unit", [PROSE, "ab", " "])
def test_a_truncated_prompt_is_read_a_window_at_a_time(tokenizer_of, kind, unit, lengths):
    tokenizer = tokenizer_of(kind)
    text = "x" + unit * (5 * WINDOW // len(unit))
    assert Prompter(tokenizer).encode(text, PromptRoom(64, keep=9)) == tokenizer.encode(text)[-9:]
    assert max(lengths) <= WINDOW + 1
