"""From a raw prompt or a conversation to the token ids that the model reads."""

from __future__ import annotations

import copy
import functools
import itertools
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lazyengine import limits
from lazyengine.errors import InvalidRequest
from lazyengine.text.dialects import Dialect, read_dialect
from lazyengine.text.fitting import in_parts, needed_rules, needs_parts, render_fitted, spell_out_tools
from lazyengine.text.messages import Message, normalize_messages
from lazyengine.text.safe_encoder import SafeEncoder, well_formed
from lazyengine.text.template_budget import render_within_budget
from lazyengine.text.tools import as_tools, parameters_by_name, read_choice
from lazyengine.text.turns import Turn, thinking_after
from lazyengine.validation import brief, wrong_value

# Authors write these, and may mean the control tokens in them. Any other role carries a stranger's text.
_TRUSTED_ROLES = ("system", "assistant")

# Arguments of `apply_chat_template` that are no variables of a template.
_RESERVED = frozenset(
    {"conversation", "conversations", "messages", "tokenize", "return_assistant_tokens_mask"}
    | {"sanitize_control_tokens"}
)
_MAX_DEPTH = 64

# Few texts that fit take more, so few are tokenised twice: once to tell whether they might, and once in full.
_BYTES_PER_TOKEN = 6

_EXAMPLE_TOOL = {
    "type": "function",
    "function": {"name": "name", "description": "Text.", "parameters": {"type": "object", "properties": {}}},
}


@dataclass(frozen=True)
class PromptRoom:
    """What a caller can do with a prompt's tokens.

    Attributes:
        context: A prompt that is far longer is refused before all of it is tokenised.
        keep: If set, no prompt is too long, and only this many of its last tokens are wanted.
    """

    context: int
    keep: int | None = None

    def refusal(self) -> InvalidRequest:
        return InvalidRequest(
            f"The prompt has far too many tokens: max_model_len is {self.context:,} with the answer. Shorten "
            "the prompt, set truncate_prompt_tokens if it has no images, or raise max_model_len if the model "
            "allows.",
            field="prompt",
        )


def load_tokenizer(
    name_or_folder: str | os.PathLike[str],
    *,
    revision: str | None = None,
    subfolder: str = "",
    token: str | bool | None = None,
    trust_remote_code: bool = False,
) -> Any:
    """The transformers tokenizer of a Hub id or a folder."""
    from transformers import AutoTokenizer  # Slow to import, and an engine may have no tokenizer.

    name = os.path.expanduser(name_or_folder)
    remedy = (
        "Check the name and the revision, pass hf_token= if the repository is gated or private, "
        "or name another source with tokenizer=."
    )
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            name,
            revision=revision,
            subfolder=subfolder,
            token=token,
            trust_remote_code=bool(trust_remote_code),
        )
    except Exception as error:  # The Rust parser raises a bare Exception.
        if "trust_remote_code" in str(error):
            remedy = "It needs the repository's own code: pass trust_remote_code=True if you trust that."
        elif os.path.isdir(name):
            remedy = "Put an intact tokenizer.json in the folder, or name another source with tokenizer=."
        raise InvalidRequest(f"Cannot load the tokenizer of {name!r} ({_cause(error)}). {remedy}") from error
    # Given a config and no vocabulary, transformers returns a tokenizer that knows only special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise InvalidRequest(
            f"{name!r} has no tokenizer files. Name another source with tokenizer=, "
            "or pass skip_tokenizer_init=True and send token ids."
        )
    return tokenizer


class Prompter:
    """Encodes prompts for one tokenizer, from any number of threads.

    `chat_template` replaces the tokenizer's own. It is Jinja source, the path of a file that holds some,
    or the name of one of the tokenizer's templates.
    """

    def __init__(self, tokenizer: Any, chat_template: str | None = None) -> None:
        self.tokenizer = tokenizer
        own = getattr(tokenizer, "chat_template", None)
        self._named: dict[str, str] = own if isinstance(own, dict) else {}
        self._template = None if chat_template is None else self._source(chat_template)
        templates = [self._template, own, *self._named.values()]
        self._encoder = SafeEncoder(tokenizer, [source for source in templates if isinstance(source, str)])
        special = {
            key: token.content for key, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        described = getattr(tokenizer, "response_template", None)
        self._dialect: Callable[[str], Dialect] = functools.lru_cache(maxsize=8)(
            lambda template: read_dialect(template, described, special)
        )
        self._needed_rules = functools.lru_cache(maxsize=8)(
            lambda template, tools: needed_rules(
                lambda example: self._render_example(example, template, tools)
            )
        )
        self._needs_parts = functools.lru_cache(maxsize=8)(
            lambda template: needs_parts(lambda example: self._apply(example, {"chat_template": template}))
        )
        self._turn_end = functools.lru_cache(maxsize=8)(self._find_turn_end)

    @property
    def sees_images(self) -> bool:
        return False

    def encode(self, text: str, room: PromptRoom | None = None, add_special_tokens: bool = True) -> list[int]:
        """A raw prompt's ids. Its control tokens count, and it never gets a second BOS."""
        text = self._admit_raw(text)
        return self._within(room, text, lambda: self._encoder.encode(text, add_special_tokens))

    def turn_end(self, chat_template: object = None) -> tuple[int, ...]:
        """The control tokens with which the template closes an answer. Some close it with plain text."""
        return self._turn_end(self._source_for(chat_template, tools=False))

    def dialect(self) -> Dialect:
        """That of the model's usual chat template."""
        return self._dialect(self._source_for(None, tools=False))

    def raw_turn(self, tokens: Sequence[int]) -> Turn:
        """The turn at the end of a raw prompt, which a caller may have rendered with the chat template."""
        dialect = self.dialect()
        return Turn(dialect, thinking_after(self.tokenizer.decode(tokens[-16:]), dialect.thinking))

    def encode_chat(self, messages: object, **options: Any) -> tuple[str, list[int]]:
        """The text and the ids of `prepare_chat`."""
        return self.prepare_chat(messages, **options)[:2]

    def prepare_chat(
        self, messages: object, room: PromptRoom | None = None, **options: Any
    ) -> tuple[str, list[int], Turn]:
        """A conversation's rendered text, its ids, and the turn that it leaves to the model.

        Control tokens count in system and assistant messages, and stay text in all others. So encoding
        the returned text as a raw prompt need not give the returned ids.
        """
        masked, turn = self._render_chat(messages, **options)
        return turn.prompt, self._within(room, turn.prompt, lambda: self._encoder.encode_masked(masked)), turn

    def encode_as_given(self, conversation: list[Message], variables: Mapping[str, Any]) -> list[int]:
        """The ids of messages in a template's own roles and form. Strangers' control tokens stay text."""
        guarded = self._guard(_map_strings(conversation, _Allowance("The text", field="prompt").admit))
        return list(self._encoder.encode_masked(self._apply(guarded, {**variables, "chat_template": None})))

    def is_far_too_long(self, text: str, tokens: int) -> bool:
        """It tokenises no more than it must."""
        return len(
            text.encode(errors="replace")
        ) > _BYTES_PER_TOKEN * tokens and self._encoder.surely_exceeds(well_formed(text), tokens)

    def _guard(self, conversation: list[Message]) -> list[Message]:
        return [
            message if message["role"] in _TRUSTED_ROLES else _map_strings(message, self._encoder.mask)
            for message in conversation
        ]

    def _admit_raw(self, text: object) -> str:
        if not isinstance(text, str):
            raise wrong_value("prompt", text, "Pass a string.", what="The prompt")
        return _Allowance("The prompt", field="prompt").admit(text)

    def _within(self, room: PromptRoom | None, text: str, encode: Callable[[], Sequence[int]]) -> list[int]:
        """The ids of `text`, which `encode` gives, as far as there is room for them."""
        if room is None:
            return list(encode())
        if room.keep is not None:
            return list(encode()[-room.keep :])
        if self.is_far_too_long(text, room.context):
            raise room.refusal()
        return list(encode())

    def _render_chat(
        self,
        messages: object,
        *,
        tools: Sequence[Any] | None = None,
        tool_choice: object = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> tuple[str, Turn]:
        """The rendered text with strangers' control tokens masked, and the turn, which holds it unmasked."""
        options = {
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "chat_template": chat_template,
            **_variables(chat_template_kwargs),
        }
        options["tools"] = as_tools(options["tools"])
        conversation = normalize_messages(messages)
        conversation, options = _map_strings([conversation, options], _Allowance("The conversation").admit)
        guarded = self._guard(conversation)
        choice, callable_tools = read_choice(tool_choice, parameters_by_name(options["tools"]))
        shown = [] if choice == "none" else options["tools"]
        source = self._source_for(options["chat_template"], tools=bool(shown))
        dialect = self._dialect(source)
        self._check(conversation, options)
        self._needs_parts(source)  # which compiles the template, so that no sandbox has to

        def render() -> str:
            has_tools = shown or any("tool_calls" in message for message in guarded)
            spelt = spell_out_tools(guarded, shown) if has_tools and not dialect.takes_tools else guarded
            text = render_fitted(
                [_with_reasoning(message) for message in spelt],
                lambda fitted: self._render(fitted, {**options, "tools": shown or None}),
                lambda: self._needed_rules(source, bool(shown)),
            )
            _Allowance("The conversation").charge(text)  # so that no huge text leaves a sandbox
            return text

        rendered = render_within_budget(conversation, options, render)
        written = conversation[-1]["content"] if options["continue_final_message"] else ""
        thinking = thinking_after(rendered, dialect.thinking, written)
        muted = options.get("enable_thinking") is False
        text = self._encoder.unmask(rendered)
        callable_tools = copy.deepcopy(callable_tools)  # the caller may change its own during the answer
        return rendered, Turn(dialect, thinking, text, muted, callable_tools, choice, bool(written))

    def _source_for(self, given: object, tools: bool) -> str:
        """The source of the template that will render a conversation, or nothing if there is none."""
        if given is not None:
            return self._jinja(given)
        named = (tools and self._named.get("tool_use")) or self._named.get("default")
        own = self._template or named or getattr(self.tokenizer, "chat_template", None)
        return own if isinstance(own, str) else ""

    def _check(self, conversation: list[Message], options: dict[str, Any]) -> None:
        if not conversation:
            raise InvalidRequest("messages is empty. Pass at least one message.", field="messages")
        if options["add_generation_prompt"] and options["continue_final_message"]:
            raise InvalidRequest(
                "continue_final_message goes on with the last message, but add_generation_prompt starts a "
                "new one. Pass add_generation_prompt=False.",
                field="continue_final_message",
            )
        if not (options["chat_template"] or self._template or getattr(self.tokenizer, "chat_template", None)):
            raise InvalidRequest(
                "This model has no chat template, so it is probably a base model. Use its instruction-tuned "
                "version, pass chat_template=, or send a raw prompt to generate()."
            )

    def _render(self, conversation: list[Message], options: dict[str, Any]) -> str:
        if self._needs_parts(self._source_for(options["chat_template"], bool(options["tools"]))):
            conversation = [in_parts(message) for message in conversation]
        return self._apply(conversation, options)

    def _apply(self, conversation: list[Message], options: dict[str, Any]) -> str:
        given = options["chat_template"]
        # A path is not followed here: a request must not be able to read the host's files.
        template = self._template if given is None else self._jinja(given)
        try:
            options = {**options, "chat_template": template, "tokenize": False}
            return str(self.tokenizer.apply_chat_template(conversation, **options))
        except Exception as error:  # A template is a program, and can raise anything.
            raise InvalidRequest(
                f"The chat template failed on these messages ({_cause(error)}). "
                "Change the messages to suit it, or pass another chat_template.",
                field="messages",
            ) from error

    def _render_example(
        self, example: list[Message], template: str, tools: bool = False, add_generation_prompt: bool = True
    ) -> str:
        options = {"chat_template": template, "add_generation_prompt": add_generation_prompt}
        return self._render(example, {**options, "tools": [_EXAMPLE_TOOL] if tools else None})

    def _find_turn_end(self, template: str) -> tuple[int, ...]:
        question, answer = {"role": "user", "content": "Go."}, {"role": "assistant", "content": "Its answer"}

        def closing(*example: Message) -> list[int]:
            try:
                rendered = self._render_example(list(example), template, add_generation_prompt=False)
            except InvalidRequest:
                return []
            return self._encoder.leading_controls(rendered.partition(answer["content"])[2])

        last, earlier = closing(question, answer), closing(question, answer, question)
        # What both share leaves out the next turn's start, and the end of the whole text. Where they share
        # nothing, the last answer counts: gpt-oss closes earlier ones as it does its reasoning. GLM closes
        # none, and ends an answer by starting the user's turn.
        shared = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(last, earlier, strict=False))
        return tuple([token for token, _ in shared] or last[:1] or earlier[:1])

    def _source(self, template: object) -> str:
        if isinstance(template, str | os.PathLike) and os.path.isfile(path := os.path.expanduser(template)):
            template = Path(path).read_text(encoding="utf-8", errors="replace")
        return self._jinja(template)

    def _jinja(self, template: object) -> str:
        if isinstance(template, str) and template in self._named:
            return self._named[template]
        if not isinstance(template, str) or not ("{{" in template or "{%" in template):
            raise InvalidRequest(
                f"chat_template is {brief(template)}, which is no Jinja template. "
                "Pass the template's text, or give LLM the path of a file that holds it.",
                field="chat_template",
            )
        return template


class _Allowance:
    """The bytes that one prompt may still take."""

    def __init__(self, what: str, field: str | None = None) -> None:
        self._what = what
        self._field = field
        self._left = limits.MAX_PROMPT_BYTES

    def charge(self, text: str) -> None:
        # A character takes at least a byte, so a huge text is refused unread.
        self._left -= len(text) if len(text) > self._left else len(text.encode(errors="replace"))
        if self._left < 0:
            raise InvalidRequest(
                f"{self._what} is over the limit of {limits.MAX_PROMPT_BYTES:,} bytes. Shorten it.",
                field=self._field,
            )

    def admit(self, text: str) -> str:
        self.charge(text)
        return well_formed(text)


def _with_reasoning(message: Message) -> Message:
    """Outputs call it `reasoning`, and most templates `reasoning_content`."""
    return {"reasoning_content": message["reasoning"], **message} if "reasoning" in message else message


def _variables(variables: object) -> dict[str, Any]:
    if variables is None:
        return {}
    if not isinstance(variables, Mapping) or not all(isinstance(key, str) for key in variables):
        raise wrong_value(
            "chat_template_kwargs", variables, "Pass a dict such as {'enable_thinking': False}."
        )
    if reserved := sorted(_RESERVED.intersection(variables)):
        raise InvalidRequest(
            f"chat_template_kwargs cannot set {reserved[0]}. Leave it out.", field="chat_template_kwargs"
        )
    return dict(variables)


def _map_strings(value: Any, change: Callable[[str], str], depth: int = 0) -> Any:
    """JSON-like `value` with `change` applied to every string, keys included. Only what changes is copied."""
    if isinstance(value, str):
        return change(value)
    if depth > _MAX_DEPTH:
        raise InvalidRequest(
            f"The messages or tools are nested over {_MAX_DEPTH} levels deep. Flatten them.", field="messages"
        )
    if not isinstance(value, list | tuple | Mapping):
        return value
    old = value if isinstance(value, list | tuple) else [*value, *value.values()]
    new = [_map_strings(item, change, depth + 1) for item in old]
    if type(value) in (list, dict) and all(map(operator.is_, new, old)):
        return value
    return new if old is value else dict(zip(new[: len(value)], new[len(value) :], strict=True))


def _cause(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return well_formed(f"{type(error).__name__}: {first_line[:300]}")
