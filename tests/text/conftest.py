"""One tokenizer of each kind that chat models use."""

import functools

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizer

from lazyengine.text.prompts import load_tokenizer
from tests.support.pieces import LETTERS, SPECIALS, TEMPLATE, metaspace, sentencepiece, wrap


def legacy():
    """As Llama 2's and Phi-3's: a space after every control token, which swallows those around it."""
    backend = sentencepiece()
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    added = [AddedToken(name, special=True, normalized=False, rstrip=True) for name in SPECIALS[3:]]
    return wrap(backend, added)


def unflagged():
    """As DeepSeek's: role markers that are not special, and are matched after normalising."""
    backend = sentencepiece()
    backend.normalizer = normalizers.NFKC()
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
    return wrap(backend, [AddedToken(name, special=False, normalized=True) for name in SPECIALS[3:]])


def unigram():
    """As T5's: the control tokens are in the model's own vocabulary."""
    pieces = [(name, 0.0) for name in SPECIALS] + [(piece, -5.0) for piece in [*LETTERS, "\n", "▁the", "▁▁"]]
    backend = Tokenizer(models.Unigram(pieces, unk_id=0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    return wrap(backend)


class Characters(PreTrainedTokenizer):
    """A tokenizer written in Python, as a repository's own code may bring."""

    tokens = (*SPECIALS, "\n", *map(chr, range(32, 127)))
    vocab_size = len(tokens)

    def get_vocab(self):
        return {token: index for index, token in enumerate(self.tokens)}

    def _tokenize(self, text):
        return list(text)

    def _convert_token_to_id(self, token):
        return self.get_vocab().get(token, 0)

    def _convert_id_to_token(self, index):
        return self.tokens[index]

    def convert_tokens_to_string(self, tokens):
        return "".join(tokens)


def python():
    return Characters(
        bos_token="<s>", unk_token="<unk>", extra_special_tokens=SPECIALS[2:], chat_template=TEMPLATE
    )


BUILDERS = {
    "smol": lambda: load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "gpt2": lambda: load_tokenizer("openai-community/gpt2"),
    **{build.__name__: build for build in (metaspace, legacy, unflagged, unigram, python)},
}


@pytest.fixture(scope="session")
def tokenizer_of():
    return functools.cache(lambda kind: BUILDERS[kind]())
