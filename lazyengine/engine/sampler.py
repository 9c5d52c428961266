"""The device's half of sampling: from any backend's logits to tokens and log-probabilities."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from lazyengine.core.request import FOREVER, TokenLogprobs
from lazyengine.core.sequence import Sequence
from lazyengine.device.base import Allocate
from lazyengine.engine.config import EngineConfig
from lazyengine.engine.sampler_inputs import SamplerInputs
from lazyengine.engine.step_inputs import SamplingFeatures
from lazyengine_kernels.ops import Ops
from lazyengine_kernels.sampling.count_accepted import DraftRows
from lazyengine_kernels.sampling.logprobs import MAX_LOGPROBS
from lazyengine_kernels.sampling.sample import SampleBatch

# The most words of results for one row: its token, then its log-probabilities and their ids.
RESULT_WORDS = 1 + 2 * (1 + MAX_LOGPROBS)


class Sampler:
    """Queues ops on memory that never moves, so a CUDA graph can replay them.

    Attributes:
        results: Every row's token, then every row's log-probabilities, then their ids.
    """

    def __init__(
        self, config: EngineConfig, vocabulary: int, ops: Ops, allocate: Allocate, latest_tokens: Tensor
    ) -> None:
        """Each slot's new token is also left in ``latest_tokens``, where the next step can read it."""
        self._config = config
        self._vocabulary = vocabulary
        self._ops = ops
        self._allocate = allocate
        self._latest_tokens = latest_tokens
        self._penalty_memory: tuple[Tensor, Tensor] | None = None
        self.results = allocate((config.max_samples * RESULT_WORDS,), torch.int64)

    @property
    def deferred_bytes(self) -> int:
        """What ``penalty_memory`` will allocate, at the first penalty, bias or mask."""
        return (3 * (self._config.slots + 1) + self._config.max_samples) * self._vocabulary * 4

    def penalty_memory(self) -> tuple[Tensor, Tensor]:
        """Each slot's history, and room for penalised logits."""
        if self._penalty_memory is None:
            history = self._allocate((self._config.slots + 1, 3, self._vocabulary), torch.int32)
            room = self._allocate((self._config.max_samples, self._vocabulary), torch.float32)
            self._penalty_memory = history, room
        return self._penalty_memory

    def write_history(self, sequence: Sequence) -> None:
        """Start a slot's history: for each token of the vocabulary, its count, its bias and its ban."""
        request = sequence.request
        history = np.zeros((3, self._vocabulary), np.int32)
        counts, biases, banned_until = history
        # A count is twice the token's occurrences in the answer, plus one if it is in the prompt.
        answer = np.array(sequence.answer, int)
        counts[:] = 2 * np.bincount(answer, minlength=self._vocabulary)
        counts[list(request.context)] |= 1
        for token, bias in request.sampling.bias:
            biases.view(np.float32)[token] = bias
        if (mask := request.sampling.allowed) is not None:
            allowed = np.unpackbits(np.frombuffer(mask, np.uint8), count=self._vocabulary, bitorder="little")
            banned_until[allowed == 0] = FOREVER
        for token, until in request.sampling.banned_until:
            banned_until[token] = max(banned_until[token], until)
        self.penalty_memory()[0][sequence.slot].copy_(torch.from_numpy(history))

    def sample(self, logits: Tensor, inputs: SamplerInputs, features: SamplingFeatures) -> None:
        """``logits`` stays as it is, since log-probabilities are the model's own."""
        rows = len(logits)
        slots = inputs.slots
        positions = inputs.sample_positions
        drafts = DraftRows(inputs.draft_tokens, inputs.draft_numbers) if features.drafts else None
        adjusted = logits
        history = None
        if features.history:
            history, room = self.penalty_memory()
            adjusted = room[:rows]
            penalties = inputs.penalties.view(torch.float64).view(rows, 4)
            self._ops.penalties(adjusted, logits, history, slots, positions, penalties, drafts)
        if features.masks:
            masked = self.penalty_memory()[1][:rows]
            self._ops.token_mask(masked, adjusted, inputs.masks.view(rows, -1))
            adjusted = masked
        settings = inputs.settings.view(torch.float64).view(rows, 4)
        batch = SampleBatch(settings, inputs.seeds, positions, slots, features.top_k, features.top_p, drafts)
        tokens = self.results[:rows]
        latest = None if len(inputs.draft_numbers) else self._latest_tokens  # the verdicts decide that
        self._ops.sample(tokens, adjusted, batch, latest, history)
        if features.logprobs:
            self.logprobs(logits, tokens, inputs.num_logprobs)

    def logprobs(self, logits: Tensor, tokens: Tensor, num_logprobs: Tensor) -> None:
        """Those of each row's token, and of so many of its likeliest."""
        rows = len(logits)
        values, ids = self.results[rows : rows * RESULT_WORDS].view(2, rows, 1 + MAX_LOGPROBS)
        self._ops.logprobs(values.view(torch.float64), ids, logits, tokens, num_logprobs)


def read_logprobs(results: np.ndarray, rows: int, row: int, token: int, count: int) -> TokenLogprobs:
    """One row's log-probabilities, from the host's copy of ``Sampler.results``."""
    bits, ids = results[rows : rows * RESULT_WORDS].reshape(2, rows, -1)[:, row, : 1 + count]
    values = bits.view(np.float64).tolist()
    rank, *likeliest = ids.tolist()
    return ((token, values[0], rank), *zip(likeliest, values[1:], range(1, 1 + count), strict=True))
