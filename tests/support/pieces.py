"""A small tokenizer in SentencePiece's style."""

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIALS = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
LETTERS = ["▁", "é", *map(chr, range(33, 127))]
MERGES = [("▁", "▁"), ("▁", "a"), ("▁", "t"), ("h", "e"), ("▁t", "he"), ("a", "b"), ("<", "|"), ("|", ">")]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def wrap(backend, added=()):
    backend.add_special_tokens(SPECIALS[:3])
    backend.add_tokens(
        list(added) or [AddedToken(name, special=True, normalized=False) for name in SPECIALS[3:]]
    )
    backend.add_tokens(["<b>", AddedToken("<think>", normalized=False)])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>", chat_template=TEMPLATE
    )


def sentencepiece():
    tokens = [*SPECIALS[:3], *BYTES, *LETTERS, *map("".join, MERGES)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocabulary, MERGES, unk_token="<unk>", byte_fallback=True))
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return backend


def metaspace():
    """As Mistral's: a space before the first word only, byte fallback, and a BOS."""
    backend = sentencepiece()
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return wrap(backend)
