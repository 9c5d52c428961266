"""A Gradio chat over an engine's token stream."""

from __future__ import annotations

import contextlib
import html
import inspect
import secrets
from collections.abc import Callable, Generator, Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import gradio as gr
from gradio.context import LocalContext

from lazyengine.coerce import brief
from lazyengine.errors import InvalidRequest, LeaseLost
from lazyengine.sampling_params import SamplingParams
from lazyengine.serve.controls import apply_settings, default_controls, setting_of
from lazyengine.serve.history import fit_conversation, with_notices
from lazyengine.serve.page import recover_from_errors, show_html_as_text

if TYPE_CHECKING:
    from lazyengine.llm import LLM

# Each running answer holds one of Gradio's 40 threads, and the page and the API are counted apart.
_CONCURRENT_ANSWERS = 16
_WAITING_CALLS = 128

# Tokens kept free for an answer that has no max_tokens.
_ANSWER_ROOM = 2048


def chat_fn(
    llm: LLM, *, system_prompt: str | None = None, sampling_params: SamplingParams | None = None
) -> Callable[..., Generator[str, None, None]]:
    """A Gradio chat function: it takes ``(message, history)`` and yields the answer so far.

    Each visitor has a cache of their own. The oldest turns are dropped when the context is full, and an
    answer that loses its GPU keeps its text; a notice under the answer says so, and the model never sees
    it. Closing the generator cancels the answer.
    """
    params = _checked(system_prompt, sampling_params)

    def chat(message: Any, history: Sequence[Any] | None = None) -> Generator[str, None, None]:
        yield from _answer(llm, message, history, system_prompt, params)

    return chat


def chat_interface(
    llm: LLM,
    *,
    system_prompt: str | None = None,
    sampling_params: SamplingParams | None = None,
    **gradio_kwargs: Any,
) -> gr.ChatInterface:
    """A ``gr.ChatInterface`` that answers as `chat_fn` does, with a system prompt box and sampling controls.

    Other keywords go to Gradio and win over the defaults here. `additional_inputs` replaces the controls:
    each one's label names what it sets, and None leaves visitors no settings.
    """
    params = _checked(system_prompt, sampling_params)
    if taken := [name for name in ("fn", "additional_outputs") if gradio_kwargs.pop(name, None)]:
        raise InvalidRequest(
            f"chat_interface cannot take {taken[0]}. Build your own gr.ChatInterface around chat_fn(llm)."
        )
    if "additional_inputs" in gradio_kwargs:
        given = gradio_kwargs.pop("additional_inputs") or []
        controls = list(given) if isinstance(given, list | tuple) else [given]
    else:
        controls = default_controls(system_prompt, params, llm._sampling_defaults, llm.max_model_len)
    options = {
        "title": html.escape(PurePath(llm._model_name).name),
        "api_name": "chat",
        "additional_inputs_accordion": "Settings",
        "cache_examples": False,
        "concurrency_limit": _CONCURRENT_ANSWERS,
        **gradio_kwargs,
    }
    if controls and isinstance(examples := options.get("examples"), list | tuple):
        options["examples"] = [list(row) if isinstance(row, list | tuple) else [row] for row in examples]
    chat = _chat_with_settings(llm, system_prompt, params, [setting_of(control) for control in controls])
    demo = gr.ChatInterface(chat, additional_inputs=controls, **options)
    show_html_as_text(demo.chatbot)
    recover_from_errors(demo)
    demo.queue(max_size=_WAITING_CALLS, default_concurrency_limit=_CONCURRENT_ANSWERS)
    return demo


def _checked(system_prompt: object, params: object) -> SamplingParams:
    if system_prompt is not None and not isinstance(system_prompt, str):
        raise InvalidRequest(f"system_prompt is {brief(system_prompt)}. Pass a string.")
    if params is None:
        return SamplingParams()
    if not isinstance(params, SamplingParams):
        raise InvalidRequest(f"sampling_params is {brief(params)}. Pass a SamplingParams.")
    checked = params.clone()
    if checked.n != 1 or not checked.detokenize:
        raise InvalidRequest(
            "A chat shows the text of one answer. Give sampling_params n=1, detokenize=True."
        )
    return checked


def _chat_with_settings(
    llm: LLM, system_prompt: str | None, params: SamplingParams, names: list[str]
) -> Callable[..., Generator[str, None, None]]:
    """A chat function that takes the values of the settings `names` after the history."""
    if len(set(names)) < len(names):
        raise InvalidRequest(f"additional_inputs sets {', '.join(names)}. Give each setting one control.")

    def chat(message: Any, history: Sequence[Any] | None, *values: Any) -> Generator[str, None, None]:
        settings = apply_settings(system_prompt, params, dict(zip(names, values, strict=False)))
        yield from _answer(llm, message, history, *settings)

    # Gradio names the API's parameters after the signature.
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind) for name in ("message", "history")]
    parameters += [inspect.Parameter(name, kind, default=None) for name in names]
    chat.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return chat


def _answer(
    llm: LLM, message: Any, history: Sequence[Any] | None, system_prompt: str | None, params: SamplingParams
) -> Generator[str, None, None]:
    context = llm.max_model_len
    room = min(params.max_tokens, context // 2) if params.max_tokens else min(_ANSWER_ROOM, context // 4)
    if llm._prompter is None:
        raise InvalidRequest("A chat needs a tokenizer. Build the LLM without skip_tokenizer_init.")
    messages, dropped = fit_conversation(
        llm._prompter, system_prompt, history, message, context=context, room=room
    )
    notices = []
    if dropped:
        turns = "turn was" if dropped == 1 else f"{dropped} turns were"
        notices.append(f"The oldest {turns} dropped, because this chat has outgrown the model's context.")
    text = ""
    try:
        with contextlib.closing(llm.stream(messages, params, cache_salt=_visitor())) as stream:
            for chunk in stream:
                text += chunk.text
                # Also when no text is new: Gradio can close a generator only at a yield.
                yield with_notices(text, notices)
    except LeaseLost as error:
        yield with_notices(text, [*notices, f"The answer stopped early. {error}"])


def _visitor() -> str | None:
    """A cache salt that stays the same for one visitor's session. None outside a request."""
    # A `gr.Request` parameter would be lost wherever an author calls the chat function from their own.
    request = LocalContext.request.get(None)
    if request is None:
        return None
    return f"{request.username}:{request.session_hash or secrets.token_hex(16)}"
