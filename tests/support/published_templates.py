"""What published chat templates write for an assistant's message. Run this file to record published.json.

The templates are their makers': Qwen (Qwen2.5, Qwen3, Qwen3.5), Meta (Llama 3.1, 3.2), Google (Gemma 4) and
DeepSeek. They are read from the copies in Hugging Face's TRL 1.16.0 (trl/chat_templates, Apache-2.0), which
`pip install --no-deps trl==1.16.0` provides. Only their output for the messages below is kept here.
"""

import importlib.util
import json
from pathlib import Path

from transformers.utils.chat_template_utils import render_jinja_template

RECORDING = Path(__file__).with_suffix(".json")
TEMPLATES = ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "llama3_2", "gemma4_v5", "deepseek_r1_distill"]


def _tool(name, **types):
    properties = {key: {"type": kind, "description": key} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "description": name, "parameters": parameters}}


TOOLS = [
    _tool("find", days="integer", exact="boolean", near="object", tags="array", text="string", zip="string"),
    _tool("now"),
]
FIND = {
    "name": "find",
    "arguments": {
        "days": -3,
        "exact": True,
        "near": {"lat": 48.5, "names": [{"fr": "Île"}]},
        "tags": ["a, b", "c:d"],
        "text": 'He said "{hi}"\n  \\o/ 你好 🙂',
        "zip": "75001",
    },
}
NOW = {"name": "now", "arguments": {}}
QUESTION = [{"role": "user", "content": "Go."}]
MESSAGES = {
    "text": {"content": "It is {sunny}.\n\nEnjoy <b>it</b>."},
    "reasoned": {"reasoning_content": "First this.\n\nThen that.", "content": "Done."},
    "call": {"content": "", "tool_calls": [FIND]},
    "all": {"reasoning_content": "I need both.", "content": "Let me look.", "tool_calls": [NOW, FIND]},
}
# Llama has one call a message and no reasoning. DeepSeek's template drops reasoning and calls.
_CASES = {"qwen2_5": ["text", "call", "all"], "llama3_1": ["text", "call"], "llama3_2": ["text", "call"]}


def _folder():
    trl = importlib.util.find_spec("trl")
    return trl and Path(trl.origin).parent / "chat_templates"


def source(name):
    """The template, or None without TRL, which is not imported."""
    return _folder() and (_folder() / f"{name}.jinja").read_text(encoding="utf-8")


def all_names():
    """Every maker's template in TRL, of these and other families. Those for training are TRL's own."""
    paths = _folder().glob("*.jinja") if _folder() else ()
    return sorted(path.stem for path in paths if not path.stem.endswith("_training"))


def render(name, messages, **options):
    settings = {"tools": TOOLS, "bos_token": "", "enable_thinking": True, **options}
    return render_jinja_template([messages], chat_template=source(name), **settings)[0][0]


def record(name):
    """The end of the template's prompt, and what it writes after that for each message."""
    prompt, replies = render(name, QUESTION, add_generation_prompt=True), {}
    for case in [] if name.startswith("deepseek") else _CASES.get(name, MESSAGES):
        message = {"role": "assistant", **MESSAGES[case]}
        if "tool_calls" in message:
            message["tool_calls"] = [{"type": "function", "function": call} for call in message["tool_calls"]]
        whole = render(name, [*QUESTION, message])
        assert whole.startswith(prompt)
        replies[case] = whole[len(prompt) :].removesuffix("\n")
    return {"prompt": prompt[prompt.rindex("Go.") :], "replies": replies}


if __name__ == "__main__":
    recorded = {name: record(name) for name in TEMPLATES}
    RECORDING.write_text(json.dumps(recorded, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
