"""A reply that is given as text, read as a model's tokens are."""

import json

from lazyengine import SamplingParams
from lazyengine.core.request import Finish, Request, StopCriteria, Update
from lazyengine.frontend.input_processor import RequestGroup
from lazyengine.frontend.output_processor import OutputProcessor
from tests.support.published_templates import QUESTION, TOOLS


def listen(prompter, reply, ends, step=1, finish="stop", **options):
    """The output for a model that writes `reply`, `step` tokens at a time. The chunks must add up to it."""
    tokenizer = prompter.tokenizer
    text, prompt, turn = prompter.prepare_chat(QUESTION, **{"tools": TOOLS, **options})
    end_ids = frozenset(tokenizer.convert_tokens_to_ids(ends))
    stops = StopCriteria(9999, eos_token_ids=end_ids, markers=turn.dialect.markers)
    request = Request(0, tuple(prompt), stops)
    answers = OutputProcessor([RequestGroup(text, SamplingParams(), [request], turn)], tokenizer)
    tokens = prompter.encode(reply)
    chunks = [
        answers.add(Update(0, tokens[at : at + step], [], [], 0, Finish(finish) if last else None))
        for at in range(0, len(tokens), step)
        for last in [at + step >= len(tokens)]
    ]
    output = answers.outputs[0].outputs[0]
    assert "".join(chunk.text for chunk in chunks) == output.text
    assert "".join(chunk.reasoning for chunk in chunks) == (output.reasoning or "")
    output.chunks = chunks
    return output


def calls_of(output):
    functions = [call["function"] for call in output.tool_calls]
    return [{**function, "arguments": json.loads(function["arguments"])} for function in functions]
