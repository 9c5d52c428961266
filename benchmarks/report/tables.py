"""Which figures each table shows. A column is a subject, and a row is a figure."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks.support.card import hardware_limits

# The tables show this card alone, since figures from different cards do not compare.
CARD = "NVIDIA H100 80GB HBM3"
SMOLLM_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"


def plain(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def hundredths(value: float) -> str:
    return f"{value:.2f}" if value < 10 else plain(value)


def rough(value: float) -> str:
    return f"{value:.1f}" if value < 10 else f"{value:,.0f}"


def milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:,.0f}"


def gigabytes(count: float) -> str:
    return plain(count / 1e9)


def percent(share: float) -> str:
    return f"{share:.0%}"


def loss(share: float) -> str:
    return "0.1% or less" if share <= 0.001 else f"{share:.1%}"


class Row(NamedTuple):
    label: str
    figure: str
    show: Callable[[float], str] = plain


class Table(NamedTuple):
    title: str
    columns: dict[str, str]  # from heading to subject
    rows: list[Row]
    card: str | None = CARD  # None is the CPU


COLD_FIRST = Row("Cold first token, s", "cold_first_s", hundredths)
COLD_FIRST_SMALL_PAGES = Row("The same without huge pages, 8 cores", "cold_first_8_cores_s", hundredths)
COLD_GPU = Row("Cold GPU-seconds for the answer", "cold_gpu_s", hundredths)
DRAFTING = {
    "Qwen3.5 9B": "drafts qwen3.5-9b",
    "27B, int4": "drafts qwen3.5-27b:int4",
    "27B, nvfp4": "drafts qwen3.5-27b:nvfp4",
    "35B-A3B, int4": "drafts qwen3.5-35b-a3b:int4",
    "Gemma 4 12B": "drafts gemma-4-12b",
}
SYNTHETIC_RATES = [Row(f"Tokens/s at {tokens} tokens a step", f"rate_{tokens}") for tokens in (2, 3)]
WARM_FIRST = [
    Row("Warm first token after 512 tokens, ms", "warm_first_512_s", milliseconds),
    Row("Warm first token after 8,192 tokens, ms", "warm_first_8192_s", milliseconds),
]
RATE = Row("Tokens/s, one sequence", "rate")
RATE_LONG = Row("Tokens/s after 8,192 tokens", "rate_after_8192")
RATE_32 = Row("Tokens/s, 32 sequences", "rate_32")
RATE_MIXED = Row("Output tokens/s, 256 mixed requests", "rate_mixed_256")
LOADING = [
    Row("`LLM(...)`, s", "load_s"),
    Row("Peak host memory, over the loaded weights' size", "peak_over_weights", hundredths),
]


def comparison(model: str) -> Table:
    columns = {name: f"{name} {model}" for name in ("lazyengine", "transformers", "vLLM")}
    rows = [
        COLD_FIRST,
        Row("In a process's first call", "first_call_first_s", hundredths),
        COLD_FIRST_SMALL_PAGES,
        Row("The same without huge pages, 4 cores", "cold_first_4_cores_s", hundredths),
        COLD_GPU,
        Row("The same without huge pages, 8 cores", "cold_gpu_8_cores_s", hundredths),
        Row("Cold first token with 8,192 cached tokens before the prompt, s", "history_first_s", hundredths),
        Row("Extra cold time for those tokens, ms", "history_extra_s", milliseconds),
        *WARM_FIRST,
        RATE,
        Row("With penalties and log-probabilities", "rate_penalised"),
        RATE_LONG,
        RATE_32,
        RATE_MIXED,
    ]
    return Table(model.upper(), columns | {"Hardware limit": f"limit {model}"}, rows)


def limit_records(model: str, card: str | None) -> list[dict]:
    """The last column of ``comparison``, which is computed rather than measured."""
    limits = hardware_limits(model, card)
    return [{"subject": f"limit {model}", "figure": name, "value": value} for name, value in limits.items()]


def by_precision(subject: str) -> dict[str, str]:
    return {"bf16": subject} | {preset: f"{subject}:{preset}" for preset in ("fp8", "int4", "nvfp4")}


def by_host(heading: str, subject: str, speeds: tuple[str, ...] = ("slow",)) -> dict[str, str]:
    return {heading: subject} | {f"{heading}, {speed} host": f"{subject}, {speed} host" for speed in speeds}


def verification(context: int) -> list[Row]:
    return [
        Row(f"A plain step after {context:,} tokens, ms", f"plain_step_{context}_ms"),
        Row("Verifying four drafts, in plain steps: on the GPU", f"verify_device_{context}", hundredths),
        Row("For the caller, in a long copy", f"verify_caller_{context}", hundredths),
        Row("For the caller, in a short copy", f"verify_waiting_{context}", hundredths),
    ]


# The keys are the names in the pages' `<!-- table: NAME -->` comments.
TABLES = {
    "headline": Table(
        "8B",
        {
            "lazyengine, bf16": "lazyengine 8b",
            "fp8": "lazyengine 8b:fp8",
            "int4": "lazyengine 8b:int4",
            "nvfp4": "lazyengine 8b:nvfp4",
            "transformers in `@spaces.GPU`": "transformers 8b",
            "vLLM, owning the GPU": "vLLM 8b",
        },
        [COLD_FIRST, COLD_FIRST_SMALL_PAGES, COLD_GPU, RATE, RATE_MIXED],
    ),
    "8b": comparison("8b"),
    "1b": comparison("1b"),
    "hosts": Table(
        "",
        by_host("8B", "lazyengine 8b", ("usual", "slow")),
        [
            Row("Page-locking alone, GB/s", "lock_gb_per_s"),
            Row("Copying locked pages alone, GB/s", "copy_gb_per_s"),
            COLD_FIRST,
            COLD_GPU,
        ],
    ),
    "attaching": Table(
        "Attaching, s",
        {"8B": "lazyengine 8b", "Qwen3 30B-A3B, 61 GB": "lazyengine qwen3-30b-a3b"},
        [
            *(Row(f"{s} s after the last call", f"attach_after_{s}_s", hundredths) for s in (0.1, 0.5, 3)),
            Row("In a process's first call", "attach_in_first_call_s", hundredths),
        ],
    ),
    "connections": Table(
        "Cold GPU-seconds for one token",
        {"8B": "lazyengine 8b"},
        [
            Row(f"{label}, with {count} connections", f"{name}_with_{count}_connections_s", hundredths)
            for name, label in (
                ("short", "After 512 tokens"),
                ("saving", "Saving 8,192"),
                ("restoring", "Restoring 8,192"),
            )
            for count in (2, 8)
        ],
    ),
    "other": Table(
        "8B",
        {"bf16": "lazyengine 8b"},
        [
            Row("Duration asked for the standard answer, once its speed is known, s", "requested_s"),
            Row("From closing a stream to the end of its lease, ms", "cancel_s", milliseconds),
            Row(
                'Warm first token after 512 tokens with `lease="process"`, ms',
                "process_first_512_s",
                milliseconds,
            ),
            Row("The same after 8,192, ms", "process_first_8192_s", milliseconds),
            Row("Warm first token after 16,384 tokens, s", "warm_first_16384_s", hundredths),
            Row("After 65,536, which is 6.8 times the arithmetic, s", "warm_first_65536_s", hundredths),
            Row("256 requests of 128 tokens in and 64 out, s", "requests_256_s"),
            Row("2,560 such requests, s", "requests_2560_s"),
            Row("GPU memory after the mixed requests, GB", "mixed_gpu_bytes", gigabytes),
            Row('GPU memory of ten idle engines with `lease="process"`, GB', "idle_gpu_bytes", gigabytes),
            Row("Cold first token of the 8B among them, s", "first_after_idle_s", hundredths),
        ],
    ),
    "quantization": Table(
        "8B",
        by_precision("lazyengine 8b"),
        [COLD_FIRST, COLD_GPU, *WARM_FIRST, RATE, RATE_LONG, RATE_32, RATE_MIXED],
    ),
    "capped": Table(
        "Gemma 3 27B",
        by_precision("capped gemma-3-27b"),
        [
            Row("GPU memory, GiB", "gpu_gib"),
            Row("Cold first token after 32,768 tokens, s", "cold_first_32768_s"),
            Row("Tokens/s after 32,768 tokens", "rate_after_32768"),
            Row("Tokens/s after 512 tokens", "rate"),
        ],
    ),
    "loading": Table("8B, on the GPU's host", by_precision("lazyengine 8b"), LOADING),
    "loading-cpu": Table("8B, with no GPU or kernels", by_precision("lazyengine 8b"), LOADING, card=None),
    "draft-heads": Table(
        "With synthetic drafts",
        DRAFTING | by_host("27B, int4", DRAFTING["27B, int4"]),
        [
            *SYNTHETIC_RATES,
            Row("The same, 16 sequences", "rate_3_of_16"),
            Row("Cold GPU-seconds for the hard answer, at 3", "hard_answer_s", hundredths),
        ],
    ),
    "headline-drafts": Table("With synthetic drafts", DRAFTING, SYNTHETIC_RATES),
    "wrong-head": Table(
        "Qwen3.5 9B",
        {"bf16": "drafts qwen3.5-9b"},
        [
            Row("Tokens/s without a head", "rate_plain"),
            Row("With one that is never right", "rate_never"),
            Row("Cold first token without a head, s", "cold_first_plain_s", hundredths),
            Row("With one, s", "cold_first_never_s", hundredths),
        ],
    ),
    "structured": Table(
        "Tokens/s",
        by_host("SmolLM2 135M", "structured smollm2-135m"),
        [
            Row("Plain", "rate_plain"),
            Row("Under the schema", "rate_schema"),
            Row("Under the schema, with prompt lookup", "rate_drafts"),
        ],
    ),
    "speculation": Table(
        "8B",
        by_precision("ngram 8b"),
        [
            *verification(512),
            *verification(8192),
            Row("Tokens/s lost when nothing matches", "loss_no_match", loss),
            Row("Tokens/s lost when every match is wrong", "loss_wrong_matches", loss),
        ],
    ),
    "acceptance": Table(
        "Task and temperature",
        {
            f"{task.title()}, {temperature}": f"ngram {SMOLLM_360M} {task} {temperature}"
            for task in ("editing", "chat")
            for temperature in (0, 0.7)
        },
        [
            Row("Tokens", "tokens"),
            Row("Drafts", "drafts"),
            Row("Drafts accepted", "accepted"),
            Row("Tokens a step", "tokens_a_step", hundredths),
            Row("Answers that speculation changed", "answers_changed"),
        ],
        card=None,
    ),
    "families": Table(
        "",
        {
            "Qwen3.5 9B": "lazyengine qwen3.5-9b",
            "Gemma 4 12B": "lazyengine gemma-4-12b",
            "Qwen3 30B-A3B": "lazyengine qwen3-30b-a3b",
        },
        [COLD_FIRST, *WARM_FIRST, RATE, Row("Of the hardware limit", "rate_over_limit", percent), RATE_32],
    ),
    "small-batches": Table(
        "Tokens/s",
        {
            "Qwen3.5 35B-A3B, int4": "lazyengine qwen3.5-35b-a3b:int4",
            "8B in sm_120's PTX": "lazyengine 8b, sm_120's PTX",
            "The same in int4": "lazyengine 8b:int4, sm_120's PTX",
        },
        [Row(f"{count} sequences", f"rate_{count}") for count in (4, 16)],
    ),
    "images": Table(
        "A 1024x768 image and 512 tokens",
        by_host("Qwen3.5 9B", "lazyengine qwen3.5-9b") | {"Qwen3.5 27B, int4": "lazyengine qwen3.5-27b:int4"},
        [
            COLD_FIRST._replace(figure="image_cold_first_s"),
            Row("Warm first token, ms", "image_warm_first_s", milliseconds),
            RATE._replace(figure="image_rate"),
            Row("GPU memory, GiB", "image_gpu_gib"),
            Row("Extra cold time for text alone, ms", "text_cold_extra_s", milliseconds),
            Row("Extra cold time for a follow-up, ms", "follow_up_cold_extra_s", milliseconds),
            Row("Warm first token with 16 images, over that with one", "sixteen_images_time"),
            Row("Extra GPU memory for 16 images, over that for one", "sixteen_images_memory"),
        ],
    ),
    "adapters": Table(
        "",
        by_host("8B", "lora 8b"),
        [
            Row("Tokens/s, one sequence: the base", "base_rate"),
            Row("With the adapter", "adapter_rate"),
            Row("Tokens/s, 32 sequences: the base", "base_rate_32"),
            Row("With the adapter", "adapter_rate_32"),
            Row("Cold first token, s: the base", "base_cold_first_s", hundredths),
            Row("With the adapter", "adapter_cold_first_s", hundredths),
        ],
    ),
    "held-lease": Table(
        "A first token after 512, ms",
        by_host("8B", "lazyengine 8b"),
        [
            Row("In a warm lease of its own", "own_lease_first_s", milliseconds),
            Row("As the second call of a held lease", "held_lease_first_s", milliseconds),
        ],
    ),
    "changed-import": Table(
        "The standard answer, cold",
        by_host("8B", "changed import 8b"),
        [
            Row("First token, s: `LLM`", "llm_cold_first_s", hundredths),
            Row("Through the changed import", "import_cold_first_s", hundredths),
            Row("GPU-seconds: `LLM`", "llm_cold_gpu_s", hundredths),
            Row("Through the changed import", "import_cold_gpu_s", hundredths),
            Row("Tokens/s: `LLM`", "llm_cold_rate"),
            Row("Through the changed import", "import_cold_rate"),
        ],
    ),
    "fallback": Table(
        "",
        by_host("OLMo 2 1B", "fallback olmo-2-1b") | by_host("8B", "fallback 8b"),
        [
            COLD_FIRST,
            COLD_GPU,
            WARM_FIRST[0],
            RATE,
            Row("The same without a CUDA graph", "rate_eager"),
            Row("Tokens/s, 8 sequences", "rate_8"),
            RATE_32,
        ],
    ),
    "isolation": Table(
        "Beside a request",
        {
            "A bystander's slowdown": "isolation slowdown",
            "`/health`, ms": "isolation health_ms",
            "Growth of memory, MiB": "isolation growth_mib",
        },
        [
            Row("None, which shows the machine's noise", "control", rough),
            Row("For which the model raises", "raises", rough),
            Row("For which it runs out of memory", "out_of_memory", rough),
            Row("With `max_time=1e308`", "max_time", rough),
            Row("With a regex of 60,000 `a?`, whose client leaves", "regex", rough),
            Row("With an ambiguous grammar", "ambiguous_grammar", rough),
            Row("With a schema of 3,000 optional properties", "wide_schema", rough),
            Row("With a prompt that can never fit the KV cache", "never_fits", rough),
            Row("With a prompt of 2 MB", "huge_prompt", rough),
            Row("Whose client leaves at once", "client_leaves", rough),
            Row("With `repetition_penalty=5e-324`, a regex and a huge seed", "extreme_values", rough),
            Row("Of 8 prompts of 30,000 tokens, with `n=256` *", "long_prompts", rough),
            Row("Of 8,192 prompts, with 4,096 biases *", "many_prompts", rough),
            Row("With `n=256` and `prompt_logprobs=20` *", "prompt_logprobs", rough),
            Row("With `n=64` and 20 log-probabilities, streamed and never read *", "unread_stream", rough),
            Row("With `n=256` and no end *", "endless_batch", rough),
        ],
        card=None,
    ),
    "cpu": Table(
        "SmolLM2-135M",
        {name: f"{name} {SMOLLM_135M}" for name in ("lazyengine", "transformers")},
        [RATE],
        card=None,
    ),
}
