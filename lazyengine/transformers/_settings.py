"""The arguments of transformers' ``generate``: each is honoured, cannot change an answer, or is refused."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from transformers import EosTokenCriteria, GenerationConfig, MaxLengthCriteria

from lazyengine.errors import InvalidRequest
from lazyengine.internals.transformers import merge_generation_config
from lazyengine.sampling_params import SamplingParams
from lazyengine.validation import OtherKeywords, as_float, as_int

HONOURED = (
    *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "max_time", "stop_strings"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "num_return_sequences"),
    *("no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "return_dict_in_generate"),
)
# How transformers caches, compiles and drafts, and what it reads only for beams or for an encoder-decoder.
_NO_EFFECT = frozenset(
    {"use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size", "low_memory"}
    | {"compile_config", "disable_compile", "continuous_batching_config", "logits_to_keep"}
    | {"use_mtp", "prompt_lookup_num_tokens", "max_matching_ngram_size", "speculation_type"}
    | {"num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"}
    | {"assistant_lookbehind", "target_lookbehind", "assistant_early_exit"}
    | {"early_stopping", "length_penalty", "decoder_start_token_id"}
    | {"renormalize_logits", "remove_invalid_values", "transformers_version", "_from_model_config"}
)
_SAMPLING_ONLY = {"typical_p": (1,), "top_h": (), "epsilon_cutoff": (0,), "eta_cutoff": (0,)}
_EXTRA_OUTPUTS = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")
_CACHES = ("past_key_values", "cache", "cache_params", "cache_position")
_VIDEO_AND_AUDIO = ("pixel_values_videos", "video_grid_thw", "input_features", "input_values")
_LOGIT_EDITS = ("logits_processor", "prefix_allowed_tokens_fn", "sequence_bias", "force_words_ids")
OTHERS = OtherKeywords(
    unknown="generate() of lazyengine.transformers has no argument {name!r}.",
    refused="generate() of lazyengine.transformers cannot honour {name}={value}.",
    ignored=_NO_EFFECT,
    unsupported={
        **_SAMPLING_ONLY,
        **dict.fromkeys(_EXTRA_OUTPUTS, (False,)),
        **dict.fromkeys(_LOGIT_EDITS, ([], {})),
        **dict.fromkeys((*_CACHES, *_VIDEO_AND_AUDIO, "inputs_embeds", "position_ids", "adapter_names"), ()),
        **dict.fromkeys(
            ("num_beams", "num_beam_groups", "guidance_scale", "encoder_repetition_penalty"), (1,)
        ),
        **dict.fromkeys(("penalty_alpha", "diversity_penalty", "encoder_no_repeat_ngram_size"), (0,)),
        **dict.fromkeys(("token_healing", "synced_gpus", "is_assistant"), (False,)),
        **dict.fromkeys(
            ("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"), ()
        ),
        **dict.fromkeys(("watermarking_config", "dola_layers", "constraints", "custom_generate"), ()),
        **dict.fromkeys(("assistant_model", "assistant_tokenizer", "assistant_ensemble_weight"), ()),
        **dict.fromkeys(("negative_prompt_ids", "negative_prompt_attention_mask"), ()),
    },
    remedies={
        **dict.fromkeys(("num_beams", "num_beam_groups"), "There is no beam search. Pass 1."),
        **dict.fromkeys(_SAMPLING_ONLY, "Pass None, and use top_k, top_p or min_p."),
        **dict.fromkeys(_EXTRA_OUTPUTS, "Leave it out. lazyengine.LLM reports log-probabilities."),
        **dict.fromkeys(
            _LOGIT_EDITS, "Use bad_words_ids, or logit_bias or structured_outputs of lazyengine.LLM."
        ),
        **dict.fromkeys(_CACHES, "Leave it out, and pass the whole prompt: the engine has its own cache."),
        **dict.fromkeys(_VIDEO_AND_AUDIO, "lazyengine takes no audio or video."),
        "adapter_names": "Choose the adapter before the call, with set_adapter or disable_adapter.",
        "inputs_embeds": "Pass input_ids.",
        "assistant_model": "Leave it out. lazyengine.LLM drafts with speculative_config.",
    },
    likeness=0.8,
)
# A model's generation_config.json may hold further entries, which transformers passes over.
_FIELDS = tuple(name for name in GenerationConfig().to_dict() if name not in HONOURED)
# torch starts with a random seed of 64 bits, and people choose smaller ones.
_SEED_AT_IMPORT = torch.initial_seed()
_CHOSEN_SEEDS = range(2**32)


@dataclass(frozen=True)
class GenerateSettings:
    """One call's generation config, with nothing left unset that transformers has a default for.

    Attributes:
        length_counts_prompt: False if ``max_length`` is that default, which counts only new tokens.
        ends: The tokens that end a row.
        pad: What fills a row after its end.
    """

    config: Any
    length_counts_prompt: bool
    ends: list[int]
    pad: int | None

    @classmethod
    def read(
        cls, model: Any, given: Any, criteria: list[Any], arguments: dict[str, Any]
    ) -> tuple[GenerateSettings, dict[str, Any]]:
        """The settings, and the other ``arguments``. ``given`` is the call's ``generation_config``."""
        if not isinstance(given, GenerationConfig | None):
            raise InvalidRequest("generation_config must be a GenerationConfig.", field="generation_config")
        arguments = {name: _plain(value) if name in HONOURED else value for name, value in arguments.items()}
        lengths = (getattr(config, "max_length", None) for config in (given, model.generation_config))
        is_length_set = any((arguments.get("max_length"), *lengths))
        try:
            config, rest = merge_generation_config(model, given, arguments)
        except (ValueError, TypeError) as error:
            raise InvalidRequest(str(error)) from error
        _refuse_the_rest(config)
        ends = _token_ids("eos_token_id", config.eos_token_id)
        pad = next(iter(_token_ids("pad_token_id", config.pad_token_id) or ends), None)
        # One of these takes the place of the setting that it stands for.
        for criterion in criteria:
            if type(criterion) is EosTokenCriteria:
                ends = _token_ids("eos_token_id", criterion.eos_token_id)
                pad = ends[0] if pad is None else pad
            elif type(criterion) is MaxLengthCriteria:
                config.max_length = criterion.max_length
                config.max_new_tokens = None
                is_length_set = True
        rest = {name: value for name, value in rest.items() if name not in _EXTRA_OUTPUTS}
        return cls(config, is_length_set, ends, pad), rest

    @property
    def fixed_tokens(self) -> dict[str, list[int]]:
        """What the engine otherwise takes from the model's generation_config.json."""
        suppressed = ("suppress_tokens", "begin_suppress_tokens")
        return {"eos_token_id": self.ends} | {
            name: _token_ids(name, getattr(self.config, name)) for name in suppressed
        }

    def max_new_tokens(self, width: int) -> int:
        """After prompts of that ``width``, padding included."""
        config = self.config
        if config.max_new_tokens is not None:
            return as_int("max_new_tokens", config.max_new_tokens, low=1)
        length = as_int("max_length", config.max_length, low=1)
        if not self.length_counts_prompt:
            return length
        if length <= width:
            raise InvalidRequest(
                f"The prompt has {width:,} tokens, and max_length is {length:,} with the answer. Raise it, "
                "or pass max_new_tokens.",
                field="max_length",
            )
        return length - width

    def sampling_params(self, rows: int, width: int) -> list[SamplingParams]:
        """One for each row of the prompts."""
        config = self.config
        most = self.max_new_tokens(width)
        least = config.min_new_tokens
        if least is None:
            least = as_int("min_length", config.min_length or 0) - width
        params = SamplingParams(
            n=config.num_return_sequences,
            max_tokens=most,
            min_tokens=min(max(as_int("min_new_tokens", least), 0), most),
            max_time=config.max_time,
            repetition_penalty=config.repetition_penalty,
            detokenize=False,
            no_repeat_ngram_size=config.no_repeat_ngram_size,
            bad_words=self._bad_words(),
            **self._randomness(),
        )
        if not config.do_sample:
            return [params] * rows
        return [replace(params, seed=seed) for seed in _draw_seeds(rows)]

    def _bad_words(self) -> list[list[int]]:
        """transformers never bans an end token by itself."""
        words = (_token_ids("bad_words_ids", word) for word in self.config.bad_words_ids or ())
        return [word for word in words if len(word) != 1 or word[0] not in self.ends]

    def _randomness(self) -> dict[str, Any]:
        config = self.config
        if not config.do_sample:
            return {"temperature": 0}
        if config.temperature is not None and as_float("temperature", config.temperature) <= 0:
            raise InvalidRequest(
                f"temperature is {config.temperature}. Pass one above 0, or do_sample=False.",
                field="temperature",
            )
        if config.top_p == 0:  # the likeliest token is always kept
            return {"temperature": 0}
        if config.min_p and config.top_p not in (None, 1):
            raise InvalidRequest(
                "transformers applies min_p after top_p, and lazyengine before, so together they would keep "
                "other tokens. Pass min_p=None or top_p=1.0.",
                field="min_p",
            )
        return {name: getattr(config, name) for name in ("temperature", "top_k", "top_p", "min_p")}


def _refuse_the_rest(config: Any) -> None:
    """transformers itself passes over the settings of a mode that is off."""
    unread: set[str] = set()
    if not config.do_sample:
        unread.update(_SAMPLING_ONLY)
    if not config.return_dict_in_generate:
        unread.update(_EXTRA_OUTPUTS)
    for name in _FIELDS:
        if name not in unread and (value := getattr(config, name, None)) is not None:
            OTHERS.check(name, value, HONOURED)


def _plain(value: Any) -> Any:
    """Sliders and tokenizers give numpy's and torch's types."""
    return value.tolist() if isinstance(value, torch.Tensor | np.ndarray | np.generic) else value


def _token_ids(name: str, value: Any) -> list[int]:
    value = _plain(value)
    if value is None:
        return []
    several = value if isinstance(value, list | tuple | set | range) else [value]
    return [as_int(name, token, what=f"A token id in {name}") for token in several]


def _draw_seeds(count: int) -> list[Any]:
    """From torch's generator once the app has seeded it. Otherwise every fresh worker would draw alike."""
    if (seed := torch.initial_seed()) == _SEED_AT_IMPORT and seed not in _CHOSEN_SEEDS:
        return [None] * count
    return torch.randint(2**62, (count,), device="cpu").tolist()
