"""What a call returns. Names and meanings are vLLM's wherever it has them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability under the model, before penalties and temperature. Rank 1 is likeliest."""

    logprob: float
    rank: int
    decoded_token: str | None = None


@dataclass(frozen=True)
class LeaseReport:
    """One stay on a device.

    Attributes:
        cold: Whether the weights had to be put on the device first.
        requested_s: The seconds asked of ZeroGPU, its multiplier included; None where nobody is asked.
        held_s: The seconds from the grant to the end of the work.
        phases: Seconds spent in "attach", "upload", "restore", "prefill", "decode" and "save". They
            follow one another: time in which two overlap counts for the earlier. Empty if the worker died.
        gpu_bytes: The device memory that the engine had allocated at the end.
        draft_tokens: How many guesses were verified for the call. See ``speculative_config``.
        accepted_tokens: How many of them were right. Each saved its answer a step.
        tokens_per_step: How many tokens an answer gained in a step, on average. It is 1 without drafts.
    """

    cold: bool
    requested_s: float | None
    held_s: float
    phases: dict[str, float]
    gpu_bytes: int
    draft_tokens: int = 0
    accepted_tokens: int = 0
    tokens_per_step: float = 1.0


@dataclass
class CompletionOutput:
    """One answer to a prompt.

    ``finish_reason`` is "stop" or "length", or None for an answer that was cut off. ``stop_reason`` is
    the stop string or stop token id that ended it, "max_time", "grammar" (one that led nowhere), "banned"
    (bans left no token), or None.

    In a chat, ``text`` is the answer alone: ``reasoning`` holds what the model thought first, if anything,
    and ``tool_calls`` its calls in OpenAI's shape. ``token_ids`` covers all three.
    """

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class RequestOutput:
    """A prompt with its ``n`` answers. ``num_cached_tokens`` of its tokens needed no prefill."""

    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    leases: list[LeaseReport] = field(default_factory=list)


@dataclass(frozen=True)
class Chunk:
    """What is new in one answer of a stream.

    Attributes:
        index: Which prompt.
        text: The new text. It never ends inside a character or holds part of a stop string.
        token_ids: The new tokens.
        completion_index: Which of the prompt's ``n`` answers.
        output: The whole result, on the prompt's last chunk. Tool calls arrive only there.
        reasoning: The new reasoning, which comes before the text.
    """

    index: int
    text: str
    token_ids: list[int]
    completion_index: int = 0
    output: RequestOutput | None = None
    reasoning: str = ""


@dataclass
class EmbeddingOutput:
    embedding: list[float]


@dataclass
class EmbeddingRequestOutput:
    """What ``embed`` gives for a text. Unless it is ``finished``, the embedding is empty."""

    prompt_token_ids: list[int]
    outputs: EmbeddingOutput
    finished: bool = False
    leases: list[LeaseReport] = field(default_factory=list)


@dataclass
class ScoringOutput:
    score: float


@dataclass
class ScoringRequestOutput:
    """What ``score`` gives for a pair. Unless it is ``finished``, the score is NaN."""

    prompt_token_ids: list[int]
    outputs: ScoringOutput
    finished: bool = False
    leases: list[LeaseReport] = field(default_factory=list)
