import multiprocessing
import re
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lazyengine.text.detokenizer import Detokenizer

KINDS = ["smol", "gpt2", "metaspace", "legacy", "unflagged", "unigram", "python"]
TEXT = st.text(st.sampled_from("ab the\n.é日🙂\ufffd"), max_size=12)
examples = settings(max_examples=100, deadline=None, derandomize=True, database=None)


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def decode(tokenizer, ids, skip=True):
    return tokenizer.decode(ids, skip_special_tokens=skip, clean_up_tokenization_spaces=False)


def run(tokenizer, prompt, answer, **options):
    stream = Detokenizer(tokenizer, prompt, **options)
    return [stream.push(token_id) for token_id in answer] + [stream.flush()], stream.stopped


def spelt(tokenizer, text):
    return [token_id for letter in text for token_id in encode(tokenizer, letter)]


@pytest.mark.parametrize("kind", KINDS)
@examples
@given(texts=st.lists(TEXT | st.sampled_from(["<|im_end|>", "<s>", "<b>"]), max_size=5), data=st.data())
def test_the_pieces_join_to_the_decoded_answer(tokenizer_of, kind, texts, data):
    tokenizer = tokenizer_of(kind)
    parts = [encode(tokenizer, text) for text in texts]
    split, skip = data.draw(st.integers(0, len(parts))), data.draw(st.booleans())
    prompt, answer = ([token for part in side for token in part] for side in (parts[:split], parts[split:]))
    pieces, _ = run(tokenizer, prompt, answer, skip_special_tokens=skip)
    assert decode(tokenizer, prompt, skip) + "".join(pieces) == decode(tokenizer, prompt + answer, skip)
    assert pieces[-1] == ""


@pytest.mark.parametrize("kind", ["smol", "gpt2", "unigram"])
@examples
@given(data=st.data())
def test_any_ids_decode_as_the_tokenizer_does(tokenizer_of, kind, data):
    tokenizer = tokenizer_of(kind)
    # The low ids are single bytes, so most of these sequences are broken UTF-8.
    ids = st.lists(st.integers(0, 260) | st.integers(0, len(tokenizer) + 50), max_size=12)
    prompt, answer, skip = data.draw(ids), data.draw(ids), data.draw(st.booleans())
    before, whole = decode(tokenizer, prompt, skip), decode(tokenizer, prompt + answer, skip)
    if not whole.startswith(before):
        before = before.removesuffix("\ufffd")
    assert before + "".join(run(tokenizer, prompt, answer, skip_special_tokens=skip)[0]) == whole


@examples
@given(data=st.lists(st.sampled_from(b"a\n\xc3\xa9\xe6\x97\xa5\xf0\x9f\xed\xff"), max_size=12).map(bytes))
def test_byte_fallback_replaces_only_the_broken_bytes(tokenizer_of, data):
    tokenizer = tokenizer_of("metaspace")
    answer = tokenizer.convert_tokens_to_ids([*(f"<0x{byte:02X}>" for byte in data), "▁the"])
    expected = re.sub("[\udc80-\udcff]", "\ufffd", data.decode(errors="surrogateescape")) + " the"
    assert "".join(run(tokenizer, encode(tokenizer, "a"), answer)[0]) == expected


@pytest.mark.parametrize("kind", ["gpt2", "metaspace"])
def test_a_prompt_can_end_inside_a_character(tokenizer_of, kind):
    tokenizer = tokenizer_of(kind)
    ids = encode(tokenizer, "a𒀀")
    assert run(tokenizer, ids[:-1], ids[-1:])[0] == ["𒀀", ""]
    assert run(tokenizer, ids[:-1], encode(tokenizer, " the"))[0] == [" the", ""]
    assert run(tokenizer, ids[:-1], [])[0] == [""]


def test_a_character_is_held_until_whole(tokenizer_of):
    tokenizer = tokenizer_of("gpt2")
    ids = encode(tokenizer, "🙂")
    assert run(tokenizer, [], ids)[0] == ["", "🙂", ""]
    assert run(tokenizer, [], ids[:1])[0] == ["", "\ufffd"]


