"""An engine's live adapters in the caller's process: the arguments that name them, and those loaded."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from lazyengine import limits
from lazyengine.backends.base import HostAdapter
from lazyengine.core.adapters import LoraLimits
from lazyengine.errors import InvalidRequest
from lazyengine.lora_request import LoRARequest
from lazyengine.validation import as_bool, as_int, brief, wrong_value
from lazyengine.weights.checkpoint import ModelSource
from lazyengine.weights.lora import Adapter

_FIELD = "lora_request"


def read_limits(
    enable_lora: object, max_rank: object, max_loras: object, modules: object
) -> LoraLimits | None:
    """``LLM``'s arguments. Naming ``modules`` is enough to enable adapters."""
    chosen = LoraLimits(
        as_int("max_lora_rank", max_rank, low=1, high=limits.MAX_LORA_RANK),
        as_int("max_loras", max_loras, low=1, high=limits.MAX_LOADED_ADAPTERS),
    )
    return chosen if as_bool("enable_lora", enable_lora or False) or modules else None


def find_modules(modules: object, token: str | bool | None) -> dict[str, Adapter]:
    """``lora_modules``. Only their configs are read."""
    if modules is None:
        return {}
    if not isinstance(modules, Mapping) or not all(
        isinstance(name, str) and name.strip() for name in modules
    ):
        raise wrong_value("lora_modules", modules, 'Pass {"a name": "an adapter\'s Hub id or folder"}.')
    return {name.strip(): _open(path, token, "lora_modules") for name, path in modules.items()}


def _open(path: object, token: str | bool | None, argument: str) -> Adapter:
    return Adapter(ModelSource.of(path, None, token, argument), "pass their folder on this machine")


class AdapterRegistry:
    """Any thread may use it. It takes no lock, which a fork could inherit and a download would hold for long.

    Attributes:
        named: Those of ``lora_modules``, which stay loaded.
    """

    def __init__(
        self,
        pack: Callable[[Adapter], HostAdapter] | None,
        modules: dict[str, Adapter],
        token: str | bool | None,
    ) -> None:
        """``pack`` is None if the engine takes no adapters."""
        self._pack = pack
        self._token = token
        self._recent: OrderedDict[LoRARequest, HostAdapter] = OrderedDict()
        self.named = {name: pack(adapter) for name, adapter in modules.items()} if pack else {}

    def add(self, name: str, adapter: Adapter) -> None:
        """Load one more by name, as if ``lora_modules`` had held it."""
        assert self._pack is not None
        self.named[name.strip()] = self._pack(adapter)

    def match(self, given: Any, count: int) -> list[HostAdapter | None]:
        """The adapter of each of ``count`` prompts. Each lasts at least as long as it is referred to."""
        one_each = isinstance(given, list | tuple)
        choices = list(given) if one_each else [given]
        if one_each and len(choices) != count:
            raise InvalidRequest(
                f"There are {count} prompts and {len(choices)} items in lora_request. Pass one adapter, or "
                "one each, with None for the base model.",
                field=_FIELD,
            )
        for choice in choices:
            if not isinstance(choice, LoRARequest | str | None):
                raise wrong_value(_FIELD, choice, "Pass a lazyengine.LoRARequest, or a name in lora_modules.")
        distinct = [choice for choice in dict.fromkeys(choices) if choice is not None]
        if (
            number := sum(isinstance(choice, LoRARequest) for choice in distinct)
        ) > limits.MAX_LOADED_ADAPTERS:
            raise InvalidRequest(
                f"The call names {number:,} adapters. Split it into calls of {limits.MAX_LOADED_ADAPTERS}.",
                field=_FIELD,
            )
        found = {choice: self._find(choice) for choice in distinct}
        matched = [found.get(choice) for choice in choices]
        return matched if one_each else matched * count

    def _find(self, choice: LoRARequest | str) -> HostAdapter:
        if self._pack is None:
            raise InvalidRequest(
                "lora_request is set, but this engine takes no adapters. Build it with enable_lora=True.",
                field=_FIELD,
            )
        if isinstance(choice, str):
            if choice.strip() not in self.named:
                raise InvalidRequest(
                    f"lora_request is {brief(choice)}, and lora_modules names {brief(list(self.named))}. To "
                    "load another adapter, pass a LoRARequest.",
                    field=_FIELD,
                )
            return self.named[choice.strip()]
        if (adapter := self._recent.get(choice)) is None:
            try:
                adapter = self._pack(_open(choice.lora_path, self._token, "lora_path"))
            except InvalidRequest as error:
                error.field = _FIELD
                raise
            adapter = self._recent.setdefault(choice, adapter)
        with contextlib.suppress(KeyError):  # another thread was quicker to drop it
            self._recent.move_to_end(choice)
            while len(self._recent) > limits.MAX_LOADED_ADAPTERS:
                self._recent.popitem(last=False)
        return adapter
