"""Answers through the real `spaces` on a real GPU, pickled for test_zerogpu.py to judge."""

import ctypes
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lazyengine.testing import simulate

simulator = simulate(cold=True)

import spaces  # noqa: E402
import torch  # noqa: E402

from lazyengine import LLM, LazyEngineError, SamplingParams  # noqa: E402
from lazyengine.lease.zerogpu import cuda_start  # noqa: E402

folder, results_file = sys.argv[1:]
llm = LLM(folder, skip_tokenizer_init=True, kv_offloading_size=0.02, max_leases=5)
other = LLM(folder, skip_tokenizer_init=True)
hurried = LLM(folder, skip_tokenizer_init=True, max_duration=2, max_leases=100)


def request(first, length, **settings):
    params = SamplingParams(max_tokens=length, ignore_eos=True, logprobs=1, seed=first, **settings)
    return {"prompt_token_ids": list(range(first, first + 300))}, params


def killed_twice():
    delivered, kills = [], 0
    for chunk in llm.stream(*request(0, 6000, frequency_penalty=0.1)):
        delivered += chunk.token_ids
        if chunk.token_ids and kills < 2 and len(delivered) > 1500 * kills:
            kills += simulator.kill()
    assert chunk.output.outputs[0].token_ids == delivered
    return [chunk.output]


def two_turns(first):
    (opening,) = llm.generate(*request(first, 2000))
    history = {"prompt_token_ids": opening.prompt_token_ids + opening.outputs[0].token_ids[:500]}
    return [opening, *llm.generate(history, request(first, 300)[1])]


def two_engines_in_one_lease():
    earlier = len(simulator.leases())
    with llm.lease():
        outputs = [
            engine.generate(*request(4000 + 400 * turn, 100))[0]
            for turn, engine in enumerate([llm, other] * 2)
        ]
    return outputs, len(simulator.leases()) - earlier


@spaces.GPU(duration=30)
def in_an_authors_function():
    return llm.generate(*request(9000, 100))


results = {"renewal": hurried.generate(*request(0, 14_000)), "kills": killed_twice()}
with ThreadPoolExecutor(2) as threads:
    results["two workers"] = [output for pair in threads.map(two_turns, (1000, 2000)) for output in pair]
results["held"] = two_engines_in_one_lease()
llm.reset_prefix_cache()
results["own function"] = in_an_authors_function() + in_an_authors_function()
assert not torch.cuda.is_initialized()


def after_cuda_has_started():
    """The error, and the leases that it cost."""
    earlier = len(simulator.leases())
    try:
        llm.generate(*request(0, 1))
    except LazyEngineError as error:
        return str(error), len(simulator.leases()) - earlier


assert ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
results["seen"] = after_cuda_has_started()
cuda_start.cuda_started = lambda: False
results["unseen"] = after_cuda_has_started()
Path(results_file).write_bytes(pickle.dumps(results))
