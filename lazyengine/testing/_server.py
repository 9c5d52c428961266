"""The scheduler's process: the HTTP API that `spaces` calls, and the routes behind the controls."""

import contextlib
import json
import os
import select
import shutil
import signal
import socket
import threading
import time
from dataclasses import asdict
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from lazyengine.testing._processes import kill_group
from lazyengine.testing._records import Policy
from lazyengine.testing._scheduler import Grant, Refused, SimulatedCall, ZeroGpuScheduler

QUEUE_TIMEOUT_S = 60  # the figure in the message that `spaces` shows
PING_INTERVAL_S = 0.25  # `spaces` notices that a queued visitor has left only when an event arrives
OWNER_POLL_S = 0.05


class Server(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, listener: int, secret: str, scheduler: ZeroGpuScheduler) -> None:
        super().__init__(("127.0.0.1", 0), Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = socket.socket(fileno=listener)
        self.secret = secret
        self.scheduler = scheduler
        self.facts: dict[str, Any] = {}  # what is known of the Space: gpu_uuid, url, group


class Handler(BaseHTTPRequestHandler):
    server: Server
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        secret, _, route = url.path.strip("/").partition("/")
        query = dict(parse_qsl(url.query))
        # The scheduler kills the pids that it is given, so other users of the machine must not reach it.
        if secret != self.server.secret:
            self._reply(403)
        elif route == "schedule":
            self._schedule(query)
        else:
            self._reply(*self._answer(route, json.loads(body) if body else query))

    def _answer(self, route: str, arguments: dict[str, Any]) -> tuple[int, object]:
        scheduler = self.server.scheduler
        match route:
            case "allow":
                scheduler.allow(int(arguments["allowToken"]), int(arguments["pid"]))
            case "release":
                scheduler.release(int(arguments["allowToken"]), arguments["fail"] == "true")
            case "startup-report":
                pass
            case "configure":
                scheduler.configure(arguments)
            case "expire-tokens":
                scheduler.expire_tokens()
            case "close":
                scheduler.close(**arguments)
            case "kill":
                return 200, scheduler.kill()
            case "leases":
                return 200, [asdict(lease) for lease in scheduler.leases()]
            case "facts":
                self.server.facts.update(arguments)
                return 200, dict(self.server.facts)
            case _:
                return 404, None
        return 200, None

    def _schedule(self, query: dict[str, str]) -> None:
        scheduler = self.server.scheduler
        requested_s = float(query["durationSeconds"])
        size = query.get("gpuSize", "large")
        try:
            call = scheduler.admit(query["taskId"], query.get("token"), requested_s, size)
        except Refused as refusal:
            self._reply(refusal.status, refusal.body)
            return
        try:
            if call.grant is None:
                self._wait_in_queue(call)
            else:
                self._reply(200, self._describe(call.grant))
        except ConnectionError:
            scheduler.withdraw(call)

    def _wait_in_queue(self, call: SimulatedCall) -> None:
        self.wfile.write(_head(200, "text/event-stream", "Transfer-Encoding: chunked"))
        while not call.answered.is_set() and time.monotonic() - call.arrived < QUEUE_TIMEOUT_S:
            self.wfile.write(_event("ping"))
            call.answered.wait(PING_INTERVAL_S)
            if select.select([self.connection], [], [], 0)[0]:  # all that a caller can still send is EOF
                raise ConnectionAbortedError
        if call.grant is None:
            self.server.scheduler.withdraw(call)
            last = _event("failed")
        else:
            last = _event("succeeded", self._describe(call.grant))
        self.wfile.write(last + b"0\r\n\r\n")

    def _describe(self, grant: Grant) -> dict[str, object]:
        return {
            "idle": grant.worker is not None,
            "nvidiaIndex": grant.slot,
            "nvidiaUUID": self.server.facts.get("gpu_uuid", ""),
            "allowToken": str(grant.number),
        }

    def _reply(self, status: int, content: object = None) -> None:
        body = json.dumps(content).encode()
        self.wfile.write(_head(status, "application/json", f"Content-Length: {len(body)}") + body)

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # a worker can be killed in the middle of a request
            super().handle()


def _head(status: int, content_type: str, framing: str) -> bytes:
    # `spaces` makes a client for each request and never closes it, so keep-alive would only pile up.
    lines = f"HTTP/1.1 {status} ", f"Content-Type: {content_type}", framing, "Connection: close", "", ""
    return "\r\n".join(lines).encode()


def _event(name: str, data: object = None) -> bytes:
    """One event as one HTTP chunk: `spaces` parses each chunk that it reads as exactly one event."""
    text = f"event: {name}\n" + ("" if data is None else f"data: {json.dumps(data)}\n") + "\n"
    return f"{len(text):x}\r\n{text}\r\n".encode()


def main(listener: int, secret: str, owner: int, folder: str, policy: dict[str, Any], verbose: bool) -> None:
    """Serve until told to stop or the owner is gone, then clean up after it."""

    def log(line: str) -> None:
        if verbose:
            with contextlib.suppress(OSError):
                os.write(1, f"[zerogpu] {line}\n".encode(errors="replace"))

    server = Server(listener, secret, ZeroGpuScheduler(Policy(**policy), log))
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=server.serve_forever, daemon=True).start()
    while os.getppid() == owner and signal.sigtimedwait({signal.SIGTERM}, OWNER_POLL_S) is None:
        pass
    if "group" in server.facts:
        kill_group(server.facts["group"])
    server.scheduler.close(callers_alive=False)
    shutil.rmtree(folder, ignore_errors=True)
