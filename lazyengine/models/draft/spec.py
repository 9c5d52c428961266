"""``DraftHeadSpec``, for Qwen3.5's MTP head and for Gemma 4's assistant."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from lazyengine.errors import InvalidRequest
from lazyengine.models.hf_config import describe
from lazyengine.models.layer_specs import AttentionSpec
from lazyengine.models.spec import ModelSpec

_ASSISTANTS = {"gemma4_assistant": "gemma4", "gemma4_unified_assistant": "gemma4_unified"}


@dataclass(frozen=True)
class DraftHeadSpec:
    """A projection of the newest token's embedding and a hidden state, some layers, and an output head.

    Attributes:
        model: Its layers, its final norm and its output head.
        cache_layers: For each layer, the target's layer whose place in the KV cache it reads.
        is_mtp: It writes that cache too, and takes its own output for the next hidden state. An assistant
            only reads the target's keys, and projects its output back to the target's width.
        shares_output: It has no output head but the target's.
        centroids: If not 0, it scores so many groups of tokens, and gives logits for ``top_centroids``.
    """

    model: ModelSpec
    cache_layers: tuple[int, ...]
    is_mtp: bool
    shares_output: bool = False
    centroids: int = 0
    top_centroids: int = 0


def why_no_mtp(settings: dict[str, Any]) -> str | None:
    """None if a config.json announces a head that we can run."""
    text = settings.get("text_config") or settings
    if not str(settings.get("model_type")).startswith("qwen3_5") or not text.get("mtp_num_hidden_layers"):
        return "its config.json has none"
    if text.get("mtp_use_dedicated_embeddings") or text["mtp_num_hidden_layers"] != 1:
        return "lazyengine runs only a head of one layer, with the model's own embeddings"
    return None


def describe_mtp(target: ModelSpec) -> DraftHeadSpec:
    """Its one layer is like the target's full attention layers."""
    layer = next(layer for layer in reversed(target.layers) if isinstance(layer.mixer, AttentionSpec))
    assert isinstance(layer.mixer, AttentionSpec)
    if not target.groups[-1].recurrent:
        raise InvalidRequest("lazyengine keeps an MTP head's state with recurrent layers, and there are none")
    layer = replace(layer, mixer=replace(layer.mixer, skips_first=True))
    model = replace(target, layers=(layer,), tied=False, packings={}, orders={})
    return DraftHeadSpec(model, (len(target.layers),), is_mtp=True, shares_output=True)


def describe_assistant(
    name: str, settings: dict[str, Any], target_name: str, target_type: str, target: ModelSpec
) -> DraftHeadSpec:
    def refuse(why: str) -> InvalidRequest:
        return InvalidRequest(
            f"{name} cannot draft for {target_name}: {why}. Name the assistant that was published with this "
            'model, as in {"model": "google/gemma-4-12b-it-assistant"}, or pass {"method": "ngram"}.',
            field="speculative_config",
        )

    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in _ASSISTANTS:
        raise refuse(
            f"it is a {kind}, and the only draft models that lazyengine runs are Gemma 4's assistants"
        )
    if not target_type.startswith("gemma4"):
        raise refuse(f"it is for Gemma 4, and this is a {target_type}")
    text = {"model_type": f"{_ASSISTANTS[kind]}_text", **(settings.get("text_config") or {})}
    own = describe(name, text | {"num_kv_shared_layers": 0, "architectures": None})
    if (width := settings.get("backbone_hidden_size", 1536)) != target.hidden:
        raise refuse(f"it takes hidden states of {width}, and this model's have {target.hidden}")
    if own.vocabulary != target.vocabulary:
        raise refuse(
            f"it has {own.vocabulary:,} tokens, and this model {target.vocabulary:,}, with any that a "
            "fine-tune or an adapter added"
        )
    layers = []
    sources = []
    for layer, mixer in zip(own.layers, own.attentions, strict=True):
        if (source := _last_with_a_cache_for(mixer, target)) is None:
            raise refuse("its attention does not fit this model's KV cache")
        sources.append(source)
        layers.append(replace(layer, mixer=replace(mixer, source=source, sees_whole_images=False)))
    model = replace(own, layers=tuple(layers), tied=False, logit_softcap=0.0)
    head = DraftHeadSpec(model, tuple(sources), is_mtp=False)
    if not settings.get("use_ordered_embeddings"):
        return head
    centroids = settings.get("num_centroids", 2048)
    top = settings.get("centroid_intermediate_top_k", 32)
    if not 0 < top <= centroids or own.vocabulary % centroids:
        raise refuse(f"it takes {top} of {centroids} centroids, for {own.vocabulary:,} tokens")
    return replace(head, centroids=centroids, top_centroids=top)


def _last_with_a_cache_for(mixer: AttentionSpec, target: ModelSpec) -> int | None:
    for index, theirs in reversed(list(enumerate(target.attentions))):
        if theirs.source is None and bool(theirs.window) == bool(mixer.window):
            same = (theirs.kv_heads, theirs.head_size, theirs.rope) == (
                mixer.kv_heads,
                mixer.head_size,
                mixer.rope,
            )
            return index if same and mixer.window <= theirs.window else None
    return None
