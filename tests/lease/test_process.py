"""`lease="process"` with real forks, on the CPU. A worker inherits what a test has patched."""

import asyncio
import gc
import mmap
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from lazyengine import LLM, LazyEngineError, LeaseLost, SamplingParams
from lazyengine.core.scheduler import Scheduler
from lazyengine.frontend import engine_args
from lazyengine.host.heartbeat import Heartbeat
from lazyengine.lease import lifetime, manager
from lazyengine.lease.process import supervisor
from lazyengine.lease.process.channel import Channel
from lazyengine.worker import running_job, watchdog, worker
from lazyengine.worker.watchdog import Watchdog
from tests.support.forks import refusing_fork
from tests.support.tiny import random_tokens
from tests.support.waiting import eventually

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="needs Linux"),
    pytest.mark.filterwarnings("ignore:This process .* is multi-threaded"),
]
PROMPT = random_tokens(100)
PARAMS = SamplingParams(max_tokens=30, seed=1, ignore_eos=True, frequency_penalty=0.3)


def pid_of(llm):
    return llm._client.leases.processes().current.pid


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


def test_only_the_worker_gets_fewer_cuda_connections(build, monkeypatch):
    name, seen, commit = "CUDA_DEVICE_MAX_CONNECTIONS", mmap.mmap(-1, 1), Scheduler.commit

    def watched(*arguments):
        seen[0] = int(os.environ[name])
        commit(*arguments)

    monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(Scheduler, "commit", watched)
    answer(build(lease="process"))
    assert seen[0] == 2 and name not in os.environ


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
    assert [engine_args.choose_lease("auto", gpu) for gpu in (90, None)] == ["process", "inline"]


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


def test_the_end_of_a_lease_waits_for_a_long_job(build, steps, monkeypatch):
    """The job takes longer than a killed worker is waited for, and never stalls."""
    monkeypatch.setattr(supervisor, "_EXIT_S", 0.05)
    monkeypatch.setattr(Watchdog, "stalled", lambda self: False)
    shared, llm = steps(lambda number, step: time.sleep(0.02)), build(lease="process")
    with llm.lease():
        next(stream := llm.stream(PROMPT, PARAMS))
    assert shared[0] == 30 and llm._client.leases.processes().current._ended.is_set()
    stream.close()


@pytest.mark.parametrize("kind", ["process", "inline"])
def test_an_event_loop_leaves_a_lease_without_waiting_for_other_calls(build, steps, expected, kind):
    async def lease_and_leave(other=None):
        with llm.lease():
            return other and next(other)

    def is_attached():
        return psutil.pid_exists(pid_of(llm)) if kind == "process" else not llm._client.leases.worker().cold

    shared = steps(lambda number, step: number == 5 and eventually(lambda: shared[1]))
    llm = build(lease=kind, idle_timeout=None)
    first = asyncio.run(lease_and_leave(stream := llm.stream(PROMPT, PARAMS)))
    assert is_attached()
    shared[1] = True
    assert [token for chunk in (first, *stream) for token in chunk.token_ids] == expected
    eventually(lambda: not is_attached())
    asyncio.run(lease_and_leave())
    assert not is_attached()


def test_a_lease_keeps_a_worker_that_an_earlier_one_dismissed(build, steps):
    def lease_and_leave():
        with llm.lease():
            next(stream)

    steps(lambda number, step: time.sleep(0.02))
    llm = build(lease="process")
    stream = llm.stream(PROMPT, SamplingParams(max_tokens=1900, ignore_eos=True))
    (thread := threading.Thread(target=lease_and_leave)).start()
    eventually(lambda: getattr(llm._client.leases.processes().current, "_dismissed", False))
    with llm.lease():
        stream.close()
        thread.join()
        assert not llm.generate(PROMPT, PARAMS)[0].leases[0].cold


def test_a_reply_may_overtake_the_thread_that_sent_the_job(build, expected, steps, monkeypatch):
    def send_and_dawdle(self, item):
        send(self, item)
        if os.getpid() == me:
            eventually(lambda: shared[0] == 30 or ended.is_set())

    shared, send, me = steps(lambda number, step: None), Channel.send, os.getpid()
    llm = build(lease="process", max_leases=1)
    with llm.lease():
        ended = llm._client.leases.processes().current._ended
        monkeypatch.setattr(Channel, "send", send_and_dawdle)
        assert answer(llm) == expected


def test_a_fork_gets_its_own_worker_and_can_finish_a_stream(build, expected, steps):
    def in_fork():
        assert [token for chunk in (first, *stream) for token in chunk.token_ids] == expected
        assert answer(llm) == expected and pid_of(llm) != ours

    gate = steps(lambda number, step: number == 3 and stuck_in_a_driver(gate))
    llm = build(lease="process")
    first, ours = next(stream := llm.stream(PROMPT, PARAMS)), pid_of(llm)
    (fork := multiprocessing.get_context("fork").Process(target=in_fork, daemon=True)).start()
    gate[1] = 1
    fork.join(60)
    assert fork.exitcode == 0
    assert [token for chunk in (first, *stream) for token in chunk.token_ids] == expected
    assert pid_of(llm) == ours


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
        eventually(lambda: llm._client.leases.processes().current._ended.is_set())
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