def test_metaspace_drops_a_leading_space_only_at_the_very_start(tokenizer_of):
    tokenizer = tokenizer_of("metaspace")
    bos, the, space = tokenizer.convert_tokens_to_ids(["<s>", "▁the", "<0x20>"])
    assert run(tokenizer, [bos], [the, the])[0] == ["the", " the", ""]
    assert run(tokenizer, [bos], [space, the])[0] == ["", " the", ""]
    assert run(tokenizer, [the] + [bos] * 10, [the])[0] == [" the", ""]


@pytest.mark.parametrize("kind", KINDS)
def test_ids_outside_the_vocabulary_have_no_text(tokenizer_of, kind):
    tokenizer = tokenizer_of(kind)
    assert run(tokenizer, [10**6], [len(tokenizer), 2**40, -1])[0] == [""] * 4


@pytest.mark.parametrize("kind", ["gpt2", "metaspace"])
@examples
@given(
    text=st.text("ab🙂 ", max_size=20),
    stop=st.lists(st.text("ab🙂 ", min_size=1, max_size=4), min_size=1, max_size=3),
    min_tokens=st.integers(0, 4),
)
def test_stop_strings_agree_with_a_search_of_the_whole_text(tokenizer_of, kind, text, stop, min_tokens):
    tokenizer = tokenizer_of(kind)
    prompt, answer = encode(tokenizer, "ab"), encode(tokenizer, text)
    stream = Detokenizer(tokenizer, prompt, stop=stop, min_tokens=min_tokens)
    shown = seen = ""
    for count, (token_id, new) in enumerate(zip(answer, run(tokenizer, prompt, answer)[0], strict=False), 1):
        shown += stream.push(token_id)
        old, seen = len(seen), seen + new
        matches = [(at, s) for at in range(len(seen)) for s in stop if seen.startswith(s, at)]
        matches = [(at, s) for at, s in matches if at + len(s) > old and count > min_tokens]
        if matches:
            at, string = min(matches)
            assert (shown + stream.push(token_id) + stream.flush(), stream.stopped) == (seen[:at], string)
            return
        risky = (at for at in range(len(seen)) for s in stop if s[:-1].startswith(seen[at:]))
        assert (shown, stream.stopped) == (seen[: min(risky, default=len(seen))], None)
    assert shown + stream.flush() == seen


def test_a_stop_string_counts_only_after_min_tokens(tokenizer_of):
    tokenizer = tokenizer_of("gpt2")
    answer = spelt(tokenizer, "a.b.c")
    assert run(tokenizer, [], answer, stop=["."], min_tokens=1) == (["a", "", "", "", "", ""], ".")
    assert run(tokenizer, [], answer, stop=["."], min_tokens=2) == (["a", ".", "b", "", "", ""], ".")


def test_a_newline_byte_stops_at_once(tokenizer_of):
    tokenizer = tokenizer_of("metaspace")
    assert run(tokenizer, [], encode(tokenizer, "the\n"), stop=["\n"]) == (["the", "", ""], "\n")


@pytest.mark.parametrize(("kind", "token"), [("gpt2", "ð"), ("metaspace", "<0xF0>"), ("metaspace", "<s>")])
def test_a_long_run_without_text_takes_linear_time(tokenizer_of, kind, token):
    tokenizer = tokenizer_of(kind)
    start = time.process_time()
    run(tokenizer, [], [tokenizer.convert_tokens_to_ids(token)] * 50_000, stop=["never"])
    assert time.process_time() - start < 3


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_stops_at_the_same_token(tokenizer_of):
    tokenizer = tokenizer_of("smol")
    answer = encode(tokenizer, "Olá 🙂. END of it")
    expected = run(tokenizer, [1], answer, stop=["END"])
    context = multiprocessing.get_context("fork")
    queue = context.SimpleQueue()
    child = context.Process(target=lambda: queue.put(run(tokenizer, [1], answer, stop=["END"])))
    child.start()
    child.join()
    assert child.exitcode == 0
    assert queue.get() == expected
    assert "".join(expected[0]) == "Olá 🙂. "
