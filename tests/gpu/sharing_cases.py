"""Engines that share a real GPU, from a process that has not started CUDA. Pickles answers to be judged."""

import multiprocessing
import pickle
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lazyengine.testing import simulate
from tests.support.gauge import Gauge

where, results_file, *folders = sys.argv[1:]
if where == "space":
    simulate()

import torch  # noqa: E402

from lazyengine import LLM, OutOfMemory, SamplingParams  # noqa: E402
from lazyengine.host.gpu import cuda_started  # noqa: E402

TOKEN_BYTES, SLOTS = 128 << 10, 64
MIB = 1 << 20


def build(model=0, **settings):
    return LLM(
        folders[model], skip_tokenizer_init=True, kv_offloading_size=0.1, max_num_seqs=SLOTS, **settings
    )


def batch(size, answer=40):
    """Requests that need that much KV cache if they all run at once."""
    length = max(8, int(size / TOKEN_BYTES / SLOTS) - answer)
    prompts = [random.choices(range(1000), k=length) for _ in range(SLOTS)]
    params = SamplingParams(max_tokens=answer, ignore_eos=True, logprobs=3, presence_penalty=0.1)
    return prompts, params


def crowd(llm, share):
    """Asks for more than the engine's share."""
    outputs = llm.generate(*batch(1.1 * share * gauge.total, 100), use_tqdm=False)
    assert outputs[0].leases[0].gpu_bytes <= share * gauge.total
    return [outputs[0], outputs[-1]]


def within(share, work, engines=1):
    """Runs `work`, and checks the most that the driver saw it take."""
    gauge.ask("lowest")
    before, outputs = gauge.ask("free"), work()
    used, cap = before - gauge.ask("lowest") - engines * context, share * gauge.total
    print(f"{engines} at {share:g} in all: took {used // MIB} MiB of {cap // MIB:.0f}", flush=True)
    assert used <= cap
    return outputs


def await_empty():
    deadline = time.monotonic() + 30
    while (free := gauge.ask("free")) < empty - 16 * MIB:  # a context alone takes hundreds
        assert time.monotonic() < deadline, f"{empty - free} bytes are still taken"
        time.sleep(0.02)


def tenant(line):
    llm = build(gpu_memory_utilization=0.5)
    line.send(None)
    while line.recv():
        with llm.lease():
            line.send(crowd(llm, 0.5))
            line.recv()


def two_processes():
    lines = []
    for _ in range(2):
        ours, theirs = multiprocessing.Pipe()
        multiprocessing.get_context("fork").Process(target=tenant, args=(theirs,), daemon=True).start()
        theirs.close()
        lines.append(ours)

    def tell(*lines):
        for line in lines:
            line.send(True)

    def run(*lines):
        tell(*lines)
        return [output for line in lines for output in line.recv()]

    for line in lines:
        line.recv()
    results["0.5 each, in turn"] = [output for line in lines for output in within(0.5, lambda: run(line))]  # noqa: B023
    assert all(output.leases[0].gpu_bytes > 0.45 * gauge.total for output in results["0.5 each, in turn"])
    tell(*lines)
    await_empty()
    results["0.5 each, together"] = within(1, lambda: run(*lines), engines=2)
    tell(*lines)
    await_empty()


def five_engines():
    with ThreadPoolExecutor(5) as threads:
        engines = [build(gpu_memory_utilization=0.2, idle_timeout=0.5) for _ in range(5)]
        results["0.2, alone"] = within(0.2, lambda: crowd(engines[0], 0.2))
        results["0.2 each"] = [o for outputs in threads.map(crowd, engines, [0.2] * 5) for o in outputs]
    await_empty()
    (again,) = engines[0].generate([1, 2, 3], SamplingParams(max_tokens=1))
    assert again.leases[0].cold
    await_empty()


def a_neighbour():
    llm, outputs, dropped = build(), [], threading.Timer(1.5, gauge.ask, ["drop"])
    for chunk in llm.stream(*batch(0, 400)):
        if dropped.ident is None:
            assert gauge.ask("leave", 200 * MIB) <= 200 * MIB
            dropped.start()
        outputs += [chunk.output] if chunk.output else []
    dropped.join()
    assert [len(output.outputs[0].token_ids) for output in outputs] == [400] * SLOTS
    results["a neighbour"] = outputs[::16]
    with llm.lease():
        pass
    gauge.ask("leave", context + 50 * MIB)
    try:
        llm.generate(*batch(0))
        raise AssertionError("it cannot have fitted")
    except OutOfMemory as error:
        print(error)
    gauge.ask("drop")
    results["after a full card"] = llm.generate(*batch(0), use_tqdm=False)[::16]
    llm.close()
    await_empty()


def after_cuda_has_started():
    llm = build()
    assert not cuda_started() and torch.cuda.is_available() and cuda_started()
    results["inline after all"] = llm.generate(*batch(0), use_tqdm=False)[::16]
    assert llm._client.leases.processes().current is None


results = {}
if where == "space":
    with ThreadPoolExecutor(2) as threads:
        answers = threads.map(lambda llm: llm.generate(*batch(0), use_tqdm=False)[::8], [build(0), build(1)])
        results["first model"], results["second model"] = answers
else:
    gauge = Gauge()
    empty, other = gauge.ask("free"), Gauge()
    context = empty - gauge.ask("free")
    other.close()
    await_empty()
    print(f"a context takes {context // MIB} MiB")
    for case in (two_processes, five_engines, a_neighbour, after_cuda_has_started):
        case()
    gauge.close()
Path(results_file).write_bytes(pickle.dumps(results))
