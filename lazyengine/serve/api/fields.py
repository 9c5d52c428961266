"""A request's fields as clients of other servers write them, turned into ours."""

from __future__ import annotations

import difflib
import logging
import threading
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from lazyengine.errors import InvalidRequest
from lazyengine.serve.api.json_body import IGNORED
from lazyengine.validation import OtherKeywords, wrong_value

logger = logging.getLogger("lazyengine")

Fields = dict[str, Any]

# Our fields, by the names that transformers, TGI, llama.cpp, Ollama, Mistral and others give them.
_RENAMED = {
    **dict.fromkeys(("max_new_tokens", "max_output_tokens", "n_predict", "num_predict"), "max_tokens"),
    **dict.fromkeys(("repeat_penalty", "rep_pen"), "repetition_penalty"),
    **dict.fromkeys(("stop_sequence", "stop_sequences", "stop_strings"), "stop"),
    **dict.fromkeys(("reasoning_budget", "thinking_budget"), "thinking_token_budget"),
    "min_new_tokens": "min_tokens",
    "num_return_sequences": "n",
    "random_seed": "seed",
    "truncate": "truncate_prompt_tokens",
}
# Kinds of `structured_outputs`, by their fields in older vLLM, SGLang and llama.cpp.
_CONSTRAINTS = {
    **dict.fromkeys(("guided_json", "json_schema"), "json"),
    **dict.fromkeys(("guided_regex", "regex"), "regex"),
    **dict.fromkeys(("guided_grammar", "grammar", "ebnf"), "grammar"),
    "guided_choice": "choice",
}
_REASONING = ("think", "thinking", "reasoning")
# The keys of those objects, at Anthropic and OpenRouter.
_REASONING_KEYS = {
    "enabled": "enable_thinking",
    "effort": "reasoning_effort",
    "budget_tokens": "thinking_token_budget",
    "max_tokens": "thinking_token_budget",
}
_THINKING_TYPES = {"enabled": True, "disabled": False, "adaptive": None}

# Fields that would change the answer, with the values that ask for nothing. Some routes do take a few.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("echo", "include_stop_str_in_output", "use_beam_search", "ban_eos_token"), (False,)),
    **dict.fromkeys(("return_token_ids", "return_token_strs", "watermark"), (False,)),
    **dict.fromkeys(("best_of", "num_beams", "length_penalty", "guidance_scale"), (1,)),
    **dict.fromkeys(("typical_p", "typical", "tfs_z", "tfs"), (1,)),
    **dict.fromkeys(("top_a", "mirostat", "mirostat_mode", "dynatemp_range", "smoothing_factor"), (0,)),
    **dict.fromkeys(("dry_multiplier", "xtc_probability", "epsilon_cutoff", "eta_cutoff"), (0,)),
    **dict.fromkeys(("no_repeat_ngram_size", "penalty_alpha", "min_length", "top_logprobs"), (0,)),
    **dict.fromkeys(("bad_words", "banned_strings", "allowed_token_ids", "logits_processors"), ([],)),
    **dict.fromkeys(("messages", "tools", "functions", "documents", "images", "lora"), ([],)),
    **dict.fromkeys(("prompt", "suffix", "system", "instructions", "tool_prompt", "chat_template"), ("",)),
    **dict.fromkeys(("audio", "web_search_options", "prompt_embeds", "structural_tag"), ()),
    **dict.fromkeys(("add_special_tokens", "max_length", "adapter_id", "lora_path", "lora_request"), ()),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    "mm_processor_kwargs": ({},),
    "modalities": (["text"],),
    "top_n_sigma": (0, -1),
}
_NAME_AN_ADAPTER = "Name one of the adapters in /v1/models as the model."
_REFUSED = OtherKeywords(
    unknown="",
    refused="This route does not support {name}, and ignoring it would change the answer.",
    unsupported=UNSUPPORTED,
    remedies={
        **dict.fromkeys(("system", "instructions", "tool_prompt"), "Put it in a chat's system message."),
        **dict.fromkeys(("functions", "function_call"), "Use a chat's tools and tool_choice."),
        **dict.fromkeys(("messages", "tools", "tool_choice"), "Post to /v1/chat/completions."),
        **dict.fromkeys(("adapter_id", "lora", "lora_path", "lora_request"), _NAME_AN_ADAPTER),
        "max_length": "Use max_tokens, which does not count the prompt.",
        "min_length": "Use min_tokens, which does not count the prompt.",
        "prompt": "Post to /v1/completions.",
    },
)

# The names are strangers' text, so both their number and their length are bounded.
MAX_LOGGED_NAMES = 256
_MAX_NAME_LENGTH = 64


class Translation(NamedTuple):
    """``sent_as`` has the request's own name for each field that it spelt otherwise."""

    fields: Fields
    sent_as: dict[str, str]
    unknown: list[str]


