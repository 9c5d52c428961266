"""vLLM 0.26, owning the GPU, with its compiled graphs and FlashAttention.

python -m benchmarks.compare.vllm_peer 8b|1b
"""

import itertools
import os
import sys
import tempfile
import time

from benchmarks.support.records import Figures
from benchmarks.support.turns import await_turn
from benchmarks.support.workloads import (
    ANSWER,
    GREEDY,
    LONG,
    SAMPLED,
    SHORT,
    mixed_requests,
    prompt,
    steady_rate,
    write_config,
)

os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1", HF_HUB_OFFLINE="1")
os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", VLLM_LOGGING_STREAM="ext://sys.stderr")
for name, value in {
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_PLUGINS": "",
}.items():
    os.environ.setdefault(name, value)

# Room for all 256 mixed requests at once. A fixed size lets other engines start on the card meanwhile.
CACHE_GIB = {"8b": 32, "1b": 8}
NAMES = map(str, itertools.count())


def arrivals(
    engine, sequences: int, length: int, answer: int, sampling: dict
) -> list[list[tuple[float, int]]]:
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    params = SamplingParams(
        max_tokens=answer, ignore_eos=True, detokenize=False, output_kind=RequestOutputKind.DELTA, **sampling
    )
    prompts, seen = [prompt(length) for _ in range(sequences)], {}
    start = time.perf_counter()
    for tokens in prompts:
        engine.add_request(next(NAMES), {"prompt_token_ids": tokens}, params)
    while engine.has_unfinished_requests():
        outputs, now = engine.step(), time.perf_counter() - start
        for output in outputs:
            if count := len(output.outputs[0].token_ids):
                seen.setdefault(output.request_id, []).append((now, count))
    assert [sum(count for _, count in each) for each in seen.values()] == [answer] * sequences
    return list(seen.values())


def main(shape: str, folder: str) -> None:
    from vllm import LLM, SamplingParams

    figures = Figures(f"vLLM {shape}")
    memory = {"kv_cache_memory_bytes": CACHE_GIB[shape] << 30, "gpu_memory_utilization": 0.2}
    llm = LLM(write_config(folder, shape), load_format="dummy", skip_tokenizer_init=True, **memory)
    engine = llm.llm_engine
    arrivals(engine, 1, LONG, 16, SAMPLED)
    arrivals(engine, 32, SHORT, 16, GREEDY)
    await_turn()
    for figure, length in (("warm_first_512_s", SHORT), ("warm_first_8192_s", LONG)):
        figures.emit_median(figure, [arrivals(engine, 1, length, 1, GREEDY)[0][0][0] for _ in range(5)])
    # Without FlashInfer its top-p is slow, so greedy is the fair figure.
    for figure, sequences, length in (
        ("rate", 1, SHORT),
        ("rate_after_8192", 1, LONG),
        ("rate_32", 32, SHORT),
    ):
        figures.emit_median(
            figure, [steady_rate(arrivals(engine, sequences, length, ANSWER, GREEDY)) for _ in range(2)]
        )
    requests = mixed_requests()
    params = [
        SamplingParams(temperature=0.6, ignore_eos=True, detokenize=False, max_tokens=n) for _, n in requests
    ]
    start = time.perf_counter()
    outputs = llm.generate([{"prompt_token_ids": tokens} for tokens, _ in requests], params, use_tqdm=False)
    seconds = time.perf_counter() - start
    figures.emit("rate_mixed_256", sum(len(output.outputs[0].token_ids) for output in outputs) / seconds)
    engine.engine_core.shutdown()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], folder)
