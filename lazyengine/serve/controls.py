"""The settings under a chat. A control's label says which setting it holds."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import gradio as gr

from lazyengine.coerce import brief
from lazyengine.errors import InvalidRequest
from lazyengine.sampling_params import SamplingParams

_SETTINGS = ("system_prompt", *(spec.name for spec in dataclasses.fields(SamplingParams)))
_SYNONYMS = {"max_new_tokens": "max_tokens", "system_message": "system_prompt"}

# A slider across a whole long context would be too coarse to set.
_LONGEST_ON_SLIDER = 8192


def default_controls(
    system_prompt: str | None, params: SamplingParams, model_defaults: Mapping[str, Any], context: int
) -> list[gr.components.Component]:
    """Controls that start at the author's settings, or else at the model's."""

    def slider(label: str, low: float, high: float, step: float, info: str) -> gr.Slider:
        name = _name(label)
        value = getattr(params, name)
        if value is None:
            value = model_defaults.get(name) or 0
        # Gradio refuses a value outside the range, even the starting one.
        return gr.Slider(
            min(low, value), max(high, value), value, step=step, label=label, info=info, render=False
        )

    return [
        gr.Textbox(system_prompt or "", label="System prompt", lines=2, render=False),
        slider("Max tokens", 0, min(context, _LONGEST_ON_SLIDER), 1, "0 lets the answer run to its end."),
        slider("Temperature", 0, 2, 0.01, "0 always takes the likeliest token."),
        slider("Top-p", 0.01, 1, 0.01, "1 is off."),
        slider("Top-k", 0, 200, 1, "0 is off."),
        slider("Repetition penalty", 1, 2, 0.01, "1 is off."),
    ]


def setting_of(control: object) -> str:
    """The setting that a control's label names: "Top-p (nucleus sampling)" is `top_p`."""
    label = getattr(control, "label", None)
    name = _name(str(label))
    if name not in _SETTINGS:
        raise InvalidRequest(
            f"additional_inputs has a control labelled {brief(label)}, which names no setting. Label it "
            '"System prompt" or after a field of SamplingParams, such as "Top-p", or build your own '
            "gr.ChatInterface around chat_fn."
        )
    return name


def apply_settings(
    system_prompt: str | None, params: SamplingParams, values: Mapping[str, Any]
) -> tuple[str | None, SamplingParams]:
    """The author's settings with a visitor's `values` over them. None and a blank change no sampling."""
    changes = {name: value for name, value in values.items() if value is not None}
    system_prompt = changes.pop("system_prompt", system_prompt)
    changes = {name: value for name, value in changes.items() if value != ""}
    if changes.get("max_tokens") == 0:
        changes["max_tokens"] = None
    return system_prompt, dataclasses.replace(params, **changes)


def _name(label: str) -> str:
    name = "_".join(re.findall(r"[a-z]+", label.partition("(")[0].lower()))
    return _SYNONYMS.get(name, name)
