"""The host runs out of something. Real limits are set in a fork, which then lifts them and asks again."""

import asyncio
import contextlib
import multiprocessing
import os
import resource
import tempfile
import threading

import psutil
import pytest

from lazyengine import LazyEngineError, OutOfMemory
from lazyengine.lease.process import child
from tests.support.leases import ask, said, seeded

PROMPT = [1, 2, 3]


@contextlib.contextmanager
def limited(kind, most):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def no_descriptors(spare):
    files = [os.open(os.devnull, os.O_RDONLY) for _ in range(spare + 1)]
    for file in files:
        os.close(file)
    return limited(resource.RLIMIT_NOFILE, files[-1])


@contextlib.contextmanager
def no_room_for_a_thread():
    before = threading.stack_size(1 << 30)
    try:
        with limited(resource.RLIMIT_AS, psutil.Process().memory_info().vms + (256 << 20)):
            yield
    finally:
        threading.stack_size(before)


def in_fork(function):
    (fork := multiprocessing.get_context("fork").Process(target=function)).start()
    fork.join()
    assert fork.exitcode == 0


def fails_then_recovers(llm, limit, words, call=lambda llm: ask(llm, PROMPT, seeded(2))):
    def run():
        with limit(), pytest.raises(LazyEngineError, match=words):
            call(llm)
        assert said(ask(llm, PROMPT, seeded(2))) == expected

    expected = said(ask(llm, PROMPT, seeded(2)))
    in_fork(run)


@pytest.mark.parametrize("spare", range(3))
def test_no_file_descriptors(build, spare):
    fails_then_recovers(build("process"), lambda: no_descriptors(spare), "run out of file descriptors")


def test_no_threads(build, lease):
    fails_then_recovers(build(lease), no_room_for_a_thread, "can start no more threads")


def test_no_thread_for_an_async_stream(build):
    async def first_chunk(llm):
        await anext(llm.astream(PROMPT, seeded(2)))

    fails_then_recovers(
        build("inline"), no_room_for_a_thread, "no more threads", lambda llm: asyncio.run(first_chunk(llm))
    )


def test_no_thread_in_a_fresh_worker(build, monkeypatch):
    def channel(end):
        with no_room_for_a_thread():
            return real(end)

    real = child.Channel
    monkeypatch.setattr(child, "Channel", channel)
    with pytest.raises(LazyEngineError, match="can start no more threads"):
        ask(build("process"), PROMPT, seeded(2))


def test_no_temporary_disk(build):
    @contextlib.contextmanager
    def full():
        tempfile.tempdir = None
        with limited(resource.RLIMIT_FSIZE, 0):
            yield

    fails_then_recovers(build("process"), full, "temporary folder is full")


def test_no_memory_in_a_step(build, lease, each_launch):
    each_launch(lambda step: bytearray(1 << 62))
    with pytest.raises(OutOfMemory, match="run out of memory or address space"):
        ask(build(lease), PROMPT, seeded(2))
