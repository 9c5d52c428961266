"""Builds text and outputs from the tokens that a worker sends, in the caller's process."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from lazyengine.core.request import TokenLogprobs, Update
from lazyengine.frontend.input_processor import RequestGroup
from lazyengine.outputs import Chunk, CompletionOutput, LeaseReport, Logprob, RequestOutput
from lazyengine.text.detokenizer import Detokenizer
from lazyengine.text.reply_parser import TextDelta, open_reply

DecodeToken = Callable[[int], str | None]


def _no_text(token: int) -> None:
    return None


class _Answer:
    """Answer number ``index`` to prompt number ``prompt``. Without a tokenizer it has no text."""

    def __init__(
        self, prompt: int, index: int, group: RequestGroup, tokenizer: Any, decode: DecodeToken
    ) -> None:
        request = group.requests[index]
        self.prompt = prompt
        self.output = CompletionOutput(index, "", [])
        if request.sampling.logprobs is not None:
            self.output.cumulative_logprob = 0.0
            self.output.logprobs = []
        self._decode = decode
        self._stops = request.stops
        self._detokenizer = None if tokenizer is None else Detokenizer.of(request, tokenizer)
        self._reply = None
        if group.turn is not None and tokenizer is not None:
            self._reply = open_reply(group.turn, request.guidance, tokenizer, group.params.n)

    def add(self, update: Update) -> TextDelta:
        output = self.output
        text = ending = ""
        if self._detokenizer is not None:
            stops = self._stops
            shown = [t for t in update.tokens if t not in stops.eos_token_ids and t not in stops.tokens]
            if len(shown) < len(update.tokens) and update.tokens[-1] in stops.markers:
                ending = self._decode(update.tokens[-1]) or ""  # it may also close a tool call
            text = "".join(map(self._detokenizer.push, shown))
            if update.finish is not None:
                text += self._detokenizer.flush()
        output.token_ids += update.tokens
        if output.logprobs is not None:
            output.logprobs += map(self.by_token, update.logprobs)
            sampled = (logprobs[0][1] for logprobs in update.logprobs)
            output.cumulative_logprob = sum(sampled, output.cumulative_logprob or 0.0)
        if update.finish is not None:
            output.finish_reason, output.stop_reason = update.finish
        return self._parse(text, update.finish is not None, ending)

    def cut_off(self) -> TextDelta:
        if self._detokenizer is None or self.output.finish_reason:
            return TextDelta("", "")
        return self._parse(self._detokenizer.flush(), last=True)

    def by_token(self, logprobs: TokenLogprobs) -> dict[int, Logprob]:
        return {token: Logprob(value, rank, self._decode(token)) for token, value, rank in logprobs}

    def _parse(self, text: str, last: bool, ending: str = "") -> TextDelta:
        """Sort new text into the output's reasoning, answer and tool calls."""
        output = self.output
        cut = last and output.finish_reason != "stop"
        delta = TextDelta("", text) if self._reply is None else self._reply.push(text, last, ending, cut)
        output.text += delta.text
        if delta.reasoning:
            output.reasoning = (output.reasoning or "") + delta.reasoning
        if last and self._reply is not None:
            output.tool_calls = self._reply.calls
        return delta


class OutputProcessor:
    """Serves one call.

    Attributes:
        outputs: One for each prompt, with all that has arrived.
        reports: The call's leases. All outputs share this list.
        last: The chunk that ends the call. It is held back until its lease has reported.
    """

    def __init__(self, groups: list[RequestGroup], tokenizer: Any) -> None:
        self.outputs: list[RequestOutput] = []
        self.reports: list[LeaseReport] = []
        self.last: Chunk | None = None
        self._answers: list[_Answer] = []  # by the id of their request
        self._unfinished = len(groups)
        # Decoding one token takes longer than all else that is done for a log-probability.
        decode = _no_text if tokenizer is None else cache(tokenizer.decode)
        for prompt, group in enumerate(groups):
            readers = (tokenizer, decode) if group.params.detokenize else (None, _no_text)
            answers = [_Answer(prompt, index, group, *readers) for index in range(len(group.requests))]
            self._answers += answers
            output = RequestOutput(
                prompt=group.text,
                prompt_token_ids=list(group.requests[0].input_ids),
                prompt_logprobs=None if group.params.prompt_logprobs is None else [None],
                outputs=[answer.output for answer in answers],
                finished=False,
                num_cached_tokens=0,
                leases=self.reports,
            )
            self.outputs.append(output)

    def add(self, update: Update) -> Chunk | None:
        """The chunk for an update, if it has one."""
        answer = self._answers[update.id]
        output = self.outputs[answer.prompt]
        index = answer.output.index
        if index == 0 and not answer.output.token_ids and len(output.prompt_logprobs or ()) <= 1:
            output.num_cached_tokens = update.num_cached_tokens  # a renewal's hits do not count
        if output.prompt_logprobs is not None:
            output.prompt_logprobs += map(answer.by_token, update.prompt_logprobs)
        reasoning, text = answer.add(update)
        finished = None
        if update.finish is not None and all(completion.finish_reason for completion in output.outputs):
            output.finished = True
            self._unfinished -= 1
            if self._unfinished:
                finished = output
            else:
                self.last = Chunk(answer.prompt, "", [], index, output)
        if text or reasoning or update.tokens or finished:
            return Chunk(answer.prompt, text, update.tokens, index, finished, reasoning)
        return None

    def cut_off(self) -> list[Chunk]:
        """The text that unfinished answers were holding back, now that no more will come."""
        held = ((answer, answer.cut_off()) for answer in self._answers)
        return [
            Chunk(answer.prompt, delta.text, [], answer.output.index, None, delta.reasoning)
            for answer, delta in held
            if any(delta)
        ]
