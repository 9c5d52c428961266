"""Whether a checkout serves a request that this one's limits refuse, in 10 s and without harm.

python -m benchmarks.features.limits CHECKOUT [CASE ...]

Each case is the cheapest request that we know just past a limit, and gets a fresh server on loopback, with a
tiny model on the CPU. Harm is what it is in `isolation.py`: /health waits over 0.5 s, or memory grows by over
500 MiB. Given this checkout, it shows that each is refused.
"""

import argparse
import base64
import contextlib
import json
import os
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
from PIL import Image
from transformers.utils import is_torchvision_available

from benchmarks.features.isolation import (
    ADDRESS_SPACE_CAP,
    MOST_GROWTH_MIB,
    MOST_HEALTH_S,
    health_s,
    memory_mib,
    most,
)
from benchmarks.support.targets import Targets
from lazyengine import limits
from lazyengine.serve.api.json_body import MAX_ARRAYS, MAX_DEPTH
from lazyengine.serve.chat.history_limit import MAX_ITEMS, MAX_SHOWN_MESSAGES
from tests.support.grammars import AMBIGUOUS, ENDLESS_TO_COMPILE
from tests.support.tiny import save_tiny
from tests.support.tiny_towers import TOWERS, save_seeing
from tests.support.tiny_vision import file_bytes

PATIENCE_S = 10
LONGEST_TOKEN = 46_778  # of SmolLM2's, with 81 characters
CHAT, HI = "/v1/chat/completions", [{"role": "user", "content": "Hi"}]
ON_PAGE = "/gradio_api/run/predict"
SERVER = """import json, sys, lazyengine
llm = lazyengine.LLM(sys.argv[1], lease="process", kv_offloading_size=0.01, **json.loads(sys.argv[2]))
lazyengine.launch(llm, server_name="127.0.0.1", server_port=int(sys.argv[3]), mcp_server=False, quiet=True)"""
COSTLY = """{{ ('x' * size | default(0)) | length }}
{% for m in messages %}{% for n in messages if n.role %}{% endfor %}{% endfor %}"""
SETTINGS = {
    "template": {"chat_template": COSTLY},
    "gemma3": {"model_impl": "transformers"},
    "qwen3-vl": {"mm_processor_kwargs": {"size": {"shortest_edge": 64, "longest_edge": 1 << 25}}},
}


def chat(model: str = "text", route: str = CHAT, **fields: object) -> tuple[str, str, dict]:
    return model, route, {"messages": HI, **({"max_tokens": 1} if route == CHAT else {}), **fields}


def on_page(history: list[dict]) -> tuple[str, str, dict]:
    """``is_served`` adds the event, whose number differs between checkouts."""
    return "text", ON_PAGE, {"data": [history, None], "session_hash": "a"}


def reader_of_history(client: httpx.Client) -> int:
    config = client.get("/config").json()
    chatbots = [[each["id"]] for each in config["components"] if each["type"] == "chatbot"]
    events = (event for event in config["dependencies"] if event["backend_fn"] and len(event["inputs"]) <= 2)
    return next(event["id"] for event in events if event["inputs"][:1] in chatbots and not event["queue"])


def showing(width: int, height: int, text: str = "") -> list[dict]:
    url = "data:image/png;base64," + base64.b64encode(file_bytes(Image.new("1", (width, height)))).decode()
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, text]}]


