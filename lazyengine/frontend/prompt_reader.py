"""Reads raw prompts and conversations, in each form that a caller may pass, into token ids."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from lazyengine import limits
from lazyengine.core.media import Media
from lazyengine.errors import InvalidRequest
from lazyengine.media.images import replace_images
from lazyengine.media.prompter import VisionPrompter
from lazyengine.sampling_params import SamplingParams
from lazyengine.text.messages import is_conversation
from lazyengine.text.prompts import Prompter, PromptRoom
from lazyengine.text.turns import Turn
from lazyengine.validation import as_int, brief, wrong_value

_PROMPT_KEYS = {"prompt", "prompt_token_ids", "cache_salt", "multi_modal_data", "mm_processor_kwargs"}
_PAIR_KEYS = {"encoder_prompt", "decoder_prompt", "cache_salt", "mm_processor_kwargs"}


@dataclass(frozen=True)
class Prompt:
    text: str | None
    tokens: list[int]
    turn: Turn | None = None  # only a chat's reply is parsed
    salt: object = None
    media: Media | None = None
    turn_end: tuple[int, ...] = ()  # the control tokens with which a chat's template closes an answer
    decoder_tokens: list[int] | None = None  # if `tokens` were given as an encoder's


def room_for(params: SamplingParams, context: int) -> PromptRoom:
    keep = params.truncate_prompt_tokens
    return PromptRoom(context, max(1, context - 1) if keep == -1 else keep)


def split_prompts(prompts: object) -> list[Any]:
    """The items of a batch of raw prompts, or a list of the one."""
    if isinstance(prompts, str | Mapping):
        return [prompts]
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    if not isinstance(prompts, list | tuple):
        raise wrong_value("prompts", prompts, "Pass a string, a dict, or a list of them.")
    return [prompts] if prompts and isinstance(prompts[0], Integral) else list(prompts)


def is_chat_batch(given: object) -> bool:
    if not isinstance(given, list | tuple) or not given:
        return False
    return is_conversation(given[0]) and not is_conversation(given)


def read_prompt_or_pair(
    item: Any, prompter: Prompter | None, salt: object, why_no_images: str, room: PromptRoom
) -> Prompt:
    """A raw prompt, or one each for an encoder and its decoder."""
    if not isinstance(item, Mapping) or not {"encoder_prompt", "decoder_prompt"} & set(item):
        return read_prompt(item, prompter, salt, why_no_images, room)
    if set(item) - _PAIR_KEYS or item.get("encoder_prompt") is None:
        raise InvalidRequest(
            f"A prompt has the keys {brief(list(item))}. Use encoder_prompt for what the model reads, and "
            "decoder_prompt for how its answer starts.",
            field="prompt",
        )
    options = {key: item[key] for key in _PROMPT_KEYS if key in item}
    prompt = read_prompt({**options, **_as_dict(item["encoder_prompt"])}, prompter, salt, why_no_images, room)
    return replace(prompt, decoder_tokens=_decoder_tokens(item.get("decoder_prompt"), prompter, room))


def _decoder_tokens(given: Any, prompter: Prompter | None, room: PromptRoom) -> list[int]:
    """Text gets no special tokens: an end token there would end the answer before it began."""
    if given is None:
        return []
    is_one_id = isinstance(given, Integral) or getattr(given, "ndim", None) == 0
    item = _as_dict([given] if is_one_id else given)
    if not set(item) - {"prompt", "prompt_token_ids"}:
        if (ids := item.get("prompt_token_ids")) is not None:
            return _token_ids(ids, "decoder_prompt")
        if isinstance(text := item.get("prompt"), str):
            prompter = require(prompter, "A text prompt", "decoder_prompt")
            return prompter.encode(text, PromptRoom(room.context), add_special_tokens=False)
    raise wrong_value("decoder_prompt", given, "Pass a string or token ids.")


def _as_dict(item: Any) -> Mapping[str, Any]:
    if isinstance(item, Mapping):
        return item
    is_ids = isinstance(item, list | tuple) or getattr(item, "ndim", 0) > 0
    return {"prompt_token_ids" if is_ids else "prompt": item}


def read_prompt(
    item: Any, prompter: Prompter | None, salt: object, why_no_images: str, room: PromptRoom | None = None
) -> Prompt:
    item = _as_dict(item)
    if "role" in item:
        raise InvalidRequest("generate() takes raw prompts, and this is a message. Call chat() instead.")
    unknown = set(item) - _PROMPT_KEYS
    if unknown or not {"prompt", "prompt_token_ids"} & set(item):
        raise InvalidRequest(
            f"A prompt has the keys {brief(list(item))}. Use prompt or prompt_token_ids, and cache_salt, "
            "multi_modal_data or mm_processor_kwargs.",
            field="prompt",
        )
    text, ids = item.get("prompt"), item.get("prompt_token_ids")
    salt = salt if item.get("cache_salt") is None else item["cache_salt"]
    tokens = None if ids is None else _token_ids(ids)
    if images := _images_in(item.get("multi_modal_data")):
        if not isinstance(require(prompter, "An image", "multi_modal_data"), VisionPrompter):
            raise InvalidRequest(
                f"multi_modal_data holds an image, but {why_no_images}", field="multi_modal_data"
            )
        assert isinstance(prompter, VisionPrompter)
        given: Any = text if tokens is None else tokens
        options = item.get("mm_processor_kwargs")
        tokens, media = prompter.encode_with_images(given, images, options, room, salt)
        return Prompt(text, tokens, salt=salt, media=media)
    if tokens is None:
        tokens = require(prompter, "A text prompt", "prompt").encode(text, room)
    return Prompt(text, tokens, salt=salt)


def _token_ids(ids: Any, field: str = "prompt_token_ids") -> list[int]:
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    if not isinstance(ids, list | tuple) or len(ids) > limits.MAX_PROMPT_BYTES:
        raise wrong_value(field, ids, "Pass a list of token ids that fits the context.")
    return [t if type(t) is int else as_int(field, t, what="A token id") for t in ids]


def _images_in(data: object) -> list[object]:
    if data is None:
        return []
    if not isinstance(data, Mapping):
        raise wrong_value("multi_modal_data", data, 'Pass {"image": picture}, or a list in its place.')
    for kind, given in data.items():
        if kind != "image" and given is not None:
            raise InvalidRequest(
                f"multi_modal_data holds {brief(kind)}, and lazyengine takes no audio or video.",
                field="multi_modal_data",
            )
    images = data.get("image")
    if images is None:
        return []
    is_batch = isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4
    return list(images) if is_batch else [images]


def read_chat(
    messages: object,
    prompter: Prompter,
    salt: object,
    options: dict[str, Any],
    why_no_images: str,
    room: PromptRoom | None = None,
) -> Prompt:
    """Apply the chat template. ``options`` are ``LLM.chat``'s keywords for it and for the processor."""
    turn_end = prompter.turn_end(options.get("chat_template"))
    if isinstance(prompter, VisionPrompter):
        text, tokens, turn, media = prompter.prepare_with_images(messages, room, salt=salt, **options)
        return Prompt(text, tokens, turn, salt, media, turn_end)

    def refuse(source: object) -> str:
        raise InvalidRequest(f"The messages hold an image or a file, but {why_no_images}", field="messages")

    messages = replace_images(messages, refuse)
    options = dict(options)
    if options.pop("mm_processor_kwargs", None):
        raise InvalidRequest(f"mm_processor_kwargs is set, but {why_no_images}", field="mm_processor_kwargs")
    return Prompt(*prompter.prepare_chat(messages, room, **options), salt, turn_end=turn_end)


def require(prompter: Prompter | None, what: str, field: str | None = None) -> Prompter:
    if prompter is None:
        raise InvalidRequest(
            f"{what} needs a tokenizer. Build the LLM without skip_tokenizer_init=True.", field=field
        )
    return prompter
