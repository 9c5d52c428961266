"""Builds text and outputs from a call's updates, in the caller's process."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from lazyengine.core.request import Request, TokenLogprobs, Update
from lazyengine.frontend.input_processor import RequestGroup
from lazyengine.outputs import Chunk, CompletionOutput, LeaseReport, Logprob, RequestOutput
from lazyengine.text.detokenizer import Detokenizer
from lazyengine.text.reply_parser import TextDelta, open_reply
from lazyengine.text.turns import Turn


def _unspelt(token: int) -> None:
    return None


class _Answer:
    def __init__(
        self,
        prompt: int,
        index: int,
        request: Request,
        turn: Turn | None,
        tokenizer: Any,
        spell: Callable[[int], str | None],
    ) -> None:
        stops, scored = request.stops, request.sampling.logprobs is not None
        self.prompt, self._spell = prompt, spell
        self.output = CompletionOutput(index, "", [], 0.0 if scored else None, [] if scored else None)
        self._stops = stops
        self._text = None
        if tokenizer is not None:
            self._text = Detokenizer(
                tokenizer,
                request.context,
                stop=stops.strings,
                min_tokens=stops.min_tokens,
                skip_special_tokens=stops.skip_special_tokens,
                markers=stops.markers,
            )
        self._reply = open_reply(turn, request.guidance, tokenizer) if turn and self._text else None

    def add(self, update: Update) -> TextDelta:
        output, text, ending = self.output, "", ""
        if self._text is not None:
            shown = [
                t for t in update.tokens if t not in self._stops.eos_token_ids and t not in self._stops.tokens
            ]
            if len(shown) < len(update.tokens) and update.tokens[-1] in self._stops.markers:
                ending = self._spell(update.tokens[-1]) or ""
            text = "".join(map(self._text.push, shown)) + (self._text.flush() if update.finish else "")
        output.token_ids += update.tokens
        if output.logprobs is not None:
            output.logprobs += map(self.logprobs, update.logprobs)
            output.cumulative_logprob = sum(
                (s[0][1] for s in update.logprobs), output.cumulative_logprob or 0.0
            )
        if update.finish is not None:
            output.finish_reason, output.stop_reason = update.finish
        return self._say(text, update.finish is not None, ending)

    def cut_off(self) -> TextDelta:
        if self._text is None or self.output.finish_reason:
            return TextDelta("", "")
        return self._say(self._text.flush(), last=True)

    def _say(self, text: str, last: bool, ending: str = "") -> TextDelta:
        output = self.output
        said = TextDelta("", text) if self._reply is None else self._reply.push(text, last, ending)
        output.text += said.text
        if said.reasoning:
            output.reasoning = (output.reasoning or "") + said.reasoning
        if last and self._reply is not None:
            output.tool_calls = self._reply.calls
        return said

    def logprobs(self, logprobs: TokenLogprobs) -> dict[int, Logprob]:
        return {token: Logprob(value, rank, self._spell(token)) for token, value, rank in logprobs}


class OutputProcessor:
    """``outputs`` always holds what has arrived. They share one list of lease reports."""

    def __init__(self, orders: list[RequestGroup], tokenizer: Any) -> None:
        self.reports: list[LeaseReport] = []
        self.outputs: list[RequestOutput] = []
        self._answers: list[_Answer] = []
        self._unfinished = len(orders)
        self.last: Chunk | None = None
        # Decoding one token takes longer than all else that is done for a log-probability.
        spell = _unspelt if tokenizer is None else cache(tokenizer.decode)
        for prompt, order in enumerate(orders):
            reader = (tokenizer, spell) if order.params.detokenize else (None, _unspelt)
            answers = [
                _Answer(prompt, index, request, order.turn, *reader)
                for index, request in enumerate(order.requests)
            ]
            self._answers += answers
            logprobs: list[Any] | None = None if order.params.prompt_logprobs is None else [None]
            tokens, completions = list(order.requests[0].tokens), [answer.output for answer in answers]
            self.outputs.append(
                RequestOutput(order.text, tokens, logprobs, completions, False, 0, self.reports)
            )

    def cut_off(self) -> list[Chunk]:
        """The text that unfinished answers were holding back, now that no more will come."""
        held = ((answer, answer.cut_off()) for answer in self._answers)
        return [Chunk(a.prompt, s.text, [], a.output.index, None, s.reasoning) for a, s in held if any(s)]

    def add(self, update: Update) -> Chunk | None:
        """The chunk for an update, if it has one.

        The output that ends the call is kept in ``last``, to be sent once its lease has reported.
        """
        answer = self._answers[update.id]
        output, index = self.outputs[answer.prompt], answer.output.index
        if index == 0 and not answer.output.token_ids and len(output.prompt_logprobs or ()) <= 1:
            output.num_cached_tokens = update.cached
        if output.prompt_logprobs is not None:
            output.prompt_logprobs += map(answer.logprobs, update.prompt_logprobs)
        (reasoning, text), whole = answer.add(update), None
        if update.finish is not None and all(completion.finish_reason for completion in output.outputs):
            output.finished, whole = True, output
            self._unfinished -= 1
            if not self._unfinished:
                self.last, whole = Chunk(answer.prompt, "", [], index, output), None
        return (
            Chunk(answer.prompt, text, update.tokens, index, whole, reasoning)
            if text or reasoning or update.tokens or whole
            else None
        )