def cases() -> dict[str, tuple[str, str, dict]]:
    arrays = [[]] * MAX_ARRAYS
    shown = {"role": "user", "content": []}
    quarter = '{"a":[' + "[]," * (limits.MAX_ARGUMENT_BRACKETS // 4) + "0]}"
    calling = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": quarter}}]}
    size = {"size": limits.MAX_TEMPLATE_BYTES + (16 << 20)}  # a fork can also use what its parent has freed
    optional = "start: /[!-~]{30}" + "(a|b)?" * 17_000 + "/"
    left_open = {"continue_final_message": True, "add_generation_prompt": False, "truncate_prompt_tokens": 4}
    begun = {"role": "assistant", "content": "x" * (limits.MAX_OPEN_BYTES // 256)}
    scored = {"prompt": [[100] * 4096] * (limits.MAX_REPLY_LOGPROBS // 81_900 + 1), "prompt_logprobs": 20}
    long_tokens = [LONGEST_TOKEN] * (limits.MAX_DETOKENIZED_CHARACTERS // 81 + 1)
    known = {
        "arrays": chat(metadata=arrays),
        "arrays_on_page": ("text", "/gradio_api/call/chat", {"data": ["Hi", *[None] * 7], "unread": arrays}),
        "messages_on_page": on_page([shown] * (MAX_SHOWN_MESSAGES + 1)),
        "parts_on_page": on_page([shown | {"content": [{"text": ""}] * (MAX_ITEMS["content"] + 1)}]),
        "options_on_page": on_page([shown | {"options": [{"value": ""}] * (MAX_ITEMS["options"] + 1)}]),
        "depth": chat(metadata=json.loads("[" * MAX_DEPTH + "]" * MAX_DEPTH)),
        "brackets": chat("template", messages=[calling] * 4),
        "template_seconds": chat("template", messages=HI * limits.MAX_MESSAGES),
        "template_bytes": chat("template", messages=HI * 257, chat_template_kwargs=size),
        "open_message": chat(messages=[*HI, begun], n=256, **left_open),
        "detokenized": ("text", "/detokenize", {"tokens": long_tokens}),
        "reply_logprobs": ("text", "/v1/completions", scored | {"max_tokens": 1}),
        "compile_seconds": chat(structured_outputs=ENDLESS_TO_COMPILE),
        "compile_bytes": chat(structured_outputs={"grammar": "start: /(?i)" + r"\pL" * 13_500 + "/"}),
        "mask_seconds": chat(structured_outputs=AMBIGUOUS, max_tokens=400, logit_bias={2: -100}),
        "guide_bytes": chat(structured_outputs={"grammar": optional}, max_tokens=40),
        "image_side": chat("gemma3", messages=showing(limits.MAX_IMAGE_PIXELS // 2 + 1, 1)),
        "added_pixels": chat("llava", messages=showing(limits.MAX_ADDED_PIXELS // (36**2 - 1) + 1, 1)),
        "text_beside_images": chat("gemma3", "/tokenize", messages=showing(9, 9, "a" * 800_000)),
    }
    if is_torchvision_available():  # without which the release shows Qwen no images
        known["crop_patches"] = chat("qwen3-vl", "/tokenize", messages=showing(364 * 14, 362 * 14))
    return known


def save(folder: str, model: str) -> None:
    if (recipe := TOWERS.get(model)) is not None:
        patch = {"patch_size": 14} if model == "qwen3-vl" else {}  # the least of the published ones
        save_seeing(folder, recipe._replace(vision=recipe.vision | patch, pixels=recipe.pixels | patch))
        return
    save_tiny(folder, tokenizer=True, max_position_embeddings=32_768)
    file = Path(folder, "tokenizer_config.json")
    described = {"start_anchor": "<|im_start|>assistant\n", "fields": {"content": {"close": "<|im_end|>"}}}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"response_template": described}))


@contextlib.contextmanager
def server(checkout: Path, model: str) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    paths = os.pathsep.join([str(checkout), str(checkout / "kernels"), os.environ.get("PYTHONPATH", "")])
    env = os.environ | {"PYTHONPATH": paths, "LAZYENGINE_DEVICE": "cpu", "GRADIO_ANALYTICS_ENABLED": "False"}
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE_S, trust_env=False)
    with tempfile.TemporaryDirectory() as folder, client:
        save(folder, model)
        command = [sys.executable, "-c", SERVER, folder, json.dumps(SETTINGS.get(model, {})), str(port)]
        process = psutil.Popen(command, cwd=checkout, env=env, start_new_session=True)
        try:
            while not any(each.status == "LISTEN" for each in process.net_connections()):
                if process.poll() is not None:
                    sys.exit("The server did not start.")
                time.sleep(0.2)
            client.post(CHAT, json=chat()[2], timeout=120).raise_for_status()
            process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + ADDRESS_SPACE_CAP,) * 2)
            yield client, process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, 9)
            process.wait()


def peak_mib(process: psutil.Process) -> float:
    """Of the main process alone. Polling misses a short peak."""
    return int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def is_served(checkout: Path, model: str, route: str, fields: dict) -> bool:
    with server(checkout, model) as (client, process), ThreadPoolExecutor(2) as threads:
        event = {"fn_index": reader_of_history(client)} if route == ON_PAGE else {}
        body, over = json.dumps(fields | event, separators=(",", ":")), threading.Event()
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak
        before, peak_before, started = memory_mib(process), peak_mib(process), time.perf_counter()
        health = threads.submit(most, lambda: health_s(client), over, 0.02)
        memory = threads.submit(most, lambda: memory_mib(process), over, 0.02)
        try:
            reply = client.post(route, content=body, headers={"Content-Type": "application/json"})
            is_whole = reply.is_success and b'"grammar"' not in reply.content
            outcome = "answered" if is_whole else f"{reply.status_code} {reply.text[:120]}"
        except httpx.TransportError:
            outcome = "unanswered"
        seconds = time.perf_counter() - started
        over.set()
        waited = PATIENCE_S if health.exception() else health.result()
        growth = max(memory.result() - before, peak_mib(process) - peak_before)
    print(f"{seconds:.2f} s, /health {waited:.2f} s, {growth:.0f} MiB: {outcome}")
    is_harmless = waited <= MOST_HEALTH_S and growth <= MOST_GROWTH_MIB
    return outcome == "answered" and seconds <= PATIENCE_S and is_harmless


def main() -> None:
    known = cases()
    parser = argparse.ArgumentParser()
    parser.add_argument("checkout", type=Path)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(known))
    arguments = parser.parse_args()
    targets = Targets()
    for name in arguments.cases or known:
        targets.check(f"{name}: served", is_served(arguments.checkout.resolve(), *known[name]), most=0)
    targets.exit_if_missed()


if __name__ == "__main__":
    main()
