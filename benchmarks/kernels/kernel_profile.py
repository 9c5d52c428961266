"""Where a step's time goes on the GPU, kernel by kernel.

python -m benchmarks.kernels.kernel_profile 8b|1b|qwen3.5-35b-a3b [fp8|int4|nvfp4]

With PDL kernels overlap, so each is charged the time from the end of the one before it to its own end.
"""

import itertools
import sys
import tempfile
from collections import Counter, defaultdict

from torch.profiler import ProfilerActivity, profile

from benchmarks.support.turns import await_turn
from benchmarks.support.workloads import LONG, SAMPLED, SHORT, mixed_requests, prompt, write_config
from lazyengine import LLM, SamplingParams


def show(llm: LLM, label: str, prompts: list[list[int]], answer: int) -> None:
    """Profile a prefill if ``answer`` is 1, and otherwise the last full step of the answer."""
    params = SamplingParams(max_tokens=answer, ignore_eos=True, **SAMPLED)
    requests = [{"prompt_token_ids": tokens} for tokens in prompts]
    warm_up = requests if answer > 1 else [{"prompt_token_ids": prompt(len(prompts[0]))}]
    llm.generate(warm_up, params, use_tqdm=False)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        llm.generate(requests, params, use_tqdm=False)
    kernels = sorted((e.time_range.end, e.name) for e in profiler.events() if e.name.startswith("_"))
    if answer > 1:
        ends = [index for index, (_, name) in enumerate(kernels) if name == "_sample_store"]
        kernels = kernels[ends[-3] : ends[-2] + 1]
    times = defaultdict(list)
    for index in range(1, len(kernels)):
        (before, previous), (end, name) = kernels[index - 1 : index + 1]
        following = kernels[(index + 1) % len(kernels)][1]
        times[f"{name} (between {previous} and {following})" if "mat" in name else name].append(end - before)
    print(f"{label}: {kernels[-1][0] - kernels[0][0]:.0f} us")
    for name, each in times.items():
        print(f"  {sum(each):9.0f} us  {len(each):4} x {sum(each) / len(each):7.1f}  {name}")


def show_mixed(llm: LLM) -> None:
    """The 256 mixed requests from first to last, with the time in which no kernel ran."""
    prompts, lengths = zip(*mixed_requests(), strict=True)
    params = [SamplingParams(max_tokens=length, ignore_eos=True, temperature=0.6) for length in lengths]
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        llm.generate([{"prompt_token_ids": tokens} for tokens in prompts], params, use_tqdm=False)
    events = profiler.profiler.kineto_results.events()  # `profiler.events()` would also build a tree
    kernels = sorted((e.end_ns(), e.start_ns(), e.name()) for e in events if e.name().startswith("_"))
    seconds, step = Counter(), Counter()
    for (before, _, _), (end, start, name) in itertools.pairwise(kernels):
        seconds["idle"] += max(start - before, 0) / 1e9
        step[name] += (end - max(start, before)) / 1e9
        if name == "_sample_store":
            kind = "prefill" if "_prefill_attention" in step else "decode"
            seconds.update({f"{kernel} in {kind} steps": spent for kernel, spent in step.items()})
            step.clear()
    print(f"256 mixed requests: {(kernels[-1][0] - kernels[0][0]) / 1e9:.2f} s")
    for name, spent in seconds.most_common():
        print(f"  {spent:9.2f} s  {name}")


def build(shape: str, **options: object) -> LLM:
    with tempfile.TemporaryDirectory() as folder:
        return LLM(
            write_config(folder, shape),
            load_format="dummy",
            skip_tokenizer_init=True,
            lease="inline",
            **options,
        )


def main(llm: LLM) -> None:
    show(llm, "decode, one sequence", [prompt(SHORT)], 16)
    show(llm, "decode after 8,192 tokens", [prompt(LONG)], 16)
    for count in (4, 16):
        show(llm, f"decode, {count} sequences", [prompt(64) for _ in range(count)], 96)
    show(llm, "decode, 200 sequences", [prompt(SHORT)] * 200, 12)
    show(llm, "prefill of 512", [prompt(SHORT)], 1)
    show(llm, "prefill of 8,192", [prompt(LONG)], 1)
    show_mixed(llm)


if __name__ == "__main__":
    llm = build(sys.argv[1], quantization=(sys.argv[2:] or [None])[0])
    await_turn()
    main(llm)
