"""What the serving tests share."""

import asyncio
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import openai
import psutil

from tests.support import waiting
from tests.support.parrot import ANSWER
from tests.support.waiting import is_running

ROOT = Path(__file__).parents[2]
HELLO = [{"role": "user", "content": "Hi"}]
FOREVER = [{"role": "user", "content": "Go on forever"}]  # the parrot does
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 12}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "clock"}},
]
OPEN_REQUESTS = 72  # lower than the real limit, which costs seconds to fill


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}


def joined(chunks, field="content", index=0):
    deltas = (choice.delta for chunk in chunks for choice in chunk.choices if choice.index == index)
    return "".join(getattr(delta, field, None) or "" for delta in deltas)


def eventually(condition, seconds=120):
    """A server is slow to start, and asking it too often makes it slower."""
    return waiting.eventually(condition, seconds, pause=0.05)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def examples(page, *languages):
    """A page's code blocks in those languages. A diff gives the code that it leads to."""
    for language, code in re.findall(
        r"^```(\w+)\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.M | re.S
    ):
        if language in languages:
            yield re.sub(r"^-.*\n|^[+ ]", "", code, flags=re.M) if language == "diff" else code


class Command:
    """`lazyengine ARGUMENTS` in the background, until its output matches ``ready``."""

    def __init__(self, *arguments, ready, log, cwd, python=sys.executable, **env):
        paths = os.pathsep.join(map(str, (ROOT, ROOT / "kernels")))
        foreign = ("GRADIO_SERVER_", "LAZYENGINE_API_KEY", "RAY_")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
        env = inherited | {"PYTHONPATH": paths, "LAZYENGINE_DEVICE": "cpu", "PYTHONUNBUFFERED": "1"} | env
        self._log, self._ready = log, ready
        with log.open("w") as output:
            command = [python, "-m", "lazyengine", *map(str, arguments)]
            self.process = psutil.Popen(command, cwd=cwd, env=env, stdout=output, stderr=subprocess.STDOUT)

    def output(self):
        return self._log.read_text()

    def __enter__(self):
        try:
            eventually(lambda: re.search(self._ready, self.output()) or self.process.poll() is not None, 400)
            self.ready = re.search(self._ready, self.output())
            assert self.ready, self.output()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        if self.process.poll() is None:
            children = self.process.children(recursive=True)
            self.process.terminate()
            try:
                self.process.wait(120)
                eventually(lambda: not any(map(is_running, children)), 60)
            finally:
                for process in filter(is_running, [self.process, *children]):
                    process.kill()


def crowd(url, key="unused", clients=64):
    """Streams from that many clients while /health is polled, and returns how many answers each had.

    Each asks once, or again and again for LAZYENGINE_CROWD_SECONDS.
    """
    end = time.monotonic() + float(os.environ.get("LAZYENGINE_CROWD_SECONDS", 0))

    async def ask(client):
        count = 0
        while not count or time.monotonic() < end:
            stream = await client.chat.completions.create(model="parrot", messages=HELLO, stream=True)
            choices = [chunk.choices[0] async for chunk in stream]
            assert "".join(choice.delta.content or "" for choice in choices) == ANSWER
            assert choices[-1].finish_reason == "stop"
            count += 1
        return count

    async def main():
        client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
        async with client, httpx.AsyncClient(timeout=60) as monitor:
            asking, waits = asyncio.gather(*(ask(client) for _ in range(clients))), []
            while not asking.done():
                response = (await monitor.get(f"{url}/health")).raise_for_status()
                waits.append(response.elapsed.total_seconds())
                await asyncio.wait([asking], timeout=0.1)
            print(f"{sum(await asking)} answers; the slowest of {len(waits)} checks took {max(waits):.2f} s")
            return await asking

    return asyncio.run(main())
