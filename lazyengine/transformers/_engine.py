"""The ``LLM`` behind a model, and its adapters.

An ``LLM`` is told of its dtype and adapters as it is built. An app says so afterwards, so it is built again.
"""

from __future__ import annotations

from typing import Any

from lazyengine import limits
from lazyengine.errors import InvalidRequest
from lazyengine.frontend.engine_client import EngineClient
from lazyengine.host.zerogpu import in_zerogpu_worker
from lazyengine.llm import LLM, client_of
from lazyengine.validation import brief
from lazyengine.weights.checkpoint import ModelSource, quantization_settings
from lazyengine.weights.lora import Adapter

# Room for later adapters, so that they need no further build.
_LEAST_MAX_RANK = 64
_MERGE_BEFORE = "To stack more, merge the first ones with PEFT and save that model."


class ModelEngine:
    """``options`` are ``LLM``'s arguments. With ``has_adapter``, their model is an adapter of ``source``.

    Attributes:
        active_adapter: The name that was last chosen.
        adapters_enabled: Whether calls use that adapter.
    """

    def __init__(self, options: dict[str, Any], source: ModelSource, has_adapter: bool) -> None:
        _require_main_process("Loading a model")
        self.llm = LLM(**options)
        self.active_adapter: str | None = None
        self.adapters_enabled = True
        self._options = options
        self._source = source
        self._came_with_adapter = has_adapter
        is_native = self.llm.model_impl == "native"
        self._can_merge = not (is_native and quantization_settings(source.read_config()))
        self._live: dict[str, Adapter] = {}
        # Set while the active adapter can be neither switched off nor joined by another.
        self._why_fixed: str | None = None

    @property
    def client(self) -> EngineClient:
        return client_of(self.llm)

    @property
    def lora_request(self) -> str | None:
        return self.active_adapter if self.adapters_enabled and self.active_adapter in self._live else None

    def cast(self, dtype: Any) -> None:
        if dtype != self.client.config.dtype:
            self._rebuild("Changing a model's dtype", dtype=dtype)

    def add_adapter(self, name: str, adapter: Adapter) -> None:
        """Make it live. If it cannot be, a model's only adapter is merged into the weights."""
        self.require_switchable("take another adapter")
        adapter.download()
        if self._came_with_adapter:
            self._replace_first_adapter(name, adapter)
            return
        try:
            self._add_live(name, adapter)
        except InvalidRequest as error:
            if self._live or not self._can_merge:
                raise
            self._merge(adapter)
            self.active_adapter = name
            self._why_fixed = f"Its adapter is merged into the weights, since it cannot be live: {error}"

    def choose_adapter(self, name: str) -> None:
        names: list[Any] = list(self._live) or [self.active_adapter]
        if name not in names:
            raise InvalidRequest(
                f"The adapter {brief(name)} has not been loaded. Pass one of {brief(names)}.",
                field="adapter_name",
            )
        self.active_adapter = name

    def merge_adapter(self) -> None:
        """Make the active adapter a part of the model, and drop the others."""
        if self.active_adapter not in self._live:  # it is merged already
            self._why_fixed = None
        elif self._can_merge:
            self._merge(self._live[self.active_adapter])
        else:  # left live, it gives the same answers
            self._why_fixed = (
                "Its last adapter stays live, since weights that are quantised or already merged take no "
                f"merge. {_MERGE_BEFORE}"
            )

    def require_switchable(self, what: str) -> None:
        if self._why_fixed is not None:
            raise InvalidRequest(f"{self._source} cannot {what}. {self._why_fixed}")

    def _replace_first_adapter(self, name: str, adapter: Adapter) -> None:
        """As in PEFT, a new adapter is not stacked on the one whose repository was loaded as the model."""
        before, source = self._options, self._source
        base = {"model": source.name, "revision": source.revision, "subfolder": source.subfolder}
        self._rebuild("Preparing a model for an adapter", **base)
        self._came_with_adapter = False
        try:
            self.add_adapter(name, adapter)
        except InvalidRequest:
            self.llm.close()
            self._build(before)
            self._came_with_adapter = True
            raise

    def _add_live(self, name: str, adapter: Adapter) -> None:
        if self.llm.model_impl != "native":
            raise InvalidRequest(
                f"{self._source} runs on transformers' modules, which take only one adapter. {_MERGE_BEFORE}"
            )
        rank = min(max(adapter.rank, _LEAST_MAX_RANK), limits.MAX_LORA_RANK)
        if not self._options.get("enable_lora") or rank > self._options["max_lora_rank"]:
            self._rebuild("Preparing a model for an adapter", enable_lora=True, max_lora_rank=rank)
        self.client.add_adapter(name, adapter)
        self._live[name] = adapter

    def _merge(self, adapter: Adapter) -> None:
        options = {"adapter": adapter.download(), "enable_lora": False}
        if self._source.subfolder:  # beside an adapter, `subfolder` would be the adapter's
            options |= {"model": self._source.describe(), "subfolder": None, "revision": None}
        self._rebuild("Preparing a model for an adapter", **options)
        self._live = {}
        self._can_merge = False

    def _rebuild(self, what: str, **changes: Any) -> None:
        """The host may lack room for two engines, so the old one goes first. A refusal brings it back."""
        _require_main_process(what)
        self.llm.close()
        try:
            self._build(self._options | changes)
        except InvalidRequest:
            self._build(self._options)
            raise

    def _build(self, options: dict[str, Any]) -> None:
        self.llm = LLM(**options)
        self._options = options
        if options.get("enable_lora"):
            for name, adapter in self._live.items():
                self.client.add_adapter(name, adapter)


def _require_main_process(what: str) -> None:
    if in_zerogpu_worker():
        raise InvalidRequest(
            f"{what} inside @spaces.GPU would read its weights on the visitor's quota, and again in every "
            "worker. Move that line to the top level of the app, or to a handler that is not decorated."
        )
