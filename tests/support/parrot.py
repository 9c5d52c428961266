"""A real Llama whose weights make it say fixed lines: each token names the one that follows it.

Where a mask bars that token, or no line goes on, its samples are close to uniform.
"""

import itertools
import json

import torch
from safetensors.torch import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

REASONING = "Let me see, twice."
ANSWER = "Hello there!"
ARGUMENTS = {"city": "Paris"}
MARKUP = (
    '<img src="x" onerror="window.ran = 1"> <script>window.ran = 2</script> <form><input></form>'
    " [link](javascript:window.ran=3)"
)

# The last token of the prompt is the cue, which the last message chooses by a word.
LINES = [
    ["<|assistant|>", "<think>", "\nLet", " me", " see", ", twice", ".\n", "</think>", "\n\n", "Hello"],
    ["\n", "Hello", " there!", "<|end|>"],
    ["<|call|>", "One moment.\n", "<tool_call>", '\n{"name": "weather", ', '"arguments": {"city": '],
    ['"arguments": {"city": ', '"Paris"}}\n', "</tool_call>", "<|end|>"],
    ["<|forever|>", "On", " and", " on", " and"],
    ["<|markup|>", f"<think>{MARKUP}</think>", MARKUP, "<|end|>"],
]
TEMPLATE = """
{%- if tools %}<|system|>{{ tools | tojson }} Answer with <tool_call>.<|end|>{% endif %}
{%- for m in messages %}<|{{ m.role }}|>{{ m.content }}{{ m.tool_calls | default("") }}<|end|>{% endfor %}
{%- set last = messages[-1].content %}
{%- if add_generation_prompt %}
    {%- if "weather" in last %}<|call|>
    {%- elif "forever" in last %}<|forever|>
    {%- elif "onerror" in last %}<|markup|>
    {%- else %}<|assistant|>{{ "<think>" if opened }}{{ "<think></think>\\n" if closed }}
    {%- endif %}
{%- endif %}"""
_CUES = [
    "<|end|>",
    "<|system|>",
    "<|user|>",
    "<|tool|>",
    "<|assistant|>",
    "<|call|>",
    "<|forever|>",
    "<|markup|>",
]
_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


def byte_tokenizer(special, plain=(), words=()):
    """Encodes text as bytes. Only a model can sample the `words`."""
    level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    spelt = [*sorted(level.alphabet()), *(level.pre_tokenize_str(word)[0][0] for word in words)]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(dict.fromkeys(spelt))}, []))
    backend.pre_tokenizer, backend.decoder = level, decoders.ByteLevel()
    backend.add_special_tokens(list(special))
    backend.add_tokens([AddedToken(tag, normalized=False) for tag in plain])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=special[0])


def save_parrot(folder):
    words = [word for line in LINES for word in line if word not in _CUES + _TAGS]
    tokenizer = byte_tokenizer(_CUES, _TAGS, words)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    size = len(tokenizer)
    ids, width = {tokenizer.decode([token]): token for token in range(size)}, -(-size // 16) * 16
    head = torch.randn(size, width, generator=torch.Generator().manual_seed(0)) * 0.3
    for before, after in (pair for line in LINES for pair in itertools.pairwise(line)):
        head[ids[after], ids[before]] = 40
    # A layer of zeros adds nothing, and the last norm leaves the token's embedding one-hot.
    zeros = {f"self_attn.{x}_proj": (16, width) for x in "qkv"} | {"self_attn.o_proj": (width, 16)}
    zeros |= {"mlp.gate_proj": (16, width), "mlp.up_proj": (16, width), "mlp.down_proj": (width, 16)}
    zeros |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    weights = {f"model.layers.0.{name}.weight": torch.zeros(shape) for name, shape in zeros.items()}
    weights["model.embed_tokens.weight"] = torch.eye(size, width)
    weights["model.norm.weight"] = torch.full((width,), width**-0.5)
    save_file({**weights, "lm_head.weight": head}, folder / "model.safetensors")
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": size,
        "hidden_size": width,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "head_dim": 16,
        "max_position_embeddings": 32768,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder
