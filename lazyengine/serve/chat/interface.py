"""A Gradio chat over an engine's token stream."""

from __future__ import annotations

import html
import inspect
import os
from collections.abc import Callable, Generator, Sequence
from typing import Any

import gradio as gr

from lazyengine.errors import InvalidRequest
from lazyengine.internals.gradio import RewiredChatInterface, check_gradio
from lazyengine.llm import LLM, client_of
from lazyengine.sampling_params import SamplingParams
from lazyengine.serve.chat.answer import Answerer
from lazyengine.serve.chat.controls import apply_settings, default_controls, setting_of
from lazyengine.serve.chat.endpoint import add_endpoint
from lazyengine.serve.chat.exchange import Exchanges
from lazyengine.serve.chat.history import Shown
from lazyengine.serve.chat.history_limit import limit_history
from lazyengine.serve.chat.images import image_box, refuse_urls
from lazyengine.serve.chat.lease_panel import AnswerUsage, LeasePanel
from lazyengine.serve.chat.markup import escape_messages
from lazyengine.serve.chat.models import BuiltModel, ChatModel
from lazyengine.serve.chat.page import ChatPage
from lazyengine.serve.chat.picker import Picker, models_by_name
from lazyengine.validation import as_bool, as_list, wrong_value

# The page and Gradio's API each get this many.
_CONCURRENT_ANSWERS = 16
_WAITING_CALLS = 128

# How long an answer may be is the visitor's choice, whichever model gives it.
_KEPT_ACROSS_MODELS = ("max_tokens", "thinking_token_budget")


def chat_fn(
    llm: LLM, *, system_prompt: str | None = None, sampling_params: SamplingParams | None = None
) -> Callable[..., Generator[Shown, None, None]]:
    """A Gradio chat function: it takes ``(message, history)`` and yields the answer so far.

    That is a string. Once the model has reasoned it is a list of messages, the first a collapsible block.

    Each visitor has a cache of their own. The oldest turns are dropped when the context is full, and an
    answer that loses its GPU keeps its text; a notice under the answer says so, and the model never sees
    it. Closing the generator cancels the answer.
    """
    check_gradio("visitor", "uploads")
    if not isinstance(llm, LLM):
        raise wrong_value("llm", llm, "Pass one lazyengine.LLM.")
    model = BuiltModel(client_of(llm))
    params = _checked(system_prompt, sampling_params)

    def chat(message: Any, history: Sequence[Any] | None = None) -> Generator[Shown, None, None]:
        yield from Answerer(model, system_prompt, params).stream(message, history)

    return chat


def chat_interface(
    llm: LLM | str | os.PathLike[str] | Sequence[LLM | str | os.PathLike[str]],
    *,
    system_prompt: str | None = None,
    sampling_params: SamplingParams | None = None,
    lease_panel: bool = False,
    **gradio_kwargs: Any,
) -> gr.ChatInterface:
    """A ``gr.ChatInterface`` that answers as `chat_fn` does, with a system prompt box and sampling controls.

    Several models get a picker, and so do an engine's `lora_modules`. A model that is given by its id is
    built when it is first chosen, and may be closed to make room for another. `lease_panel` shows what the
    last answer's GPU time was spent on.

    Other keywords go to Gradio and win over the defaults here. `additional_inputs` replaces the controls:
    each one's label names what it sets, and None leaves visitors no settings.
    """
    check_gradio("visitor", "uploads", "endpoint", "chat page")
    params = _checked(system_prompt, sampling_params)
    panel = LeasePanel() if as_bool("lease_panel", lease_panel) else None
    if taken := [name for name in ("fn", "additional_outputs") if gradio_kwargs.pop(name, None)]:
        raise InvalidRequest(
            f"chat_interface cannot take {taken[0]}. Build your own gr.ChatInterface around chat_fn(llm).",
            field=taken[0],
        )
    models = models_by_name(llm, _max_waiting(gradio_kwargs.get("concurrency_limit")))
    if "additional_inputs" in gradio_kwargs:
        controls = as_list(gradio_kwargs.pop("additional_inputs") or [])
        sliders = []
    else:
        controls = default_controls(system_prompt, params, [model.facts for model in models.values()])
        sliders = [slider for slider in controls[1:] if setting_of(slider) not in _KEPT_ACROSS_MODELS]
    names = [setting_of(control) for control in controls]
    if (picker := Picker(models) if len(models) > 1 else None) is not None:
        controls.append(picker.dropdown)
        names.append("model")
    answerer_for = _with_settings(models, system_prompt, params, names)

    def wire(demo: gr.ChatInterface) -> None:
        escape_messages(demo.chatbot)
        add_endpoint(demo)
        page = ChatPage(demo, Exchanges(demo, answerer_for, panel.new_usage if panel else AnswerUsage))
        if picker is not None:
            picker.add_to(demo, page.asked, sliders, params)
        if panel is not None:
            panel.add_to(demo, page.settled, page.status)

    options = _options(models, controls, gradio_kwargs)
    demo = RewiredChatInterface(
        _chat_taking(names, answerer_for), wire, additional_inputs=controls, **options
    )
    refuse_urls(demo)
    limit_history(demo)
    demo.queue(max_size=_WAITING_CALLS, default_concurrency_limit=_CONCURRENT_ANSWERS)
    return demo


