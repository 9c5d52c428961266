"""The token stream as one of Anthropic's messages: one JSON body, or server-sent events."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator

from lazyengine.frontend.engine_client import EngineClient
from lazyengine.outputs import RequestOutput
from lazyengine.serve.api.errors import HttpError
from lazyengine.serve.api.generation import generating
from lazyengine.serve.api.json_body import Json, encode, encode_event, limit_parts, new_id, parse_object
from lazyengine.serve.api.requests import ChatRequest
from lazyengine.serve.api.translation import PassageKind, begun, passages

# Anthropic signs reasoning. We check no signature, but clients send back only a block that has one.
_SIGNATURE = "unsigned"


def events(client: EngineClient, chat: ChatRequest, salt: str) -> Generator[bytes, None, None]:
    count = 0

    def block(empty: Json, deltas: Iterable[Json]) -> Iterator[bytes]:
        nonlocal count
        yield encode_event({"type": "content_block_start", "index": count, "content_block": empty})
        for delta in deltas:
            yield encode_event({"type": "content_block_delta", "index": count, "delta": delta})
        yield encode_event({"type": "content_block_stop", "index": count})
        count += 1

    with generating(client, chat, salt) as ((output,), chunks):
        chunks = begun(chunks)
        yield encode_event({"type": "message_start", "message": _empty_message(client, output)})
        for kind, pieces in passages(chunks, chat):
            yield from block(_passage(kind, "", signature=""), _deltas(kind, pieces))
    for use in _tool_uses(chat, output):
        delta = {"type": "input_json_delta", "partial_json": encode(use["input"]).decode()}
        yield from block({**use, "input": {}}, [delta])
    if not count:
        yield from block(_passage("text", ""), [])
    ending = _ending(client, output)
    yield encode_event({"type": "message_delta", "delta": ending, "usage": _usage(output)})
    yield encode_event({"type": "message_stop"})


def whole_reply(client: EngineClient, chat: ChatRequest, salt: str) -> Json:
    with generating(client, chat, salt) as ((output,), chunks):
        content = [_passage(kind, "".join(pieces)) for kind, pieces in passages(chunks, chat)]
    content += _tool_uses(chat, output)
    message = _empty_message(client, output) | _ending(client, output)
    return {**message, "content": content or [_passage("text", "")]}


def _empty_message(client: EngineClient, output: RequestOutput) -> Json:
    return {
        "id": new_id("msg"),
        "type": "message",
        "role": "assistant",
        "model": client.name,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _usage(output),
    }


def _passage(kind: PassageKind, text: str, signature: str = _SIGNATURE) -> Json:
    if kind == "text":
        return {"type": "text", "text": text}
    return {"type": "thinking", "thinking": text, "signature": signature}


def _deltas(kind: PassageKind, pieces: Iterator[str]) -> Iterator[Json]:
    if kind == "text":
        yield from ({"type": "text_delta", "text": piece} for piece in pieces)
    else:
        yield from ({"type": "thinking_delta", "thinking": piece} for piece in pieces)
        yield {"type": "signature_delta", "signature": _SIGNATURE}


def _tool_uses(chat: ChatRequest, output: RequestOutput) -> Iterator[Json]:
    for call in chat.calls_of(output.outputs[0]):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        yield {"type": "tool_use", "id": call["id"], "name": name, "input": _as_object(arguments)}


def _as_object(arguments: str) -> Json:
    """A model can write arguments that are no JSON object. The tool then gets to refuse them."""
    try:
        limit_parts(fields := parse_object(arguments.encode()))
    except HttpError:
        return {"arguments": arguments}
    return fields


def _ending(client: EngineClient, output: RequestOutput) -> Json:
    (answer,) = output.outputs
    sequence = None
    if answer.finish_reason != "stop":
        is_full = len(output.prompt_token_ids) + len(answer.token_ids) >= client.config.max_length
        reason = "model_context_window_exceeded" if is_full else "max_tokens"
    elif answer.tool_calls:
        reason = "tool_use"
    elif isinstance(answer.stop_reason, str):
        reason, sequence = "stop_sequence", answer.stop_reason
    else:
        reason = "end_turn"
    return {"stop_reason": reason, "stop_sequence": sequence}


def _usage(output: RequestOutput) -> Json:
    """Anthropic counts cached tokens apart from the other input."""
    return {
        "input_tokens": len(output.prompt_token_ids) - output.num_cached_tokens,
        "cache_read_input_tokens": output.num_cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": len(output.outputs[0].token_ids),
    }
