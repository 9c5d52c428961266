"""Tiny embedders and rerankers, saved as sentence-transformers would have them."""

import json

from tests.support.tiny import save_tiny

QWEN = {"family": "qwen3", "head_dim": 16, "tokenizer": True, "pad_token_id": 0}
PROMPTS = {"query": "Instruct: Find what answers this.\nQuery:", "document": ""}
TRUE_TOKEN, FALSE_TOKEN = 9805, 4607
RERANKER_TEMPLATE = (
    "<|im_start|>system\nJudge.<|im_end|>\n<|im_start|>user\n"
    "{% for message in messages %}<{{ message.role }}>: {{ message.content }}\n{% endfor %}"
    "<|im_end|>\n<|im_start|>assistant\n"
)


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def write_modules(folder, *kinds):
    """Each after the first has a folder named like `1_Pooling`."""
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(kinds, 1))]
    types = [f"sentence_transformers.models.{kind}" for kind in ("Transformer", *kinds)]
    types = [
        kind.replace("models.LogitScore", "cross_encoder.modules.logit_score.LogitScore") for kind in types
    ]
    modules = zip(paths, types, strict=True)
    write(
        folder / "modules.json",
        [{"idx": i, "name": str(i), "path": p, "type": t} for i, (p, t) in enumerate(modules)],
    )


def save_embedder(folder, mode="lasttoken", **settings):
    """Like Qwen3-Embedding: its config names the language model, and its tensors are of the bare decoder."""
    model = save_tiny(folder, **QWEN | {"tie_word_embeddings": False} | settings)
    config = (folder / "config.json").read_text()
    model.model.save_pretrained(folder)
    (folder / "config.json").write_text(config)
    write_modules(folder, "Pooling", "Normalize")
    write(
        folder / "1_Pooling/config.json",
        {"word_embedding_dimension": model.config.hidden_size, "pooling_mode": mode},
    )
    write(folder / "config_sentence_transformers.json", {"prompts": PROMPTS, "default_prompt_name": None})
    return folder


def save_reranker(folder, **settings):
    """Like Qwen3-Reranker: a language model, whose score compares the logits of two tokens."""
    save_tiny(folder, **QWEN | settings)
    (folder / "chat_template.jinja").write_text(RERANKER_TEMPLATE)
    write_modules(folder, "LogitScore")
    write(folder / "1_LogitScore/config.json", {"true_token_id": TRUE_TOKEN, "false_token_id": FALSE_TOKEN})
    method = {"method": "forward", "method_output_name": "logits"}
    inputs = {"text": method, "message": method | {"format": "flat"}}
    write(
        folder / "sentence_bert_config.json",
        {
            "transformer_task": "text-generation",
            "modality_config": inputs,
            "module_output_name": "causal_logits",
        },
    )
    write(
        folder / "config_sentence_transformers.json",
        {"model_type": "CrossEncoder", "prompts": {"query": "Be strict."}, "default_prompt_name": "query"},
    )
    return folder