def test_a_worker_holds_none_of_its_parents_file_locks(build, tmp_path):
    import fcntl

    llm = build(lease="process")
    for _ in range(2):
        with open(tmp_path / "gpu.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            answer(llm)


@pytest.mark.parametrize("name", ["SIGINT", "SIGHUP"])
def test_a_signal_to_the_whole_group_is_left_to_the_parent(build, expected, steps, name):
    steps(lambda number, step: number == 3 and os.kill(os.getpid(), signal.Signals[name]))
    before = signal.signal(signal.Signals[name], lambda *_: sys.exit(1))
    try:
        assert answer(build(lease="process", max_leases=1)) == expected
    finally:
        signal.signal(signal.Signals[name], before)


@pytest.fixture
def stall(monkeypatch):
    """A short timeout that counts only while `stall[0]` is set, so that a busy machine cannot trip it."""
    armed, stalled = memoryview(mmap.mmap(-1, 8)).cast("q"), Watchdog.stalled
    monkeypatch.setenv("LAZYENGINE_STALL_TIMEOUT", "0.3")
    monkeypatch.setattr(Watchdog, "stalled", lambda self: bool(armed[0]) and stalled(self))
    return armed


def stuck_in_a_driver(gate, stall=None):
    if stall is not None and not gate[1]:
        stall[0] = 1
    while not gate[1]:
        time.sleep(0.01)


@pytest.mark.parametrize("lease", ["process", "inline"])
@pytest.mark.parametrize("phase", ["attach", "decode"])
def test_a_stall_names_its_phase_and_stack(build, expected, steps, stall, monkeypatch, lease, phase):
    llm, attach = build(lease=lease), worker.open_device
    gate = steps(lambda number, step: number == 3 and stuck_in_a_driver(gate, stall))
    if phase == "attach":
        monkeypatch.setattr(worker, "open_device", lambda m: stuck_in_a_driver(gate, stall) or attach(m))
    with pytest.raises(LazyEngineError, match=rf"(?s)no progress .* its {phase} phase.*stuck_in_a_driver"):
        answer(llm)
    assert lease == "inline" or not psutil.pid_exists(pid_of(llm))
    gate[1], stall[0] = 1, 0
    assert answer(llm) == expected


def test_a_frozen_worker_is_ended(build, steps, stall):
    def freeze(number, step):
        stall[0] = 1
        os.kill(os.getpid(), signal.SIGSTOP)

    steps(freeze)
    llm = build(lease="process")
    with pytest.raises(LazyEngineError, match=r"(?s)prefill phase.*frozen"):
        answer(llm)
    assert not psutil.pid_exists(pid_of(llm))


def test_only_silence_is_a_stall(monkeypatch):
    now, heartbeat = [0.0], Heartbeat()
    monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=lambda: now[0]))
    dog = Watchdog(heartbeat, 5)

    def after(seconds):
        now[0] += seconds
        return dog.stalled()

    for _ in range(10):
        heartbeat.beat("decode")
        assert not any(after(1) for _ in range(5))
    heartbeat.beat()
    assert not after(1) and not after(3600)  # suspended together with its worker
    assert [after(1) for _ in range(5)] == [False] * 4 + [True]


@pytest.mark.parametrize("lease", ["process", "inline"])
def test_a_lease_that_ends_while_python_exits_waits_for_nothing(build, monkeypatch, lease):
    llm = build(lease=lease)
    with monkeypatch.context() as patch, llm.lease():
        patch.setattr(manager, "sys", SimpleNamespace(is_finalizing=lambda: True))
    assert not llm.generate(PROMPT, PARAMS)[0].leases[0].cold


def test_a_stream_that_ends_while_python_exits_starts_no_thread(build, monkeypatch):
    llm = build(lease="process")
    stream = llm.stream(PROMPT, PARAMS)
    next(stream)
    llm.close()
    with monkeypatch.context() as patch:
        patch.setattr(lifetime, "sys", SimpleNamespace(is_finalizing=lambda: True))
        stream.close()
    assert llm._client.leases.lifetime._free


def test_taking_in_a_large_batch_is_progress(build, monkeypatch):
    llm, beats = build(lease="inline"), []
    monkeypatch.setattr(
        running_job, "_guide", lambda *_: beats.append(llm._client.leases.worker()._heartbeat.beats)
    )
    llm.generate([[1, 2]] * 3, SamplingParams(max_tokens=1), use_tqdm=False)
    assert beats == [0, 1, 2]


def test_a_slow_start_is_reported(build, monkeypatch, caplog):
    attach, reported = worker.open_device, lambda: "Still starting: attach phase" in caplog.text
    monkeypatch.setattr("lazyengine.worker.watchdog._REPORT_S", 0.05)
    monkeypatch.setattr(worker, "open_device", lambda model: eventually(reported) and attach(model))
    assert answer(build(lease="inline")) and reported()


def test_it_runs_inline_where_cuda_was_started(build, expected, monkeypatch, caplog):
    llm, attach = build(lease="process"), worker.open_device
    config = llm._client.config

    def on_the_cpu_after_all(model):
        object.__setattr__(config, "capability", None)
        return attach(model)

    object.__setattr__(config, "capability", 90)
    monkeypatch.setattr(manager, "cuda_started", lambda: True)
    monkeypatch.setattr(worker, "open_device", on_the_cpu_after_all)
    assert answer(llm) == answer(llm) == expected
    assert llm._client.leases.processes().current is None and caplog.text.count("runs inline") == 1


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
pid = llm._client.leases.processes().current.pid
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
