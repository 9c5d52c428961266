"""Where a step's time goes on the GPU, kernel by kernel.

python -m benchmarks.kernels.kernel_profile 8b|1b [fp8|int4|nvfp4]

With PDL kernels overlap, so each is charged the time from the end of the one before it to its own end.
"""

import sys
import tempfile
from collections import defaultdict

from torch.profiler import ProfilerActivity, profile

from benchmarks.support.workloads import LONG, SAMPLED, SHORT, prompt, write_config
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
    show(llm, "decode, 200 sequences", [prompt(SHORT)] * 200, 12)
    show(llm, "prefill of 512", [prompt(SHORT)], 1)
    show(llm, "prefill of 8,192", [prompt(LONG)], 1)


if __name__ == "__main__":
    main(build(sys.argv[1], quantization=(sys.argv[2:] or [None])[0]))