def _max_waiting(concurrency_limit: object) -> int:
    """How many messages may wait for a build. The other half of the answers go on with built models."""
    return max(1, (concurrency_limit if isinstance(concurrency_limit, int) else _CONCURRENT_ANSWERS) // 2)


def _options(models: dict[str, ChatModel], controls: list[Any], given: dict[str, Any]) -> dict[str, Any]:
    options = {
        "title": html.escape(next(iter(models))) if len(models) == 1 else "Chat",
        "api_name": "chat",
        "additional_inputs_accordion": gr.Accordion("Settings", open=False, render=False),
        "cache_examples": False,
        "concurrency_limit": _CONCURRENT_ANSWERS,
        **given,
    }
    if options.get("chatbot") is None:
        autoscroll = options.get("autoscroll", True)
        options["chatbot"] = gr.Chatbot(show_label=False, scale=1, autoscroll=autoscroll, render=False)
    sees = any(model.facts.sees_images for model in models.values())
    if options.get("textbox") is None and options.setdefault("multimodal", sees):
        options["textbox"] = image_box(options)
    if controls and isinstance(examples := options.get("examples"), list | tuple):
        options["examples"] = [as_list(row) for row in examples]
    return options


def _checked(system_prompt: object, params: object) -> SamplingParams:
    if system_prompt is not None and not isinstance(system_prompt, str):
        raise wrong_value("system_prompt", system_prompt, "Pass a string.")
    if params is None:
        return SamplingParams()
    if not isinstance(params, SamplingParams):
        raise wrong_value("sampling_params", params, "Pass a SamplingParams.")
    checked = params.clone()
    if checked.n != 1 or not checked.detokenize:
        raise InvalidRequest(
            "A chat shows the text of one answer. Give sampling_params n=1, detokenize=True.",
            field="sampling_params",
        )
    return checked


def _with_settings(
    models: dict[str, ChatModel], system_prompt: str | None, params: SamplingParams, names: list[str]
) -> Callable[[Sequence[Any]], Answerer]:
    """A function from the values of the settings `names` to what answers with them."""
    if len(set(names)) < len(names):
        raise InvalidRequest(
            f"additional_inputs sets {', '.join(names)}. Give each setting one control.",
            field="additional_inputs",
        )

    def answerer_for(values: Sequence[Any]) -> Answerer:
        chosen = dict(zip(names, values, strict=False))
        # The picker has refused any other name.
        model = models[chosen.pop("model", None) or next(iter(models))]
        return Answerer(model, *apply_settings(system_prompt, params, chosen))

    return answerer_for


def _chat_taking(
    names: list[str], answerer_for: Callable[[Sequence[Any]], Answerer]
) -> Callable[..., Generator[Shown, None, None]]:
    """A chat function that takes the values of the settings `names` after the history."""

    def chat(message: Any, history: Sequence[Any] | None, *values: Any) -> Generator[Shown, None, None]:
        yield from answerer_for(values).stream(message, history)

    # Gradio names the API's parameters after the signature.
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind) for name in ("message", "history")]
    parameters += [inspect.Parameter(name, kind, default=None) for name in names]
    chat.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return chat
