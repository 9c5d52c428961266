"""The defaults that a model's generation_config.json gives to every request. It is read once, at load."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any

from lazyengine import limits
from lazyengine.errors import InvalidRequest
from lazyengine.sampling_params import SamplingParams

logger = logging.getLogger("lazyengine")

_NEUTRAL: dict[str, Any] = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
# What the file can ask for that we lack, with the value at which each does nothing.
_LACKING: dict[str, object] = {
    **dict.fromkeys(("bad_words_ids", "sequence_bias", "exponential_decay_length_penalty"), None),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "stop_strings"), None),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "min_length", "min_new_tokens", "penalty_alpha"), 0),
    **dict.fromkeys(("guidance_scale", "num_beams", "typical_p"), 1),
}


@dataclass(frozen=True)
class GenerationDefaults:
    """``suppressed`` tokens are never sampled, and ``suppressed_first`` ones never start an answer.

    ``decoder_start`` is an encoder-decoder's start token, and any that it forces to come next.
    """

    sampling: dict[str, Any]
    eos_token_ids: frozenset[int]
    suppressed: frozenset[int]
    suppressed_first: frozenset[int]
    vocabulary: int
    no_repeat_ngram_size: int = 0
    decoder_start: tuple[int, ...] = ()

    def end_tokens(self, turn_end: tuple[int, ...]) -> frozenset[int]:
        """The model's own. If they miss all the tokens that close a chat's turn, the first of those too."""
        if not self.eos_token_ids.isdisjoint(turn_end):
            return self.eos_token_ids
        return self.eos_token_ids | {token for token in turn_end[:1] if token < self.vocabulary}

    @classmethod
    def read(
        cls, generation: dict[str, Any], hf_config: dict[str, Any], tokenizer: Any, vocabulary: int
    ) -> GenerationDefaults:
        def tokens(*values: Any) -> frozenset[int]:
            flat = [token for value in values for token in (value if isinstance(value, list) else [value])]
            return frozenset(token for token in flat if isinstance(token, int) and 0 <= token < vocabulary)

        lacking = [name for name, idle in _LACKING.items() if generation.get(name) not in (None, idle)]
        ngram_size = generation.get("no_repeat_ngram_size") or 0
        if ngram_size not in range(limits.MAX_NGRAM_SIZE + 1):
            lacking.append("no_repeat_ngram_size")
            ngram_size = 0
        if lacking:
            logger.warning("LLM does not apply %s of the generation_config.json.", ", ".join(lacking))
        given = {name: generation[name] for name in _NEUTRAL if generation.get(name) is not None}
        if generation.get("do_sample") is False:
            given["temperature"] = 0.0
        try:
            checked = SamplingParams(**_NEUTRAL | given)
        except InvalidRequest as error:
            raise InvalidRequest(f"In the model's generation_config.json, {error}") from error
        ends = (
            generation.get("eos_token_id"),
            hf_config.get("eos_token_id"),
            (hf_config.get("text_config") or {}).get("eos_token_id"),
            getattr(tokenizer, "eos_token_id", None),
        )
        return cls(
            {name: getattr(checked, name) for name in _NEUTRAL},
            tokens(*ends),
            tokens(generation.get("suppress_tokens")),
            tokens(generation.get("begin_suppress_tokens")),
            vocabulary,
            int(ngram_size),
        )


def read_decoder_start(generation: dict[str, Any], hf_config: dict[str, Any]) -> tuple[int, ...]:
    """``GenerationDefaults.decoder_start``. Older checkpoints have only a config.json to say it."""
    configs = (generation, hf_config, hf_config.get("decoder") or {}, hf_config.get("text_config") or {})
    starts = (config.get(name) for config in configs for name in ("decoder_start_token_id", "bos_token_id"))
    start = next((token for token in starts if isinstance(token, int)), None)
    if start is None:
        raise InvalidRequest(
            "The model is an encoder-decoder that has no decoder_start_token_id. "
            "Put one in its generation_config.json."
        )
    forced = (generation or hf_config).get("forced_bos_token_id")
    return (start,) if forced is None else (start, forced)