def translate(sent: Fields, known: Collection[str]) -> Translation:
    """The ``known`` fields that a request means. Our spelling wins over another."""
    fields = {name: value for name, value in sent.items() if name in known}
    sent_as: dict[str, str] = {}
    unknown = []
    for name, value in sent.items():
        if name in known or name in IGNORED or value is None:
            continue
        if name in UNSUPPORTED:
            _REFUSED.check(name, value, known)
        elif (meant := _meaning(name, value)) is None:
            unknown.append(name)
        else:
            for ours in meant.keys() & known:
                if fields.get(ours) is None:
                    fields[ours] = meant[ours]
                    sent_as[ours] = name
                elif name in _CONSTRAINTS and fields[ours] != meant[ours]:
                    other = sent_as.get(ours, ours)
                    raise InvalidRequest(f"{name} and {other} are both set. Send one.", field=name)
    if sent.get("do_sample") is False:  # transformers ignores the temperature then
        fields["temperature"] = 0
    return Translation(_with_our_values(fields), sent_as, unknown)


def _meaning(name: str, value: Any) -> Fields | None:
    """Our fields for another server's. None if nothing is known of it."""
    if name in _RENAMED:
        return {_RENAMED[name]: value}
    if name in _REASONING:
        return _reasoning(name, value)
    if name == "grammar" and isinstance(value, dict):  # TGI's
        return {"response_format": value}
    if name in _CONSTRAINTS:
        return {} if value in ("", []) else {"structured_outputs": {_CONSTRAINTS[name]: value}}
    if name == "format" and (value == "json" or isinstance(value, dict)):  # Ollama's
        return {"response_format": {"type": "json", "value": None if value == "json" else value}}
    return {} if name == "do_sample" else None


def _reasoning(name: str, value: Any) -> Fields:
    if isinstance(value, str):
        value = {"type" if value in _THINKING_TYPES else "effort": value}
    elif isinstance(value, bool):
        value = {"enabled": value}
    if not isinstance(value, dict) or value.get("type") not in (None, *_THINKING_TYPES):
        raise wrong_value(name, value, 'Pass true, false, {"type": "disabled"} or {"effort": "low"}.')
    meant = {ours: value[key] for key, ours in _REASONING_KEYS.items() if value.get(key) is not None}
    if value.get("type") is not None:
        meant["enable_thinking"] = _THINKING_TYPES[value["type"]]
    if value.get("exclude") is True:
        meant["include_reasoning"] = False
    return meant


def _with_our_values(fields: Fields) -> Fields:
    ours = {
        name: _CONVENTIONS[name](value) if name in _CONVENTIONS else value for name, value in fields.items()
    }
    # A null asks for nothing, but for max_tokens, where it lifts the default limit.
    return {name: value for name, value in ours.items() if value is not None or name == "max_tokens"}


def _no_limit(count: Any) -> Any:
    """llama.cpp and Ollama take -1 for no limit, and -2 for as much as fits the context."""
    return None if count in (-1, -2) else count


def _stop(stop: Any) -> Any:
    return [each for each in stop if each not in ("", None)] if isinstance(stop, list) else stop or None


def _logit_bias(biases: Any) -> Any:
    """llama.cpp takes pairs, and false for a ban."""
    if isinstance(biases, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in biases):
        biases = {str(token): bias for token, bias in biases}
    if isinstance(biases, dict):
        return {token: -100 if bias is False else bias for token, bias in biases.items()}
    return biases


def _tool_choice(choice: Any) -> Any:
    """Mistral's and Anthropic's word for "required" is "any". The latter wraps each choice in an object."""
    if isinstance(choice, dict) and "function" not in choice:
        if "name" in choice:
            return {"type": "function", "function": {"name": choice["name"]}}
        if choice.get("type") in ("none", "auto", "any", "required"):
            choice = choice["type"]
    return "required" if choice == "any" else choice


_CONVENTIONS: dict[str, Callable[[Any], Any]] = {
    "max_tokens": _no_limit,
    "max_completion_tokens": _no_limit,
    "stop": _stop,
    "logit_bias": _logit_bias,
    "allowed_token_ids": lambda ids: None if ids == [] else ids,
    "tool_choice": _tool_choice,
    "repetition_penalty": lambda penalty: 1 if penalty == 0 else penalty,
    "response_format": lambda shape: None if shape == {} else shape,
}


class UnknownFields:
    """Logs the name of each field that a server ignores, the first time that it is sent."""

    def __init__(self) -> None:
        self._logged: set[str] = set()
        self._lock = threading.Lock()

    def note(self, names: Iterable[str], known: Collection[str]) -> None:
        for name in (name[:_MAX_NAME_LENGTH] for name in names):
            with self._lock:
                if len(self._logged) >= MAX_LOGGED_NAMES:
                    return
                if name in self._logged:
                    continue
                self._logged.add(name)
                is_last = len(self._logged) == MAX_LOGGED_NAMES
            near = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
            hint = f" Did the client mean {near[0]}?" if near else ""
            logger.warning("Requests have the unknown field %a, which is ignored.%s", name, hint)
            if is_last:
                logger.warning("No more unknown fields will be logged.")
