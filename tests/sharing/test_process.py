"""`lease="process"` with real forks, on the CPU. A worker inherits what a test has patched."""

import gc
import mmap
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from lazyengine import LLM, LazyEngineError, LeaseLost, SamplingParams, options
from lazyengine.core.scheduler import Scheduler
from lazyengine.lease import leases, worker
from leases.forks import refusing_fork
from tiny import random_tokens

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="needs Linux"),
    pytest.mark.filterwarnings("ignore:This process .* is multi-threaded"),
]
PROMPT = random_tokens(100)
PARAMS = SamplingParams(max_tokens=30, seed=1, ignore_eos=True, frequency_penalty=0.3)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def pid_of(llm):
    return llm._leases.processes().current.pid


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def answer(llm, prompt=PROMPT, params=PARAMS):
    return llm.generate(prompt, params)[0].outputs[0].token_ids


@pytest.fixture
def expected(build):
    return answer(build(lease="inline"))


@pytest.fixture
def steps(monkeypatch):
    """Calls `function(number, step)` in the worker. Returns the count of steps, and a word for the test."""
    shared, commit = memoryview(mmap.mmap(-1, 16)).cast("q"), Scheduler.commit

    def install(function):
        def watched(self, step, outcome):
            shared[0] += 1
            function(shared[0], step)
            commit(self, step, outcome)

        monkeypatch.setattr(Scheduler, "commit", watched)
        return shared

    return install


def test_it_is_the_default_with_a_gpu_only():
    assert [options.choose_lease("auto", gpu) for gpu in (90, None)] == ["process", "inline"]


def test_an_idle_worker_ends_and_the_next_finds_its_blocks(build, expected):
    llm = build(lease="process", idle_timeout=0.05)
    assert answer(llm) == expected
    first = pid_of(llm)
    eventually(lambda: not psutil.pid_exists(first))
    (output,) = llm.generate(PROMPT, PARAMS)
    assert output.outputs[0].token_ids == expected
    assert output.leases[0].cold and output.num_cached_tokens == 99 and pid_of(llm) != first


def test_a_worker_is_kept_until_then_and_ends_with_its_engine(folder, build):
    closed, dropped = build(lease="process"), LLM(folder, skip_tokenizer_init=True, lease="process")
    assert [closed.generate(PROMPT, PARAMS)[0].leases[0].cold for _ in range(2)] == [True, False]
    answer(dropped)
    pids = pid_of(closed), pid_of(dropped)
    closed.close()
    del dropped
    gc.collect()
    assert not any(map(psutil.pid_exists, pids))


def test_a_lease_keeps_the_worker_and_then_ends_it(build):
    llm = build(lease="process", idle_timeout=0)
    with llm.lease():
        time.sleep(0.2)
        assert not llm.generate(PROMPT, PARAMS)[0].leases[0].cold
    assert not psutil.pid_exists(pid_of(llm))


def test_concurrent_callers_share_steps(build, steps):
    prompts, inline = [random_tokens(20, seed) for seed in range(8)], build(lease="inline")
    alone, llm = [answer(inline, prompt) for prompt in prompts], build(lease="process")

    def watch(number, step):
        shared[1] = max(shared[1], len(step.spans))
        time.sleep(0 if shared[1] == 8 else 0.5)

    shared = steps(watch)
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda prompt: answer(llm, prompt), prompts)) == alone
    assert shared[1] == 8


def test_calls_that_race_the_idle_timeout_leak_nothing(build, expected):
    llm, me = build(lease="process", idle_timeout=0, max_leases=1), psutil.Process()

    def usage():
        eventually(lambda: llm._leases.processes().current._ended.is_set())
        gc.collect()
        return me.num_fds(), len(me.children())

    def call(number):
        time.sleep(0.013 * number)
        return answer(llm, params=SamplingParams(max_tokens=2, seed=1, ignore_eos=True))

    call(0)
    before = usage()
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(call, range(12))) == [expected[:2]] * 12
    assert all(now <= then for now, then in zip(usage(), before, strict=True))


def test_a_fork_that_meets_another_is_tried_again(build, expected, monkeypatch):
    monkeypatch.setattr(os, "fork", refusing_fork(3))
    assert answer(build(lease="process", max_leases=1)) == expected


def test_a_killed_worker_loses_nothing(build, expected, steps):
    steps(lambda number, step: number in (9, 20) and os.kill(os.getpid(), signal.SIGKILL))
    (output,) = build(lease="process").generate(PROMPT, PARAMS)
    assert output.outputs[0].token_ids == expected and len(output.leases) == 3


