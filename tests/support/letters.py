"""Tiny random models that write letters and spaces, a token each. So equal text means equal tokens."""

import string

import torch

from tests.support.tiny import save_tiny
from tests.support.tiny_towers import IDS, TOWERS, VOCABULARY, byte_tokenizer

PAD, END = IDS["<pad>"], IDS["<end>"]


def save_letters(folder, family="llama", **settings):
    """Saves a model and its tokenizer, and returns both."""
    tokenizer = byte_tokenizer(TOWERS["llava"])
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    tokens = {
        "vocab_size": VOCABULARY,
        "eos_token_id": END,
        "pad_token_id": PAD,
        "bos_token_id": IDS["<turn>"],
    }
    model = save_tiny(None, family, **tokens, tie_word_embeddings=False, **settings)
    is_written = torch.zeros(VOCABULARY, 1)
    is_written[[*tokenizer.encode(string.ascii_lowercase + " "), END]] = 1
    model.get_output_embeddings().weight.data.mul_(is_written)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer
