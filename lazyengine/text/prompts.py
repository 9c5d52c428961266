"""From a raw prompt or a conversation to the token ids that the model reads."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from lazyengine import limits
from lazyengine.errors import InvalidRequest
from lazyengine.text.dialects import Dialect, read_dialect
from lazyengine.text.messages import Message, normalize_messages
from lazyengine.text.safe_encoder import SafeEncoder, well_formed
from lazyengine.text.tools import as_tools, parameters_by_name, read_choice, spell_out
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


def load_tokenizer(
    name_or_folder: str | os.PathLike[str],
    *,
    revision: str | None = None,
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
            name, revision=revision, token=token, trust_remote_code=bool(trust_remote_code)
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

    sees_images = False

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

    def encode(self, text: str) -> list[int]:
        """A raw prompt's ids. Its control tokens count, and it never gets a second BOS."""
        if not isinstance(text, str):
            raise wrong_value("prompt", text, "Pass a string.", what="The prompt")
        return self._encoder.encode(_Allowance("The prompt", field="prompt").admit(text))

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
        self,
        messages: object,
        *,
        tools: Sequence[Any] | None = None,
        tool_choice: object = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> tuple[str, list[int], Turn]:
        """A conversation's rendered text, its ids, and the turn that it leaves to the model.

        Control tokens count in system and assistant messages, and stay text in all others. So encoding
        the returned text as a raw prompt need not give the returned ids.
        """
        options = {
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "chat_template": chat_template,
            **_variables(chat_template_kwargs),
        }
        options["tools"] = as_tools(options["tools"])
        admit = _Allowance("The conversation").admit
        conversation, options = _map_strings([normalize_messages(messages), options], admit)
        guarded = [
            message if message["role"] in _TRUSTED_ROLES else _map_strings(message, self._encoder.mask)
            for message in conversation
        ]
        choice, callable_tools = read_choice(tool_choice, parameters_by_name(options["tools"]))
        shown = [] if choice == "none" else options["tools"]
        dialect = self._dialect(self._source_for(options["chat_template"], tools=bool(shown)))
        if not dialect.takes_tools and (shown or any("tool_calls" in message for message in guarded)):
            guarded = spell_out(guarded, shown)
        rendered = self._render([_with_reasoning(m) for m in guarded], {**options, "tools": shown or None})
        _Allowance("The conversation").charge(rendered)
        text, tokens = self._encoder.encode_masked(rendered)
        written = conversation[-1]["content"] if options["continue_final_message"] else ""
        thinking = thinking_after(rendered, dialect.thinking, written)
        muted = options.get("enable_thinking") is False
        return text, tokens, Turn(dialect, thinking, text, muted, callable_tools, choice, bool(written))

    def _source_for(self, given: object, tools: bool) -> str:
        """The source of the template that will render a conversation, or nothing if there is none."""
        if given is not None:
            return self._jinja(given)
        named = (tools and self._named.get("tool_use")) or self._named.get("default")
        own = self._template or named or getattr(self.tokenizer, "chat_template", None)
        return own if isinstance(own, str) else ""

    def _render(self, conversation: list[Message], options: dict[str, Any]) -> str:
        if not conversation:
            raise InvalidRequest("messages is empty. Pass at least one message.", field="messages")
        if options["add_generation_prompt"] and options["continue_final_message"]:
            raise InvalidRequest(
                "continue_final_message goes on with the last message, but add_generation_prompt starts a "
                "new one. Pass add_generation_prompt=False.",
                field="continue_final_message",
            )
        given = options["chat_template"]
        # A path is not followed here: a request must not be able to read the host's files.
        template = self._template if given is None else self._jinja(given)
        if template is None and not getattr(self.tokenizer, "chat_template", None):
            raise InvalidRequest(
                "This model has no chat template, so it is probably a base model. Use its instruction-tuned "
                "version, pass chat_template=, or send a raw prompt to generate()."
            )
        try:
            options = {**options, "chat_template": template, "tokenize": False}
            return str(self.tokenizer.apply_chat_template(conversation, **options))
        except Exception as error:  # A template is a program, and can raise anything.
            raise InvalidRequest(
                f"The chat template failed on these messages ({_cause(error)}). "
                "Change the messages to suit it, or pass another chat_template.",
                field="messages",
            ) from error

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
    """A copy of JSON-like `value` with `change` applied to every string, keys included."""
    if isinstance(value, str):
        return change(value)
    if depth > _MAX_DEPTH:
        raise InvalidRequest(
            f"The messages or tools are nested over {_MAX_DEPTH} levels deep. Flatten them.", field="messages"
        )
    if isinstance(value, Mapping):
        return dict(_map_strings(list(pair), change, depth) for pair in value.items())
    if isinstance(value, list | tuple):
        return [_map_strings(item, change, depth + 1) for item in value]
    return value


def _cause(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return well_formed(f"{type(error).__name__}: {first_line[:300]}")