def test_a_worker_that_keeps_dying_is_reported(build, steps):
    steps(lambda number, step: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(LeaseLost, match="its process got SIGKILL"):
        answer(build(lease="process"))


def test_a_fault_arrives_and_the_next_call_gets_a_new_worker(build, expected, steps):
    steps(lambda number, step: 1 / (number - 3))
    llm = build(lease="process")
    with pytest.raises(LazyEngineError, match="ZeroDivisionError"):
        answer(llm)
    first = pid_of(llm)
    assert answer(llm) == expected and pid_of(llm) != first


def test_closing_a_stream_cancels_its_job(build, steps):
    shared, llm = steps(lambda number, step: time.sleep(0.01)), build(lease="process", idle_timeout=0)
    stream = llm.stream(PROMPT, SamplingParams(max_tokens=1900, ignore_eos=True))
    next(stream)
    stream.close()
    eventually(lambda: not psutil.pid_exists(pid_of(llm)))
    assert shared[0] < 1900


def test_a_worker_holds_none_of_a_servers_sockets(build):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        answer(build(lease="process"))
    socket.create_server(address).close()


def stuck_in_a_driver(gate):
    while not gate[1]:
        time.sleep(0.01)


@pytest.mark.parametrize("lease", ["process", "inline"])
@pytest.mark.parametrize("phase", ["attach", "decode"])
def test_a_stall_names_its_phase_and_stack(build, expected, steps, monkeypatch, lease, phase):
    monkeypatch.setenv("LAZYENGINE_STALL_TIMEOUT", "1.5")
    llm, attach = build(lease=lease), worker.open_device
    gate = steps(lambda number, step: number == 3 and stuck_in_a_driver(gate))
    if phase == "attach":
        monkeypatch.setattr(worker, "open_device", lambda model: stuck_in_a_driver(gate) or attach(model))
    with pytest.raises(LazyEngineError, match=rf"(?s)no progress .* its {phase} phase.*stuck_in_a_driver"):
        answer(llm)
    assert lease == "inline" or not psutil.pid_exists(pid_of(llm))
    gate[1] = 1
    assert answer(llm) == expected


def test_a_frozen_worker_is_ended(build, steps, monkeypatch):
    monkeypatch.setenv("LAZYENGINE_STALL_TIMEOUT", "1.5")
    steps(lambda number, step: os.kill(os.getpid(), signal.SIGSTOP))
    llm = build(lease="process")
    with pytest.raises(LazyEngineError, match=r"(?s)prefill phase.*frozen"):
        answer(llm)
    assert not psutil.pid_exists(pid_of(llm))


def test_a_slow_start_is_reported(build, monkeypatch, caplog):
    attach, reported = worker.open_device, lambda: "Still starting: attach phase" in caplog.text
    monkeypatch.setattr("lazyengine.lease.watchdog._REPORT_S", 0.05)
    monkeypatch.setattr(worker, "open_device", lambda model: eventually(reported) or attach(model))
    assert answer(build(lease="inline")) and reported()


def test_it_runs_inline_where_cuda_was_started(build, expected, monkeypatch, caplog):
    llm, attach = build(lease="process"), worker.open_device
    plan = llm._leases.model.plan

    def on_the_cpu_after_all(model):
        object.__setattr__(plan, "gpu", None)
        return attach(model)

    object.__setattr__(plan, "gpu", 90)
    monkeypatch.setattr(leases, "cuda_started", lambda: True)
    monkeypatch.setattr(worker, "open_device", on_the_cpu_after_all)
    assert answer(llm) == answer(llm) == expected
    assert llm._leases.processes().current is None and caplog.text.count("runs inline") == 1


def test_a_worker_outlives_the_thread_that_called_first(build):
    llm = build(lease="process")
    (thread := threading.Thread(target=answer, args=(llm,))).start()
    thread.join()
    assert not llm.generate(PROMPT, PARAMS)[0].leases[0].cold


SCRIPT = """
import os, signal, sys
from lazyengine import LLM, SamplingParams
llm = LLM(sys.argv[1], skip_tokenizer_init=True, lease="process", idle_timeout=None)
llm.generate([1, 2], SamplingParams(max_tokens=2))
pid = llm._leases.processes().current.pid
os.kill(pid, signal.SIGSTOP)  # so that only the kernel can end it
print(pid, flush=True)
input()
"""


def test_no_orphan_is_left_when_the_main_process_is_killed(folder):
    root = Path(__file__).parents[2]
    env = os.environ | {"LAZYENGINE_DEVICE": "cpu", "PYTHONPATH": f"{root}:{root / 'kernels'}"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SCRIPT, folder], env=env, **pipes) as main:
        pid = int(main.stdout.readline())
        assert not is_gone(pid)
        main.kill()
    eventually(lambda: is_gone(pid))
