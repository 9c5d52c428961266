"""What one costly or failing request does to a bystander, to /health and to the server's memory.

python -m benchmarks.features.isolation [--impl transformers] [--lease inline] [CASE ...]

Each case gets a fresh server on loopback, with a tiny model on the CPU and a cap on its address space. A
bystander asks for answer after answer, first alone and then beside the case's request. The figure is its
slowest answer there, over its median one alone. Where the request's work is legitimate, the yardstick is
instead its slowest answer beside a full batch of short prompts.

The case `control` sends nothing, so its slowdown is the machine's own noise, which every other includes.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import resource
import socket
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import httpx
import psutil
import torch
import uvicorn

from benchmarks.support.records import Figures
from benchmarks.support.targets import Targets
from lazyengine import LLM
from lazyengine.engine.runner import SamplingRunner
from lazyengine.serve.api.app import build_api
from tests.support.tiny import save_tiny

CONTEXT = 32_768
POISON = 7  # the model raises for a prompt that starts with this token
GREEDY_FOR_MEMORY = 8  # and runs out of memory for this one
MOST_HEALTH_S = 0.5
MOST_GROWTH_MIB = 500
WATCH_S = 8
TIME_CAP_S = 120
ADDRESS_SPACE_CAP = 6 << 30  # on top of what the loaded server has mapped


class Case(NamedTuple):
    """A request to /v1/completions, whose client leaves after `patience_s`, or at the end of the watch."""

    body: dict | None
    is_legitimate: bool = False
    reads: bool = True
    patience_s: float = WATCH_S
    settings: dict | None = None


def guided(**constraint: object) -> dict:
    return {"prompt": "Hi", "max_tokens": 2000, "structured_outputs": constraint}


def endless(n: int, **fields: object) -> dict:
    return {"prompt": "Hi", "n": n, "max_tokens": None, "ignore_eos": True, **fields}


FULL_BATCH = Case(endless(255))
OPTIONAL = {"type": "object", "properties": {f"p{i}": {"type": "integer"} for i in range(3000)}}
LONG_PROMPTS = [[100 + i] * 30_000 for i in range(8)]
MANY_PROMPTS = {"prompt": [[100]] * 8192, "max_tokens": 1, "logit_bias": dict.fromkeys(range(4096), 1)}
CASES = {
    "control": Case(None),
    "raises": Case({"prompt": [POISON] * 20}),
    "out_of_memory": Case({"prompt": [GREEDY_FOR_MEMORY] * 20}),
    "max_time": Case(endless(1, max_time=1e308)),
    "regex": Case(guided(regex="a?" * 60_000), patience_s=2),
    "ambiguous_grammar": Case(guided(grammar="start: s\ns: s s | s s s | /[a-z ]/") | {"ignore_eos": True}),
    "wide_schema": Case(guided(json=OPTIONAL)),
    "long_prompts": Case({"prompt": LONG_PROMPTS, "n": 256}, is_legitimate=True),
    "many_prompts": Case(MANY_PROMPTS, is_legitimate=True),
    "prompt_logprobs": Case({"prompt": [100] * 80, "n": 256, "prompt_logprobs": 20}, is_legitimate=True),
    "unread_stream": Case(endless(64, logprobs=20, stream=True), is_legitimate=True, reads=False),
    "endless_batch": Case(endless(256), is_legitimate=True),
    "never_fits": Case({"prompt": [100] * 30_000}, settings={"kv_cache_memory_bytes": 1 << 20}),
    "huge_prompt": Case({"prompt": "lorem ipsum, " * 160_000}),
    "client_leaves": Case(endless(1), patience_s=0.02),
    "extreme_values": Case(guided(regex="[a-z ]+") | {"repetition_penalty": 5e-324, "seed": 10**4000}),
}


def serve(folder: str, settings: dict, listener: socket.socket) -> None:
    os.setsid()
    admit = SamplingRunner._admit

    def choke(self: SamplingRunner, step) -> None:
        firsts = {sequence.request.prompt[0] for sequence in step.admitted}
        if POISON in firsts:
            raise ValueError("the model cannot take this prompt")
        if GREEDY_FOR_MEMORY in firsts:
            raise torch.OutOfMemoryError
        admit(self, step)

    SamplingRunner._admit = choke
    app = build_api([LLM(folder, kv_offloading_size=0.1, **settings)])
    cap = psutil.Process().memory_info().vms + ADDRESS_SPACE_CAP
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])


@contextlib.contextmanager
def server(folder: str, settings: dict) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = multiprocessing.get_context("fork").Process(target=serve, args=(folder, settings, listener))
        process.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    watchdog = threading.Timer(TIME_CAP_S, os.killpg, (process.pid, 9))
    watchdog.start()
    try:
        with httpx.Client(base_url=url, timeout=TIME_CAP_S, trust_env=False) as client:
            yield client, psutil.Process(process.pid)
    finally:
        watchdog.cancel()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, 9)
        process.join()


def memory_mib(server: psutil.Process) -> float:
    """The proportional set size of the server and its children, which counts what they share once."""
    total = 0
    for process in (server, *server.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 2**20


def seconds_a_token(client: httpx.Client, tokens: int) -> float:
    body = {"prompt": "A bystander", "max_tokens": tokens, "ignore_eos": True, "seed": 0}
    return client.post("/v1/completions", json=body).raise_for_status().elapsed.total_seconds() / tokens


def health_s(client: httpx.Client) -> float:
    return client.get("/health").raise_for_status().elapsed.total_seconds()


def send(client: httpx.Client, case: Case, over: threading.Event) -> str:
    """How the request ended. Its reply is not parsed, so that this process stays quick."""
    if case.body is None:
        return "unsent"
    body = json.dumps(case.body).encode()
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    head += f"Connection: close\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
        connection.sendall(head.encode() + body)
        if not case.reads:
            over.wait()
            return "unread"
        connection.settimeout(case.patience_s)
        try:
            status = connection.recv(12)[-3:].decode()
            while connection.recv(1 << 20):
                pass
        except TimeoutError:
            return "left"
        return status


def most(measure: Callable[[], float], over: threading.Event, pause_s: float) -> float:
    values = [measure()]
    while not over.wait(pause_s):
        values.append(measure())
    return max(values)


def watch(folder: str, settings: dict, case: Case) -> dict:
    # Beside a full batch a token takes a hundred times as long.
    tokens = 10 if case.is_legitimate or case is FULL_BATCH else 100
    with server(folder, settings | (case.settings or {})) as (client, process):
        alone = statistics.median(seconds_a_token(client, tokens) for _ in range(7))
        before = memory_mib(process)
        over = threading.Event()
        with ThreadPoolExecutor(4) as threads:
            beside = threads.submit(most, lambda: seconds_a_token(client, tokens), over, 0)
            health = threads.submit(most, lambda: health_s(client), over, 0.05)
            memory = threads.submit(most, lambda: memory_mib(process), over, 0.5)
            outcome = threads.submit(send, client, case, over)
            time.sleep(WATCH_S)
            over.set()
        return {
            "alone": alone,
            "beside": beside.result(),
            "health": health.result(),
            "growth": memory.result() - before,
            "outcome": outcome.result(),
        }


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--impl", default="native")
    parser.add_argument("--lease", default="process")
    arguments = parser.parse_args()
    os.environ["LAZYENGINE_DEVICE"] = "cpu"
    torch.set_num_threads(1)
    settings = {"model_impl": arguments.impl, "lease": arguments.lease}
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder:
        save_tiny(folder, tokenizer=True, max_position_embeddings=CONTEXT)
        full_batch = None
        for name in arguments.cases or CASES:
            case = CASES[name]
            if case.settings and arguments.impl != "native":  # which alone takes a cap on the KV cache
                continue
            if case.is_legitimate:
                full_batch = full_batch or watch(folder, settings, FULL_BATCH)["beside"]
            seen = watch(folder, settings, case)
            slowdown = seen["beside"] / (full_batch if case.is_legitimate else seen["alone"])
            milliseconds = {f"{key}_ms": round(1000 * seen[key], 1) for key in ("alone", "beside")}
            Figures("isolation slowdown").emit(
                name, slowdown, outcome=seen["outcome"], **milliseconds, **settings
            )
            Figures("isolation health_ms").emit(name, 1000 * seen["health"], **settings)
            Figures("isolation growth_mib").emit(name, max(0, seen["growth"]), **settings)
            targets.check(f"{name}: a bystander's slowdown", slowdown, most=3)
            targets.check(f"{name}: /health, s", seen["health"], most=MOST_HEALTH_S)
            targets.check(f"{name}: growth of memory, MiB", seen["growth"], most=MOST_GROWTH_MIB)
    targets.exit_if_missed()


if __name__ == "__main__":
    main()
